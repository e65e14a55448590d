"""Mergeable states: what a loss, metric or summary keeps of a piece of the data."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

__all__ = ["Average", "Collected", "State", "Sums"]


class State(struct.PyTreeNode):
    """A small pytree. One `merge` joins microbatches, evaluation batches and the steps of a logging interval.

    `merge` runs on JAX arrays inside a step and on NumPy arrays between steps. So does a loss's `compute`.
    """

    def merge(self, other: Self) -> Self:
        """The state of both pieces together. By default every field is added."""
        return jax.tree.map(lambda a, b: a + b, self, other)

    def compute(self) -> Any:
        """The value to minimize or to log: a number, or for a metric a dictionary of them."""
        raise NotImplementedError

    def emptied(self) -> Self:
        """A state of the same shape that `merge` ignores."""
        return jax.tree.map(jnp.zeros_like, self)

    def coupling(self) -> Self:
        """The part of a loss's state that the gradient of *other* microbatches depends on, with the rest zeroed.

        Whatever is kept here is computed for the whole update before any gradient is. If that needs the model's
        output, as it does by default, the loss is coupled and costs one more forward pass.
        """
        return self


class Average(State):
    """A sum and the count to divide it by. With nothing counted, the value is 0."""

    total: jax.Array
    count: jax.Array

    @classmethod
    def of(cls, values: Any, mask: Any = None) -> Self:
        """The mean of `values`, weighted by `mask`, which covers their leading axes. Masked values may be NaN."""
        values = jnp.asarray(values, jnp.float32)
        weights = jnp.broadcast_to(expand_mask(1 if mask is None else mask, values.shape), values.shape)
        weights = weights.astype(jnp.float32)
        return cls(total=(jnp.where(weights != 0, values, 0) * weights).sum(), count=weights.sum())

    def compute(self) -> jax.Array:
        return self.total / (self.count + (self.count == 0))

    def coupling(self) -> Self:
        return self.replace(total=jnp.zeros_like(self.total))


class Sums(State):
    """Named sums. Subclass it and write `compute`."""

    sums: Mapping[str, jax.Array]


class Collected(State):
    """Every row of some arrays, for values that no sum can give. Subclass it and write `compute`."""

    columns: Mapping[str, jax.Array]
    mask: jax.Array

    @classmethod
    def of(cls, mask: Any, **columns: Any) -> Self:
        """Keeps the rows where `mask`, which covers the leading axes of every column, is set."""
        mask = jnp.asarray(mask) != 0
        rows = {name: jnp.reshape(column, (mask.size, *column.shape[mask.ndim :])) for name, column in columns.items()}
        return cls(columns=rows, mask=mask.reshape(-1))

    def merge(self, other: Self) -> Self:
        return jax.tree.map(lambda a, b: (np if isinstance(a, np.ndarray) else jnp).concatenate([a, b]), self, other)

    def rows(self) -> dict[str, np.ndarray]:
        """The rows that count. Their number is not static, so this works only outside `jit`."""
        return {name: np.asarray(column)[np.asarray(self.mask)] for name, column in self.columns.items()}


def expand_mask(mask: Any, shape: tuple[int, ...]) -> jax.Array:
    """Appends axes to `mask` so that it lines up with the leading axes of `shape`."""
    mask = jnp.asarray(mask)
    if mask.ndim > len(shape) or any(m not in (1, n) for m, n in zip(mask.shape, shape, strict=False)):
        raise ValueError(f"a mask of shape {mask.shape} does not cover the leading axes of values of shape {shape}")
    return mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
