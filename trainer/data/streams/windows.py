"""Reads a source without end, and shuffles it one window of rows at a time.

A position names the start of a window and how much of it is used. So a resumed run reads one window again, and no
checkpoint has to hold the shuffled rows.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trainer.data.feed import as_saved
from trainer.data.readers import Record
from trainer.data.streams.cursors import Cursor, Opener
from trainer.errors import DataError

FIRST_ROWS = 2000
"""A run looks at this many rows before it trains: to choose shapes, learn labels and hold examples out."""

_MOST_ROWS_EVALUATED = 1_000_000
_MOST_BYTES_OF_FIRST_ROWS = 2**22
_MOST_BYTES_IN_A_WINDOW = 2**28


class Place(NamedTuple):
    """Where a row is.

    Attributes:
        epoch: How often the source has ended.
        rows_before: The rows of this epoch in earlier windows.
        cursor: Opens the source at the start of the row's window.
        used: The rows of the window that come before this one, once it is shuffled.
    """

    epoch: int = 0
    rows_before: int = 0
    cursor: Any = None
    used: int = 0


class Row(NamedTuple):
    """An item of a source, its number in the order of reading, and its place."""

    item: Any
    number: int
    place: Place


def first_rows(open_at: Opener) -> list[Any]:
    """Reads the start of a source, in its own order."""
    return _read(open_at(None, None), FIRST_ROWS, _MOST_BYTES_OF_FIRST_ROWS)


def sampled_rows(open_at: Opener, spread: Callable[[int], list[Cursor]]) -> list[Any]:
    """Reads as much as `first_rows` does, but from the cursors that `spread` opens all over the source."""
    cursor = open_at(None, None)
    first = _read(cursor, FIRST_ROWS, _MOST_BYTES_OF_FIRST_ROWS)
    if next(cursor, None) is None:
        return first
    cursors, rows = spread(len(first)), []
    most_rows, most_bytes = -(-len(first) // len(cursors)), _MOST_BYTES_OF_FIRST_ROWS // len(cursors)
    while cursors:  # A cursor that is dropped closes its file.
        rows += _read(cursors.pop(0), most_rows, most_bytes)
    return rows


def all_rows(open_at: Opener) -> list[Any]:
    """Reads the whole of a source that is evaluated on."""
    rows = list(itertools.islice(open_at(None, None), _MOST_ROWS_EVALUATED + 1))
    if len(rows) > _MOST_ROWS_EVALUATED:
        raise DataError(f"a stream to evaluate on must end within {_MOST_ROWS_EVALUATED:,} records.")
    return rows


def shuffled_rows(open_at: Opener, start: Place, window: int, seed: list[int] | None) -> Iterator[Row]:
    """Gives the rows from `start` on, epoch after epoch. With None as the `seed`, nothing is shuffled."""
    epoch, before, saved, used = start
    while True:
        cursor = open_at(saved, None if seed is None else [*seed, epoch])
        while items := _read(cursor, window, _MOST_BYTES_IN_A_WINDOW):
            numbers = np.arange(len(items))
            if seed is not None:
                np.random.RandomState([*seed, epoch, before % 2**32]).shuffle(numbers)
            for index, number in enumerate(numbers[used:].tolist(), start=used):
                yield Row(items[number], before + number, Place(epoch, before, saved, index))
            before, saved, used = before + len(items), as_saved(cursor.place(), "the source's state"), 0
        if not before:
            raise DataError("the source gives no row" + (" when it is read again." if epoch else "."))
        epoch, before, saved = epoch + 1, 0, None


def _read(cursor: Cursor, most_rows: int, most_bytes: int) -> list[Any]:
    items: list[Any] = []
    size = 0
    while len(items) < most_rows and size < most_bytes:
        try:
            items.append(next(cursor))
        except StopIteration:
            break
        size += _size_of(items[-1])
    return items


def _size_of(value: Any) -> int:
    """About how many bytes the text and arrays in a row take."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Record | Mapping):
        return sum(map(_size_of, (value.values if isinstance(value, Record) else value).values()))
    if isinstance(value, list | tuple):
        return 8 * len(value) if value and isinstance(value[0], int | float) else sum(map(_size_of, value))
    return getattr(value, "nbytes", 8)
