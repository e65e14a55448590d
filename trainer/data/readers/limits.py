"""The limits on a record's size, nesting and characters, which apply to every format."""

import re
from typing import Any

MAX_RECORD_SIZE = 100_000_000
"""In characters, or bytes for binary values."""
MAX_WHOLE_JSON_SIZE = 2_000_000_000
"""In characters, for a JSON file that is not JSON Lines, whose text is held in memory."""
MAX_DEPTH = 64
MAX_SENTENCE_TOKENS = 1_000_000

TOO_LARGE = f"the record is over the limit of {MAX_RECORD_SIZE:,} characters."
TOO_LARGE_A_JSON_FILE = (
    f"an array or indented JSON is read whole, and this is over the limit of {MAX_WHOLE_JSON_SIZE:,} characters. "
    "Save it as JSON Lines, with one {...} on each line."
)
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep."
TOO_LONG_A_SENTENCE = (
    f"the sentence is over the limit of {MAX_SENTENCE_TOKENS:,} tokens or {MAX_RECORD_SIZE:,} characters. "
    "Put a blank line after each sentence."
)

_SURROGATE = re.compile("[\ud800-\udfff]")
_UNDECODED_BYTES = range(0xDC80, 0xDD00)  # Where the "surrogateescape" handler puts the bytes 0x80 to 0xFF.


def fault_in(values: dict[str, Any]) -> str | None:
    """Says what is wrong with a record's size, nesting or characters, or returns `None`."""
    size = 0
    level: list[Any] = [values]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str | bytes):
                size += len(value)
                if isinstance(value, str) and (fault := fault_in_text(value)):
                    return fault
            elif isinstance(value, dict):
                below += [*value, *value.values()]
            elif isinstance(value, list | tuple):
                below += value
        if not below:
            return TOO_LARGE if size > MAX_RECORD_SIZE else None
        level = below
    return TOO_DEEP


def fault_in_text(text: str) -> str | None:
    """Finds bytes that didn't decode, and lone surrogates, which no tokenizer accepts."""
    if text.isascii() or not (match := _SURROGATE.search(text)):
        return None
    code, before = ord(match[0]), text[max(0, match.start() - 20) : match.start()]
    if code in _UNDECODED_BYTES:
        return (
            f"byte {code - 0xDC00:#x} after {before!r} is not valid in the file's encoding. "
            "Save the file as UTF-8, or set format.encoding (Western Windows uses 'cp1252')."
        )
    return f"\\u{code:x} after {before!r} is half of a character, as is left when an emoji is cut in two."
