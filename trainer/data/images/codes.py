"""Records whose images the user's own tokenizer has already turned into ids."""

import numpy as np

from trainer.data.chat.pretokenized import integers
from trainer.data.example import Example, Tally
from trainer.data.readers import Record
from trainer.errors import DataError
from trainer.system import files
from trainer.tokens.layout import sequence_layout
from trainer.tokens.scores import IGNORE_INDEX

__all__ = ["pretokenized_example", "vision_layout"]


def vision_layout(ids: np.ndarray, labels: np.ndarray, is_image: np.ndarray) -> dict[str, np.ndarray]:
    """The causal layout of one sequence, with `label_vision_mask` aligned with its labels."""
    columns = sequence_layout(ids.tolist())
    columns["labels"][1:] = labels[1:]
    return columns | {"label_vision_mask": is_image.astype(bool)}


def pretokenized_example(record: Record, tally: Tally, *, max_length: int, vocab_size: int | None) -> Example | None:
    """The row without its padding, or None if it is dropped."""
    ids = integers(record, "input_ids")
    labels = integers(record, "labels") if record.has("labels") else ids
    attended = integers(record, "attention_mask") if record.has("attention_mask") else np.ones_like(ids)
    is_image = integers(record, "label_vision_mask")
    if len(is_image) == len(ids) - 1:
        is_image = np.pad(is_image, (1, 0))
    for name, column in (("labels", labels), ("attention_mask", attended), ("label_vision_mask", is_image)):
        if len(column) != len(ids):
            raise DataError(f"column {name!r} has {len(column)} entries, but 'input_ids' has {len(ids)}.")
    ids, labels, is_image = (column[attended != 0] for column in (ids, labels, is_image != 0))
    _check_range("input_ids", ids, vocab_size)
    _check_range("labels", labels[labels != IGNORE_INDEX], vocab_size)

    if is_image[max_length:].any():
        tally.count(f"dropped: max_length={max_length} would cut into an image")
        return None
    tokens = vision_layout(ids[:max_length], labels[:max_length], is_image[:max_length])
    if (tokens["labels"] == IGNORE_INDEX).all():
        tally.count("dropped: no token to predict")
        return None
    if len(ids) > max_length:
        tally.count(f"lost the end of their text to fit max_length={max_length}")
    return Example(tokens=tokens, group=files.digest(ids[is_image].tolist()) if is_image.any() else "")


def _check_range(name: str, ids: np.ndarray, vocab_size: int | None) -> None:
    if (ids < 0).any():
        raise DataError(f"column {name!r} has the negative id {ids.min()}.")
    if vocab_size is not None and (ids >= vocab_size).any():
        raise DataError(
            f"column {name!r} has the id {ids.max()}, but the model's vocabulary has {vocab_size} tokens. "
            "Set model.vocab_size to the number of text and image tokens."
        )
