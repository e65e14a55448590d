"""CSV and TSV. Every cell stays text."""

import csv
import itertools
import reprlib
from collections.abc import Iterator

from trainer.data.readers import limits
from trainer.data.readers.data_file import DataFile, Rows
from trainer.data.readers.record import folded, number_readings
from trainer.data.readers.table_layout import Layout, find_layout, trimmed
from trainer.errors import DataError

_QUOTING_ADVICE = "If quotes in this file are ordinary text, set format.quoting=False."


def read_delimited(file: DataFile, *, usual_delimiter: str) -> Rows:
    # The csv module has one limit for the whole process, by default less than a long document.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD_SIZE))
    layout = find_layout(file, usual_delimiter)
    width = len(layout.names)
    header = [folded(name) for name in layout.names]
    for where, cells in _split_rows(file, layout):
        if isinstance(cells, DataError):
            yield cells
        elif not trimmed(cells):
            continue
        elif [folded(cell) for cell in trimmed(cells)] == header and (width > 1 or where == "line 1"):
            continue  # The header again where two files were joined, or one that `names` spells out.
        elif _is_total(cells):
            yield file.error(where, f"this looks like a spreadsheet's total, not data: {reprlib.repr(cells)}.")
        elif len(trimmed(cells)) <= width <= len(cells):
            yield file.record(where, dict(zip(layout.names, cells, strict=False)))
        else:
            expected = f"{width} cells ({', '.join(name[:30] for name in layout.names)})"
            advice = f" Put quotes around a cell that holds {layout.delimiter!r}." if len(cells) > width else ""
            yield file.error(where, f"expected {expected}, but found {len(cells)}: {reprlib.repr(cells)}.{advice}")


def _split_rows(file: DataFile, layout: Layout) -> Iterator[tuple[str, list[str] | DataError]]:
    """Each row's place and cells. A quoted cell may span lines."""
    number = layout.first_line
    taken: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        for line in itertools.islice(file.lines(), layout.first_line - 1, None):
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
            yield where, fault
        else:
            if file.format.quoting is None and _may_be_several_rows(taken, layout):
                raise file.error(
                    where,
                    f"quotes join {len(taken)} lines that each look like a row. {_QUOTING_ADVICE} "
                    "If they are one row, set format.quoting=True.",
                )
            yield where, cells
        number += len(taken)
        taken.clear()


def _is_total(cells: list[str]) -> bool:
    label, *rest = trimmed(cells)
    return folded(label) in ("total", "grand total") and "" in rest and all(map(number_readings, filter(None, rest)))


def _may_be_several_rows(lines: list[str], layout: Layout) -> bool:
    """Tab-separated files often have no quoting, and then two stray quotes would merge the rows between them."""
    tabs = len(layout.names) - 1
    return layout.delimiter == "\t" and tabs > 0 and len(lines) > 1 and all(line.count("\t") == tabs for line in lines)
