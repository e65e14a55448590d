"""What the pipelines for BERT-family encoders share."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.readers import Record
from trainer.errors import ConfigError

_LEAST_LENGTH = 8

ROW_TOKENS = 512
"""Attention is dense, so its cost for each token grows with the row."""


def check_max_length(max_length: int) -> None:
    if max_length < _LEAST_LENGTH:
        raise ConfigError(f"max_length must be at least {_LEAST_LENGTH}, not {max_length}.")


@dataclasses.dataclass(frozen=True)
class Framing:
    """The part that puts one text, or a pair of texts, between the special tokens of a BERT-family tokenizer."""

    tokenizer: Tokenizer

    def pieces(self, text: str) -> list[int]:
        """Tokenizes a text without special tokens."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def frame(self, first: Sequence[int], second: Sequence[int] | None = None) -> dict[str, np.ndarray]:
        """The token columns of `[CLS] first [SEP]`, or of a pair as the tokenizer joins it."""
        start, end = self._ends
        ids, types = [start, *first, end], [0] * (len(first) + 2)
        if second is not None:
            opening, second_type = self._second_text
            ids += [*opening, *second, end]
            types += [second_type] * (len(ids) - len(types))
        columns = {"input_ids": ids, "positions": range(len(ids)), "token_type_ids": types}
        return {name: np.array(column, np.int32) for name, column in columns.items()}

    def size(self, texts: int) -> int:
        """The number of special tokens around one text or two."""
        return 2 if texts == 1 else 3 + len(self._second_text[0])

    @functools.cached_property
    def _ends(self) -> tuple[int, int]:
        tokenizer = self.tokenizer
        start, end = tokenizer.hf.cls_token_id, tokenizer.hf.sep_token_id
        if start is None or end is None:
            raise ConfigError(f"this task needs a BERT-family tokenizer, and {tokenizer.name} is none.")
        return start, end

    @functools.cached_property
    def _second_text(self) -> tuple[list[int], int]:
        """The tokens that open a pair's second text, and its token type. BERT has none and 1; RoBERTa `</s>` and 0."""
        tokenizer, word = self.tokenizer, self.pieces("a")
        start, end = self._ends
        pair = tokenizer.hf("a", "a", return_token_type_ids=True)
        opening = pair["input_ids"][len(word) + 2 : -len(word) - 1]
        if pair["input_ids"] != [start, *word, end, *opening, *word, end]:
            joined = tokenizer.decode(pair["input_ids"])
            raise ConfigError(f"{tokenizer.name} joins two texts as {joined!r}, which is not implemented.")
        return opening, pair["token_type_ids"][-1]


def first_column(record: Record, names: Sequence[str]) -> str | None:
    return next((name for name in names if record.has(name)), None)
