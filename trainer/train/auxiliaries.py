"""Losses, metrics and summaries: from a `Context` to mergeable states, and from those to values."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from trainer.core.context import Context, Logged
from trainer.core.from_root import from_root
from trainer.core.keys import gather, parse_path
from trainer.core.microbatches import Microbatches
from trainer.core.states import Average, State
from trainer.data.runner import Runner
from trainer.errors import ConfigError, blaming, suggest
from trainer.losses.base import Loss
from trainer.metrics.base import Metric
from trainer.models.binding import BoundModel, as_bound
from trainer.models.protocol import AnyModel
from trainer.summaries.base import HostSummary, Summary, TextValue

__all__ = ["Auxiliaries", "AuxiliariesState"]

PER_MICROBATCH = {"batch", "preds", "interms", "frozen_preds"}
_AFTER_UPDATE = {"grads", "updates", "opt_state", "loss_states", "loss_total"}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Auxiliaries:
    """The losses, metrics and summaries of a step or an evaluator. It computes their states from a `Context`.

    Attributes:
        losses: What is minimized, by name. By default these are the `Trainer`'s `train_losses`.
        metrics: Numbers to log, by name. By default these are its `train_metrics`.
        summaries: Histograms, images and text to log, by name. By default these are its `train_summaries`.
        model: The model whose own losses are added to `losses`. `TrainStep.bind` sets this to the step's.
        field_prefix: What error messages put before `losses.NAME`, to name the field of the config.

    Example:
        >>> aux = trainer.Auxiliaries(losses={"fit": trainer.losses.L2(preds="preds", targets="batch.y")})
        >>> sorted(aux.wanted_keys)
        ['batch.y', 'preds']
    """

    losses: Mapping[str, Loss] = from_root("train_losses", {})
    metrics: Mapping[str, Metric] = from_root("train_metrics", {})
    summaries: Mapping[str, Summary] = from_root("train_summaries", {})
    model: AnyModel | BoundModel | None = from_root("model", None)
    field_prefix: str = "train_"

    @property
    def all_losses(self) -> Mapping[str, Loss]:
        """The model's own losses and `losses`, which replace those of the same name."""
        if "total" in self.losses:
            raise ConfigError(f"{self.field_prefix}losses.total: that name is taken by the sum of all losses.")
        of_model = {} if self.model is None else as_bound(self.model).own_losses()
        return {**of_model, **self.losses}

    @property
    def wanted_keys(self) -> frozenset[str]:
        """Every key that a loss, a metric or a summary reads."""
        groups: list[Mapping[str, Any]] = [self.all_losses, self.metrics, self.summaries]
        return frozenset(key for group in groups for item in group.values() for key in item.keys().values())

    def choose_losses(self, names: Sequence[str] | None) -> list[str]:
        """Returns the names of the losses to minimize: `names` after checking them, or all if that is None."""
        field, known = "compute_gradients(losses=...)", list(self.all_losses)
        if not known:
            raise ConfigError("train_losses is empty, so there is nothing to minimize.")
        if names is None:
            return known
        if isinstance(names, str) or not names:
            raise ConfigError(f"{field} needs a list with at least one name, not {names!r}.")
        if unknown := [name for name in names if name not in known]:
            raise ConfigError(f"{field}: train_losses has no {unknown[0]!r}. {suggest(unknown[0], known)}")
        return [name for name in known if name in names]

    def total(self, loss_states: Mapping[str, State], step: Any) -> jax.Array:
        """Returns the sum of the losses in `loss_states`, each with its weight at `step`."""
        losses = {name: loss for name, loss in self.all_losses.items() if name in loss_states}
        return sum(
            (loss.weight_at(step) * loss_states[name].compute() for name, loss in losses.items()), jnp.float32(0)
        )

    def observe(self, context: Context) -> Context:
        """Returns `context` with the states of the losses, and of the metrics and summaries that read a microbatch."""
        loss_states, by_products = dict(context.loss_states), {}
        for name, loss in self.all_losses.items():
            if name not in loss_states:
                loss_states[name] = self._call(loss, "get_state", context, f"losses.{name}")
                for key, state in self._call(loss, "get_metrics", context, f"losses.{name}").items():
                    by_products[f"{name}/{key}" if key in by_products or key in self.metrics else key] = state
        context = context.replace(loss_states=loss_states, metric_states={**by_products, **context.metric_states})
        return self._fill(context, whole_update=False)

    def observe_whole(self, context: Context) -> Context:
        """Returns `context` with the states of the metrics and summaries that need no microbatch."""
        return self._fill(context, whole_update=True)

    def update_context(self, context: Context) -> Context:
        """Returns the `context` of a whole update with every state that it still lacks."""
        context = self.observe(context)
        if context.loss_total is None:
            context = context.replace(loss_total=self.total(context.loss_states, context.step))
        finished = {name: _of_one_update(state) for name, state in context.loss_states.items()}
        context = self.observe_whole(context).replace(loss_states=finished)
        if context.grads is None:
            return context
        grad_norm = Average.of(optax.tree.norm(context.grads))
        return context.replace(metric_states={"grad_norm": grad_norm, **context.metric_states})

    def states(self, context: Context, *, losses: bool, metrics: bool, summaries: bool) -> "AuxiliariesState":
        """Returns the states in a context, with each loss's weight.

        Args:
            context: A context whose states have been computed.
            losses: Whether to include the losses.
            metrics: Whether to include the metrics.
            summaries: Whether to include the summaries.
        """
        weights = {name: loss.weight_at(context.step) for name, loss in self.all_losses.items()}
        weighted = {n: Weighted(state, Average.of(weights.get(n, 1))) for n, state in context.loss_states.items()}
        return AuxiliariesState(
            loss_states=weighted if losses else {},
            metric_states=dict(context.metric_states) if metrics else {},
            summary_states=dict(context.summary_states) if summaries else {},
            source=self,
        )

    def check_host_summaries(self, model: Runner) -> None:
        """Raises the errors of the summaries that are computed outside `jit`, as far as that needs no weights."""
        for name, summary in self.summaries.items():
            if isinstance(summary, HostSummary):
                with blaming(f"{self.field_prefix}summaries.{name}"):
                    summary.check(model)

    def host_summaries(self, model: Runner, weights: Context) -> dict[str, TextValue]:
        """Returns the summaries that are computed outside `jit`, such as `Answers`, from a context of `weights`."""
        values = {}
        for name, summary in self.summaries.items():
            field = f"summaries.{name}"
            if isinstance(summary, HostSummary) and (value := self._call(summary, "on_host", weights, field, model)):
                values[f"summaries/{name}"] = value
        return values

    def _fill(self, context: Context, *, whole_update: bool) -> Context:
        filled = {"metrics": dict(context.metric_states), "summaries": dict(context.summary_states)}
        for group, states in filled.items():
            for name, item in getattr(self, group).items():
                if isinstance(states.get(name), Logged):
                    raise ConfigError(f"context.log: there is already a metric named {name!r}.")
                if name in states or whole_update == looks_at_microbatch(item):
                    continue
                if isinstance(context.batch, Microbatches) and _roots(item) & PER_MICROBATCH:
                    raise ConfigError(
                        f"{self.field_prefix}{group}.{name} reads both a microbatch and the whole update "
                        f"({', '.join(sorted(_roots(item)))}), which never exist together. Split it in two."
                    )
                states[name] = self._call(item, "get_state", context, f"{group}.{name}")
        return context.replace(metric_states=filled["metrics"], summary_states=filled["summaries"])

    def _call(self, item: Any, method: str, context: Context, field: str, *args: object) -> Any:
        inputs = gather(context, item.keys(), self.field_prefix + field)
        with blaming(self.field_prefix + field):
            return getattr(item, method)(*args, **inputs)


