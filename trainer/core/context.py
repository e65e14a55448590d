"""The values that models, losses and metrics read by their keys."""

from collections.abc import Mapping
from typing import Any

from flax import struct

from trainer.core import trees
from trainer.core.states import State
from trainer.core.trees import Tree

__all__ = ["Context"]

FROZEN = "frozen"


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
