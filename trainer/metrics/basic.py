"""Metrics that any model can use, and the usual measures of a classifier or a regressor."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainer.core import trees
from trainer.core.keys import Key
from trainer.core.states import Average, State, Sums, divide, expand_mask
from trainer.errors import ConfigError, suggest
from trainer.metrics.base import Metric
from trainer.tokens.scores import IGNORE_INDEX


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mean(Metric):
    """The weighted mean of an array.

    Attributes:
        values: An array of any shape.
        mask: Weights over the leading axes of the values.

    Example:
        >>> mean = trainer.metrics.Mean(values="preds.reward")
        >>> float(mean.get_state(np.array([1.0, 3.0])).compute())
        2.0
    """

    values: Key
    mask: Key | None = None

    def get_state(self, values: jax.Array, mask: jax.Array | None = None) -> Average:
        return Average.of(values, mask)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accuracy(Metric):
    """The share of labels that have the highest logit.

    Attributes:
        logits: The scores of `K` classes, `[..., K]`.
        labels: Class indices, `[...]`. A label of -100 does not count.
        mask: Weights over the leading axes of the labels.

    Example:
        >>> float(trainer.metrics.Accuracy().get_state(np.eye(2), np.array([0, 0])).compute())
        0.5
    """

    logits: Key = "preds.logits"
    labels: Key = "batch.labels"
    mask: Key | None = None

    def get_state(self, logits: jax.Array, labels: jax.Array, mask: jax.Array | None = None) -> Average:
        if labels.shape != logits.shape[:-1]:
            raise ConfigError(f"logits of shape {logits.shape} need labels {logits.shape[:-1]}, not {labels.shape}.")
        weights = (labels != IGNORE_INDEX) * expand_mask(1 if mask is None else mask, labels.shape)
        return Average.of(logits.argmax(-1) == labels, weights)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeNorm(Metric):
    """The L2 norm of all the arrays in a tree.

    Attributes:
        tree: The tree, such as `"params"`, `"grads"` or `"updates"`.
        per_leaf: Whether to log the norm of each leaf under its path instead, with their `max` and `mean`.

    Example:
        >>> float(trainer.metrics.TreeNorm(tree="grads").get_state({"w": np.array([3.0, 4.0])}).compute())
        5.0
    """

    tree: Key
    per_leaf: bool = False

    def get_state(self, tree: optax.Params) -> Average:
        tree = trees.cast_floats(tree, jnp.float32)
        if not self.per_leaf:
            return Average.of(optax.tree.norm(tree))
        norms = {name: optax.tree.norm(leaf) for name, leaf in trees.named_leaves(tree).items()}
        together = jnp.stack(list(norms.values()))
        total: Any = {**norms, "max": together.max(), "mean": together.mean()}
        return _LeafNorms(total=total, count=jnp.float32(1))


class _LeafNorms(Average):
    def compute(self) -> Any:
        return jax.tree.map(lambda total: Average(total, self.count).compute(), self.total)


class _F1Counts(Sums):
    """`right`, `predicted` and `true`."""

    def compute(self) -> jax.Array:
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
        predicted = (jax.nn.sigmoid(logits) > self.threshold) & real
        true = (labels > 0.5) & real
        counted = {"right": predicted & true, "predicted": predicted, "true": true}
        return _F1Counts({name: flags.sum(dtype=jnp.float32) for name, flags in counted.items()})


class _Moments(State):
    """Centred, since sums of squares lose all their digits when the mean is large."""

    count: jax.Array
    means: jax.Array
    products: jax.Array

    def merge(self, other: Self) -> Self:
        count = self.count + other.count
        shift = other.means - self.means
        share = divide(other.count, count)
        products = self.products + other.products + shift[:, None] * shift * self.count * share
        return self.replace(count=count, means=self.means + share * shift, products=products)

    def compute(self) -> jax.Array:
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
