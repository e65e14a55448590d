"""Everything about a launch that can be worked out and checked before any weight is loaded."""

import collections
import dataclasses
import functools
import gc
import itertools
import pathlib
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from etils import epath

from trainer.config.names import is_users_path
from trainer.core.keys import lookup, parse_path
from trainer.core.microbatches import Microbatches, sample_of
from trainer.core.quantized import count_parameters, quantized_in
from trainer.core.subclassing import takes_trees
from trainer.core.trees import Tree
from trainer.data.dataset import Dataset
from trainer.data.feed import Batch, Launch, Sampling
from trainer.data.sharing import Sharing
from trainer.errors import ConfigError, DataError, suggest
from trainer.models.binding import as_model
from trainer.runs import claim, export
from trainer.runs.directory import RunDirectory
from trainer.sampling.sampler import Workload
from trainer.system import console, devices
from trainer.train import checks, coupling
from trainer.train.auxiliaries import PER_MICROBATCH
from trainer.train.computing import StepResult, computing, resolve_precision, step_options
from trainer.train.evaluator import Evaluation, ForwardPasses
from trainer.train.runner import StepRunner
from trainer.train.sharding import placed_shapes
from trainer.train.sharing import check_switches, describe_sharing, sharing_for
from trainer.train.state import TrainState
from trainer.train.step import TrainStep

if TYPE_CHECKING:
    from trainer.train.trainer import Trainer

_MOST_MEMORY_FOR_STATE = 0.6  # The rest is for activations.


