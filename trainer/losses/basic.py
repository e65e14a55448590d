"""The everyday losses."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from trainer.core.keys import Key
from trainer.core.states import Average, State
from trainer.errors import ConfigError
from trainer.losses.base import Loss
from trainer.losses.containers import LossConfig, check_smoothing
from trainer.losses.cross_entropy import binary_cross_entropy, cross_entropy_of_logits
from trainer.losses.inputs import spread, zero_unless
from trainer.losses.normalization import Weighting
from trainer.tokens.scores import IGNORE_INDEX

__all__ = ["L1", "L2", "SigmoidCrossEntropy", "SoftmaxCrossEntropy"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class L1(Loss):
    """Mean absolute error."""

    preds: Key
    targets: Key

    def get_state(self, preds: Any, targets: Any, mask: Any = None) -> Average:
        preds, targets, weights = _masked(self, mask, preds=preds, targets=targets)
        errors = preds - targets
        return Average.of(errors * jnp.sign(errors), weights)  # Unlike `abs`, no gradient where the error is 0.


@dataclasses.dataclass(frozen=True, kw_only=True)
class L2(Loss):
    """Mean squared error."""

    preds: Key
    targets: Key

    def get_state(self, preds: Any, targets: Any, mask: Any = None) -> Average:
        preds, targets, weights = _masked(self, mask, preds=preds, targets=targets)
        return Average.of((preds - targets) ** 2, weights)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftmaxCrossEntropy(Loss):
    """Mean cross-entropy of logits `[..., K]` and class indices `[...]`, as PyTorch's. A label of -100 is skipped."""

    logits: Key = "preds.logits"
    labels: Key = "batch.labels"
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_smoothing(self.label_smoothing)

    def get_state(self, logits: Any, labels: Any, mask: Any = None) -> State:
        config = LossConfig(reduction="mean", label_smoothing=self.label_smoothing)
        weighting = Weighting.from_config(labels != IGNORE_INDEX, config, weights=spread(mask, labels.shape))
        return cross_entropy_of_logits(logits, labels, weighting, config).loss


@dataclasses.dataclass(frozen=True, kw_only=True)
class SigmoidCrossEntropy(Loss):
    """Mean binary cross-entropy of logits and labels in [0, 1] of the same shape. A label of -100 is skipped."""

    logits: Key = "preds.logits"
    labels: Key = "batch.labels"
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_smoothing(self.label_smoothing)

    def get_state(self, logits: Any, labels: Any, mask: Any = None) -> Average:
        logits, labels, weights = _masked(self, mask, logits=logits, labels=labels)
        counted = labels != IGNORE_INDEX
        losses = binary_cross_entropy(zero_unless(counted, logits), labels, self.label_smoothing)
        return Average.of(losses, weights * counted)


def _masked(loss: Loss, mask: Any, **arrays: Any) -> tuple[jax.Array, ...]:
    """Two arrays of one shape, in float32 and zeroed where they don't count, and then the weights."""
    first, second = (jnp.shape(array) for array in arrays.values())
    if first != second:
        shapes = " and ".join(f"{name} ({getattr(loss, name)}) {jnp.shape(array)}" for name, array in arrays.items())
        raise ConfigError(f"{type(loss).__name__} needs equal shapes, and got {shapes}. Reshape one of them.")
    weights = spread(mask, first)
    return *(zero_unless(weights != 0, array) for array in arrays.values()), weights
