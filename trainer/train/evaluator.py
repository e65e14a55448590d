"""Evaluators: when they run, and the usual one, which computes losses, metrics and summaries."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

import jax
import numpy as np

from trainer.core.context import Context
from trainer.core.from_root import from_root
from trainer.core.microbatches import Microbatches, each_microbatch, sample_of
from trainer.core.subclassing import Subclassable
from trainer.core.trees import Tree
from trainer.data.dataset import Dataset
from trainer.data.feed import Feed
from trainer.data.pipeline import HeldOut, Pipeline
from trainer.data.readers import FileFormat
from trainer.errors import check_at_least_one
from trainer.losses.base import Loss
from trainer.metrics.base import Metric
from trainer.metrics.basic import Accuracy, MicroF1
from trainer.metrics.roc import RocAuc
from trainer.models.binding import BoundModel
from trainer.summaries.base import Summary
from trainer.summaries.confusion import ConfusionMatrix
from trainer.system import console
from trainer.train import coupling
from trainer.train.auxiliaries import Auxiliaries, AuxiliariesState, needs_update
from trainer.train.computing import compiler_options, computing
from trainer.train.runner import StepRunner
from trainer.train.state import TrainState
from trainer.train.step import TrainStep

__all__ = ["ClassifierEvaluator", "Evaluator"]


class Evaluation(Protocol):
    """An evaluator at work in one launch. It keeps its compiled programs from one run to the next."""

    def check(self, state_shapes: TrainState, dataset: Dataset) -> Collection[str] | None:
        """Raises the errors that can be found with no weights. Returns the names that it will log, if it can tell."""

    def run(self, state: TrainState, dataset: Dataset, between_batches: Callable[[], None]) -> dict[str, Any]:
        """Returns the values to log, by name. `between_batches` raises if the run has been told to stop."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseEvaluator(Subclassable):
    """Runs at the end of training, and on a schedule if it has one. Its name in `evals` is its `split` in the logs.

    Attributes:
        ds: What to evaluate on. With none, this evaluator is off.
        every: Also run after every so many updates.
        at_start: Also run before the first update.
    """

    ds: Pipeline | HeldOut | None = from_root("eval_ds", None)
    every: int | None = None
    at_start: bool = False

    def __post_init__(self) -> None:
        check_at_least_one(self, "every")

    def is_due(self, step: int, last_step: int) -> bool:
        """Whether it runs after `step` updates, in a run of `last_step`."""
        if step == last_step:
            return True
        if step == 0:
            return self.at_start
        return self.every is not None and step % self.every == 0

    def data(self) -> Pipeline | HeldOut | None:
        """Returns the data to load for this evaluator, which is `ds` unless a subclass has other ways to name it."""
        return self.ds

    def on_files(
        self, paths: Sequence[str], *, columns: Mapping[str, str] | None = None, format: FileFormat | None = None
    ) -> Self:
        """Returns the same evaluator for the files at `paths`, which may have other `columns` or another `format`."""
        return dataclasses.replace(self, ds=HeldOut(path=paths, columns=columns, format=format))

    def wanted_keys(self, name: str, model: BoundModel) -> frozenset[str]:
        """Returns the keys that it reads when it evaluates `model`. A model column is computed only if it is read."""
        return frozenset()

    def start(self, name: str, trainstep: TrainStep, total_steps: Callable[[], int]) -> Evaluation:
        """Returns what evaluates the model of `trainstep` under this `name`. `total_steps` gives the run's length."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluator(BaseEvaluator):
    """Computes losses, metrics and summaries over a data set, counting each example once.

    Attributes:
        losses: By default those of training.
        metrics: By default those of training, less any that read gradients or updates.
        summaries: By default none.

    Example:
        >>> evaluator = trainer.Evaluator(every=100)
        >>> [step for step in (0, 50, 100, 130) if evaluator.is_due(step, last_step=130)]
        [100, 130]
    """

    takes_trees = True

    losses: Mapping[str, Loss] = from_root("train_losses", {})
    metrics: Mapping[str, Metric] = from_root("train_metrics", {})
    summaries: Mapping[str, Summary] = dataclasses.field(default_factory=dict)

    def wanted_keys(self, name: str, model: BoundModel) -> frozenset[str]:
        return self.auxiliaries(name, model).wanted_keys

    def start(self, name: str, trainstep: TrainStep, total_steps: Callable[[], int]) -> Evaluation:
        aux = self.auxiliaries(name, trainstep.bound_model)
        return ForwardPasses(name, dataclasses.replace(trainstep, aux=aux, frozen_models=trainstep._frozen.models))

    def auxiliaries(self, name: str, model: BoundModel) -> Auxiliaries:
        """Returns what it computes, with the model's own losses."""
        metrics = {key: metric for key, metric in self.metrics.items() if not needs_update(metric)}
        return Auxiliaries(
            losses=self.losses, metrics=metrics, summaries=self.summaries, model=model, field_prefix=f"evals.{name}."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierEvaluator(Evaluator):
    """An `Evaluator` that also logs `metrics/roc_auc`, and a confusion matrix as `summaries/confusion`.

    Both read the same keys as the first `Accuracy` or `MicroF1` among its metrics. With neither, as in regression, it
    adds nothing.

    Attributes:
        train_ds: The pipeline whose `label_names` the matrix shows, if it has any. By default it is the trainer's.

    Example:
        >>> evals = {"eval": trainer.ClassifierEvaluator(every=100)}
    """

    takes_trees = True

    train_ds: Pipeline | Feed | None = from_root("train_ds", None)

    def auxiliaries(self, name: str, model: BoundModel) -> Auxiliaries:
        aux = super().auxiliaries(name, model)
        usual = next((metric for metric in self.metrics.values() if type(metric) in (Accuracy, MicroF1)), None)
        if usual is None:
            return aux
        inputs = vars(usual).copy()
        confusion = ConfusionMatrix(label_names=getattr(self.train_ds, "label_names", None), **inputs)
        inputs.pop("threshold", None)
        return dataclasses.replace(
            aux,
            metrics={**aux.metrics, "roc_auc": aux.metrics.get("roc_auc", RocAuc(**inputs))},
            summaries={"confusion": confusion, **aux.summaries},
        )


class ForwardPasses:
    """Compiles once for each shape of microbatch."""

    def __init__(self, name: str, trainstep: TrainStep) -> None:
        self.name, self.aux = name, trainstep.aux
        self._trainstep = trainstep
        options = compiler_options(deterministic=trainstep.deterministic)
        self._observe = jax.jit(self._microbatch_states, compiler_options=options)
        self._observe_weights = jax.jit(self._weight_states)

    def check(self, state_shapes: TrainState, dataset: Dataset) -> None:
        batch = dataset.collator(self._trainstep.sharding.batch_shards)(dataset.once()[0])
        jax.eval_shape(self._microbatch_states, state_shapes, sample_of(batch.arrays), np.int32(0))
        jax.eval_shape(self._observe_weights, state_shapes)
        self.aux.check_host_summaries(StepRunner(self._trainstep))

    def check_coupling(self, state: TrainState, dataset: Dataset, update_size: int) -> None:
        """A loss that couples examples means something only on all of them, or on whole batches like training's."""
        collate, blocks = dataset.collator(self._trainstep.sharding.batch_shards), dataset.once()
        is_split = isinstance(collate(blocks[0]).arrays, Microbatches)
        if is_split or dataset.pipeline.batch_size != update_size:
            batches = (collate(block).arrays for block in blocks[: 2 * coupling.TRIALS])
            remedy = f"evaluate with training's batch_size, {update_size}, and without microbatches"
            coupling.refuse_coupled_losses(self._trainstep, state, batches, remedy)

    def run(self, state: TrainState, dataset: Dataset, between_batches: Callable[[], None]) -> dict[str, Any]:
        state = state.for_inference
        values = _merge_evenly(self._each_state(state, dataset, between_batches)).compute(dataset.examples)
        return values | self.aux.host_summaries(StepRunner(self._trainstep), state.weights)

    def _each_state(
        self, state: TrainState, dataset: Dataset, between_batches: Callable[[], None]
    ) -> Iterator[AuxiliariesState]:
        sharding = self._trainstep.sharding
        collate, blocks = dataset.collator(sharding.batch_shards), dataset.once()
        running = self._observe_weights(state)
        number = 0
        for block in console.track(blocks, f"Evaluating {self.name}, batch", len(blocks)):
            between_batches()
            for microbatch in each_microbatch(collate(block).arrays):
                # The device works on this microbatch while the host merges the one before.
                finished = running
                running = self._observe(state, sharding.put_batch(microbatch), np.int32(number))
                yield jax.device_get(finished)
                number += 1
        yield jax.device_get(running)

    def _microbatch_states(self, state: TrainState, microbatch: Tree, number: jax.Array) -> AuxiliariesState:
        context = self._trainstep.forward(state, microbatch, train=False, microbatch=number)
        # As in training, a loss may compute on each device's shard.
        with computing(self._trainstep.sharding, self._trainstep.precision, state):
            return self._states(self.aux.observe(context))

    def _weight_states(self, state: TrainState) -> AuxiliariesState:
        return self._states(self.aux.observe_whole(state.weights))

    def _states(self, context: Context) -> AuxiliariesState:
        states = self.aux.states(context, losses=True, metrics=True, summaries=True)
        return jax.lax.with_sharding_constraint(states, self._trainstep.sharding.replicated)


def _merge_evenly(states: Iterable[AuxiliariesState]) -> AuxiliariesState:
    """Merges in order, but in equal halves. One by one, each merge would copy all the rows collected so far."""
    halves: list[AuxiliariesState] = []
    for count, state in enumerate(states, start=1):
        halves.append(state)
        while count % 2 == 0:
            halves[-2:] = [halves[-2].merge(halves[-1])]
            count //= 2
    return functools.reduce(AuxiliariesState.merge, halves)
