"""Cross-entropies as plain functions, with the names and argument order of EasyDeL's `loss_utils`."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from trainer.core.states import State
from trainer.errors import ConfigError
from trainer.losses.base import Columns, check_choice, column, zero_unless
from trainer.losses.cross_entropy import (
    REDUCTIONS,
    Divisor,
    Factor,
    LossConfig,
    Weighting,
    binary_cross_entropy,
    check_smoothing,
    cross_entropy,
    factor_named,
    factor_of,
    mean_over_examples,
    number_sequences,
    parse_factor,
    score_labels,
)
from trainer.losses.model_loss import LossMetrics
from trainer.tokens.scores import IGNORE_INDEX


def onehot(labels: jax.Array, num_classes: int, on_value: float = 1.0, off_value: float = 0.0) -> jax.Array:
    """Turns class indices into one-hot vectors.

    Args:
        labels: Class indices `[...]`. One that is out of range gives `off_value` throughout.
        num_classes: The number of classes, K.
        on_value: The value at the label's index.
        off_value: The value elsewhere.

    Returns:
        A float32 array `[..., K]`.
    """
    return jnp.where(jnp.asarray(labels)[..., None] == jnp.arange(num_classes), on_value, off_value).astype(jnp.float32)


def sigmoid_cross_entropy_with_logits(
    logits: jax.Array,
    labels: jax.Array,
    weights: jax.Array | None = None,
    label_smoothing: float = 0.0,
    axis: int | tuple[int, ...] | None = None,
) -> jax.Array:
    """Computes the mean binary cross-entropy.

    Args:
        logits: An array of any shape.
        labels: Probabilities in the shape of `logits`. A label of -100 adds 0 to the mean.
        weights: Factors of the losses, which broadcast to `labels`.
        label_smoothing: With ε, the labels become `labels * (1 - ε) + ε / 2`.
        axis: The axes to average over. By default all.

    Returns:
        The mean over `axis`.
    """
    check_smoothing(label_smoothing)
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if logits.shape != labels.shape:
        raise ConfigError(f"logits of shape {logits.shape} need labels of that shape, not {labels.shape}.")
    weighting = Weighting.of(labels != IGNORE_INDEX, None, weights=weights)
    logits, labels = (zero_unless(weighting.counted, values) for values in (logits, labels))
    return (binary_cross_entropy(logits, labels, label_smoothing) * weighting.weights).mean(axis)


def dynamic_cross_entropy_loss(
    logits: jax.Array,
    targets: jax.Array,
    weight: jax.Array | None = None,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> tuple[jax.Array, jax.Array]:
    """Computes the cross-entropy as PyTorch does, but with a weight for each position.

    Args:
        logits: `[..., K]`.
        targets: Class indices `[...]`.
        weight: A weight for each position, which broadcasts to `targets`.
        ignore_index: The target of positions that don't count.
        reduction: `"mean"`, `"sum"`, or `"none"` for a loss in the shape of `targets`.
        label_smoothing: The probability that is spread evenly over all classes.

    Returns:
        The loss and the sum of the weights.
    """
    check_choice("reduction", reduction, REDUCTIONS)
    config = LossConfig(reduction=reduction, label_smoothing=label_smoothing)
    weighting = Weighting.of(jnp.asarray(targets) != ignore_index, factor_of(config), weights=weight)
    result = computed(cross_entropy(config, logits, targets, weighting))
    return result.loss, result.weight_sum


def compute_weighted_cross_entropy(
    logits: jax.Array,
    targets: jax.Array,
    weights: jax.Array | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    loss_normalizing_factor: Divisor | str = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Computes the cross-entropy as T5X does.

    Args:
        logits: `[..., K]`.
        targets: Class indices `[...]`. A target of -100 does not count.
        weights: A weight for each position, which broadcasts to `targets`.
        label_smoothing: The probability that is moved from the label to the other classes.
        z_loss: The factor of the squared `logsumexp` of the logits, which is added at each position.
        loss_normalizing_factor: As in `LossConfig`. With `None` the loss is a sum.

    Returns:
        The loss with its z term, the z term alone, and the sum of the weights. The first two are divided by the factor.
    """
    return compute_weighted_cross_entropy_and_accuracy(
        logits, targets, weights, label_smoothing, z_loss, loss_normalizing_factor
    )[:3]


