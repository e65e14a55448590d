"""Reads CSV and TSV files. Every cell stays text."""

import csv
import itertools
from collections.abc import Iterator

from trainer.data.readers import limits
from trainer.data.readers.data_file import DataFile, Rows
from trainer.data.readers.table import Header, TableRow, table_records
from trainer.data.readers.table_layout import Layout, find_layout
from trainer.errors import DataError

_QUOTING_ADVICE = "If quotes in this file are ordinary text, set format.quoting=False."


def read_delimited(file: DataFile, *, usual_delimiter: str) -> Rows:
    # The csv module has one limit for the whole process, by default less than a long document.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD_SIZE))
    layout, header = find_layout(file, usual_delimiter)
    advice = f" Put quotes around a cell that holds {layout.delimiter!r}."
    yield from table_records(file, header, _split_rows(file, layout, header), advice)


def _split_rows(file: DataFile, layout: Layout, header: Header) -> Iterator[TableRow | DataError]:
    """Yields the rows below the header. A quoted cell may span lines."""
    number = header.first_line
    taken: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        for line in itertools.islice(file.lines(), header.first_line - 1, None):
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
