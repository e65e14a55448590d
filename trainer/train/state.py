"""What a step reads and writes."""

from collections.abc import Mapping
from typing import Self

import jax
from flax import struct

from trainer.core import trees
from trainer.core.context import FROZEN, Context
from trainer.core.trees import Tree
from trainer.train.guard import GuardState

__all__ = ["Context", "TrainState"]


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
    params: Tree
    collections: Mapping[str, Tree]
    opt_state: Tree
    extra: Tree = None
    guard: GuardState = struct.field(default_factory=GuardState.start)
    ema: Tree = None
    frozen_models: Mapping[str, Tree] = struct.field(default_factory=dict)

    @property
    def for_inference(self) -> Self:
        """The state to evaluate and to export: with the averaged weights, if there are any."""
        return self if self.ema is None else self.replace(params=self.ema)

    @property
    def all_params(self) -> Tree:
        """The trained and the frozen weights in one tree, as the model takes them."""
        return trees.merge(self.collections.get(FROZEN, {}), self.params)

    @property
    def weights(self) -> Context:
        """The context of the summaries that read only the weights."""
        return Context(step=self.step, params=self.params, collections=self.collections)

    @property
    def variables(self) -> dict[str, Tree]:
        """All collections, as a linen module's `apply` and `Nnx.module` take them."""
        return {"params": self.all_params, **{name: tree for name, tree in self.collections.items() if name != FROZEN}}
