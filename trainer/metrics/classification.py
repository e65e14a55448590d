"""The usual measures of a classifier or a regressor of whole examples."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.keys import Key
from trainer.core.states import State, Sums
from trainer.errors import ConfigError, suggest
from trainer.metrics.base import Metric
from trainer.metrics.basic import Accuracy

__all__ = ["MicroF1", "Pearson", "for_problem"]


class _F1Counts(Sums):
    """`right`, `predicted` and `true`."""

    def compute(self) -> Any:
        return 2 * self.sums["right"] / np.maximum(1, self.sums["predicted"] + self.sums["true"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class MicroF1(Metric):
    """F1 over every pair of an example and a label, for examples that can have several labels.

    Attributes:
        logits: One logit for each of `K` labels, `[..., K]`.
        labels: 1 where an example has the label and 0 elsewhere, `[..., K]`.
        mask: Nonzero at real examples, `[...]`.
        threshold: A label is predicted if its probability is above this.
    """

    logits: Key = "preds.logits"
    labels: Key = "batch.labels"
    mask: Key | None = "batch.example_mask"
    threshold: float = 0.5

    def get_state(self, logits: jax.Array, labels: jax.Array, mask: jax.Array | None = None) -> Sums:
        real = True if mask is None else mask[..., None] != 0
        predicted, true = (jax.nn.sigmoid(logits) > self.threshold) & real, (labels > 0.5) & real
        counted = {"right": predicted & true, "predicted": predicted, "true": true}
        return _F1Counts({name: flags.sum(dtype=jnp.float32) for name, flags in counted.items()})


class _Moments(State):
    """Centred, since sums of squares lose all their digits when the mean is large."""

    count: jax.Array
    means: jax.Array
    products: jax.Array

    def merge(self, other: Self) -> Self:
        count, shift = self.count + other.count, other.means - self.means
        share = other.count / (count + (count == 0))
        products = self.products + other.products + shift[:, None] * shift * self.count * share
        return self.replace(count=count, means=self.means + share * shift, products=products)

    def compute(self) -> Any:
        spread = np.sqrt(self.products[0, 0] * self.products[1, 1])
        return (self.products[0, 1] / np.where(spread > 0, spread, np.nan)).mean()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pearson(Metric):
    """The correlation of predictions and targets over the examples, averaged over `K` outputs.

    Attributes:
        preds: The predictions, `[..., K]`.
        targets: The true values, in the same shape.
        mask: Nonzero at real examples, `[...]`.
    """

    preds: Key = "preds.logits"
    targets: Key = "batch.labels"
    mask: Key | None = "batch.example_mask"

    def get_state(self, preds: jax.Array, targets: jax.Array, mask: jax.Array | None = None) -> _Moments:
        real = (jnp.ones(len(preds)) if mask is None else mask).reshape(-1, 1) != 0
        both = jnp.stack([values.reshape(len(real), -1) for values in (preds, targets)]).astype(jnp.float32)
        count = real.sum(dtype=jnp.float32)
        means = jnp.where(real, both, 0).sum(1) / jnp.maximum(count, 1)
        centred = jnp.where(real, both - means[:, None], 0)
        return _Moments(count, means, (centred[:, None] * centred).sum(2))


def for_problem(problem_type: str) -> dict[str, Metric]:
    """Chooses the usual metric for the problem of a `Classification` pipeline.

    Args:
        problem_type: `"single_label_classification"`, `"multi_label_classification"` or `"regression"`.

    Returns:
        One metric under its name, to use as `train_metrics`.

    Example:
        >>> list(trainer.metrics.for_problem("regression"))
        ['pearson']
    """
    metrics: dict[str, dict[str, Metric]] = {
        "single_label_classification": {"accuracy": Accuracy(mask="batch.example_mask")},
        "multi_label_classification": {"micro_f1": MicroF1()},
        "regression": {"pearson": Pearson()},
    }
    if problem_type not in metrics:
        raise ConfigError(f"there is no problem_type {problem_type!r}. {suggest(problem_type, metrics)}")
    return metrics[problem_type]