def _of_one_update(state: State) -> State:
    """A coupled loss becomes its value, or a log line would couple the examples of all the updates that it covers."""
    return Average.of(state.compute()) if type(state).coupling is State.coupling else state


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
    """The states that a step was asked to return. Merge those of several steps, and `compute` the values.

    Attributes:
        loss_states: The state of each loss, with its weight.
        metric_states: The state of each metric.
        summary_states: The state of each summary.
        error: With `checkify_error_categories`, a `checkify.Error`.
        guard: The train state's `guard` after the step, in a copy that outlives the donated state.
        source: The losses, metrics and summaries that the states belong to.

    Example:
        >>> trainer.AuxiliariesState(metric_states={"gap": trainer.metrics.Average(3.0, 2.0)}).compute()
        {'metrics/gap': 1.5}
    """

    loss_states: Mapping[str, State] = struct.field(default_factory=dict)
    metric_states: Mapping[str, State] = struct.field(default_factory=dict)
    summary_states: Mapping[str, State] = struct.field(default_factory=dict)
    error: Any = None
    guard: Any = None
    source: Auxiliaries = struct.field(pytree_node=False, default=Auxiliaries())

    def merge(self, other: Self) -> Self:
        """Returns the states of these steps and of the later ones in `other` together."""

        def join(a: Mapping[str, State], b: Mapping[str, State]) -> dict[str, State]:
            return {**a, **b, **{name: a[name].merge(b[name]) for name in a if name in b}}

        return other.replace(
            loss_states=join(self.loss_states, other.loss_states),
            metric_states=join(self.metric_states, other.metric_states),
            summary_states=join(self.summary_states, other.summary_states),
        )

    def per_update(self) -> Self:
        """Given the merged states of several steps, returns those in which each sum is that of the average step."""
        updates = max(
            (state.weight.count for state in self.loss_states.values() if isinstance(state, Weighted)), default=1
        )

        def scaled(state: Any) -> Any:
            is_mean = not isinstance(state, Average) or len(state.divisors) == 1
            return state if is_mean else jax.tree.map(lambda leaf: leaf / updates, state)

        return jax.tree.map(scaled, self, is_leaf=lambda node: isinstance(node, Average))

    def compute(self, examples: Sequence[Any] = ()) -> dict[str, Any]:
        """Returns the values, by the names that they are logged under.

        The losses are weighted, so they add up to `losses/total`.

        Args:
            examples: The examples of the data set, for metrics and summaries that read more than arrays.
        """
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
