"""Mergeable states: what a loss, metric or summary keeps of a piece of the data."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

__all__ = ["Average", "Collected", "State", "Sums"]


class State(struct.PyTreeNode):
    """What a loss or a metric keeps of one piece of the data, as a small pytree.

    The same `merge` joins microbatches, evaluation batches and the steps of a logging interval. It runs on JAX arrays
    inside a step and on NumPy arrays between steps, and so does the `compute` of a loss.

    Example:
        >>> class Largest(trainer.metrics.State):
        ...     value: float
        ...     def merge(self, other):
        ...         return Largest(jnp.maximum(self.value, other.value))
        ...     def compute(self):
        ...         return self.value
        >>> float(Largest(2.0).merge(Largest(5.0)).compute())
        5.0
    """

    def merge(self, other: Self) -> Self:
        """Returns the state of this piece and `other` together. By default every field is added."""
        return jax.tree.map(lambda a, b: a + b, self, other)

    def compute(self) -> Any:
        """Returns the value to minimize or to log: a number, or for a metric also a dictionary of numbers."""
        raise NotImplementedError

    def emptied(self) -> Self:
        """Returns a state of the same shape that `merge` ignores."""
        return jax.tree.map(jnp.zeros_like, self)

    def coupling(self) -> Self:
        """Returns the part of a loss's state that the gradients of other microbatches depend on, and zeros elsewhere.

        This part is computed for the whole update before any gradient is. If it needs the model's output, as it does
        by default, the loss costs one more forward pass.
        """
        return self


class Average(State):
    """A sum and the count to divide it by. A count of 0 divides by 1, so the average of nothing is 0.

    Attributes:
        total: The sum of the values.
        count: The sum of their weights, which must not depend on the parameters. A tuple of such sums divides by each
            in turn, so the empty tuple leaves a plain sum.

    Example:
        >>> first = trainer.metrics.Average.of([1.0, 2.0, 9.0], mask=[1, 1, 0])
        >>> float(first.merge(trainer.metrics.Average.of(6.0)).compute())
        3.0
    """

    total: jax.Array
    count: Any = ()

    @classmethod
    def of(cls, values: Any, mask: Any = None) -> Self:
        """Returns the state of a weighted mean.

        Args:
            values: An array of any shape. Values that are masked may be NaN.
            mask: Weights over the leading axes of `values`. By default every value has weight 1.
        """
        values = jnp.asarray(values, jnp.float32)
        weights = jnp.broadcast_to(expand_mask(1 if mask is None else mask, values.shape), values.shape)
        weights = weights.astype(jnp.float32)
        return cls(total=(jnp.where(weights != 0, values, 0) * weights).sum(), count=weights.sum())

    @property
    def divisors(self) -> tuple[jax.Array, ...]:
        """`count` as a tuple."""
        return self.count if isinstance(self.count, tuple) else (self.count,)

    def compute(self) -> jax.Array:
        return functools.reduce(divide, self.divisors, self.total)

    def coupling(self) -> Self:
        return self.replace(total=jnp.zeros_like(self.total))


class MeanOrNan(Average):
    """An `Average` for a metric, where 0 would mislead. With nothing counted it is NaN, which is logged as `null`."""

    def compute(self) -> jax.Array:
        return jnp.where(self.count == 0, jnp.nan, super().compute())


class Sums(State):
    """Named sums. Subclass it and write `compute`.

    Attributes:
        sums: Arrays by name, which `merge` adds.
    """

    sums: Mapping[str, jax.Array]


class Collected(State):
    """Every row of some arrays, for values that no sum can give. Subclass it and write `compute`.

    Attributes:
        columns: Arrays `[N, ...]` by name, which `merge` concatenates.
        mask: `[N]`, true for the rows that count.

    Example:
        >>> trainer.metrics.Collected.of([1, 0, 1], score=np.array([7, 8, 9])).rows()["score"].tolist()
        [7, 9]
    """

    columns: Mapping[str, jax.Array]
    mask: jax.Array

    @classmethod
    def of(cls, mask: Any, **columns: Any) -> Self:
        """Returns the state of one piece of the data.

        Args:
            mask: Nonzero at the rows to keep. It covers the leading axes of every column.
            **columns: The arrays, by name.
        """
        mask = jnp.asarray(mask) != 0
        rows = {name: jnp.reshape(column, (mask.size, *column.shape[mask.ndim :])) for name, column in columns.items()}
        return cls(columns=rows, mask=mask.reshape(-1))

    def merge(self, other: Self) -> Self:
        return jax.tree.map(lambda a, b: (np if isinstance(a, np.ndarray) else jnp).concatenate([a, b]), self, other)

    def most_rows(self) -> int | None:
        """Returns the most rows that can count in one update, such as the batch size, or None if that is not known.

        A loss whose state knows this is computed once for an update, on so many rows. Otherwise it is computed again
        for each microbatch, on the empty rows too. With more rows than this, the loss is NaN.
        """
        return None

    def rows(self) -> dict[str, np.ndarray]:
        """Returns the rows that count. Their number is not static, so this works only outside `jit`."""
        return {name: np.asarray(column)[np.asarray(self.mask)] for name, column in self.columns.items()}


def divide(total: Any, count: Any) -> Any:
    """`total / count`, where a count of 0 divides by 1."""
    return total / (count + (count == 0))


def expand_mask(mask: Any, shape: tuple[int, ...]) -> jax.Array:
    """Appends axes to `mask` so that it lines up with the leading axes of `shape`."""
    mask = jnp.asarray(mask)
    if mask.ndim > len(shape) or any(m not in (1, n) for m, n in zip(mask.shape, shape, strict=False)):
        raise ValueError(f"a mask of shape {mask.shape} does not cover the leading axes of values of shape {shape}")
    return mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
