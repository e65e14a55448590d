"""What the pipelines for BERT-family encoders share."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trainer.data.readers import Record
from trainer.data.token_pipeline import TokenPipeline
from trainer.errors import ConfigError

__all__ = ["EncoderPipeline", "first_column"]

_LEAST_LENGTH = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderPipeline(TokenPipeline):
    grouped_by: ClassVar[str] = "text"

    max_length: int = 512
    microbatch_tokens: int = 512  # Attention is dense, so its cost for each token grows with the row.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length < _LEAST_LENGTH:
            raise ConfigError(f"max_length must be at least {_LEAST_LENGTH}, not {self.max_length}.")

    def pieces(self, text: str) -> list[int]:
        """Tokenizes a text without special tokens."""
        return self.loaded_tokenizer.encode(text, add_special_tokens=False)

    def frame(self, first: Sequence[int], second: Sequence[int] | None = None) -> dict[str, np.ndarray]:
        """The token columns of `[CLS] first [SEP]`, or of `[CLS] first [SEP] second [SEP]`."""
        tokenizer = self.loaded_tokenizer
        start, end = tokenizer.hf.cls_token_id, tokenizer.hf.sep_token_id
        if start is None or end is None:
            raise ConfigError(f"{type(self).__name__} needs a BERT-family tokenizer, and {tokenizer.name} is none.")
        ids = np.array([start, *first, end, *([] if second is None else [*second, end])], np.int32)
        positions = np.arange(len(ids), dtype=np.int32)
        types = (positions >= len(first) + 2).astype(np.int32)
        return {"input_ids": ids, "positions": positions, "token_type_ids": types}


def first_column(record: Record, names: Sequence[str]) -> str | None:
    return next((name for name in names if record.has(name)), None)
