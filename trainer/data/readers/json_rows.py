"""Reads JSON Lines and JSON arrays. The contents decide which it is, and both are streamed."""

import dataclasses
import itertools
import json
import re
import reprlib
from typing import IO, Any

from trainer.data.readers import limits
from trainer.data.readers.data_file import Bookmark, DataFile, Rows
from trainer.data.readers.record import Record
from trainer.data.readers.squad import is_squad, read_squad

_CHUNK = 1 << 16
_LINES_BETWEEN_BOOKMARKS = 256
_LONGEST_TOKEN = len(r"\ud83d\ude00")  # Apart from strings, no longer token is invalid when cut in two.
_SPACE = re.compile(r"[ \t\n]*")


def read_json(file: DataFile) -> Rows:
    with file.open_text() as text:
        scanner = _Scanner(file, text)
        if file.start:  # Only JSON Lines have bookmarks.
            yield from _read_lines(file)
        elif scanner.peek() == "[":
            yield from _read_array(file, scanner)
        elif scanner.peek() == "{" and _objects_span_lines(file):
            yield from _by_row(file, _read_objects(file, scanner))
        else:
            yield from _by_row(file, _read_lines(file))


def cut_json(file: DataFile, size: int) -> list[list[int]]:
    """Only JSON Lines can be cut."""
    with file.open_text() as text:
        first = _Scanner(file, text).peek()
    return [] if first == "[" or _objects_span_lines(file) else file.cuts_between_lines(size)


def _by_row(file: DataFile, rows: Rows) -> Rows:
    """Passes `rows` on, unless the file is one `{column: {row number: value}}` from pandas, which is transposed."""
    first = next(rows, None)
    values = first.values if isinstance(first, Record) else {}
    columns = {name: value for name, value in values.items() if _is_column(value)}
    index = dict.fromkeys(itertools.chain(*columns.values()))
    if not isinstance(first, Record) or not index:
        yield from itertools.chain([first] if first else [], rows)
    elif second := next(rows, None):
        yield from itertools.chain([first, second], rows)
    elif others := [name for name in values if name not in columns]:
        # This may really be a single row. If not, the error that follows should say why it was read as one.
        why = f"read as one row, since {reprlib.repr(others[0])} is no column of a pandas table"
        yield dataclasses.replace(first, origin=f"{first.origin} ({why})")
    else:
        yield from (file.record(f"index {n}", {name: columns[name].get(n) for name in columns}) for n in index)


def _is_column(value: Any) -> bool:
    return isinstance(value, dict) and all(map(str.isdecimal, value))


def _read_objects(file: DataFile, scanner: "_Scanner") -> Rows:
    while scanner.peek():
        yield from _rows_in(file, f"line {scanner.line}", scanner.value())


def _read_lines(file: DataFile) -> Rows:
    with file.open_text() as text:
        for number, line in file.numbered_lines(text):
            if not line.strip():
                continue
            try:
                value = _DECODER.decode(line.rstrip())
            except (ValueError, RecursionError) as error:
                yield file.error(f"line {number}", _explain(error))
            else:
                yield from _rows_in(file, f"line {number}", value)
            if number % _LINES_BETWEEN_BOOKMARKS == 0 and text.seekable():
                yield Bookmark([number + 1, text.tell()])


def _read_array(file: DataFile, scanner: "_Scanner") -> Rows:
    scanner.skip("[")
    for row in itertools.count(1):
        if scanner.skip("]"):
            break
        if scanner.peek():
            yield from _rows_in(file, f"line {scanner.line} (row {row})", scanner.value())
        if not scanner.peek():
            raise file.error(f"line {scanner.line}", "the file ends before the array's closing ']'. Was it cut short?")
        if scanner.peek() != "]" and not scanner.skip(","):
            raise file.error(f"line {scanner.line}", f"not valid JSON: expected ',' or ']' after row {row}.")
    if scanner.peek():
        raise file.error(f"line {scanner.line}", "more follows the array. Give one array, or one {...} on each line.")


def _rows_in(file: DataFile, where: str, value: Any) -> Rows:
    if not isinstance(value, dict):
        yield file.error(where, f'a row must be an object such as {{"text": ...}}, not {reprlib.repr(value)}.')
    elif is_squad(value):
        yield from read_squad(file, value)
    else:
        yield file.record(where, value)


def _objects_span_lines(file: DataFile) -> bool:
    """Tells indented JSON from JSON Lines, even from JSON Lines whose first line is broken."""
    lines = list(itertools.islice(filter(str.strip, file.lines()), 2))
    return len(lines) == 2 and not any(line.rstrip().endswith("}") for line in lines)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {reprlib.repr(key)} appears twice in one object")
        values[key] = value
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return limits.TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
        place = repr(rest) if rest else "the end of the line"
        return f"not valid JSON: {error.msg.removesuffix(' at')} at {place}."
    return f"{error}."


class _Scanner:
    """Takes JSON values off a stream one at a time, and counts its lines."""

    def __init__(self, file: DataFile, text: IO[str]):
        self.line = 1
        self._file = file
        self._text = text
        self._buffer = ""
        self._at = 0

    def peek(self) -> str:
        """Moves to the next character that isn't a space and returns it, or returns "" at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos <= _LONGEST_TOKEN
                if may_be_cut and self._read_more():
                    continue
                self._advance(error.pos)
                raise self._file.error(f"line {self.line}", _explain(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._file.error(f"line {self.line}", _explain(error)) from None
            self._advance(end)
            return value

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles the unparsed part of the buffer, so that a long value is parsed only a few times."""
        pending = len(self._buffer) - self._at
        room = limits.MAX_RECORD_SIZE - pending
        if room <= 0:
            raise self._file.error(f"line {self.line}", f"{limits.TOO_LARGE} Or is a quote or bracket left open?")
        if more := self._text.read(min(max(_CHUNK, pending), room)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
