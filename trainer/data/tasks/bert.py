"""What the pipelines for BERT-family models share: the special tokens around their texts, and a set of labels."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

import numpy as np

from trainer.core.from_root import from_root
from trainer.core.marks import Location
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.labels import LabelSet, choose_labels
from trainer.data.readers import Record
from trainer.data.token_pipeline import TokenPipeline
from trainer.errors import ConfigError
from trainer.hf import hub
from trainer.tokens.spec import TokenSpec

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelledPipeline(TokenPipeline):
    """A pipeline whose model has one logit for each label.

    Attributes:
        labels: The names in order, or a file with them: a JSON list, or one on each line. By default those of the
            checkpoint's head if they cover the training data, and otherwise those in the training data.
        checkpoint: The model whose head that is.
    """

    grouped_by: ClassVar[str] = "text"

    max_length: int = 512
    microbatch_tokens: int = ROW_TOKENS
    labels: str | Sequence[str] | None = None
    checkpoint: Location[str | None] = from_root("model.pretrained", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_length(self.max_length)

    @functools.cached_property
    def framing(self) -> Framing:
        """The part that tokenizes texts and adds the special tokens around them."""
        return Framing(self.loaded_tokenizer)

    @functools.cached_property
    def label_names(self) -> tuple[str, ...]:
        """The names of the labels, in the order of the model's logits."""
        return tuple(self.learned.labels or ())

    @functools.cached_property
    def label_set(self) -> LabelSet:
        """Finds the number of a label."""
        return LabelSet(self.label_names)

    def token_spec(self) -> TokenSpec:
        return dataclasses.replace(super().token_spec(), label_names=self.label_names)

    def head_labels(self, task: str) -> tuple[str, ...] | None:
        """Returns the labels of the checkpoint's head, if it has a head for this task."""
        if self.checkpoint is None:
            return None
        return hub.head_labels(hub.read_json(hub.model_folder(self.checkpoint) / "config.json"), task)

    def with_labels(self, in_data: Iterable[str], task: str, class_names: Sequence[str] = ()) -> Self:
        """Returns this pipeline with `labels` as a list. `in_data` is read only if they were not given.

        Where the file has `class_names` for its numbers, `in_data` holds those names.
        """
        in_head = self.head_labels(task) if self.labels is None else None
        return dataclasses.replace(self, labels=choose_labels(self.labels, in_data, class_names, in_head or ()))
