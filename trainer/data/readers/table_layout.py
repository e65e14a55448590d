"""Works out a CSV or TSV file's delimiter, header and first row from its first lines."""

import collections
import csv
import dataclasses
import itertools
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

from trainer.data.readers import limits
from trainer.data.readers.data_file import DataFile
from trainer.data.readers.record import folded, number_readings
from trainer.errors import DataError

_DELIMITERS = "\t,;|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n?')
_MOST_TITLE_ROWS = 10
_NO_NUMBER = "nan", "inf", "na", "null", "none"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    delimiter: str
    quoting: bool
    padded: bool = False
    """Whether a space follows every delimiter."""
    names: Sequence[str] = ()
    first_line: int = 1

    def reader(self, lines: Iterable[str], *, strict: bool = False) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=strict,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Row:
    cells: list[str]
    line: int
    next_line: int


def find_layout(file: DataFile, usual_delimiter: str) -> Layout:
    sample = file.sample()
    delimiter, first_line = file.format.delimiter, 1
    if sample and (hint := _EXCEL_HINT.fullmatch(sample[0])):
        delimiter, first_line, sample[0] = delimiter or hint[1], 2, "\n"
    quoting = file.format.quoting is not False
    delimiter = delimiter or _find_delimiter(file, sample, quoting) or usual_delimiter
    layout = Layout(delimiter=delimiter, quoting=quoting, first_line=first_line)
    rows = _rows(sample, layout)
    if not rows:
        return layout
    if file.format.names:
        _check_no_header(file, rows, file.format.names)
        return dataclasses.replace(layout, names=file.format.names)
    after_delimiters = [cell for row in _without_title(rows) for cell in row.cells[1:] if cell]
    if delimiter != " " and after_delimiters and all(cell.startswith(" ") for cell in after_delimiters):
        layout = dataclasses.replace(layout, padded=True)
        rows = _rows(sample, layout) or rows
    header, *body = _without_title(rows)
    return dataclasses.replace(layout, names=_names(file, header, body), first_line=header.next_line)


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that spreadsheets leave at the end of a row."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _rows(sample: list[str], layout: Layout) -> list[_Row]:
    """The rows that aren't blank."""
    reader = layout.reader(sample)
    rows, line = [], 1
    for cells in reader:
        if trimmed(cells):
            rows.append(_Row(cells=cells, line=line, next_line=reader.line_num + 1))
        line = reader.line_num + 1
    return rows


def _find_delimiter(file: DataFile, sample: list[str], quoting: bool) -> str | None:
    """The one that gives the largest share of rows the width of the header; None for a single column."""
    shares = {}
    for delimiter in _DELIMITERS:
        if rows := _rows(sample, Layout(delimiter=delimiter, quoting=quoting)):
            width = len(file.format.names or _without_title(rows)[0].cells)
            if width > 1 and (fitting := sum(len(row.cells) == width for row in rows)):
                shares[delimiter] = fitting / len(rows)
    best = [delimiter for delimiter, share in shares.items() if share == max(shares.values())]
    if len(best) > 1 and "\t" not in best:  # Text is full of commas, but seldom has a tab in every line.
        raise DataError(f"{file.name}: cells may be separated by {best[0]!r} or by {best[1]!r}. Set format.delimiter.")
    return best[0] if best else None


def _without_title(rows: list[_Row]) -> list[_Row]:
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


def _names(file: DataFile, header: _Row, body: list[_Row]) -> list[str]:
    where = f"line {header.line}"
    names = [cell.strip() or f"column {i}" for i, cell in enumerate(trimmed(header.cells), start=1)]
    if fault := limits.fault_in_text(" ".join(names)):
        raise file.error(where, fault)
    numbered = names == [str(i) for i in range(len(names))]  # What pandas writes for unnamed columns.
    if not numbered and any(number_readings(name) and _is_numeric(body, i) for i, name in enumerate(names)):
        raise file.error(
            where,
            f"this looks like data, not a header: {reprlib.repr(names)}. "
            f"Name the file's {len(header.cells)} columns in order with format.names=[...].",
        )
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise file.error(
            where,
            f"the header has {reprlib.repr(repeated[0])} twice. Rename one, or if this is no header, set format.names.",
        )
    return names


def _check_no_header(file: DataFile, rows: list[_Row], names: Sequence[str]) -> None:
    """Keeps a header from being trained on as a row. One that is the same as `names` is passed over later."""
    first, *body = rows
    cells, ours = [folded(cell) for cell in trimmed(first.cells)], [folded(name) for name in names]
    word_above_numbers = len(body) > 1 and any(
        cell.isidentifier() and cell not in _NO_NUMBER and _is_numeric(body, i) for i, cell in enumerate(cells)
    )
    if cells != ours and not any(map(number_readings, cells)) and (word_above_numbers or len({*cells} & {*ours}) > 1):
        raise file.error(
            f"line {first.line}",
            f"this looks like a header: {reprlib.repr(first.cells)}. format.names is for files that have none; "
            "to rename a file's columns, use `columns`.",
        )


def _is_numeric(rows: list[_Row], column: int) -> bool:
    """Whether nearly all of a column is numbers; a few cells may be broken, or lists such as "3,10,21"."""
    return sum(column < len(row.cells) and bool(number_readings(row.cells[column])) for row in rows) >= 0.8 * len(rows)
