"""Reads one sheet of an Excel or OpenDocument workbook as the table that saving it as CSV would give."""

import itertools
from collections.abc import Iterator
from typing import Any

import python_calamine

from trainer.data.readers.data_file import SAMPLE_LINES, DataFile, Rows
from trainer.data.readers.table import TableRow, find_header, table_records, trimmed
from trainer.errors import DataError, suggest


def read_spreadsheet(file: DataFile) -> Rows:
    try:
        with file.open_bytes() as stream, python_calamine.CalamineWorkbook.from_filelike(stream) as workbook:
            sheet = _choose_sheet(file, workbook)
    except python_calamine.CalamineError as error:
        raise DataError(f"{file.name} can't be read as a spreadsheet: {error}.") from None
    header = find_header(
        file, list(itertools.islice((row for row in _rows(sheet) if trimmed(row.cells)), SAMPLE_LINES))
    )
    yield from table_records(file, header, (row for row in _rows(sheet) if row.line >= header.first_line))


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


def _rows(sheet: python_calamine.CalamineSheet) -> Iterator[TableRow]:
    for number, values in enumerate(sheet.iter_rows() if sheet.start else (), start=1):
        yield TableRow(cells=[_text(value) for value in values], line=number, next_line=number + 1, unit="row")


def _text(value: Any) -> str:
    if isinstance(value, float):  # Whole numbers are floats too, and a spreadsheet shows 15 digits.
        return str(int(value)) if value.is_integer() else f"{value:.15g}"
    return str(value).replace("\r\n", "\n")
