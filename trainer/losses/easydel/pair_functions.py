"""Functions for preference pairs in the padded layout: all chosen rows, and then all rejected ones."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.states import divide
from trainer.errors import ConfigError
from trainer.losses.base import check_choice
from trainer.losses.cross_entropy import has_predecessor, score_labels, score_next_tokens
from trainer.tokens.scores import IGNORE_INDEX

Array = np.ndarray | jax.Array

_TRUNCATION_MODES = ("keep_end", "keep_start")


def get_batch_log_probs(
    logits: jax.Array,
    labels: jax.Array,
    average_log_prob: bool = False,
    label_pad_token_id: int = IGNORE_INDEX,
    is_encoder_decoder: bool = False,
) -> jax.Array:
    """Computes the log-probability of each row's labels.

    Args:
        logits: `[B, T, V]`.
        labels: Token ids `[B, T]`.
        average_log_prob: Whether to take the mean over a row's labels instead of the sum.
        label_pad_token_id: The label of positions that don't count.
        is_encoder_decoder: Whether the logits line up with the labels. Otherwise each position predicts the next label.

    Returns:
        An array `[B]`.
    """
    counted = jnp.asarray(labels) != label_pad_token_id
    if is_encoder_decoder:
        log_probs = score_labels(logits, labels, counted).log_prob
    else:
        counted &= has_predecessor(counted.shape)
        log_probs = score_next_tokens(logits, labels, counted).log_prob
    return divide(log_probs.sum(-1), counted.sum(-1)) if average_log_prob else log_probs.sum(-1)


def concatenated_inputs(
    batch: Mapping[str, Any],
    is_encoder_decoder: bool = False,
    label_pad_token_id: int = IGNORE_INDEX,
    padding_value: int = 0,
    truncation_mode: str = "keep_end",
    fixed_max_length: int | None = None,
) -> dict[str, Any]:
    """Pads the chosen and the rejected rows to one length, and stacks them with the chosen ones first.

    Args:
        batch: `chosen_input_ids` and `rejected_input_ids`, `[B, T]` each, and optionally each side's `attention_mask`
            and `labels`.
        is_encoder_decoder: Whether only the labels are the sides' own. The inputs are then `prompt_input_ids` and
            `prompt_attention_mask`, repeated.
        label_pad_token_id: What the labels are padded with.
        padding_value: What the input ids are padded with.
        truncation_mode: `"keep_end"` or `"keep_start"`: which real tokens a row keeps if it is too long.
        fixed_max_length: The length of the result. By default that of the longer side.

    Returns:
        `concatenated_input_ids`, `concatenated_attention_mask` and `concatenated_labels`, `[2 * B, T]` each, as far as
        the batch has them. NumPy arrays stay NumPy arrays, so a data pipeline can call this too.
    """
    check_choice("truncation_mode", truncation_mode, _TRUNCATION_MODES)
    if fixed_max_length is not None and fixed_max_length < 1:
        raise ConfigError(f"fixed_max_length must be 1 or more, not {fixed_max_length}.")
    xp: ModuleType = jnp if any(isinstance(values, jax.Array) for values in batch.values()) else np

    def read(name: str) -> Array:
        if name not in batch:
            raise ConfigError(f"the batch has no {name!r}. It has {', '.join(batch) or 'nothing'}.")
        return xp.asarray(batch[name])

    fills = {"input_ids": padding_value, "attention_mask": 0, "labels": label_pad_token_id}
    if is_encoder_decoder:
        names = ["labels"]
    else:
        optional = ("attention_mask", "labels")
        names = ["input_ids", *(name for name in optional if f"chosen_{name}" in batch or f"rejected_{name}" in batch)]
    main = names[0]
    chosen = {name: read(f"chosen_{name}") for name in names}
    rejected = {name: read(f"rejected_{name}") for name in names}
    if len(chosen[main]) != len(rejected[main]):
        raise ConfigError(f"there are {len(chosen[main])} chosen rows and {len(rejected[main])} rejected ones.")
    length = fixed_max_length or max(chosen[main].shape[-1], rejected[main].shape[-1])

    parts: dict[str, list[Array]] = {name: [] for name in names}
    for side, columns in (("chosen", chosen), ("rejected", rejected)):
        shapes = {name: values.shape for name, values in columns.items()}
        if len(set(shapes.values())) > 1:
            raise ConfigError(f"the {side}_* columns differ in shape: {shapes}.")
        real = columns["attention_mask"] != 0 if "attention_mask" in columns else columns[main] != fills[main]
        places = _first_kept(real, length, truncation_mode, xp)[..., None] + xp.arange(length)
        for name, values in columns.items():
            padded = xp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, length)], constant_values=fills[name])
            parts[name].append(xp.take_along_axis(padded, places, axis=-1))
    if is_encoder_decoder:
        for name in ("input_ids", "attention_mask"):
            parts[name] = [read(f"prompt_{name}")] * 2
    return {f"concatenated_{name}": xp.concatenate(both) for name, both in parts.items()}


def _first_kept(real: Array, length: int, truncation_mode: str, xp: ModuleType) -> Array:
    """Where each row's window of `length` starts. Padding, on either side, is cut before any real token is."""
    width = real.shape[-1]
    if width <= length:
        return xp.zeros(real.shape[:-1], "int32")
    first, end = real.argmax(-1), width - real[..., ::-1].argmax(-1)
    return first if truncation_mode == "keep_start" else xp.maximum(first, end - length)
