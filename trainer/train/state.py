"""What a step reads and writes."""

from collections.abc import Mapping
from typing import Any, Self

import jax
from flax import struct

from trainer import trees
from trainer.states import State
from trainer.train.guard import GuardState
from trainer.trees import Tree

__all__ = ["Context", "TrainState"]

FROZEN = "frozen"


class TrainState(struct.PyTreeNode):
    """Everything that lasts from one update to the next. All of it is checkpointed.

    Attributes:
        step: The number of updates done.
        params: The weights that are trained.
        collections: The model's other variables, such as `batch_stats`, and under `"frozen"` the other weights.
        extra: A place for a custom step's own state: any pytree of arrays, made in `init`.
        guard: The loss scale and the count of skipped updates.
        ema: With `ema_decay`, the moving average of `params`.
    """

    step: jax.Array
    params: Tree
    collections: Mapping[str, Tree]
    opt_state: Tree
    extra: Tree = None
    guard: GuardState = struct.field(default_factory=GuardState.start)
    ema: Tree = None

    @property
    def for_inference(self) -> Self:
        """The state to evaluate and to export: with the averaged weights, if there are any."""
        return self if self.ema is None else self.replace(params=self.ema)

    @property
    def all_params(self) -> Tree:
        """The trained and the frozen weights in one tree, as the model takes them."""
        return trees.merge(self.collections.get(FROZEN, {}), self.params)


class Context(struct.PyTreeNode):
    """Everything that a `Key` can point to.

    A loss, metric or summary that reads `batch`, `preds` or `interms` sees each microbatch in turn. In the context of
    a whole update, the states are merged, `batch` is the whole update, and `preds` and `interms` are one microbatch's.
    `step` and `params` are those from before the update.
    """

    step: Any = None
    batch: Tree = None
    params: Tree = None
    collections: Tree = None
    preds: Tree = None
    interms: Tree = None
    loss_states: Mapping[str, State] = struct.field(default_factory=dict)
    loss_total: Any = None
    grads: Tree = None
    updates: Tree = None
    opt_state: Tree = None
    metric_states: Mapping[str, State] = struct.field(default_factory=dict)
    summary_states: Mapping[str, State] = struct.field(default_factory=dict)

    @property
    def all_params(self) -> Tree:
        """The trained and the frozen weights in one tree."""
        return trees.merge(self.collections.get(FROZEN, {}), self.params)
