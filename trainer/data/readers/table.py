"""Turns rows of text cells from a CSV file or a spreadsheet into records, after finding the header and any title."""

import collections
import dataclasses
import itertools
import math
import reprlib
from collections.abc import Iterable, Sequence

from trainer.data.readers import limits
from trainer.data.readers.data_file import DataFile, Rows
from trainer.data.readers.record import Record, folded, number_readings
from trainer.errors import DataError

_MOST_TITLE_ROWS = 10
_NO_NUMBER = "nan", "inf", "na", "null", "none"
_TOTAL = "total", "totals", "grand total", "sum"
_MEAN = "average", "mean"
_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableRow:
    cells: list[str]
    line: int
    next_line: int
    unit: str = "line"

    @property
    def where(self) -> str:
        return f"{self.unit} {self.line}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Header:
    names: Sequence[str]
    first_line: int
    """The line on which the rows below the header start."""
    titles: Sequence[TableRow] = ()


def find_header(file: DataFile, rows: list[TableRow], first_line: int = 1) -> Header:
    """Finds the header among a table's first non-blank rows, or makes one from `format.names`."""
    if not rows:
        return Header(names=(), first_line=first_line)
    if file.format.names:
        _check_no_header(file, rows, file.format.names)
        return Header(names=file.format.names, first_line=first_line)
    header, *body = without_title(rows)
    return Header(names=_names(file, header, body), first_line=header.next_line, titles=rows[: rows.index(header)])


def table_records(file: DataFile, header: Header, rows: Iterable[TableRow | DataError], advice: str = "") -> Rows:
    """Yields the records below a header. `advice` is added to the error for a row with too many cells."""
    for title in header.titles:
        yield file.passed_over(title.where, "passed over as a title above the header")
    width = len(header.names)
    names = [folded(name) for name in header.names]
    sums = _ColumnSums(width)
    blank_lines: list[TableRow] = []
    for row in rows:
        if file.every_row and width == 1 and isinstance(row, TableRow) and not row.cells:
            blank_lines.append(row)  # In a single column that is an empty cell, unless only blank lines follow.
            continue
        yield from (file.record(blank.where, {header.names[0]: ""}) for blank in blank_lines)
        blank_lines.clear()
        if isinstance(row, DataError):
            yield row
        elif not (filled := trimmed(row.cells)):
            if file.every_row and len(row.cells) >= width > 0:
                yield file.record(row.where, dict.fromkeys(header.names, ""))
        elif [folded(cell) for cell in filled] == names and (width > 1 or row.line == 1):
            yield file.passed_over(row.where, "passed over as the same as the header")
        elif sums.is_total(filled) or sums.is_mean(filled):
            yield file.error(row.where, f"this looks like a spreadsheet's total, not data: {reprlib.repr(row.cells)}.")
        elif len(filled) <= width <= len(row.cells):
            sums.add(row.cells)
            record = file.record(row.where, dict(zip(header.names, row.cells, strict=False)))
            errors = _ERRORS.intersection(row.cells)
            yield dataclasses.replace(record, errors=errors) if errors and isinstance(record, Record) else record
        else:
            expected = f"{width} cells ({', '.join(name[:30] for name in header.names)})"
            found = f"{len(row.cells)}: {reprlib.repr(row.cells)}.{advice if len(row.cells) > width else ''}"
            yield file.error(row.where, f"expected {expected}, but found {found}")


class _ColumnSums:
    """The sums of the columns that have held only numbers so far."""

    def __init__(self, width: int) -> None:
        self._sums = dict.fromkeys(range(width), 0.0)
        self._rows = 0

    def add(self, cells: list[str]) -> None:
        self._rows += 1
        for column in list(self._sums):
            if readings := number_readings(cells[column]):
                self._sums[column] += max(readings, key=abs)
            elif cells[column].strip():
                del self._sums[column]

    def is_total(self, cells: list[str]) -> bool:
        """Whether a row is the word "Total" and numbers, and either has gaps or adds up the rows above it."""
        is_label = [folded(cell).removesuffix(":") in _TOTAL for cell in cells]
        if sum(is_label) != 1:
            return False
        numbers = {column: number_readings(cell) for column, cell in enumerate(cells) if cell and not is_label[column]}
        adds_up = self._rows > 1 and any(
            number and math.isclose(number, total, rel_tol=1e-3)
            for column, total in self._sums.items()
            for number in numbers.get(column, ())
        )
        return all(numbers.values()) and (adds_up or (is_label[0] and "" in cells))

    def is_mean(self, cells: list[str]) -> bool:
        """Whether "Average" starts a row with the mean of a column. With a whole number it could be a short review."""
        if self._rows < 2 or folded(cells[0]).removesuffix(":") not in _MEAN:
            return False
        return any(
            number % 1 and math.isclose(number, self._sums[column] / self._rows, abs_tol=0.005)
            for column, cell in enumerate(cells)
            if column in self._sums
            for number in number_readings(cell)
        )


