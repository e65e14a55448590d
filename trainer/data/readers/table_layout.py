"""Works out a CSV or TSV file's delimiter and header from its first lines."""

import csv
import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from trainer.data.readers.data_file import DataFile
from trainer.data.readers.table import Header, TableRow, find_header, trimmed, without_title
from trainer.errors import DataError

_DELIMITERS = "\t,;|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n?')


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


def find_layout(file: DataFile, usual_delimiter: str) -> tuple[Layout, Header]:
    sample = file.sample()
    delimiter, first_line = file.format.delimiter, 1
    if sample and (hint := _EXCEL_HINT.fullmatch(sample[0])):
        delimiter = delimiter or hint[1]
        first_line = 2
        sample[0] = "\n"
    quoting = file.format.quoting is not False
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
