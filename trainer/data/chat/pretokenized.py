"""Reads rows that are already token ids."""

import reprlib

import numpy as np

from trainer.data.chat.columns import TEXT_COLUMNS
from trainer.data.chat.messages import parse_json
from trainer.data.chat.splitting import Split
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.readers import Record
from trainer.errors import DataError
from trainer.tokens.scores import IGNORE_INDEX

_TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def is_pretokenized(record: Record, *id_columns: str) -> bool:
    """Whether the row has one of these columns, and no answer as text, which would take precedence."""
    answers = (name for name in TEXT_COLUMNS if name not in ("prompt", "instruction"))
    return any(name in record.values for name in id_columns) and not any(map(record.has, answers))


def read_sequence(record: Record, tokenizer: Tokenizer) -> tuple[list[int], list[bool]]:
    """Returns the row's `input_ids` without their padding, and which of them are targets."""
    ids = integers(record, "input_ids")
    is_target = np.ones(len(ids), bool)
    for name in filter(record.has, _TARGET_MASKS):
        is_target &= _aligned(record, name, ids) != 0
    attended = _attended(record, "attention_mask", ids)
    if record.has("labels"):
        labels = _aligned(record, "labels", ids)
        is_target &= labels != IGNORE_INDEX
        if len(differing := np.flatnonzero(is_target & attended & (labels != ids))):
            raise DataError(
                f"column 'labels' differs from 'input_ids' at position {differing[0]}. Each label should be its own "
                f"token's id, not shifted, or {IGNORE_INDEX}."
            )
    return _known(ids[attended], "input_ids", tokenizer), is_target[attended].tolist()


def read_prompt_and_answer(record: Record, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Splits the row's `input_ids` before the first target. If they are targets from the start, all are the prompt."""
    ids, is_target = read_sequence(record, tokenizer)
    start = is_target.index(True) if any(is_target) and not any(is_target[:2]) else len(ids)
    return ids[:start], ids[start:]


def read_pair_ids(record: Record, tokenizer: Tokenizer) -> Split:
    """Reads a pair from `prompt_ids`, `chosen_ids` and `rejected_ids`, or from the same names with `_input_ids`."""
    suffix, parts = "_ids" if record.has("chosen_ids") else "_input_ids", []
    for part in ("prompt", "chosen", "rejected"):
        ids = integers(record, part + suffix)
        parts.append(_known(ids[_attended(record, f"{part}_attention_mask", ids)], part + suffix, tokenizer))
    prompt, *sides = parts
    if all(len(side) > len(prompt) and side[: len(prompt)] == prompt for side in sides):  # They repeat the prompt.
        sides = [side[len(prompt) :] for side in sides]
    return Split(prompt=prompt, completions=tuple(sides), unmatched=[])


def integers(record: Record, name: str) -> np.ndarray:
    value = parse_json(record.get(name), f"column {name!r}")
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple) or not all(map(_is_whole, items)):
        raise DataError(f"column {name!r} should be a list of 32-bit integers, but is {reprlib.repr(value)}.")
    return np.array(items, np.int32)


def _is_whole(item: object) -> bool:
    return bool(isinstance(item, int | float | np.integer) and -(2**31) <= item < 2**31 and item == int(item))


def _aligned(record: Record, name: str, ids: np.ndarray) -> np.ndarray:
    if len(column := integers(record, name)) != len(ids):
        raise DataError(f"column {name!r} has {len(column)} entries for {len(ids)} ids.")
    return column


def _attended(record: Record, name: str, ids: np.ndarray) -> np.ndarray:
    return _aligned(record, name, ids) != 0 if record.has(name) else np.ones(len(ids), bool)


def _known(ids: np.ndarray, name: str, tokenizer: Tokenizer) -> list[int]:
    if len(unknown := ids[(ids < 0) | (ids >= tokenizer.vocab_size)]):
        raise DataError(
            f"column {name!r} has the id {unknown[0]}, but {tokenizer.name} has {tokenizer.vocab_size} tokens. "
            "Set the pipeline's tokenizer to the one that made the ids."
        )
    return ids.tolist()
