"""Reads a stream's files in shuffled blocks, so that the order in which they were written doesn't reach training."""

import collections
import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from etils import epath

from trainer.data.hashing import package_digest
from trainer.data.readers import FileFormat
from trainer.data.readers.data_file import DataFile
from trainer.data.readers.formats import cuts_in
from trainer.data.streams.cursors import Cursor, InFiles
from trainer.system import console, files, runtime

T = TypeVar("T")

_BLOCKS_WANTED = 1024
_LEAST_BLOCK_SIZE, _MOST_BLOCK_SIZE = 2**10, 2**18
_BLOCKS_OPEN_AT_ONCE = 8
_SMALL_BLOCKS_SAMPLED, _LARGE_BLOCKS_SAMPLED = 512, 16


class Blocks:
    """The parts of some files that can be read on their own. A file that can't seek is one block."""

    def __init__(self, paths: Sequence[epath.Path], format: FileFormat) -> None:
        total = sum(path.stat().length for path in paths)
        size = min(max(total // _BLOCKS_WANTED, _LEAST_BLOCK_SIZE), _MOST_BLOCK_SIZE)
        whole = [DataFile(path=path, format=format) for path in paths]
        cuts = _remembered(paths, format, lambda: [cuts_in(file, size) for file in console.track(whole, "Indexing")])
        self._blocks = [
            dataclasses.replace(file, start=start, stop=stop)
            for file, places in zip(whole, cuts, strict=True)
            for start, stop in zip([None, *places], [*places, None], strict=True)
        ]
        self._are_quick_to_open = total < 2 * size * len(self._blocks) and not any(map(files.is_remote, paths))

    def open_at(self, place: Any, seed: list[int] | None) -> Cursor:
        """An `Opener` that takes the blocks in a new order in each epoch."""
        order = np.random.RandomState(seed).permutation(len(self._blocks))
        return _Interleaved([self._blocks[number] for number in order], place)

    def spread(self, most: int) -> list[Cursor]:
        """Cursors at up to `most` evenly spaced blocks."""
        count = min(
            most, len(self._blocks), _SMALL_BLOCKS_SAMPLED if self._are_quick_to_open else _LARGE_BLOCKS_SAMPLED
        )
        return [InFiles([self._blocks[n * len(self._blocks) // count]], None, None) for n in range(count)]


class _Interleaved(Cursor):
    """Takes a row from each of a few blocks in turn. Its place is the number of blocks begun, and a place in each."""

    _begun: int

    def __init__(self, blocks: Sequence[DataFile], place: Any) -> None:
        self._blocks = blocks
        self._begun, places = place or (0, [])
        self._open = collections.deque((number, InFiles([blocks[number]], at, None)) for number, at in places)

    def __next__(self) -> Any:
        while True:
            while len(self._open) < _BLOCKS_OPEN_AT_ONCE and self._begun < len(self._blocks):
                self._open.append((self._begun, InFiles([self._blocks[self._begun]], None, None)))
                self._begun += 1
            if not self._open:
                raise StopIteration
            number, cursor = self._open.popleft()
            if (row := next(cursor, None)) is not None:
                self._open.append((number, cursor))
                return row

    def place(self) -> list[Any]:
        return [self._begun, [[number, cursor.place()] for number, cursor in self._open]]


def files_digest(paths: Sequence[epath.Path]) -> str:
    """A hash of the files' contents. One in a bucket is known by its size and time, which saves downloading it."""

    def identify(path: epath.Path) -> object:
        return (
            files.stamp(path) if files.is_remote(path) else files.retry(lambda: files.file_digest(path), f"read {path}")
        )

    return _remembered(paths, "digest", lambda: files.digest([identify(p) for p in console.track(paths, "Hashing")]))


def _remembered(paths: Sequence[epath.Path], what: object, compute: Callable[[], T]) -> T:
    """JSON data that takes a pass over the files. It is kept in the cache until one of them is touched."""
    stamps = [(str(files.absolute(path)), files.stamp(path)) for path in paths]
    memo = epath.Path(runtime.cache_folder()) / "streams" / f"{files.digest(package_digest(), what, stamps)}.json"
    if not memo.exists():
        files.write_atomically(memo, json.dumps(compute()).encode())
    return json.loads(files.read(memo))