def compute_weighted_cross_entropy_and_accuracy(
    logits: jax.Array,
    targets: jax.Array,
    weights: jax.Array | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    loss_normalizing_factor: Divisor | str = None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Computes the cross-entropy as T5X does, and the accuracy.

    Args:
        logits: `[..., K]`.
        targets: Class indices `[...]`. A target of -100 does not count.
        weights: A weight for each position, which broadcasts to `targets`.
        label_smoothing: The probability that is moved from the label to the other classes.
        z_loss: The factor of the squared `logsumexp` of the logits, which is added at each position.
        loss_normalizing_factor: As in `LossConfig`. With `None` the loss is a sum.

    Returns:
        The three results of `compute_weighted_cross_entropy`, and then the weighted accuracy.
    """
    config = LossConfig(label_smoothing=label_smoothing, z_loss=z_loss)
    weighting = Weighting.of(jnp.asarray(targets) != IGNORE_INDEX, loss_normalizing_factor, weights=weights)
    result = computed(cross_entropy(config, logits, targets, weighting))
    return result.loss, result.z_loss, result.weight_sum, result.accuracy


def cross_entropy_loss_and_accuracy(
    source: jax.Array, target: jax.Array, valid: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Averages over each row's valid positions, and then over all rows. A row with none adds 0.

    Args:
        source: Logits `[B, T, K]`.
        target: Class indices `[B, T]`. A target of -100 does not count.
        valid: `[B, T]`, nonzero at the positions that count.

    Returns:
        The cross-entropy and the accuracy.
    """
    counted = jnp.asarray(target) != IGNORE_INDEX
    if valid is not None:
        counted &= jnp.asarray(valid) != 0
    scores = score_labels(source, target, counted)
    loss, accuracy = mean_over_examples(scores, target, counted, None, counted.any(-1).size)
    return loss.compute(), accuracy.compute()


def convert_special_loss_normalizing_factor_to_enum(x: str | Factor) -> Factor:
    """Looks up a normalizing factor by its name.

    Args:
        x: The name in any letter case, or the member itself.

    Returns:
        The member of `SpecialLossNormalizingFactor`.
    """
    return x if isinstance(x, Factor) else factor_named(str(x))


def get_loss_normalizing_factor_and_weights(
    loss_normalizing_factor: Divisor | str, batch: Columns
) -> tuple[Divisor, jax.Array]:
    """Computes the divisor and the weights for `compute_weighted_cross_entropy` from a batch in T5X's layout.

    Args:
        loss_normalizing_factor: As in `LossConfig`.
        batch: Arrays `[B, T]`. The weights are `decoder_loss_weights`, by default `decoder_target_tokens > 0`. A packed
            batch also has `decoder_segment_ids` and `decoder_positions`.

    Returns:
        The divisor, and the weights `[B, T]`.
    """
    factor = parse_factor(loss_normalizing_factor)
    weights = batch.get("decoder_loss_weights")
    if weights is None or factor is Factor.NO_WEIGHT_NUM_REAL_TARGET_TOKENS:
        weights = column(batch, "decoder_target_tokens") > 0
    real, sequences = t5x_segments(batch)
    weighting = Weighting.of((jnp.asarray(weights) != 0) & real, factor, weights=weights, sequences=sequences)
    return weighting.divisors[0] if isinstance(factor, Factor) else factor, weighting.shares


def computed(states: Mapping[str, State]) -> LossMetrics:
    """The values of a loss's states. A class merges such states over microbatches; a function computes them at once."""
    return LossMetrics(**{name: state.compute() for name, state in states.items()})


def t5x_segments(batch: Columns) -> tuple[jax.Array | bool, jax.Array | None]:
    """Which positions of a batch in T5X's layout are in a segment and, if it is packed, their sequences' numbers."""
    if batch.get("decoder_segment_ids") is None:
        return True, None
    segment_ids = column(batch, "decoder_segment_ids")
    return segment_ids != 0, number_sequences(segment_ids, batch.get("decoder_positions"))
