"""The cross-entropy that every loss function and class uses."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from trainer.core.states import Average, State
from trainer.errors import ConfigError
from trainer.losses.normalization import Factor, Weighting
from trainer.tokens.scores import TokenScores

__all__ = ["cross_entropy"]


def cross_entropy(
    scores: TokenScores,
    labels: jax.Array,
    weighting: Weighting,
    *,
    smoothing: float = 0.0,
    smooth_like_torch: bool = True,
    z_loss: float = 0.0,
    num_classes: jax.Array | None = None,
) -> dict[str, State]:
    """Returns the states of the `loss` and of its by-products: `accuracy`, `z_loss` and `weight_sum`.

    `num_classes` is for rows of logits that are padded, and so have fewer classes than `scores.vocab_size`.
    """
    if not smoothing:  # A logit of -inf is fine unless smoothing gives its class some probability.
        losses = -scores.log_prob
    elif smooth_like_torch:
        losses = -(1 - smoothing) * scores.log_prob - smoothing * (scores.mean_logit - scores.logsumexp)
    else:
        losses = _smoothed_like_t5x(scores, smoothing, scores.vocab_size if num_classes is None else num_classes)
    z_losses = z_loss * scores.logsumexp**2 if z_loss else jnp.zeros_like(losses)
    return {
        "loss": weighting.reduce(losses + z_losses),
        "accuracy": Average.of(scores.argmax == labels, weighting.weights),
        "z_loss": weighting.reduce(z_losses),
        "weight_sum": weighting.weight_sum(),
    }


def mean_over_examples(
    scores: TokenScores, labels: Any, counted: jax.Array, sequences: Any, num_examples: Any
) -> tuple[Average, Average]:
    """Returns the loss and the accuracy as means of each example's mean. An example with nothing counted adds 0."""
    weighting = Weighting.of(counted, Factor.AVERAGE_PER_SEQUENCE, sequences=sequences)
    count = jnp.asarray(num_examples, jnp.float32)
    loss, correct = weighting.reduce(-scores.log_prob), weighting.reduce(scores.argmax == labels)
    return Average(loss.total, count), Average(correct.total, count)


def check_smoothing(label_smoothing: float) -> None:
    if not 0 <= label_smoothing <= 1:
        raise ConfigError(f"label_smoothing must be between 0 and 1, not {label_smoothing}.")


def check_labels(logits: Any, labels: Any) -> None:
    if logits.shape[:-1] != labels.shape:
        raise ConfigError(
            f"logits of shape {logits.shape} need one class index each, so labels of shape {logits.shape[:-1]}, "
            f"not {labels.shape}."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ConfigError(f"labels must be integer class indices, not {labels.dtype}.")


def score_labels(logits: Any, labels: Any, counted: jax.Array) -> TokenScores:
    """Scores each label by the logits at its own position."""
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    check_labels(logits, labels)
    return TokenScores.from_logits(logits, labels, counted)


def score_next_tokens(logits: Any, labels: Any, counted: jax.Array, lookback: Any = None) -> TokenScores:
    """Scores each label by the logits one place before it, or `lookback` places. A row's first label scores 0."""
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    check_labels(logits, labels)
    if lookback is None:
        logits = logits[..., :-1, :]
    else:
        sources = jnp.arange(labels.shape[-1]) - lookback
        logits = jnp.take_along_axis(logits, sources[..., 1:, None], axis=-2, mode="clip")
    return jax.tree.map(pad_front, TokenScores.from_logits(logits, labels[..., 1:], counted[..., 1:]))


def has_predecessor(shape: tuple[int, ...], sequences: Any = None) -> jax.Array:
    """Which positions follow another of their own sequence, and so can be predicted."""
    sequences = jnp.zeros(shape, jnp.int32) if sequences is None else sequences
    return pad_front(sequences[..., 1:] == sequences[..., :-1])


def for_shifted_labels(values: Any, labels: Any, name: str) -> jax.Array:
    """A column that is as long as the labels, or already one shorter, lined up with the shifted labels."""
    values, shifted = jnp.asarray(values), labels[..., 1:].shape
    if values.shape not in (labels.shape, shifted):
        raise ConfigError(f"{name} must have shape {labels.shape} or {shifted}, not {values.shape}.")
    return values if values.shape == shifted else values[..., 1:]


def pad_front(values: jax.Array) -> jax.Array:
    """Lines up values for the shifted labels with the unshifted ones."""
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(1, 0)])


def binary_cross_entropy(logits: jax.Array, labels: jax.Array | float, smoothing: float = 0.0) -> jax.Array:
    labels = labels * (1 - smoothing) + smoothing / 2
    return -labels * jax.nn.log_sigmoid(logits) - (1 - labels) * jax.nn.log_sigmoid(-logits)


def _smoothed_like_t5x(scores: TokenScores, smoothing: float, num_classes: Any) -> jax.Array:
    """Spreads the smoothing over the other classes, and subtracts that label's entropy so that the least loss is 0."""
    on, off = 1.0 - smoothing, smoothing / jnp.maximum(num_classes - 1, 1)
    other_log_probs = num_classes * (scores.mean_logit - scores.logsumexp) - scores.log_prob
    entropy = -xlogy(on, on) - smoothing * jnp.log(off)
    return -on * scores.log_prob - off * other_log_probs - entropy
