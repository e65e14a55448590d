"""Tokenizes a long text piece by piece, since a tokenizer takes over a hundred times a text's size in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

__all__ = ["PIECE_SIZE", "encode_in_pieces"]

PIECE_SIZE = 100_000
_MARGIN = 2_000  # The characters on either side of a seam that are tokenized only as its context.

Offsets = Sequence[tuple[int, int]]


def encode_in_pieces(encode: Callable[[str], Mapping[str, Any]], text: str) -> Iterator[int]:
    """Yields the ids of the whole text. `encode` must return `input_ids` and `offset_mapping`.

    The pieces overlap, and are joined at a point where a token ends in both. The result can differ from tokenizing the
    whole text at once only within a word that is longer than the margin.
    """
    start = done = 0
    while True:
        encoded = encode(text[start : start + PIECE_SIZE])
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        first = _tokens_up_to(offsets, done - start) if done > start else 0
        if done > start and (not first or offsets[first - 1][1] != done - start):
            start = done  # No token ends at the seam now, so go on from there without context.
            continue
        last = _tokens_up_to(offsets, PIECE_SIZE - _MARGIN)
        if start + PIECE_SIZE >= len(text) or last <= first:
            yield from ids[first:]
            start = done = start + PIECE_SIZE
            if done >= len(text):
                return
            continue
        yield from ids[first:last]
        context = _tokens_up_to(offsets, offsets[last - 1][1] - _MARGIN)
        start, done = start + offsets[(context or last) - 1][1], start + offsets[last - 1][1]


def _tokens_up_to(offsets: Offsets, character: int) -> int:
    """Counts the tokens that end by this character, stopping where no character is split between two tokens."""
    for count in range(len(offsets) - 1, 0, -1):
        (start, end), (next_start, next_end) = offsets[count - 1], offsets[count]
        if start < end <= min(character, next_start) and end < next_end:
            return count
    return 0
