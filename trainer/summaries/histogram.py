"""The distribution of an array, or of all the arrays in a tree."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.keys import Key
from trainer.core.states import Sums, expand_mask
from trainer.core.trees import Tree
from trainer.summaries.base import HistogramValue, Summary

__all__ = ["Histogram"]

# Fixed buckets can be added across microbatches. These grow by a fifth each, from 2^-40 to 2^40 on both sides of 0.
_OCTAVES, _PER_OCTAVE = 40, 4
_POSITIVE_EDGES = 2.0 ** (np.arange(-_OCTAVES * _PER_OCTAVE, _OCTAVES * _PER_OCTAVE + 1) / _PER_OCTAVE)
_EDGES = np.concatenate([-_POSITIVE_EDGES[::-1], _POSITIVE_EDGES])


class _Buckets(Sums):
    def compute(self) -> HistogramValue:
        counts = np.asarray(self.sums["counts"])
        used = np.flatnonzero(counts)
        first, end = (used[0], used[-1] + 1) if len(used) else (0, 0)
        total, squares = float(self.sums["total"]), float(self.sums["squares"])
        return HistogramValue(_EDGES[first : end + 1], counts[first:end], total, squares)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Histogram(Summary):
    """The distribution of some values. Those that are not finite are left out.

    Attributes:
        values: An array, or a tree of arrays such as `"grads"`.
        mask: Nonzero at the values to count. It covers their leading axes.

    Example:
        >>> train_summaries = {"gradients": trainer.summaries.Histogram(values="grads")}
    """

    values: Key
    mask: Key | None = None

    def get_state(self, values: Tree, mask: jax.Array | None = None) -> Sums:
        return functools.reduce(Sums.merge, (_count(leaf, mask) for leaf in jax.tree.leaves(values)))


def _count(values: jax.Array, mask: jax.Array | None) -> Sums:
    counted = jnp.isfinite(values) & (expand_mask(1 if mask is None else mask, values.shape) != 0)
    values = jnp.where(counted, values.astype(jnp.float32), 0)
    middle = len(_POSITIVE_EDGES) - 1
    steps = jnp.clip(jnp.floor((jnp.log2(jnp.abs(values)) + _OCTAVES) * _PER_OCTAVE) + 1, 0, middle)
    buckets = middle + (jnp.sign(values) * steps).astype(jnp.int32)
    counts = jnp.zeros(len(_EDGES) - 1, jnp.int32).at[buckets.ravel()].add(counted.ravel().astype(jnp.int32))
    return _Buckets({"counts": counts.astype(jnp.float32), "total": values.sum(), "squares": (values**2).sum()})