class Plan:
    """A trainer with its data loaded, its mesh chosen and its step bound. Each fact is worked out when it is needed."""

    def __init__(self, trainer: "Trainer", trainstep: TrainStep) -> None:
        self.trainer = trainer
        self.feed = trainer.datasets.feed
        self._given_step = trainstep

    @classmethod
    def fitting(cls, trainer: "Trainer") -> Self:
        """Unless the mesh is given, the plan with the least `fsdp` whose state fits in a device's memory."""
        plan, given = cls(trainer, trainer.trainstep), trainer.trainstep.sharding
        if given.dp is not None or given.fsdp is not None or (replicas := given.mesh.shape["dp"]) == 1:
            return plan
        shapes, target = plan.state_shapes, devices.current()
        room = _MOST_MEMORY_FOR_STATE * (target.memory_bytes - target.reserve_bytes)
        held = (shapes, {"gradients": shapes.params, "their sum": shapes.params})
        for fsdp in (size for size in range(1, replicas + 1) if replicas % size == 0):
            sharding = dataclasses.replace(plan.trainstep.sharding, fsdp=fsdp)
            if sharding.bytes_per_device(held) <= room:
                break
        return plan if fsdp == 1 else cls(trainer, dataclasses.replace(plan.trainstep, sharding=sharding))

    @functools.cached_property
    def trainstep(self) -> TrainStep:
        """The step, bound to the shapes of the first batch."""
        return self._given_step.bind(self.batch_shapes)

    @functools.cached_property
    def evaluations(self) -> dict[str, Evaluation]:
        trainer = self.trainer
        return {
            name: trainer.evals[name].start(name, self.trainstep, lambda: trainer.total_steps)
            for name in trainer.datasets.evals
        }

    @functools.cached_property
    def peak_flops(self) -> float | None:
        """Of all devices together."""
        target = devices.current()
        per_device = self.trainer.peak_flops or target.peak_flops(resolve_precision(self.trainstep.precision))
        return None if per_device is None else per_device * target.count

    @functools.cached_property
    def _checkify_errors(self) -> frozenset[type]:
        return checks.error_types(self.trainer.checkify_error_categories)

    def first_batches(self, count: int) -> list[Batch]:
        """On the host, and without the values of the columns that need the model."""
        batches = []
        for batch in itertools.islice(self.feed.batches(self._dry_launch()), count):
            if not isinstance(batch, Batch):
                when = "While launch.updates is 0, train_ds" if callable(batch) else "train_ds"
                raise ConfigError(f"{when} must give each batch as a trainer.data.Batch, not a {type(batch).__name__}.")
            batches.append(batch)
        if not batches:
            raise DataError("train_ds gives no batch.")
        return batches

    @functools.cached_property
    def workload(self) -> Workload | None:
        """What the feed asks of its sampler, if it is one of ours that has a sampler."""
        return self.feed.workload(self._dry_launch()) if isinstance(self.feed, Sampling) else None

    def _dry_launch(self) -> Launch:
        step = self._given_step  # Binding it takes a batch, which this launch is to give.
        return Launch(
            position={}, updates=0, model=StepRunner(step, wanted_keys=self._wanted_keys, sharing=self._sharing)
        )

    @functools.cached_property
    def _sharing(self) -> Sharing:
        """Whether the training batches may be trees."""
        train, step = self.trainer.datasets.by_split.get("train"), self._given_step
        model = StepRunner(step, wanted_keys=self._wanted_keys)
        return sharing_for(model, "train_ds", train.pipeline if train else self.feed, train, step.aux)

    def _evaluation_sharing(self, name: str, dataset: Dataset) -> Sharing:
        evaluator, evaluation = self.trainer.evals[name], self.evaluations[name]
        if not takes_trees(evaluator) or not isinstance(evaluation, ForwardPasses):
            return Sharing(obstacle=f"evals.{name}")
        model = StepRunner(self.trainstep, wanted_keys=self._wanted_keys)
        return sharing_for(model, f"evals.{name}.ds", dataset.pipeline, dataset, evaluation.aux)

    @functools.cached_property
    def _wanted_keys(self) -> frozenset[str]:
        """The keys that training and the evaluators read. They decide which model columns a batch has."""
        step, evals = self._given_step, self.trainer.evals
        keys = dataclasses.replace(step.aux, model=step.bound_model).wanted_keys
        return keys.union(*(evals[name].wanted_keys(name, step.bound_model) for name in self.trainer.datasets.evals))

    @property
    def batch_shapes(self) -> Tree:
        return self._first_batch.arrays

    @functools.cached_property
    def _first_batch(self) -> Batch:
        """With shapes in the place of its arrays."""
        sharding, batch = self._given_step.sharding, self.first_batches(1)[0]

        def shape(leaf: np.ndarray, place: jax.NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), sharding=place)

        return dataclasses.replace(batch, arrays=jax.tree.map(shape, batch.arrays, sharding.of_batch(batch.arrays)))

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        init = functools.partial(self.trainstep.init, self.batch_shapes, skip_transforms=True)
        return placed_shapes(jax.eval_shape(init), self.trainstep.sharding)

    def step(self, state: TrainState, batch: Tree, *, summaries: bool = False) -> StepResult:
        return self.trainstep.step(
            state,
            batch,
            return_losses=True,
            return_metrics=True,
            return_summaries=summaries,
            checkify_error_categories=self._checkify_errors,
        )

    def compile(self) -> jax.stages.Compiled:
        """The program that `step` runs. It has the same name too, so a launch finds it in the cache of programs."""

        def train_step(state: TrainState, batch: Tree) -> StepResult:
            return self.step(state, batch)

        traced = jax.jit(train_step, donate_argnums=0).trace(self.state_shapes, self.batch_shapes)
        return traced.lower().compile(step_options(lambda: traced, deterministic=self.trainstep.deterministic))

    @console.doing("Checking the step")
    def check(self) -> None:
        """Traces the step and the evaluators, so that every key is resolved against the real shapes."""
        shapes = self.state_shapes
        self._check_pipelines()
        self.feed.check(self._dry_launch())
        jax.eval_shape(self.step, shapes, self.batch_shapes)
        self.trainstep.aux.check_host_summaries(StepRunner(self.trainstep))
        logged = self._trace_evaluators()
        if (best_metric := self.trainer.checkpointer.best_metric) is None:
            return
        name = best_metric.partition("/")[0]
        if name not in self.evaluations:
            hint = suggest(name, self.evaluations)
            raise ConfigError(f"checkpointer.best_metric starts with an evaluator's name, not {name!r}. {hint}")
        if not self.trainer.evals[name].every:
            raise ConfigError(f"checkpointer.best_metric needs evaluations to choose from: set evals.{name}.every.")
        if names := logged[name]:
            self.check_best_metric_is_among(name, names)

    def check_evaluators(self) -> None:
        """The part of `check` that matters when nothing is trained."""
        self._check_pipelines()
        self._trace_evaluators()

    def _check_pipelines(self) -> None:
        for dataset in self.trainer.datasets.by_split.values():
            self.trainstep.bound_model.check_pipeline(dataset.pipeline)
        if train := self.trainer.datasets.by_split.get("train"):
            self.trainstep._frozen.check_pipeline(train.pipeline)
        check_switches(self.trainstep.bound_model, self._sharing)

    def _trace_evaluators(self) -> dict[str, Collection[str] | None]:
        """Returns the names that each will log, where it can tell."""
        data = self.evaluation_data((), self.initial_model(None, {}))
        return {name: self.evaluations[name].check(self.state_shapes, dataset) for name, dataset in data.items()}

    def check_best_metric_is_among(self, evaluator: str, logged: Collection[str]) -> None:
        """Raises if `best_metric` names this evaluator, and none of the values that it logs."""
        split, _, value = (self.trainer.checkpointer.best_metric or "").partition("/")
        if split == evaluator and value not in logged:
            raise ConfigError(f"checkpointer.best_metric: {evaluator} has no {value!r}. {suggest(value, logged)}")

    @console.doing("Checking the losses")
    def check_coupling(self, state: TrainState) -> None:
        """Raises if a loss of the user's would change with the way that this launch splits its examples."""

        def batches() -> Iterator[Tree]:
            yield from (batch.arrays for batch in self.first_batches(2 * coupling.TRIALS))

        if self._splits_updates():
            remedy = "train without microbatches"
            coupling.refuse_coupled_losses(self.trainstep, state, batches(), remedy)
        for name, dataset in self.evaluation_data((), self.initial_model(None, {})).items():
            if isinstance(evaluation := self.evaluations[name], ForwardPasses):
                evaluation.check_coupling(state, dataset, self.trainer.train_ds.batch_size)

    def _splits_updates(self) -> bool:
        """On any mesh, a loss sees a plain batch whole. But replicas may each take their own rows of a microbatch."""
        batch, sharding = self.batch_shapes, self.trainstep.sharding
        if not isinstance(batch, Microbatches):
            return False
        with sharding.placing():
            return sum(stack.capacity for stack in batch.stacks) > 1 or sharding.has_separate_replicas(batch)

    def key_shapes(self) -> dict[str, Tree]:
        """The shapes at every key of the model, the losses and the metrics that reads a microbatch."""
        keys = sorted({*as_model(self.trainstep.model).input_keys().values(), *self.trainstep.aux.wanted_keys})

        def read(state: TrainState, batch: Tree) -> dict[str, Tree]:
            context = self.trainstep.forward(state, sample_of(batch), train=True)
            shown = [key for key in keys if parse_path(key)[0] in PER_MICROBATCH]
            return {key: lookup(context, key) for key in shown if key.partition(".")[0] not in set(shown) - {key}}

        return jax.eval_shape(read, self.state_shapes, self.batch_shapes)

    def describe(self) -> None:
        step, shapes = self.trainstep, self.state_shapes
        mesh, precision = step.sharding.mesh, resolve_precision(step.precision)
        trained, every = count_parameters(shapes.params), count_parameters(shapes.all_params)
        share = "" if trained == every else f", {trained:,} of them trained"
        if quantized := quantized_in(shapes.all_params):
            share += f" and {count_parameters(quantized):,} in {quantized[0].format}"
        layout = "".join(f" {axis}={size}" for axis, size in mesh.shape.items() if size > 1)
        console.say(
            f"{every:,} parameters{share}; {self.trainer.total_steps:,} updates of {self.trainer.train_ds.batch_size} "
            f"in {precision} on {mesh.size} × {mesh.devices.flat[0].device_kind}{layout}"
        )
        with computing(step.sharding, precision, shapes):
            if choices := step.bound_model.cost.describe_choices(sample_of(self.batch_shapes), precision):
                console.say("; ".join(choices))
        if self._first_batch.distinct_tokens is not None:
            console.say(describe_sharing(self._first_batch, self._sharing))
        if "batch_stats" in shapes.collections and isinstance(self.batch_shapes, Microbatches):
            console.say("Batch statistics are computed for each microbatch, so the results depend on its size.")

    def take_over(self, directory: RunDirectory, record: Mapping[str, Any], *, step: int, finished: bool) -> None:
        """Writes the record of a launch that goes on from `step`, and keeps what its export will need."""
        datasets = self.trainer.datasets
        claim.take_over(directory, record, step=step, finished=finished)
        if step < self.trainer.total_steps:
            train = datasets.by_split.get("train")
            export.prepare_export(self.trainstep.bound_model, train.pipeline if train else None, directory)

    @console.doing("Loading the weights")
    def init_state(self) -> TrainState:
        state = self.trainstep.init(self.batch_shapes)
        if train := self.trainer.datasets.by_split.get("train"):
            self.trainstep.bound_model.check_loaded(train.pipeline)
        # A subclass's `init` may have added arrays that are not on the mesh, or that share a buffer with `params`.
        places = self.trainstep.sharding.of_state(state)
        return state.replace(extra=jax.device_put(state.extra, places.extra, may_alias=False))

    def initial_model(
        self, state: TrainState | None, digests: dict[str, str], folder: epath.Path | None = None
    ) -> StepRunner:
        """The model before its first update. If `state` is from then, the weights need not be loaded again."""
        initial = None
        if state is not None and not state.step:
            initial = state.replace(opt_state=None, ema=None, frozen_models={})
        return StepRunner(
            self.trainstep,
            state=initial,
            wanted_keys=self._wanted_keys,
            sharing=self._sharing,
            folder=folder,
            digests=digests,
        )

    def evaluation_data(self, names: Collection[str], model: StepRunner) -> dict[str, Dataset]:
        """Each evaluator's data with its model columns, whose values are computed only for those in `names`."""
        data = {}
        for name, dataset in self.trainer.datasets.evals.items():
            shared = dataclasses.replace(dataset, sharing=self._evaluation_sharing(name, dataset))
            data[name] = dataset.pipeline.prepare(shared, dataset.once() if name in names else [], model)
        return data


