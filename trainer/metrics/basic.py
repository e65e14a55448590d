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
    """The mean of `values`, weighted by `mask`."""

    values: Key
    mask: Key | None = None

    def get_state(self, values: jax.Array, mask: jax.Array | None = None) -> Average:
        return Average.of(values, mask)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accuracy(Metric):
    """The share of labels that have the highest logit. Labels of -100 don't count."""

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
    """The L2 norm of a whole tree, such as `"params"`, `"grads"` or `"updates"`.

    Attributes:
        per_leaf: Log the norm of each leaf under its path, and their `max` and `mean`, instead.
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
