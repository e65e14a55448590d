"""The cross-entropy that every loss function and class uses."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from trainer.core.states import Average, State
from trainer.errors import ConfigError
from trainer.losses.containers import LossConfig, LossMetrics
from trainer.losses.normalization import Weighting
from trainer.tokens.scores import TokenScores

__all__ = ["LossStates", "cross_entropy", "cross_entropy_of_logits"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossStates:
    """The loss of one batch and its by-products. A class merges the states; a function computes them at once."""

    loss: State
    by_products: Mapping[str, State]

    def compute(self) -> LossMetrics:
        values = {name: state.compute() for name, state in self.by_products.items()}
        return LossMetrics(loss=self.loss.compute(), **values)


def cross_entropy(
    scores: TokenScores, labels: jax.Array, weighting: Weighting, config: LossConfig, num_classes: Any = None
) -> LossStates:
    """`num_classes` is for rows of logits that are padded, and so have fewer classes than `scores.vocab_size`."""
    if config.reduction is None:
        classes = scores.vocab_size if num_classes is None else num_classes
        losses = _smoothed_over_other_classes(scores, config.label_smoothing, classes)
    else:
        losses = _smoothed_over_all_classes(scores, config.label_smoothing)
    z_losses = config.z_loss * scores.logsumexp**2 if config.z_loss else jnp.zeros_like(losses)
    by_products = {
        "accuracy": Average.of(scores.argmax == labels, weighting.weights),
        "z_loss": weighting.reduce(z_losses),
        "weight_sum": weighting.weight_sum(),
    }
    return LossStates(loss=weighting.reduce(losses + z_losses), by_products=by_products)


def cross_entropy_of_logits(logits: Any, labels: Any, weighting: Weighting, config: LossConfig) -> LossStates:
    return cross_entropy(score_labels(logits, labels, weighting.counted), labels, weighting, config)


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


def _smoothed_over_all_classes(scores: TokenScores, smoothing: float) -> jax.Array:
    """PyTorch's smoothing."""
    if not smoothing:  # A logit of -inf is fine unless smoothing gives its class some probability.
        return -scores.log_prob
    return -(1 - smoothing) * scores.log_prob - smoothing * (scores.mean_logit - scores.logsumexp)


def _smoothed_over_other_classes(scores: TokenScores, smoothing: float, num_classes: Any) -> jax.Array:
    """T5X's smoothing, less the entropy of the smoothed label, so that the least possible loss is 0."""
    if not smoothing:
        return -scores.log_prob
    on, off = 1.0 - smoothing, smoothing / jnp.maximum(num_classes - 1, 1)
    other_log_probs = num_classes * (scores.mean_logit - scores.logsumexp) - scores.log_prob
    entropy = -xlogy(on, on) - smoothing * jnp.log(off)
    return -on * scores.log_prob - off * other_log_probs - entropy
