"""A file that a run appends to."""

import functools
import io
import os
import re
from collections.abc import Callable, Iterator

from etils import epath

from trainer.system import files

_BYTES_IN_A_PART = 1 << 20


class LogFile:
    """A log of any size, which is written and read in flat memory.

    A bucket can only write an object whole. There the additions wait for `flush`, and a log that has grown large goes
    on in parts named `NAME.00001`, `NAME.00002` and so on, so that a flush uploads little that is already there.
    """

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._unwritten = bytearray()
        self._last_number: int | None = None

    def append(self, contents: bytes) -> None:
        self._unwritten += contents
        if not files.is_remote(self._path) or len(self._unwritten) >= _BYTES_IN_A_PART:
            self.flush()

    def flush(self) -> None:
        contents, self._unwritten = bytes(self._unwritten), bytearray()
        if not contents:
            return
        if self._last_number is None:
            self._last_number = max(self._numbers(), default=0)
        if files.is_remote(self._path) and self._size(self._last_number) >= _BYTES_IN_A_PART:
            self._last_number += 1
        files.append(self._part(self._last_number), contents)

    def parts(self) -> list[epath.Path]:
        """The files that hold the log, in order."""
        return [self._part(number) for number in self._numbers()]

    def rewrite(self, change: Callable[[bytes], bytes]) -> None:
        """Replaces each line by what `change` makes of it. A part in which nothing changes is left alone."""

        def differs(part: epath.Path) -> bool:
            return any(change(line) != line for line in lines_of(part))

        def replace(part: epath.Path) -> None:
            _replace(part, map(change, lines_of(part)))

        for part in self.parts():
            if files.retry(functools.partial(differs, part), f"read {part}"):
                files.retry(functools.partial(replace, part), f"write {part}")

    def _numbers(self) -> list[int]:
        pattern = re.compile(re.escape(self._path.name) + r"(?:\.(\d{5}))?")
        matches = map(pattern.fullmatch, files.names_in(self._path.parent))
        return [int(match[1] or 0) for match in matches if match]

    def _part(self, number: int) -> epath.Path:
        return self._path.with_name(f"{self._path.name}.{number:05}") if number else self._path

    def _size(self, number: int) -> int:
        part = self._part(number)
        return files.retry(part.stat, f"read {part}").length if files.exists(part) else 0


def lines_of(part: epath.Path) -> Iterator[bytes]:
    """The lines of a file, with their line ends."""
    with part.open("rb") as file:
        yield from io.BufferedReader(file, _BYTES_IN_A_PART)  # A bucket's own `readline` copies megabytes for a line.


def _replace(part: epath.Path, lines: Iterator[bytes]) -> None:
    if files.is_remote(part):
        files.write_atomically(part, b"".join(lines))
        return
    draft = files.draft_of(part)
    try:
        with open(draft, "wb") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(part)
    finally:
        draft.unlink(missing_ok=True)
