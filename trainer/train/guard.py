"""Loss scaling, and the record of updates that were skipped because they were not finite."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import optax
from flax import struct

from trainer.core.trees import Tree
from trainer.errors import ConfigError

__all__ = ["DynamicLossScale", "StaticLossScale"]


class GuardState(struct.PyTreeNode):
    loss_scale: jax.Array
    finite_in_a_row: jax.Array
    skipped: jax.Array
    nonfinite_in_a_row: jax.Array

    @classmethod
    def start(cls, loss_scale: float = 1.0) -> Self:
        return cls(jnp.float32(loss_scale), jnp.int32(0), jnp.int32(0), jnp.int32(0))

    def after(self, finite: jax.Array, skipped: jax.Array, scaler: "StaticLossScale") -> Self:
        finite_in_a_row = jnp.where(finite, self.finite_in_a_row + 1, 0)
        return self.replace(
            loss_scale=scaler.next_scale(self.loss_scale, finite_in_a_row),
            finite_in_a_row=finite_in_a_row,
            skipped=self.skipped + skipped,
            nonfinite_in_a_row=jnp.where(finite, 0, self.nonfinite_in_a_row + 1),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class StaticLossScale:
    """Multiplies the loss by `scale` and divides the gradients by it, so that float16 keeps the small ones."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.scale < float("inf"):
            raise ConfigError(f"scale must be positive, not {self.scale}.")

    def current(self, saved: jax.Array) -> jax.Array | float:
        """The scale of this update. As a constant 1, it is compiled away."""
        return self.scale

    def next_scale(self, scale: jax.Array, finite_in_a_row: jax.Array) -> jax.Array:
        """The scale of the next update. `finite_in_a_row` is 0 after an overflow."""
        return jnp.float32(self.scale)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicLossScale(StaticLossScale):
    """Starts at `scale`, halves after an overflow, and doubles after `growth_interval` updates without one."""

    scale: float = 2.0**15
    growth_interval: int = 2000

    def current(self, saved: jax.Array) -> jax.Array:
        return saved

    def next_scale(self, scale: jax.Array, finite_in_a_row: jax.Array) -> jax.Array:
        grown = jnp.where(finite_in_a_row % self.growth_interval == 0, scale * 2, scale)
        return jnp.clip(jnp.where(finite_in_a_row == 0, scale / 2, grown), 2.0**-14, 2.0**32)


def all_finite(loss: jax.Array, grads: Tree) -> jax.Array:
    """By the norm, which is computed anyway. One so large that it overflows would wreck clipping and Adam too."""
    return jnp.isfinite(loss) & jnp.isfinite(optax.tree.norm(grads))


def select(condition: jax.Array, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)
