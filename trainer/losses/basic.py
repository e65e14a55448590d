"""Losses for regression and plain classification."""

import dataclasses

import jax
import jax.numpy as jnp

from trainer.core.keys import Key
from trainer.core.states import Average, State
from trainer.errors import ConfigError
from trainer.losses.base import Loss, spread, zero_unless
from trainer.losses.cross_entropy import (
    LossConfig,
    Weighting,
    binary_cross_entropy,
    check_smoothing,
    cross_entropy,
    factor_of,
)
from trainer.tokens.scores import IGNORE_INDEX


@dataclasses.dataclass(frozen=True, kw_only=True)
class L1(Loss):
    """The mean absolute error.

    Attributes:
        preds: The key of the predictions, an array of any shape.
        targets: The key of the targets, which must have the same shape.
    """

    preds: Key
    targets: Key

    def get_state(self, preds: jax.Array, targets: jax.Array, mask: jax.Array | None = None) -> Average:
        preds, targets, weights = _masked(self, mask, preds=preds, targets=targets)
        errors = preds - targets
        return Average.of(errors * jnp.sign(errors), weights)  # Unlike `abs`, no gradient where the error is 0.


@dataclasses.dataclass(frozen=True, kw_only=True)
class L2(Loss):
    """The mean squared error.

    Attributes:
        preds: The key of the predictions, an array of any shape.
        targets: The key of the targets, which must have the same shape.

    Example:
        >>> loss = trainer.losses.L2(preds="preds.y", targets="batch.y")
        >>> float(loss.get_state(preds=np.array([1.0, 3.0]), targets=np.array([1.0, 1.0])).compute())
        2.0
    """

    preds: Key
    targets: Key

    def get_state(self, preds: jax.Array, targets: jax.Array, mask: jax.Array | None = None) -> Average:
        preds, targets, weights = _masked(self, mask, preds=preds, targets=targets)
        return Average.of((preds - targets) ** 2, weights)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftmaxCrossEntropy(Loss):
    """The mean cross-entropy of logits and class indices, as in PyTorch.

    Attributes:
        logits: The key of the logits, `[..., K]`.
        labels: The key of the class indices, `[...]`. A label of -100 does not count.
        label_smoothing: The probability that is spread evenly over all classes.

    Example:
        >>> loss = trainer.losses.SoftmaxCrossEntropy(logits="preds", labels="batch.digit", label_smoothing=0.1)
    """

    logits: Key = "preds.logits"
    labels: Key = "batch.labels"
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_smoothing(self.label_smoothing)

    def get_state(self, logits: jax.Array, labels: jax.Array, mask: jax.Array | None = None) -> State:
        config = LossConfig(reduction="mean", label_smoothing=self.label_smoothing)
        weighting = Weighting.of(labels != IGNORE_INDEX, factor_of(config), weights=spread(mask, labels.shape))
        return cross_entropy(config, logits, labels, weighting)["loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SigmoidCrossEntropy(Loss):
    """The mean binary cross-entropy.

    Attributes:
        logits: The key of the logits, an array of any shape.
        labels: The key of the labels, between 0 and 1 and of the same shape. A label of -100 does not count.
        label_smoothing: With ε, the labels become `labels * (1 - ε) + ε / 2`.
    """

    logits: Key = "preds.logits"
    labels: Key = "batch.labels"
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_smoothing(self.label_smoothing)

    def get_state(self, logits: jax.Array, labels: jax.Array, mask: jax.Array | None = None) -> Average:
        logits, labels, weights = _masked(self, mask, logits=logits, labels=labels)
        counted = labels != IGNORE_INDEX
        losses = binary_cross_entropy(zero_unless(counted, logits), labels, self.label_smoothing)
        return Average.of(losses, weights * counted)


def _masked(loss: Loss, mask: jax.Array | None, **arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Two arrays of one shape, in float32 and zeroed where they don't count, and then the weights."""
    first, second = (jnp.shape(array) for array in arrays.values())
    if first != second:
        shapes = " and ".join(f"{name} ({getattr(loss, name)}) {jnp.shape(array)}" for name, array in arrays.items())
        raise ConfigError(f"{type(loss).__name__} needs equal shapes, and got {shapes}. Reshape one of them.")
    weights = spread(mask, first)
    return *(zero_unless(weights != 0, array) for array in arrays.values()), weights
