"""Each task's loss as a plain function, with the names and argument order of EasyDeL's `loss_utils`.

Further keyword arguments are accepted and unused, because callers pass a model's other inputs along.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from trainer.losses.containers import LossConfig, LossMetrics
from trainer.losses.cross_entropy import check_labels, cross_entropy_of_logits, for_shifted_labels, has_predecessor
from trainer.losses.easydel.functions import t5x_segments
from trainer.losses.heads import check_num_labels, classify_sequences, find_spans
from trainer.losses.inputs import spread
from trainer.losses.normalization import Weighting

__all__ = [
    "ForCausalLMLoss",
    "ForQuestionAnsweringLoss",
    "ForSequenceClassificationLoss",
    "ForTokenClassification",
    "fixed_cross_entropy",
]

Batch = Mapping[str, Any] | None

_T5X_COLUMNS = ("decoder_loss_weights", "decoder_segment_ids", "decoder_positions")
_TOKEN_AXES = ("batch_axis", "sequence_axis", "hidden_state_axis")


def fixed_cross_entropy(
    source: Any,
    target: Any,
    attention_mask: Any = None,
    config: LossConfig | None = None,
    num_items_in_batch: Any = None,
    batch: Batch = None,
    **kwargs: Any,
) -> LossMetrics:
    """Cross-entropy of logits and the labels at the same positions.

    `num_items_in_batch` replaces the divisor. `batch` may hold `decoder_loss_weights` and, if packed,
    `decoder_segment_ids` and `decoder_positions`.
    """
    config, batch, target = config or LossConfig(), batch or {}, jnp.asarray(target)
    real, sequences = t5x_segments(batch)
    counted = (target != config.ignore_index) & (spread(attention_mask, target.shape) != 0) & real
    weighting = Weighting.from_config(
        counted, config, num_items=num_items_in_batch, weights=batch.get("decoder_loss_weights"), sequences=sequences
    )
    return cross_entropy_of_logits(source, target, weighting, config).compute()


def ForCausalLMLoss(
    logits: Any,
    labels: Any,
    attention_mask: Any = None,
    config: LossConfig | None = None,
    paxis: Any = None,
    num_items_in_batch: Any = None,
    batch: Batch = None,
    **kwargs: Any,
) -> LossMetrics:
    """`fixed_cross_entropy` of each position's logits and the next label. No target crosses a join of segments."""
    config, batch = config or LossConfig(), batch or {}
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
    logits: Any, labels: Any, config: LossConfig | None = None, paxis: Any = None, batch: Batch = None, **kwargs: Any
) -> LossMetrics:
    """`fixed_cross_entropy` with no shift. It takes `attention_mask` and `num_items_in_batch` as keywords."""
    logits, labels = _constrain(logits, paxis, _TOKEN_AXES[:2]), _constrain(labels, paxis, _TOKEN_AXES)
    check_num_labels(logits, config or LossConfig())
    return fixed_cross_entropy(logits, labels, config=config, batch=batch, **kwargs)


def ForSequenceClassificationLoss(
    logits: Any,
    labels: Any,
    attention_mask: Any = None,
    config: LossConfig | None = None,
    paxis: Any = None,
    batch: Batch = None,
    **kwargs: Any,
) -> LossMetrics:
    """Regression, single-label or multi-label. An example counts if any of its `attention_mask` is set."""
    logits, labels = _constrain(logits, paxis, _TOKEN_AXES[:1]), _constrain(labels, paxis, _TOKEN_AXES[:1])
    mask = _example_weights(batch)
    if attention_mask is not None:
        is_real = (jnp.asarray(attention_mask) != 0).reshape(len(attention_mask), -1).any(-1)
        mask = is_real if mask is None else is_real * mask
    return _per_example(classify_sequences(logits, labels, mask, config or LossConfig()).compute())


def ForQuestionAnsweringLoss(
    start_logits: Any,
    end_logits: Any,
    start_positions: Any,
    end_positions: Any,
    config: LossConfig | None = None,
    paxis: Any = None,
    batch: Batch = None,
    **kwargs: Any,
) -> LossMetrics:
    """The mean of the start's and the end's loss. A position past the sequence does not count."""
    start_logits, end_logits = (_constrain(logits, paxis, _TOKEN_AXES) for logits in (start_logits, end_logits))
    config, mask = config or LossConfig(), _example_weights(batch)
    return _per_example(find_spans(start_logits, end_logits, start_positions, end_positions, config, mask).compute())


def _example_weights(batch: Batch) -> Any:
    return None if batch is None else batch.get("decoder_loss_weights")


def _per_example(result: LossMetrics) -> LossMetrics:
    """Drops the axis of length 1 that an unreduced loss has if each example has one label."""
    return jax.tree.map(lambda values: values[..., 0] if values.shape[1:] == (1,) else values, result)


def _constrain(values: Any, paxis: Any, names: tuple[str, ...]) -> jax.Array:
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
