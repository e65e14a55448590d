"""Reads JSON Lines, a JSON array, or a series of indented objects. The contents decide which it is.

JSON Lines are streamed. The text of the other two is held whole, and decoded a row at a time so that each has its line.
A SQuAD file, of version 1.1 or 2.0, gives a record for each question.
"""

import dataclasses
import itertools
import json
import re
import reprlib
from typing import Any

from trainer.data.readers import limits
from trainer.data.readers.data_file import Bookmark, DataFile, Rows
from trainer.data.readers.record import Record
from trainer.errors import DataError, suggest

_READ_SIZE = 2**20
_LINES_BETWEEN_BOOKMARKS = 256
_NOT_SPACE = re.compile(r"[^ \t\n]")


def read_json(file: DataFile) -> Rows:
    if file.start:  # Only JSON Lines have bookmarks.
        return _read_lines(file)
    first = _first_character(file)
    if first == "[":
        return _read_array(file)
    if first == "{" and _objects_span_lines(file):
        return _by_row(file, _read_objects(file))
    return _by_row(file, _read_lines(file))


def cut_json(file: DataFile, size: int) -> list[list[int]]:
    """Only JSON Lines can be cut."""
    if _first_character(file) == "[" or _objects_span_lines(file):
        return []
    return file.cuts_between_lines(size)


def _first_character(file: DataFile) -> str:
    with file.open_text() as text:
        while piece := text.read(256):
            if found := _NOT_SPACE.search(piece):
                return found[0]
    return ""


def _objects_span_lines(file: DataFile) -> bool:
    """Tells indented JSON from JSON Lines, even from JSON Lines whose first line is broken."""
    lines = list(itertools.islice(filter(str.strip, file.lines()), 2))
    return len(lines) == 2 and not any(line.rstrip().endswith("}") for line in lines)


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


def _read_objects(file: DataFile) -> Rows:
    text = _whole_text(file)
    line, start, end = 1, 0, 0
    while (following := _skip_space(text, end)) < len(text):
        line += text.count("\n", start, following)
        start = following
        value, end = _decode(file, text, start)
        yield from _rows_in(file, f"line {line}", value)


def _read_array(file: DataFile) -> Rows:
    text = _whole_text(file)
    start = _skip_space(text, text.index("[") + 1)
    line, row = _line_at(text, start), 1
    while not text.startswith("]", start):
        value, end = _decode(file, text, start)
        yield from _rows_in(file, f"line {line} (row {row})", value)
        end = _skip_space(text, end)
        if text.startswith(",", end):
            end = _skip_space(text, end + 1)
        elif not text.startswith("]", end):
            raise _syntax_error(file, text, end, f"not valid JSON: expected ',' or ']' after row {row}.")
        line += text.count("\n", start, end)
        start, row = end, row + 1
    if (rest := _skip_space(text, start + 1)) < len(text):
        raise _syntax_error(file, text, rest, "more follows the array. Give one array, or one {...} on each line.")


def _whole_text(file: DataFile) -> str:
    pieces = []
    with file.open_text() as text:
        while piece := text.read(_READ_SIZE):
            pieces.append(piece)
            if len(pieces) * _READ_SIZE > limits.MAX_WHOLE_JSON_SIZE:
                raise DataError(f"{file.name}: {limits.TOO_LARGE_A_JSON_FILE}")
    return "".join(pieces)


def _decode(file: DataFile, text: str, start: int) -> tuple[Any, int]:
    """Returns the value that begins at `start`, and where it ends."""
    try:
        return _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        place = error.pos if isinstance(error, json.JSONDecodeError) else start
        raise _syntax_error(file, text, place, _explain(error)) from None


def _syntax_error(file: DataFile, text: str, place: int, message: str) -> DataError:
    if place == len(text):
        message = "the file ends before its last closing bracket. Was it cut short?"
    return file.error(f"line {_line_at(text, place)}", message)


def _skip_space(text: str, place: int) -> int:
    found = _NOT_SPACE.search(text, place)
    return found.start() if found else len(text)


def _line_at(text: str, place: int) -> int:
    return 1 + text.count("\n", 0, place)


def _rows_in(file: DataFile, where: str, value: Any) -> Rows:
    if not isinstance(value, dict):
        yield file.error(where, f'a row must be an object such as {{"text": ...}}, not {reprlib.repr(value)}.')
    elif _is_squad(value):
        yield from _read_squad(file, value)
    else:
        yield file.record(where, value)


def _by_row(file: DataFile, rows: Rows) -> Rows:
    """Passes `rows` on, unless the file is one `{column: {row number: value}}` from pandas, which is transposed."""
    first = next(rows, None)
    if first is None:
        return
    values = first.values if isinstance(first, Record) else {}
    columns = {name: value for name, value in values.items() if _is_column(value)}
    row_numbers = dict.fromkeys(itertools.chain(*columns.values()))
    if not isinstance(first, Record) or not row_numbers:
        yield from itertools.chain([first], rows)
    elif second := next(rows, None):
        yield from itertools.chain([first, second], rows)
    elif others := [name for name in values if name not in columns]:
        # This may really be a single row. If not, the error that follows should say why it was read as one.
        why = f"read as one row, since {reprlib.repr(others[0])} is no column of a pandas table"
        yield dataclasses.replace(first, origin=f"{first.origin} ({why})")
    else:
        for number in row_numbers:
            yield file.record(f"index {number}", {name: cells.get(number) for name, cells in columns.items()})


def _is_column(value: object) -> bool:
    return isinstance(value, dict) and all(map(str.isdecimal, value))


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


def _is_squad(document: dict[str, Any]) -> bool:
    articles = document.get("data")
    return isinstance(articles, list) and any(isinstance(item, dict) and "paragraphs" in item for item in articles)


def _read_squad(file: DataFile, document: dict[str, Any]) -> Rows:
    for a, article in enumerate(document["data"], start=1):
        for p, paragraph in enumerate(_list(file, f"article {a}", article, "paragraphs"), start=1):
            for q, question in enumerate(_list(file, f"article {a}, paragraph {p}", paragraph, "qas"), start=1):
                where = f"article {a}, paragraph {p}, question {q}"
                try:
                    row = _flatten(article, paragraph, question, default_id=f"{a}-{p}-{q}")
                except DataError as error:
                    yield file.error(where, str(error))
                else:
                    yield file.record(where, row)


def _flatten(article: Any, paragraph: Any, question: Any, *, default_id: str) -> dict[str, Any]:
    text = _field(question, "question", str)
    answers = [] if question.get("is_impossible") is True else _field(question, "answers", list)
    return {
        "id": str(question.get("id", default_id)),
        "title": article.get("title", ""),
        "question": text,
        "context": _field(paragraph, "context", str),
        "answers": {
            "text": [_field(answer, "text", str) for answer in answers],
            "answer_start": [_field(answer, "answer_start", int) for answer in answers],
        },
    }


def _list(file: DataFile, where: str, parent: Any, key: str) -> list[Any]:
    """Returns a list of questions or paragraphs. A fault here would lose many rows, so it can't be skipped."""
    try:
        return _field(parent, key, list)
    except DataError as error:
        raise file.error(where, str(error)) from None


def _field(parent: Any, key: str, kind: type) -> Any:
    if not isinstance(parent, dict):
        raise DataError(f"expected an object with {key!r}, not {type(parent).__name__}.")
    if key not in parent:
        raise DataError(f"{key!r} is missing. {suggest(key, parent)}")
    if type(parent[key]) is not kind:
        raise DataError(f"{key!r} should be {kind.__name__}, not {type(parent[key]).__name__}.")
    return parent[key]