def check_schedules_are_used(trainer: "Trainer") -> None:
    """A function is used if a part of the trainer holds it, however deep. A number leaves no such trace."""
    parts = [trainer.optimizer, trainer.train_losses, trainer.trainstep, trainer.callbacks, trainer.train_ds]
    for name, schedule in trainer.schedules.items():
        alike = (held for held in _everything_in(parts) if type(held) is type(schedule))
        if callable(schedule) and schedule not in alike:
            raise ConfigError(
                f"nothing uses schedules.{name}, so it would only be logged. Give it to the optimizer or a loss, as "
                f"cfg.ref.schedules[{name!r}] in a config, or take it out of `schedules`."
            )


def _everything_in(parts: list[object]) -> Iterator[object]:
    """Yields the nearest objects first. An optimizer keeps its arguments only in closures, which this looks into.

    It stops at the classes and the module-level names of libraries, which lead to nearly every object in the process.
    """
    waiting, seen = collections.deque(parts), set()
    while waiting:
        if id(holder := waiting.popleft()) in seen or isinstance(holder, types.ModuleType):
            continue
        seen.add(id(holder))
        yield holder
        if isinstance(holder, types.FunctionType):  # Of its module's names, it holds only those that it mentions.
            mentioned = [holder.__globals__.get(name) for name in holder.__code__.co_names]
            if _is_library(holder.__globals__.get("__name__", "")):
                yield from mentioned
            else:
                waiting.extend(mentioned)
            waiting.extend([holder.__closure__, holder.__defaults__, holder.__kwdefaults__, holder.__dict__])
        elif not (isinstance(holder, type) and _is_library(holder.__module__)):
            waiting.extend(gc.get_referents(holder))


@functools.cache
def _is_library(module: str) -> bool:
    if module.partition(".")[0] in ("trainer", *sys.builtin_module_names):
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and not is_users_path(pathlib.Path(file))
