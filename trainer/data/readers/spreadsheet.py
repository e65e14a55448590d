"""Reads one sheet of an Excel or OpenDocument workbook as the table that saving it as CSV would give."""

import itertools
import posixpath
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any
from xml.etree import ElementTree

import python_calamine

from trainer.data.readers.data_file import SAMPLE_LINES, DataFile, Rows
from trainer.data.readers.table import TableRow, find_header, table_records, trimmed
from trainer.errors import DataError, suggest


def read_spreadsheet(file: DataFile) -> Rows:
    try:
        with file.open_bytes() as stream, python_calamine.CalamineWorkbook.from_filelike(stream) as workbook:
            sheet = _choose_sheet(file, workbook)
            errors = _errors_in(stream, sheet.name)
    except python_calamine.CalamineError as error:
        raise DataError(f"{file.name} can't be read as a spreadsheet: {error}.") from None
    filled = (row for row in _rows(sheet, errors) if trimmed(row.cells))
    header = find_header(file, list(itertools.islice(filled, SAMPLE_LINES)))
    yield from table_records(file, header, (row for row in _rows(sheet, errors) if row.line >= header.first_line))


def _choose_sheet(file: DataFile, workbook: python_calamine.CalamineWorkbook) -> python_calamine.CalamineSheet:
    if (name := file.format.sheet) is not None:
        if name not in workbook.sheet_names:
            raise DataError(f"{file.name} has no sheet {name!r}. {suggest(name, workbook.sheet_names)}")
        return workbook.get_sheet_by_name(name)
    sheets = [sheet for sheet in map(workbook.get_sheet_by_name, workbook.sheet_names) if sheet.start]
    if not sheets:
        raise DataError(f"{file.name} is empty.")
    if len(sheets) > 1:
        raise DataError(f"{file.name} has the sheets {[sheet.name for sheet in sheets]}. Choose with format.sheet.")
    return sheets[0]


def _errors_in(stream: IO[bytes], sheet: str) -> dict[tuple[int, int], str]:
    """The errors in a sheet of an .xlsx file, by row from 1 and column from 0. calamine reads them as empty cells."""
    if not zipfile.is_zipfile(stream) or "xl/workbook.xml" not in (archive := zipfile.ZipFile(stream)).namelist():
        return {}
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    attributes = next(element.attrib for element in sheets if element.get("name") == sheet)
    link = next(value for name, value in attributes.items() if name.endswith("}id"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(element.attrib["Target"] for element in links if element.get("Id") == link)
    errors = {}
    for _, element in ElementTree.iterparse(archive.open(posixpath.join("/xl", target).removeprefix("/"))):
        if element.get("t") == "e" and (place := re.fullmatch(r"([A-Z]+)(\d+)", element.get("r", ""))):
            column = sum((ord(letter) - ord("A") + 1) * 26**n for n, letter in enumerate(reversed(place[1])))
            errors[int(place[2]), column - 1] = element.findtext("{*}v") or "#N/A"
        elif element.tag.endswith("}row"):
            element.clear()
    return errors


def _rows(sheet: python_calamine.CalamineSheet, errors: Mapping[tuple[int, int], str]) -> Iterator[TableRow]:
    if not sheet.start:
        return
    for number, values in enumerate(sheet.iter_rows(), start=1):
        cells = [errors.get((number, column), _text(value)) for column, value in enumerate(values, sheet.start[1])]
        yield TableRow(cells=cells, line=number, next_line=number + 1, unit="row")


def _text(value: Any) -> str:
    if isinstance(value, float):  # Whole numbers are floats too, and a spreadsheet shows 15 digits.
        return str(int(value)) if value.is_integer() else f"{value:.15g}"
    return str(value).replace("\r\n", "\n")
