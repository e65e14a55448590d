"""What a step reads and writes: the weights, and the loss scale with its record of updates that were not finite."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import optax
from flax import struct

from trainer.core import trees
from trainer.core.context import FROZEN, Context
from trainer.core.trees import Params, Tree
from trainer.errors import ConfigError

__all__ = ["Context", "DynamicLossScale", "StaticLossScale", "TrainState"]


class GuardState(struct.PyTreeNode):
    """The current loss scale, and counts of the updates that were finite, skipped and not finite."""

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
    """Multiplies the loss by `scale` and divides the gradients by it, so that float16 keeps the small ones.

    Attributes:
        scale: A positive factor. A power of two changes no digits.

    Example:
        >>> trainer.TrainStep(precision="float16", loss_scale=trainer.StaticLossScale(scale=1024)).loss_scale.scale
        1024
    """

    scale: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.scale < float("inf"):
            raise ConfigError(f"scale must be positive, not {self.scale}.")

    def current(self, saved: jax.Array) -> jax.Array | float:
        """Returns the scale of this update, given the one `saved` in the train state."""
        return self.scale

    def next_scale(self, scale: jax.Array, finite_in_a_row: jax.Array) -> jax.Array:
        """Returns the scale of the next update.

        Args:
            scale: The scale of this update.
            finite_in_a_row: The number of updates since the last overflow. It is 0 if this one overflowed.
        """
        return jnp.float32(self.scale)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicLossScale(StaticLossScale):
    """A loss scale that halves after an overflow, and doubles after many updates without one.

    Attributes:
        scale: The scale of the first update.
        growth_interval: The number of finite updates in a row after which the scale doubles.

    Example:
        >>> float(trainer.DynamicLossScale().next_scale(scale=1024.0, finite_in_a_row=0))
        512.0
    """

    scale: float = 2.0**15
    growth_interval: int = 2000

    def current(self, saved: jax.Array) -> jax.Array:
        return saved

    def next_scale(self, scale: jax.Array, finite_in_a_row: jax.Array) -> jax.Array:
        grown = jnp.where(finite_in_a_row % self.growth_interval == 0, scale * 2, scale)
        return jnp.clip(jnp.where(finite_in_a_row == 0, scale / 2, grown), 2.0**-14, 2.0**32)


class TrainState(struct.PyTreeNode):
    """Everything that lasts from one update to the next. All of it is sharded and checkpointed.

    Attributes:
        step: The number of updates done.
        params: The weights that are trained.
        collections: The model's other variables, such as `batch_stats`, with the frozen weights under `"frozen"`.
        opt_state: The optimizer's state.
        extra: A custom step's own state: any pytree of arrays, made in its `init`.
        guard: The loss scale and the count of skipped updates.
        ema: With `ema_decay`, the moving average of `params`.
        frozen_models: The `params` and `collections` of each frozen model, by name. They are saved only once.

    Example:
        >>> state = trainer.TrainState(0, {"head": 1.0}, {"frozen": {"body": 2.0}}, opt_state=None)
        >>> state.variables
        {'params': {'body': 2.0, 'head': 1.0}}
    """

    step: jax.Array
    params: Params
    collections: Mapping[str, Params]
    opt_state: optax.OptState | None
    extra: Tree = None
    guard: GuardState = struct.field(default_factory=GuardState.start)
    ema: Params | None = None
    frozen_models: Mapping[str, Tree] = struct.field(default_factory=dict)

    @property
    def for_inference(self) -> Self:
        """The state to evaluate and to export: with the averaged weights, if there are any."""
        return self if self.ema is None else self.replace(params=self.ema)

    @property
    def all_params(self) -> Params:
        """The trained and the frozen weights in one tree, as the model takes them."""
        return trees.merge(self.collections.get(FROZEN, {}), self.params)

    @property
    def weights(self) -> Context:
        """The context of the summaries that read only the weights."""
        return Context(step=self.step, params=self.params, collections=self.collections)

    @property
    def variables(self) -> dict[str, Params]:
        """All collections, as a linen module's `apply` and `Nnx.module` take them."""
        return {"params": self.all_params, **{name: tree for name, tree in self.collections.items() if name != FROZEN}}
