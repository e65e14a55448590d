"""Reads CoNLL files, which have a token and its tags on each line, and a blank line after each sentence."""

import collections
import re
import reprlib
import statistics
from collections.abc import Iterator, Sequence

from trainer.data.readers import limits
from trainer.data.readers.data_file import DataFile, Rows
from trainer.data.readers.record import Record
from trainer.errors import DataError

_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
_METADATA = re.compile(r"# [\w.: -]+= ")
_TOKEN_NUMBER = re.compile(r"\d+([-.]\d+)?")
_CONLL_U = "id", "tokens", "lemma", "tags", "xpos", "feats", "head", "deprel", "deps", "misc"


def read_conll(file: DataFile) -> Rows:
    sample = _token_lines(file.sample())
    tabs = sum("\t" in line for line in sample) * 2 >= len(sample)
    columns = _columns(file, [_split(line, tabs) for line in sample])
    for sentence in _sentences(file):
        while sentence and _is_comment(sentence[0][1], tabs, len(columns)):
            sentence.popleft()
        if sentence:
            yield _record(file, sentence, tabs, columns)


def cut_conll(file: DataFile, size: int) -> list[list[int]]:
    return file.cuts_between_lines(size, at_blank_lines=True)


def looks_like_conll(sample: Sequence[str]) -> bool:
    """Whether nearly every line is a token that ends in an entity tag."""
    rows = [line.split() for line in _token_lines(sample)]
    tags = [row[-1] for row in rows if len(row) > 1 and _ENTITY_TAG.fullmatch(row[-1])]
    return len(tags) > 0.9 * len(rows)


def _token_lines(sample: Sequence[str]) -> list[str]:
    """Returns the lines that are certainly tokens and not comments."""
    return [line.rstrip(" \t\n") for line in sample if line.strip() and not line.startswith(("#", "-DOCSTART-"))]


def _split(line: str, tabs: bool) -> list[str]:
    # str.split() would also split at a no-break space, which can be a token.
    if tabs and "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t")]
    return re.split(r"[ \t]+", line.lstrip(" "))


def _columns(file: DataFile, sample: list[list[str]]) -> Sequence[str | None]:
    """Returns a name for each column, or `None` for those that aren't kept."""
    if file.format.names:
        return file.format.names
    if sample and all(len(row) == 1 for row in sample):  # Sentences that are yet to be tagged.
        return ["tokens"]
    width = statistics.mode([len(row) for row in sample if len(row) > 1] or [2])
    if width > 2 and _are_numbered(sample):
        example = list(_CONLL_U) if width == len(_CONLL_U) else ["id", "tokens", "...", "tags"]
        raise DataError(f"{file.name}: the first column numbers the tokens. Name the columns: format.names={example}.")
    return ["tokens", *[None] * (width - 2), "tags"]


def _are_numbered(rows: Sequence[list[str]]) -> bool:
    """Whether the first column numbers the tokens, as in CoNLL-U."""
    first = next((row[0] for row in rows if row[0].isdecimal()), None)
    return first in ("0", "1") and all(_TOKEN_NUMBER.fullmatch(row[0]) for row in rows)


def _sentences(file: DataFile) -> Iterator[collections.deque[tuple[int, str]]]:
    sentence: collections.deque[tuple[int, str]] = collections.deque()
    size = 0
    with file.open_text() as text:
        for number, line in file.numbered_lines(text):
            if line.strip() and not line.startswith("-DOCSTART-"):
                sentence.append((number, line.rstrip(" \t\n")))
                size += len(line)
                if len(sentence) > limits.MAX_SENTENCE_TOKENS or size > limits.MAX_RECORD_SIZE:
                    raise file.error(f"line {sentence[0][0]}", limits.TOO_LONG_A_SENTENCE)
            elif sentence:
                yield sentence
                sentence, size = collections.deque(), 0
    yield sentence


def _is_comment(line: str, tabs: bool, width: int) -> bool:
    """Tells a comment above a sentence from a first token that is "#" or a hashtag."""
    cells = _split(line, tabs)
    if line.startswith("# ") and ((tabs and "\t" not in line and len(cells) > 2) or len(cells) != width):
        return True
    return line == "#" or bool(_METADATA.match(line)) or line.startswith(("# id ", "# newdoc", "# newpar"))


def _record(
    file: DataFile, sentence: Sequence[tuple[int, str]], tabs: bool, columns: Sequence[str | None]
) -> Record | DataError:
    rows = []
    for number, line in sentence:
        cells = _split(line, tabs)
        if len(cells) != len(columns) or not all(cells):
            expected = f"{len(columns)} columns ({', '.join(name or '_' for name in columns)})"
            return file.error(f"line {number}", f"expected {expected}, but found {reprlib.repr(cells)}.")
        if fault := limits.fault_in_text(line):
            return file.error(f"line {number}", fault)
        rows.append(cells)
    if columns[0] != "tokens" and _are_numbered(rows):
        rows = [row for row in rows if row[0].isdecimal()]  # "1-2" spans the next two words, and "2.1" is unspoken.
    values = {name: [row[i] for row in rows] for i, name in enumerate(columns) if name}
    return file.record(f"line {sentence[0][0]}", values)
