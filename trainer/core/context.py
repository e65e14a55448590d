"""The values that models, losses and metrics read by their keys."""

from collections.abc import Mapping
from typing import Any, Self

from flax import struct

from trainer.core import trees
from trainer.core.states import Average, State
from trainer.core.trees import Tree
from trainer.errors import ConfigError

__all__ = ["Context"]

FROZEN = "frozen"


class Logged(Average):
    """The mean of the values that were given to `Context.log` under one name."""


class Context(struct.PyTreeNode):
    """The values of one step. A `Key` is a path that starts with one of these fields.

    A loss, metric or summary that reads `batch`, `preds` or `interms` sees each microbatch in turn. In the context of
    a whole update, the states are merged, `batch` is the whole update, and `preds` and `interms` are one microbatch's.

    Attributes:
        step: The number of updates before this one.
        batch: The examples.
        params: The trained weights, before the update.
        collections: The model's other variables after the forward pass, with the frozen weights under `"frozen"`.
        preds: What the model returned.
        interms: What the model's modules sowed, by module and name.
        loss_states: The state of each loss, without its weight.
        loss_total: The weighted sum of the losses that were differentiated.
        grads: The gradient of `loss_total`, with the structure of `params`.
        updates: What the optimizer added to `params`.
        opt_state: The optimizer's state after the update.
        metric_states: The state of each metric, and of each value given to `log`.
        summary_states: The state of each summary.
        frozen_preds: What each frozen model returned, by name. Like `preds`, it belongs to one microbatch.
        wrt: The paths of the parameters that were differentiated, or None if all were.

    Example:
        >>> context = trainer.Context(step=0).log(gap=0.25)
        >>> float(context.metric_states["gap"].compute())
        0.25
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
    frozen_preds: Mapping[str, Tree] = struct.field(default_factory=dict)
    wrt: frozenset[str] | None = struct.field(pytree_node=False, default=None)

    @property
    def all_params(self) -> Tree:
        """The trained and the frozen weights in one tree."""
        return trees.merge(self.collections.get(FROZEN, {}), self.params)

    def log(self, /, **values: Any) -> Self:
        """Adds values to the logs, as `metrics/NAME`. Only the context that `_step` or `forward` returns is logged.

        Args:
            **values: Numbers or arrays by name. What is logged is their mean over the logging interval.

        Returns:
            A new context. This one is unchanged.
        """
        states = dict(self.metric_states)
        for name, value in values.items():
            if name in states and not isinstance(states[name], Logged):
                raise ConfigError(f"context.log: there is already a metric named {name!r}.")
            try:
                state = Logged.of(value)
            except (TypeError, ValueError):
                raise ConfigError(
                    f"context.log: {name} must be a number or an array, not {type(value).__name__}."
                ) from None
            states[name] = states[name].merge(state) if name in states else state
        return self.replace(metric_states=states)
