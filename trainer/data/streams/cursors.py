"""Opens one pass over a source at a saved place. Each kind of source is moved there in the fastest way it has."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import grain
import numpy as np

from trainer.data.dataset import Indexable
from trainer.data.readers import FileFormat
from trainer.data.readers.data_file import Bookmark, DataFile
from trainer.data.readers.formats import rows_of
from trainer.data.sources import Files
from trainer.errors import ConfigError, DataError


class Cursor(Protocol):
    """One pass over a source."""

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any: ...

    def place(self) -> Any:
        """JSON data from which a new cursor goes on with the next item."""


Opener = Callable[[Any, list[int] | None], Cursor]
"""Takes a saved place, or None for the start, and a seed that ends in the epoch, or None for the source's own order."""


@dataclasses.dataclass
class _Seeking(Cursor):
    items: Iterator[Any]
    state: Callable[[], Any]

    def place(self) -> Any:
        return self.state()

    def __next__(self) -> Any:
        return next(self.items)


@dataclasses.dataclass
class _Counting(Cursor):
    items: Iterator[Any]
    count: int

    def __next__(self) -> Any:
        item = next(self.items)
        self.count += 1
        return item

    def place(self) -> int:
        return self.count


def can_seek(source: Any) -> bool:
    """Whether a resumed run can go to its place in this source without reading all that comes before."""
    return isinstance(source, Files | grain.IterDataset | Indexable) or hasattr(source, "load_state_dict")


def opener(source: Any, format: FileFormat = FileFormat()) -> Opener:  # noqa: B008  It is frozen.
    """Returns what opens cursors on files, or on a Python object."""
    if isinstance(source, Files):
        return functools.partial(InFiles, [DataFile(path=path, format=format) for path in source.paths])
    if isinstance(source, grain.IterDataset):
        return lambda place, seed: _open_grain(source, place)
    if hasattr(source, "load_state_dict"):  # A Hugging Face `IterableDataset` also has `__getitem__`, for columns.
        return lambda place, seed: _open_with_state_dict(source, place, seed[-1] if seed else 0)
    if isinstance(source, Indexable) and not isinstance(source, str | bytes | dict):
        return lambda place, seed: _Counting(map(source.__getitem__, range(place or 0, len(source))), place or 0)
    if isinstance(source, str | bytes | dict) or not (isinstance(source, Iterable) or callable(source)):
        raise ConfigError(f"a stream must be an iterable of rows, or a function that gives one, not {source!r:.60}.")

    def replay(place: int | None, seed: list[int] | None) -> Cursor:
        items = source if isinstance(source, Iterable) else source()
        return _Counting(itertools.islice(items, place or 0, None), place or 0)

    return replay


def check_resumes(source: object) -> None:
    """Refuses a Hugging Face `IterableDataset` whose state leaves out rows that it has read and not yet given."""
    if _has_shuffle_buffer(getattr(source, "_ex_iterable", None)):
        raise ConfigError(
            "the IterableDataset is shuffled in a buffer that it doesn't save, so a resumed run would lose rows. Leave "
            "out its `.shuffle()`: the pipeline shuffles, in windows of `shuffle_buffer` rows."
        )


def _has_shuffle_buffer(stage: object) -> bool:
    """The stages of an `IterableDataset` are private, so this goes by name."""
    earlier = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return "BufferShuffled" in type(stage).__name__ or any(_has_shuffle_buffer(each) for each in earlier if each)


def _open_grain(source: grain.IterDataset, place: Any) -> Cursor:
    items = iter(source)
    if place is not None:
        items.set_state(place)
    return _Seeking(items, items.get_state)


def _open_with_state_dict(source: Any, place: Any, epoch: int) -> Cursor:
    source = copy.copy(source)  # It keeps its place in itself.
    source.__dict__ = dict(vars(source))  # The copy of an `IterableDataset` would share even this with the original.
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
    if place is not None:
        source.load_state_dict(place)
    return _Seeking(iter(source), source.state_dict)


class InFiles(Cursor):
    """Gives what the readers yield. Its place is a file, the last bookmark in it, and the number of rows since."""

    _file: int
    _bookmark: Any

    def __init__(self, files: Sequence[DataFile], place: Any, seed: list[int] | None) -> None:
        order = range(len(files)) if seed is None else np.random.RandomState(seed).permutation(len(files))
        self._file, self._bookmark, skipped = place or (0, None, 0)
        self._since = 0
        self._rows = self._read([files[index] for index in order])
        for _ in range(skipped):
            next(self._rows, None)

    def _read(self, files: Sequence[DataFile]) -> Iterator[Any]:
        for file in files[self._file :]:
            for row in rows_of(dataclasses.replace(file, start=self._bookmark or file.start)):
                if isinstance(row, Bookmark):
                    self._bookmark, self._since = row.place, 0
                else:
                    self._since += 1
                    yield row
            self._file, self._bookmark, self._since = self._file + 1, None, 0

    def __next__(self) -> Any:
        return next(self._rows)

    def place(self) -> list[Any]:
        return [self._file, self._bookmark, self._since]


def rewindable(source: Any, most_kept: int, *, is_mixture: bool = False) -> Any:
    """Returns `source`, or for an iterator something whose first items can be read twice."""
    if is_mixture and isinstance(source, list | tuple):
        return [rewindable(each, most_kept) for each in source]
    return _Rewindable(source, most_kept) if isinstance(source, Iterator) else source


class _Rewindable:
    """An iterator whose first items can be read again. A run looks at them for their shapes before it trains."""

    def __init__(self, items: Iterator[Any], most_kept: int) -> None:
        self._items, self._most_kept = items, most_kept
        self._kept: list[Any] = []
        self._taken = 0

    def __iter__(self) -> Iterator[Any]:
        for number in itertools.count():
            if number < len(self._kept):
                yield self._kept[number]
                continue
            if number != self._taken:
                raise DataError(
                    "the stream is an iterator, which can be read only once, and the run needs it from its start "
                    "again. Give the function that makes it instead."
                )
            try:
                item = next(self._items)
            except StopIteration:
                return
            self._taken += 1
            if number < self._most_kept:
                self._kept.append(item)
            yield item