def trimmed(cells: list[str]) -> list[str]:
    """Removes the empty cells that spreadsheets leave at the end of a row."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def without_title(rows: list[TableRow]) -> list[TableRow]:
    """Drops the title and notes above the header: rows with one cell, and narrow rows set off by a blank one."""
    widths = collections.Counter(len(trimmed(row.cells)) for row in rows)
    if sum(len(row.cells) > 1 for row in rows) < max(2, len(rows) / 2 - _MOST_TITLE_ROWS):
        return rows  # A single column, where a title can't be told from the header.
    usual_width = max(widths, key=lambda width: (width > 1, widths[width], width))
    start = 0
    for i, (row, following) in enumerate(itertools.pairwise(rows[: _MOST_TITLE_ROWS + 1])):
        width = len(trimmed(row.cells))
        if width >= usual_width:
            break
        if (width == 1 and i == start) or row.cells[0].startswith("#") or following.line > row.next_line:
            start = i + 1
    # What follows a title is a table. In a single column of text, only some rows hold a delimiter.
    table = rows[start:]
    return table if sum(len(row.cells) == len(table[0].cells) for row in table) > max(1, 0.6 * len(table)) else rows


def _names(file: DataFile, header: TableRow, body: list[TableRow]) -> list[str]:
    names = [cell.strip() or f"column {i}" for i, cell in enumerate(trimmed(header.cells), start=1)]
    if fault := limits.fault_in_text(" ".join(names)):
        raise file.error(header.where, fault)
    numbered = names == [str(i) for i in range(len(names))]  # What pandas writes for unnamed columns.
    if not numbered and any(number_readings(name) and _is_numeric(body, i) for i, name in enumerate(names)):
        raise file.error(
            header.where,
            f"this looks like data, not a header: {reprlib.repr(names)}. "
            f"Name the file's {len(header.cells)} columns in order with format.names=[...].",
        )
    if body and not all(map(str.strip, trimmed(header.cells)[1:])) and _has_word_above_numbers(body):
        raise file.error(header.where, f"the header seems to go on in {body[0].where}. Keep one row of column names.")
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise file.error(
            header.where,
            f"the header has {reprlib.repr(repeated[0])} twice. Rename one, or if this is no header, set format.names.",
        )
    return names


def _check_no_header(file: DataFile, rows: list[TableRow], names: Sequence[str]) -> None:
    """Raises an error if a header would be read as data. A header that equals `names` is skipped later."""
    first = rows[0]
    cells, ours = [folded(cell) for cell in trimmed(first.cells)], [folded(name) for name in names]
    like_a_header = _has_word_above_numbers(rows) or len({*cells} & {*ours}) > 1
    if cells != ours and not any(map(number_readings, cells)) and like_a_header:
        raise file.error(
            first.where,
            f"this looks like a header: {reprlib.repr(first.cells)}. format.names is for files that have none; "
            "to rename a file's columns, use `columns`.",
        )


def _has_word_above_numbers(rows: list[TableRow]) -> bool:
    first, *body = rows
    words = (i for i, cell in enumerate(map(folded, first.cells)) if cell.isidentifier() and cell not in _NO_NUMBER)
    return len(body) > 1 and any(_is_numeric(body, column) for column in words)


def _is_numeric(rows: list[TableRow], column: int) -> bool:
    """Whether nearly all of a column is numbers; a few cells may be broken, or lists such as "3,10,21"."""
    return sum(column < len(row.cells) and bool(number_readings(row.cells[column])) for row in rows) >= 0.8 * len(rows)
