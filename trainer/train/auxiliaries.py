"""Losses, metrics and summaries: from a `Context` to mergeable states, and from those to values."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from trainer.core.context import Context
from trainer.core.from_root import from_root
from trainer.core.keys import gather, parse_path
from trainer.core.microbatches import Microbatches
from trainer.core.states import Average, State
from trainer.errors import ConfigError, UserError
from trainer.losses.base import Loss
from trainer.metrics.base import Metric
from trainer.models.hooks import hooks_of
from trainer.summaries.base import Summary

__all__ = ["Auxiliaries", "AuxiliariesState"]

PER_MICROBATCH = {"batch", "preds", "interms"}
_AFTER_UPDATE = {"grads", "updates", "opt_state", "loss_states", "loss_total"}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Auxiliaries:
    """What is minimized and what is logged.

    Attributes:
        model: Asked for the losses that belong to its architecture.
        field_prefix: What error messages put before `losses.NAME`, to name the field of the config.
    """

    losses: Mapping[str, Loss] = from_root("train_losses", {})
    metrics: Mapping[str, Metric] = from_root("train_metrics", {})
    summaries: Mapping[str, Summary] = from_root("train_summaries", {})
    model: Any = from_root("model", None)
    field_prefix: str = "train_"

    @functools.cached_property
    def all_losses(self) -> Mapping[str, Loss]:
        if "total" in self.losses:
            raise ConfigError(f"{self.field_prefix}losses.total: that name is taken by the sum of all losses.")
        return {**hooks_of(self.model).own_losses(), **self.losses}

    @property
    def wanted_keys(self) -> frozenset[str]:
        groups: list[Mapping[str, Any]] = [self.all_losses, self.metrics, self.summaries]
        return frozenset(key for group in groups for item in group.values() for key in item.keys().values())

    def total(self, loss_states: Mapping[str, State], step: Any) -> jax.Array:
        """The weighted sum of the losses."""
        terms = (loss.weight_at(step) * loss_states[name].compute() for name, loss in self.all_losses.items())
        return sum(terms, jnp.float32(0))

    def observe(self, context: Context) -> Context:
        """Adds the states of the losses, and of the metrics and summaries that look at one microbatch."""
        loss_states, by_products = dict(context.loss_states), {}
        for name, loss in self.all_losses.items():
            if name not in loss_states:
                loss_states[name] = self._call(loss, "get_state", context, f"losses.{name}")
                for key, state in self._call(loss, "get_metrics", context, f"losses.{name}").items():
                    by_products[f"{name}/{key}" if key in by_products or key in self.metrics else key] = state
        context = context.replace(loss_states=loss_states, metric_states={**by_products, **context.metric_states})
        return self._fill(context, whole_update=False)

    def observe_whole(self, context: Context) -> Context:
        """Adds the states of the metrics and summaries that need no microbatch."""
        return self._fill(context, whole_update=True)

    def update_context(self, context: Context) -> Context:
        """Adds every state that the context of a whole update still lacks."""
        context = self.observe(context)
        if context.loss_total is None:
            context = context.replace(loss_total=self.total(context.loss_states, context.step))
        context = self.observe_whole(context)
        if context.grads is None:
            return context
        grad_norm = Average.of(optax.tree.norm(context.grads))
        return context.replace(metric_states={"grad_norm": grad_norm, **context.metric_states})

    def states(self, context: Context, *, losses: bool, metrics: bool, summaries: bool) -> "AuxiliariesState":
        weights = {name: loss.weight_at(context.step) for name, loss in self.all_losses.items()}
        weighted = {n: Weighted(state, Average.of(weights.get(n, 1))) for n, state in context.loss_states.items()}
        return AuxiliariesState(
            loss_states=weighted if losses else {},
            metric_states=dict(context.metric_states) if metrics else {},
            summary_states=dict(context.summary_states) if summaries else {},
            source=self,
        )

    def _fill(self, context: Context, *, whole_update: bool) -> Context:
        filled = {"metrics": dict(context.metric_states), "summaries": dict(context.summary_states)}
        for group, states in filled.items():
            for name, item in getattr(self, group).items():
                if name in states or whole_update == looks_at_microbatch(item):
                    continue
                if isinstance(context.batch, Microbatches) and _roots(item) & PER_MICROBATCH:
                    raise ConfigError(
                        f"{self.field_prefix}{group}.{name} reads both a microbatch and the whole update "
                        f"({', '.join(sorted(_roots(item)))}), which never exist together. Split it in two."
                    )
                states[name] = self._call(item, "get_state", context, f"{group}.{name}")
        return context.replace(metric_states=filled["metrics"], summary_states=filled["summaries"])

    def _call(self, item: Any, method: str, context: Context, field: str) -> Any:
        inputs = gather(context, item.keys(), self.field_prefix + field)
        try:
            return getattr(item, method)(**inputs)
        except UserError as error:
            raise type(error)(f"{self.field_prefix}{field}: {error}") from None


def looks_at_microbatch(item: Metric) -> bool:
    return bool(_roots(item) & PER_MICROBATCH) and not needs_update(item)


def needs_update(item: Metric) -> bool:
    return bool(_roots(item) & _AFTER_UPDATE)


def _roots(item: Metric) -> set[Any]:
    return {parse_path(key)[0] for key in item.keys().values()}


class Weighted(State):
    """A loss's state, with the weight that it has in the total."""

    state: State
    weight: Average

    def merge(self, other: Self) -> Self:
        return self.replace(state=self.state.merge(other.state), weight=self.weight.merge(other.weight))

    def compute(self) -> jax.Array:
        return self.weight.compute() * self.state.compute()


class AuxiliariesState(struct.PyTreeNode):
    """The states that a step was asked to return.

    Attributes:
        error: With `checkify_error_categories`, a `checkify.Error`.
        guard: The train state's `guard` after the step, in a copy that outlives the donated state.
    """

    loss_states: Mapping[str, State] = struct.field(default_factory=dict)
    metric_states: Mapping[str, State] = struct.field(default_factory=dict)
    summary_states: Mapping[str, State] = struct.field(default_factory=dict)
    error: Any = None
    guard: Any = None
    source: Auxiliaries = struct.field(pytree_node=False, default=Auxiliaries())

    def merge(self, other: Self) -> Self:
        def join(a: Mapping[str, State], b: Mapping[str, State]) -> dict[str, State]:
            return {**a, **b, **{name: a[name].merge(b[name]) for name in a if name in b}}

        return other.replace(
            loss_states=join(self.loss_states, other.loss_states),
            metric_states=join(self.metric_states, other.metric_states),
            summary_states=join(self.summary_states, other.summary_states),
        )

    def compute(self, examples: Sequence[Any] = ()) -> dict[str, Any]:
        """Values by the names they are logged under. The losses are weighted, so they add up to `losses/total`."""
        host = jax.device_get(self)
        values: dict[str, Any] = {f"losses/{name}": float(state.compute()) for name, state in host.loss_states.items()}
        if values:
            values = {"losses/total": sum(values.values()), **values}
        for group, items, states in (
            ("metrics", self.source.metrics, host.metric_states),
            ("summaries", self.source.summaries, host.summary_states),
        ):
            for name, state in states.items():
                values |= _named(f"{group}/{name}", items.get(name, Metric()).compute(state, examples))
        return values


def _named(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {path: leaf for key, child in value.items() for path, leaf in _named(f"{name}/{key}", child).items()}
    if not name.startswith("metrics/"):
        return {name: value}
    if np.ndim(value):
        return _named(name, dict(enumerate(value)))
    return {name: float(value)}
