"""Reads CSV and TSV files, whose delimiter and header are worked out from the first lines. Every cell stays text."""

import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from trainer.data.readers import limits
from trainer.data.readers.data_file import SAMPLE_LINES, DataFile, Rows
from trainer.data.readers.record import Record, decimal_mark, readings_by_mark
from trainer.data.readers.table import Header, TableRow, find_header, table_records, trimmed, without_title
from trainer.errors import DataError

_DELIMITERS = "\t,;|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n?')

_QUOTING_ADVICE = "If quotes in this file are ordinary text, set format.quoting=False."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    delimiter: str
    quoting: bool
    padded: bool = False
    """Whether a space follows every delimiter."""

    def reader(self, lines: Iterable[str], *, strict: bool = False) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=strict,
        )


def _layout_of(file: DataFile) -> tuple[Layout, Header]:
    # The csv module has one limit for the whole process, by default less than a long document.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD_SIZE))
    return file.once("layout", lambda: _find_layout(file))


def _find_layout(file: DataFile) -> tuple[Layout, Header]:
    sample = file.sample()
    delimiter, first_line = file.format.delimiter, 1
    if sample and (hint := _EXCEL_HINT.fullmatch(sample[0])):
        delimiter = delimiter or hint[1]
        first_line = 2
        sample[0] = "\n"
    quoting = file.format.quoting is not False
    usual_delimiter = "\t" if file.format.kind == "tsv" else ","
    delimiter = delimiter or _find_delimiter(file, sample, quoting) or usual_delimiter
    layout = Layout(delimiter=delimiter, quoting=quoting)
    rows = _rows(sample, layout)
    if delimiter != " " and not file.format.names and _is_padded(without_title(rows)):
        layout = dataclasses.replace(layout, padded=True)
        rows = _rows(sample, layout) or rows
    return layout, find_header(file, rows, first_line)


def _is_padded(rows: list[TableRow]) -> bool:
    after_delimiters = [cell for row in rows for cell in row.cells[1:] if cell]
    return bool(after_delimiters) and all(cell.startswith(" ") for cell in after_delimiters)


def _rows(sample: list[str], layout: Layout) -> list[TableRow]:
    """Returns the rows that aren't blank."""
    reader = layout.reader(sample)
    rows, line = [], 1
    for cells in reader:
        if trimmed(cells):
            rows.append(TableRow(cells=cells, line=line, next_line=reader.line_num + 1))
        line = reader.line_num + 1
    return rows


def _find_delimiter(file: DataFile, sample: list[str], quoting: bool) -> str | None:
    """Returns the delimiter that makes the most rows as wide as the header, or `None` for a single column."""
    shares = {}
    for delimiter in _DELIMITERS:
        if rows := _rows(sample, Layout(delimiter=delimiter, quoting=quoting)):
            width = len(file.format.names or without_title(rows)[0].cells)
            if width > 1 and (fitting := sum(len(row.cells) == width for row in rows)):
                shares[delimiter] = fitting / len(rows)
    best = [delimiter for delimiter, share in shares.items() if share == max(shares.values())]
    if len(best) > 1 and "\t" not in best:  # Text is full of commas, but seldom has a tab in every line.
        raise DataError(f"{file.name}: cells may be separated by {best[0]!r} or by {best[1]!r}. Set format.delimiter.")
    return best[0] if best else None


def read_delimited(file: DataFile) -> Rows:
    layout, header = _layout_of(file)
    advice = f" Put quotes around a cell that holds {layout.delimiter!r}."
    if file.start:
        header = dataclasses.replace(header, titles=())
    with file.open_text() as text:
        for row in table_records(file, header, _split_rows(file, text, layout, header), advice):
            yield _with_readings(row, file, layout, header) if isinstance(row, Record) else row


def cut_delimited(file: DataFile, size: int) -> list[list[int]]:
    """Only splitting the rows can tell the end of one from a line break in a cell."""
    cuts, length = [], 0
    with file.open_text() as text:
        for row in _split_rows(file, text, *_layout_of(file)):
            if not isinstance(row, TableRow):
                continue
            length += sum(map(len, row.cells))
            if length >= size:
                cuts.append([row.next_line, text.tell()])
                length = 0
    return cuts


def _with_readings(record: Record, file: DataFile, layout: Layout, header: Header) -> Record:
    """Lets the other numbers in its column say what a cell such as "1.250" means."""
    readings: dict[str, set[float]] = {}
    for column, cell in enumerate(record.values.values()):
        if by_mark := readings_by_mark(cell):
            marks = file.once(f"marks {column}", functools.partial(_decimal_marks, file, layout, header, column))
            readings.setdefault(cell, set()).update(by_mark[mark] for mark in marks or by_mark)
    return dataclasses.replace(record, readings=readings) if readings else record


def _decimal_marks(file: DataFile, layout: Layout, header: Header, column: int) -> set[str]:
    """The decimal marks of the first numbers in a column that leave no doubt about theirs."""
    with file.open_text() as text:
        rows = _split_rows(dataclasses.replace(file, start=None, stop=None), text, layout, header)
        cells = (row.cells[column] for row in rows if isinstance(row, TableRow) and column < len(row.cells))
        return set(itertools.islice(filter(None, map(decimal_mark, cells)), SAMPLE_LINES))


def _split_rows(file: DataFile, text: IO[str], layout: Layout, header: Header) -> Iterator[TableRow | DataError]:
    """Yields the rows below the header. A quoted cell may span lines."""
    number = file.start[0] if file.start else header.first_line
    taken: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        for line_number, line in file.numbered_lines(text):
            if line_number < header.first_line:
                continue
            size = len(line) + (size if taken else 0)
            if size > limits.MAX_RECORD_SIZE:
                raise file.error(f"line {number}", f"{limits.TOO_LARGE} Or is a quote left open?")
            taken.append(line)
            yield line

    reader = layout.reader(feed(), strict=True)
    while True:
        where = f"line {number}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            fault = file.error(where, f"a quoted cell isn't closed properly ({error}). {_QUOTING_ADVICE}")
            if len(taken) > 1:  # It has swallowed an unknown number of rows, so it can't be skipped as one.
                raise fault from None
            yield fault
        else:
            if file.format.quoting is None and _may_be_several_rows(taken, layout, header):
                raise file.error(
                    where,
                    f"quotes join {len(taken)} lines that each look like a row. {_QUOTING_ADVICE} "
                    "If they are one row, set format.quoting=True.",
                )
            yield TableRow(cells=cells, line=number, next_line=number + len(taken))
        number += len(taken)
        taken.clear()


def _may_be_several_rows(lines: list[str], layout: Layout, header: Header) -> bool:
    """Tab-separated files often have no quoting, and then two stray quotes would merge the rows between them."""
    tabs = len(header.names) - 1
    return layout.delimiter == "\t" and tabs > 0 and len(lines) > 1 and all(line.count("\t") == tabs for line in lines)
