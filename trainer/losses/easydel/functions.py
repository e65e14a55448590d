"""Cross-entropies as plain functions, with the names and argument order of EasyDeL's `loss_utils`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from trainer.core.states import Average
from trainer.errors import ConfigError
from trainer.losses.containers import REDUCTIONS, LossConfig, check_smoothing
from trainer.losses.cross_entropy import binary_cross_entropy, cross_entropy_of_logits, score_labels
from trainer.losses.inputs import column, zero_unless
from trainer.losses.normalization import Factor, Weighting, number_sequences, parse_factor
from trainer.tokens.scores import IGNORE_INDEX, TokenScores

__all__ = [
    "compute_weighted_cross_entropy",
    "compute_weighted_cross_entropy_and_accuracy",
    "cross_entropy_loss_and_accuracy",
    "dynamic_cross_entropy_loss",
    "get_loss_normalizing_factor_and_weights",
    "onehot",
    "sigmoid_cross_entropy_with_logits",
]


def onehot(labels: Any, num_classes: int, on_value: float = 1.0, off_value: float = 0.0) -> jax.Array:
    """Float32, with one more axis. A label that is no class is `off_value` throughout."""
    return jnp.where(jnp.asarray(labels)[..., None] == jnp.arange(num_classes), on_value, off_value).astype(jnp.float32)


def sigmoid_cross_entropy_with_logits(
    logits: Any, labels: Any, weights: Any = None, label_smoothing: float = 0.0, axis: Any = None
) -> jax.Array:
    """Binary cross-entropy against `labels·(1-ε) + ε/2`, times `weights`, averaged over `axis` (all if `None`)."""
    check_smoothing(label_smoothing)
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if logits.shape != labels.shape:
        raise ConfigError(f"logits of shape {logits.shape} need labels of that shape, not {labels.shape}.")
    weighting = Weighting.of(labels != IGNORE_INDEX, None, weights=weights)
    logits, labels = (zero_unless(weighting.counted, values) for values in (logits, labels))
    return (binary_cross_entropy(logits, labels, label_smoothing) * weighting.weights).mean(axis)


def dynamic_cross_entropy_loss(
    logits: Any,
    targets: Any,
    weight: Any = None,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> tuple[jax.Array, jax.Array]:
    """PyTorch's cross-entropy, with `weight` for each position, and the sum of the weights."""
    if reduction not in REDUCTIONS:
        raise ConfigError(f"unknown reduction {reduction!r}. Choose from {', '.join(REDUCTIONS)}.")
    config = LossConfig(reduction=reduction, label_smoothing=label_smoothing)
    weighting = Weighting.from_config(jnp.asarray(targets) != ignore_index, config, weights=weight)
    result = cross_entropy_of_logits(logits, targets, weighting, config).compute()
    return result.loss, result.weight_sum


def compute_weighted_cross_entropy(
    logits: Any,
    targets: Any,
    weights: Any = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    loss_normalizing_factor: Any = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """T5X's cross-entropy with the z term, the z term alone (both divided by the factor), and the sum of weights."""
    return compute_weighted_cross_entropy_and_accuracy(
        logits, targets, weights, label_smoothing, z_loss, loss_normalizing_factor
    )[:3]


def compute_weighted_cross_entropy_and_accuracy(
    logits: Any,
    targets: Any,
    weights: Any = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    loss_normalizing_factor: Any = None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """What `compute_weighted_cross_entropy` gives, then the weighted accuracy."""
    config = LossConfig(label_smoothing=label_smoothing, z_loss=z_loss)
    weighting = Weighting.of(jnp.asarray(targets) != IGNORE_INDEX, loss_normalizing_factor, weights=weights)
    result = cross_entropy_of_logits(logits, targets, weighting, config).compute()
    return result.loss, result.z_loss, result.weight_sum, result.accuracy


def cross_entropy_loss_and_accuracy(source: Any, target: Any, valid: Any = None) -> tuple[jax.Array, jax.Array]:
    """Each row's mean over its valid positions, then the mean over all rows. An empty row adds 0."""
    counted = jnp.asarray(target) != IGNORE_INDEX
    counted &= True if valid is None else jnp.asarray(valid) != 0
    scores = score_labels(source, target, counted)
    loss, accuracy = mean_over_examples(scores, target, counted, None, counted.any(-1).size)
    return loss.compute(), accuracy.compute()


def mean_over_examples(
    scores: TokenScores, labels: Any, counted: jax.Array, sequences: Any, num_examples: Any
) -> tuple[Average, Average]:
    """Loss and accuracy as means of each example's mean. An example with nothing counted adds 0."""
    weighting = Weighting.of(counted, Factor.AVERAGE_PER_SEQUENCE, sequences=sequences)
    count = jnp.asarray(num_examples, jnp.float32)
    loss, correct = weighting.reduce(-scores.log_prob), weighting.reduce(scores.argmax == labels)
    return Average(loss.total, count), Average(correct.total, count)


def get_loss_normalizing_factor_and_weights(
    loss_normalizing_factor: Any, batch: Mapping[str, Any]
) -> tuple[Any, jax.Array]:
    """The divisor and the weights to give to `compute_weighted_cross_entropy`, from a batch in T5X's layout.

    The weights are `decoder_loss_weights`, by default `decoder_target_tokens > 0`. A packed batch also has
    `decoder_segment_ids` and `decoder_positions`.
    """
    factor, weights = parse_factor(loss_normalizing_factor), batch.get("decoder_loss_weights")
    if weights is None or factor is Factor.NO_WEIGHT_NUM_REAL_TARGET_TOKENS:
        weights = column(batch, "decoder_target_tokens") > 0
    real, sequences = t5x_segments(batch)
    weighting = Weighting.of((jnp.asarray(weights) != 0) & real, factor, weights=weights, sequences=sequences)
    return weighting.divisors[0] if isinstance(factor, Factor) else factor, weighting.shares


def t5x_segments(batch: Mapping[str, Any]) -> tuple[Any, jax.Array | None]:
    """Which positions of a batch in T5X's layout are in a segment and, if it is packed, their sequences' numbers."""
    if batch.get("decoder_segment_ids") is None:
        return True, None
    segment_ids = column(batch, "decoder_segment_ids")
    return segment_ids != 0, number_sequences(segment_ids, batch.get("decoder_positions"))
