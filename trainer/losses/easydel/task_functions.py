"""Each task's loss as a plain function, with the names and argument order of EasyDeL's `loss_utils`.

Further keyword arguments are accepted and unused, because callers pass a model's other inputs along.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from trainer.core.states import State
from trainer.errors import ConfigError
from trainer.losses.base import Columns, column, spread
from trainer.losses.cross_entropy import (
    DEFAULTS,
    LossConfig,
    Weighting,
    check_labels,
    cross_entropy,
    factor_of,
    for_shifted_labels,
    has_predecessor,
)
from trainer.losses.easydel.functions import computed, t5x_segments
from trainer.losses.heads import check_num_labels, classify_sequences, find_spans
from trainer.losses.language import vision_and_text_states
from trainer.losses.load_balancing import RouterLogits, Routing, stack_layers
from trainer.losses.model_loss import LossMetrics

_T5X_COLUMNS = ("decoder_loss_weights", "decoder_segment_ids", "decoder_positions")
_TOKEN_AXES = ("batch_axis", "sequence_axis", "hidden_state_axis")


def fixed_cross_entropy(
    source: jax.Array,
    target: jax.Array,
    attention_mask: jax.Array | None = None,
    config: LossConfig | None = None,
    num_items_in_batch: jax.Array | float | None = None,
    batch: Columns | None = None,
    **kwargs: Any,
) -> LossMetrics:
    """Computes the cross-entropy of logits and the labels at the same positions.

    Args:
        source: Logits `[..., K]`.
        target: Class indices `[...]`.
        attention_mask: Nonzero at the positions that count.
        config: How the loss is smoothed and normalized.
        num_items_in_batch: A divisor to use in place of the config's factor.
        batch: It may hold `decoder_loss_weights` and, if packed, `decoder_segment_ids` and `decoder_positions`.
        **kwargs: Unused.

    Returns:
        The `loss`, `z_loss`, `weight_sum` and `accuracy`.
    """
    config = config or DEFAULTS
    batch = batch or {}
    target = jnp.asarray(target)
    real, sequences = t5x_segments(batch)
    counted = (target != config.ignore_index) & (spread(attention_mask, target.shape) != 0) & real
    weighting = Weighting.of(counted, factor_of(config), weights=batch.get("decoder_loss_weights"), sequences=sequences)
    if num_items_in_batch is not None:
        weighting = dataclasses.replace(weighting, divisors=(), constant=num_items_in_batch)
    return computed(cross_entropy(config, source, target, weighting))


def ForCausalLMLoss(
    logits: jax.Array,
    labels: jax.Array,
    attention_mask: jax.Array | None = None,
    config: LossConfig | None = None,
    paxis: object = None,
    num_items_in_batch: jax.Array | float | None = None,
    batch: Columns | None = None,
    **kwargs: Any,
) -> LossMetrics:
    """Computes the cross-entropy of each position's logits and the next label, within each packed segment.

    Args:
        logits: `[B, T, V]`.
        labels: Token ids `[B, T]`, not shifted.
        attention_mask: `[B, T]`, nonzero at the labels that count.
        config: How the loss is smoothed and normalized.
        paxis: An object whose `batch_axis`, `sequence_axis` and `hidden_state_axis` name the mesh axes to shard over.
        num_items_in_batch: A divisor to use in place of the config's factor.
        batch: It may hold `decoder_loss_weights` and, if packed, `decoder_segment_ids` and `decoder_positions`.
        **kwargs: Unused.

    Returns:
        The `loss`, `z_loss`, `weight_sum` and `accuracy`.

    Example:
        >>> result = trainer.losses.ForCausalLMLoss(np.zeros((1, 3, 2)), np.array([[0, 1, 1]]))
        >>> round(float(result.loss), 3), float(result.weight_sum)
        (0.693, 2.0)
    """
    config = config or DEFAULTS
    batch = batch or {}
    logits, labels = _constrain(logits, paxis, _TOKEN_AXES), _constrain(labels, paxis, _TOKEN_AXES)
    if config.shift_tokens:
        check_labels(logits, labels)
        counted = jnp.ones(labels.shape, bool) if attention_mask is None else attention_mask
        attention_mask = for_shifted_labels(counted, labels, "attention_mask") != 0
        sequences = t5x_segments(batch)[1]
        if sequences is not None and sequences.shape == labels.shape:
            attention_mask &= has_predecessor(labels.shape, sequences)[..., 1:]
        batch = {
            name: for_shifted_labels(batch[name], labels, name) for name in _T5X_COLUMNS if batch.get(name) is not None
        }
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    return fixed_cross_entropy(logits, labels, attention_mask, config, num_items_in_batch, batch)


def ForTokenClassification(
    logits: jax.Array,
    labels: jax.Array,
    config: LossConfig | None = None,
    paxis: object = None,
    batch: Columns | None = None,
    **kwargs: Any,
) -> LossMetrics:
    """Computes the cross-entropy of each token's logits and its own label.

    Args:
        logits: `[B, T, K]`.
        labels: Class indices `[B, T]`.
        config: How the loss is smoothed and normalized.
        paxis: An object whose `batch_axis`, `sequence_axis` and `hidden_state_axis` name the mesh axes to shard over.
        batch: It may hold `decoder_loss_weights` and, if packed, `decoder_segment_ids` and `decoder_positions`.
        **kwargs: `attention_mask` and `num_items_in_batch` are as in `fixed_cross_entropy`. Others are unused.

    Returns:
        The `loss`, `z_loss`, `weight_sum` and `accuracy`.
    """
    logits, labels = _constrain(logits, paxis, _TOKEN_AXES[:2]), _constrain(labels, paxis, _TOKEN_AXES)
    check_num_labels(logits, config or DEFAULTS)
    return fixed_cross_entropy(logits, labels, config=config, batch=batch, **kwargs)


def ForSequenceClassificationLoss(
    logits: jax.Array,
    labels: jax.Array,
    attention_mask: jax.Array | None = None,
    config: LossConfig | None = None,
    paxis: object = None,
    batch: Columns | None = None,
    **kwargs: Any,
) -> LossMetrics:
    """Computes the loss of regression, single-label or multi-label classification, as `SequenceClassification` does.

    Args:
        logits: `[B, K]`.
        labels: Class indices `[B]`, or targets `[B, K]`.
        attention_mask: `[B, ...]`. An example counts if any of its entries is nonzero.
        config: How the loss is smoothed and normalized.
        paxis: An object whose `batch_axis`, `sequence_axis` and `hidden_state_axis` name the mesh axes to shard over.
        batch: It may hold `decoder_loss_weights`, with one weight for each example.
        **kwargs: Unused.

    Returns:
        The `loss` and `weight_sum`, and for single labels also `z_loss` and `accuracy`.
    """
    logits, labels = _constrain(logits, paxis, _TOKEN_AXES[:1]), _constrain(labels, paxis, _TOKEN_AXES[:1])
    mask = _example_weights(batch)
    if attention_mask is not None:
        is_real = (jnp.asarray(attention_mask) != 0).reshape(len(attention_mask), -1).any(-1)
        mask = is_real if mask is None else is_real * mask
    return _per_example(classify_sequences(logits, labels, mask, config or DEFAULTS))


def ForQuestionAnsweringLoss(
    start_logits: jax.Array,
    end_logits: jax.Array,
    start_positions: jax.Array,
    end_positions: jax.Array,
    config: LossConfig | None = None,
    paxis: object = None,
    batch: Columns | None = None,
    **kwargs: Any,
) -> LossMetrics:
    """Computes the mean of the cross-entropies of an answer's start and end.

    Args:
        start_logits: `[B, T]`.
        end_logits: `[B, T]`.
        start_positions: `[B]`. A position past the sequence does not count.
        end_positions: `[B]`, likewise.
        config: How the loss is smoothed and normalized.
        paxis: An object whose `batch_axis`, `sequence_axis` and `hidden_state_axis` name the mesh axes to shard over.
        batch: It may hold `decoder_loss_weights`, with one weight for each example.
        **kwargs: Unused.

    Returns:
        The `loss`, `z_loss`, `weight_sum` and `accuracy`.
    """
    start_logits, end_logits = (_constrain(logits, paxis, _TOKEN_AXES) for logits in (start_logits, end_logits))
    mask = _example_weights(batch)
    return _per_example(find_spans(start_logits, end_logits, start_positions, end_positions, config or DEFAULTS, mask))


class VisionLossMetrics(struct.PyTreeNode):
    """What `vision_causal_lm_loss` returns. Each part is a mean of the examples' means.

    Attributes:
        loss: Half the sum of `vision_loss`, `text_loss` and any auxiliary loss.
        vision_loss: The cross-entropy of the image tokens.
        text_loss: The cross-entropy of the text tokens.
        vision_accuracy: The share of image tokens that are predicted correctly.
        text_accuracy: The share of text tokens that are predicted correctly.
    """

    loss: jax.Array
    vision_loss: jax.Array
    text_loss: jax.Array
    vision_accuracy: jax.Array
    text_accuracy: jax.Array


def vision_causal_lm_loss(
    logits: jax.Array, batch: Columns, aux_loss: jax.Array | float | None = None
) -> VisionLossMetrics:
    """Computes the next-token loss of a sequence that mixes text and image tokens, as `VisionCausalLM` does.

    Args:
        logits: `[B, T, V]`.
        batch: The labels `[B, T]` are its `labels`, or else its `input_ids`. Its `label_vision_mask` marks the image
            labels, before or after they are shifted by one. It may have an `attention_mask`.
        aux_loss: A number to add to the two parts.

    Returns:
        `0.5 * (vision_loss + text_loss + aux_loss)` and its parts.
    """
    labels = column(batch, "input_ids" if batch.get("labels") is None else "labels")
    padding = {"attention_mask": batch["attention_mask"]} if "attention_mask" in batch else {}
    states = vision_and_text_states(logits, labels, column(batch, "label_vision_mask"), padding)
    values = {name: state.compute() for name, state in states.items()}
    total = values["vision_loss"] + values["text_loss"] + (0 if aux_loss is None else aux_loss)
    return VisionLossMetrics(loss=0.5 * total, **values)


def auxiliary_load_balancing_loss_func(
    gate_logits: RouterLogits | None, num_experts: int, top_k: int, attention_mask: jax.Array | None = None
) -> jax.Array:
    """Computes the loss of `LoadBalancing` over the tokens of all layers.

    Args:
        gate_logits: A tuple with an array `[B * T, E]` for each layer, or one stacked array. `None` gives a loss of 0.
        num_experts: The number of experts, E.
        top_k: The number of experts that each token is sent to.
        attention_mask: `[B, T]`, nonzero at the tokens that count.

    Returns:
        A scalar, which is `top_k` when the routing is even.
    """
    if gate_logits is None:
        return jnp.zeros((), jnp.float32)
    logits = stack_layers(gate_logits)
    if logits.shape[-1] != num_experts:
        raise ConfigError(f"num_experts is {num_experts}, but the gate logits have {logits.shape[-1]} columns.")
    return Routing.of(logits, top_k, attention_mask).compute()


def _example_weights(batch: Columns | None) -> jax.Array | None:
    return None if batch is None else batch.get("decoder_loss_weights")


def _per_example(states: Mapping[str, State]) -> LossMetrics:
    """Drops the axis of length 1 that an unreduced loss has if each example has one label."""
    return jax.tree.map(lambda values: values[..., 0] if values.shape[1:] == (1,) else values, computed(states))


def _constrain(values: jax.Array, paxis: object, names: tuple[str, ...]) -> jax.Array:
    """Shards the leading axes of `values` over the mesh axes that `paxis` has under these names."""
    values = jnp.asarray(values)
    if paxis is None:
        return values
    spec = jax.sharding.PartitionSpec(*(getattr(paxis, name) for name in names[: values.ndim]))
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        return jax.sharding.reshard(values, spec)
    try:
        return jax.lax.with_sharding_constraint(values, spec)
    except RuntimeError:  # No public call tells whether a `with mesh:` block is open.
        if mesh.empty:
            return values
        raise
