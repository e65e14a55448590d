"""Metrics that any model can use."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from trainer.core import trees
from trainer.core.keys import Key
from trainer.core.states import Average, expand_mask
from trainer.errors import ConfigError
from trainer.metrics.base import Metric
from trainer.tokens.scores import IGNORE_INDEX

__all__ = ["Accuracy", "Mean", "TreeNorm"]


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

    def get_state(self, tree: Any) -> Average:
        tree = trees.cast_floats(tree, jnp.float32)
        return _LeafNorms.of_tree(tree) if self.per_leaf else Average.of(optax.tree.norm(tree))


class _LeafNorms(Average):
    @classmethod
    def of_tree(cls, tree: Any) -> Average:
        norms = {name: optax.tree.norm(leaf) for name, leaf in trees.named_leaves(tree).items()}
        together = jnp.stack(list(norms.values()))
        total: Any = {**norms, "max": together.max(), "mean": together.mean()}
        return cls(total=total, count=jnp.float32(1))

    def compute(self) -> Any:
        return jax.tree.map(lambda total: Average(total, self.count).compute(), self.total)
