"""The root of every experiment."""

import contextlib
import dataclasses
import errno
import functools
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import optax

from trainer.checkpoints.checkpointer import Checkpointer
from trainer.checkpoints.init_transform import InitTransform
from trainer.config import Node, build
from trainer.core.from_root import Copies, Deferred, inherit
from trainer.core.marks import MayChange
from trainer.data.dataset import Dataset
from trainer.data.feed import Feed
from trainer.data.inputs import Inputs
from trainer.data.pipeline import HeldOut, Pipeline
from trainer.data.readers import FileFormat
from trainer.errors import ConfigError, TrainingError, blaming, check_at_least_one
from trainer.losses.base import Loss
from trainer.metrics.base import Metric
from trainer.models.frozen import FrozenModel
from trainer.models.hooks import ModelHooks
from trainer.models.protocol import AnyModel
from trainer.runs.claim import as_begun, claim
from trainer.runs.directory import RunDirectory
from trainer.runs.record import describe
from trainer.runs.settings import Settings
from trainer.summaries.base import Summary
from trainer.system import console, devices, hosts, runtime
from trainer.train.callbacks import Callback
from trainer.train.computing import Precision, StepResult
from trainer.train.datasets import Datasets
from trainer.train.evaluator import BaseEvaluator, Evaluator
from trainer.train.loop import Run
from trainer.train.plan import Plan, check_schedules_are_used
from trainer.train.predicting import Predicting
from trainer.train.results import Results, Step
from trainer.train.rng import RngStreams
from trainer.train.sharding import ShardingStrategy
from trainer.train.state import StaticLossScale, TrainState
from trainer.train.step import TrainStep
from trainer.writers import TensorBoard, Writer

__all__ = ["Trainer"]

_DECIDING_THE_LENGTH = ("seed", "model", "train_ds", "eval_ds", "num_epochs")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Trainer:
    """A data pipeline, a model, losses and an optimizer, joined by keys. It is the root of every config.

    Attributes:
        seed: Drives initialization, shuffling, the held-out split and dropout.
        workdir: The run's directory. With none, nothing is written; the command line picks one under `runs/`.
        model: A Flax module. Its fields of type `Key` say where it finds its inputs.
        train_ds: The training data: a pipeline, or a feed of your own.
        eval_ds: What the evaluators read unless they name their own data. `None` turns them off.
        optimizer: Any optax transformation.
        schedules: Functions of the step, or numbers, which are logged. Pass each on with `cfg.ref.schedules[name]`.
        rng_streams: The random keys that the model is given, such as `dropout`.
        sharding: The mesh of devices, and how the state and the batch are split over it.
        init_transform: Loads or changes the weights before the first update, after the model has loaded its own.
        freeze: Patterns over dotted parameter paths. What they match gets no gradient and no optimizer state.
        precision: The type of the computation, over float32 weights. By default the best for the device.
        loss_scale: By default dynamic for float16, and otherwise none.
        deterministic: On a GPU, use only operations that give the same bits each time, at some cost in speed.
        skip_nonfinite: An update whose loss or gradient is not finite changes nothing but the step, and is counted.
        max_nonfinite_updates: The run stops after this many such updates in a row.
        break_on_nan: Stop at the first NaN loss.
        ema_decay: Keeps a moving average of the weights, such as 0.999, which is what is evaluated and exported.
        frozen_models: Models that are run and not trained, such as a teacher. Losses read `frozen_preds.NAME`.
        train_losses: The losses by name. Their weighted sum is minimized.
        train_metrics: The metrics to log, by name.
        train_summaries: The histograms, images and texts to log, by name.
        trainstep: Makes one update. Subclass `TrainStep` for an update of your own.
        evals: The evaluators. Each one's name is its `split` in the logs.
        checkpointer: When checkpoints are saved, and which are kept.
        num_train_steps: The run's length in updates. If unset, `num_epochs` gives it.
        num_epochs: The run's length in passes over the data. It may be a fraction.
        stop_after_steps: End this launch after so many updates. The run's length and schedules stay as they are.
        early_stopping_patience: Finish after so many evaluations with no better `checkpointer.best_metric`.
        log_metrics_every: The number of updates that one line of the log covers.
        log_summaries_every: The number of updates between summaries.
        writers: Where logs go besides `metrics.jsonl`.
        callbacks: Code to run after updates, evaluations and saves.
        profile_steps: The first and the last update to record with `jax.profiler`.
        peak_flops: One device's FLOP/s at best, for `perf/flops_utilization`, if it is no device that we know.
        shared_cache: A folder for model columns, such as reference scores, that several runs share.
        checkify_error_categories: `"nan"`, `"div"`, `"float"`, `"index"`, `"user"`, or a set from `checkify`. A
            check that fails ends the run, and names the file and line.
        jit: Turn it off to step through an update in a debugger.

    Example:
        >>> import flax.linen as nn
        >>> class Line(nn.Module):
        ...     x: trainer.Key = "batch.x"
        ...
        ...     @nn.compact
        ...     def __call__(self, x):
        ...         return nn.Dense(1)(x)
        >>> run = trainer.Trainer(
        ...     model=Line(),
        ...     train_ds=trainer.data.InMemory(data={"x": np.ones((64, 1)), "y": np.ones((64, 1))}, batch_size=8),
        ...     train_losses={"l2": trainer.losses.L2(preds="preds", targets="batch.y")},
        ...     optimizer=optax.sgd(0.1),
        ...     num_epochs=2,
        ... )
        >>> run.total_steps
        16
    """

    WHEN_UNSET: ClassVar[Mapping[str, str]] = {"num_train_steps": "total_steps"}
    """The attribute that `cfg.ref.FIELD` stands for while that field is unset."""

    # A field's `from_root` defaults may point to any field above it.
    seed: int = 0
    workdir: MayChange[str | os.PathLike[str] | None] = None
    model: AnyModel
    train_ds: Pipeline | Feed
    eval_ds: MayChange[Pipeline | HeldOut | None] = None
    optimizer: optax.GradientTransformation
    schedules: Mapping[str, Callable[[Any], Any] | float] = dataclasses.field(default_factory=dict)
    rng_streams: RngStreams = RngStreams()
    sharding: MayChange[ShardingStrategy] = ShardingStrategy()
    init_transform: InitTransform | None = None
    freeze: Sequence[str] = ()
    precision: Precision | None = None
    loss_scale: StaticLossScale | None = None
    deterministic: MayChange[bool] = False
    skip_nonfinite: bool = True
    max_nonfinite_updates: MayChange[int] = 20
    break_on_nan: MayChange[bool] = False
    ema_decay: float | None = None
    frozen_models: Mapping[str, FrozenModel] = dataclasses.field(default_factory=dict)
    train_losses: Mapping[str, Loss] = dataclasses.field(default_factory=dict)
    train_metrics: MayChange[Mapping[str, Metric]] = dataclasses.field(default_factory=dict)
    train_summaries: MayChange[Mapping[str, Summary]] = dataclasses.field(default_factory=dict)
    trainstep: TrainStep = TrainStep()
    evals: MayChange[Mapping[str, BaseEvaluator]] = dataclasses.field(default_factory=lambda: {"eval": Evaluator()})
    checkpointer: MayChange[Checkpointer] = Checkpointer()
    num_train_steps: MayChange[int | None] = None
    num_epochs: MayChange[float | None] = None
    stop_after_steps: MayChange[int | None] = None
    early_stopping_patience: MayChange[int | None] = None
    log_metrics_every: MayChange[int] = 10
    log_summaries_every: MayChange[int] = 500
    writers: MayChange[Sequence[Writer]] = dataclasses.field(default_factory=lambda: [TensorBoard()])
    callbacks: MayChange[Sequence[Callback]] = ()
    profile_steps: MayChange[tuple[int, int] | None] = None
    peak_flops: MayChange[float | None] = None
    shared_cache: MayChange[str | os.PathLike[str] | None] = None
    checkify_error_categories: MayChange[Collection[Any]] = frozenset()
    jit: MayChange[bool] = True

    def __post_init__(self) -> None:
        runtime.claim_gpus()
        console.show_compilations()
        copies: Copies = {}
        names = [field.name for field in dataclasses.fields(self)]
        _check_what_decides_the_length(self)
        if isinstance(self.model, ModelHooks):
            object.__setattr__(self, "model", self.model.for_pipeline(inherit(self.train_ds, self, copies)))
        for name in _DECIDING_THE_LENGTH:
            object.__setattr__(self, name, inherit(getattr(self, name), self, copies))
        # The data can now be loaded, so a config can make the fields that refer to the run's length.
        for name in names:
            if isinstance(value := getattr(self, name), Deferred):
                object.__setattr__(self, name, value.make(self))
        _check_other_fields(self)
        for name in names:
            if name not in _DECIDING_THE_LENGTH:
                object.__setattr__(self, name, inherit(getattr(self, name), self, copies))

    def train(self, *, config: Node | None = None, fresh: bool = False, allow_changes: bool = False) -> StepResult:
        """Trains to the end, going on from the newest checkpoint in `workdir`. Returns the last update's results.

        Args:
            config: What this trainer was built from, to record in `workdir` and to compare with what is there.
            fresh: Move a run that is in `workdir` aside and start again.
            allow_changes: Go on from a run in `workdir` even if its settings, data or code differ.
        """
        if (directory := self._results.directory) is None:
            return self._train_in_memory()
        trainer, config = (self, config) if fresh else _rebuilt_for(directory, self, config)
        record = trainer._checked_record(config)
        upgrade = trainer.datasets.with_todays_hashes
        claimed = claim(directory, record, fresh=fresh, allow_changes=allow_changes, with_todays_hashes=upgrade)
        with _explaining_exhaustion(), hosts.entered_on_first(claimed):
            return Run(trainer._plan, directory, record).train()

    def history(self) -> list[dict[str, Any]]:
        """Returns the numbers that the run has logged, in a form that `pandas.DataFrame(...)` takes.

        They are read from `workdir`, so they cover every launch and the results of `eval --follow`. Without a
        `workdir`, they are those of the last call of `train`.

        Returns:
            A dictionary for each step and split, in order of step. It has `step`, `split`, and values such as
            `losses/total`. A value that is not finite is `None`.
        """
        return self._results.history()

    def restore(self, step: Step = None) -> TrainState:
        """Loads the state at a step. It changes neither the run nor the step that other methods use by default.

        Args:
            step: The number of a saved step, 0 for the state before training, `"last"`, or `"best"` by
                `checkpointer.best_metric`. By default it is the best if that is set, and otherwise the last. Without a
                `workdir`, only the last step is kept.

        Returns:
            The whole state. `state.for_inference.all_params` are the weights that are evaluated and exported.
        """
        with _explaining_exhaustion():
            return self._results.state(self._results.choose(step), lambda: self._plan.state_shapes, self.init_state)[0]

    @console.doing("Evaluating")
    def evaluate(self, step: Step = None) -> dict[str, dict[str, Any]]:
        """Runs every evaluator at a step. Nothing is logged, and a second call compiles nothing again.

        Args:
            step: As for `restore`.

        Returns:
            The values of each evaluator, by its name.
        """
        step, plan, data = self._results.choose(step), self._plan, self._evaluation_data
        if not data:
            self.datasets.describe(self.datasets.evals)
            plan.check_evaluators()
        with _explaining_exhaustion():
            shapes = plan.state_shapes.replace(opt_state=None)
            state, note = self._results.state(step, lambda: shapes, self.init_state)
            if not data:
                model = plan.initial_model(state, note.get("initial_weights", {}))
                data.update(plan.evaluation_data(plan.evaluations, model))
                model.unload()
            state = state.replace(opt_state=None)
            return {name: each.run(state, data[name], lambda: None) for name, each in plan.evaluations.items()}

    def predict(
        self, inputs: Inputs, *, step: Step | TrainState = None, format: FileFormat | None = None, **sampling: Any
    ) -> Any:
        """Runs the trained model on rows that need no labels. The training files need not exist any more.

        Args:
            inputs: The path of files that `train_ds` could read; a list of dictionaries, or of bare values such as
                strings; or a dictionary of columns, a data frame or an array. Each line of a text file is a row.
            step: As for `restore`, or a state to predict with.
            format: How to read the files, if that differs from `train_ds.format`.
            **sampling: For a language model: `max_new_tokens` (128), `temperature` (0, which is greedy), `top_k`,
                `top_p`, `min_p`, `stop` and `seed`.

        Returns:
            A dictionary for each row, in order, such as `{"label": "positive", "score": 0.9, "scores": {...}}`. A row
            that was cut has `notes`. For a pipeline of arrays, it is the model's own `preds`, stacked over the rows.
        """
        with _explaining_exhaustion():
            predictor, predictions = self._predicting.start(inputs, step, format, sampling)
            return predictor.collect(list(predictions))

    @console.doing("Checking the run")
    def check(self) -> None:
        """Reads the data and resolves every key against the real shapes, with no weights loaded."""
        check_schedules_are_used(self)
        self.datasets.describe()
        self._plan.check()
        self._plan.describe()

    def init_state(self) -> TrainState:
        """The state before the first update."""
        return self._plan.init_state()

    @functools.cached_property
    @console.doing("Loading the data")
    def datasets(self) -> Datasets:
        """The loaded data: the training `feed`, the `train` examples, and those of the `evals` by name."""
        evals = {}
        for name, evaluator in self.evals.items():
            with blaming(f"evals.{name}"):
                evals[name] = evaluator.data()
        return self._training_data.with_evaluators(evals)

    @functools.cached_property
    def total_steps(self) -> int:
        """The run's length in updates. Batches are always full, so the last may reach into another epoch."""
        if self.num_train_steps is not None:
            return self.num_train_steps
        if self.num_epochs is None:
            raise ConfigError("set num_train_steps or num_epochs.")
        if (feed := self._training_data.feed).length is None:
            raise ConfigError("the length of train_ds is not known, so set num_train_steps in place of num_epochs.")
        return math.ceil(round(self.num_epochs * feed.length / feed.batch_size, 9))

    def _train_in_memory(self) -> StepResult:
        self._prepare()
        with _explaining_exhaustion():
            self._results.run_in_memory = Run(self._plan, None, {})
            return self._results.run_in_memory.train()

    @console.doing("Checking the run")
    def _checked_record(self, config: Node | None) -> dict[str, Any]:
        """What the run's `config.json` says about this launch."""
        settings = self._settings  # Before the checks, which may call a reward with a memory.
        self._prepare()
        data = self.datasets.record | {"learned": self._results.learned_in_memory}
        return describe(config, settings, self._plan.trainstep.bound_model, data, self.total_steps)

    def _prepare(self) -> None:
        """Checks everything, and frees the devices' memory for a new run."""
        self.check()
        self._results.run_in_memory = None
        self._results.learned_in_memory = self.train_ds.learned_fields() if isinstance(self.train_ds, Pipeline) else {}
        vars(self).pop("_predicting", None)

    @functools.cached_property
    @console.doing("Loading the data")
    def _training_data(self) -> Datasets:
        return Datasets.load(self.train_ds, self.eval_ds)

    @functools.cached_property
    def _plan(self) -> Plan:
        return Plan.fitting(self)

    @functools.cached_property
    def _settings(self) -> Settings:
        return Settings(self)

    @functools.cached_property
    def _results(self) -> Results:
        return Results(None if self.workdir is None else RunDirectory(self.workdir), self.checkpointer)

    @functools.cached_property
    def _predicting(self) -> Predicting:
        return Predicting(self.trainstep, self.train_ds, self._results)

    @functools.cached_property
    def _evaluation_data(self) -> dict[str, Dataset]:
        """Filled by the first call of `evaluate`. Its model columns come from the initial model, so they stay valid."""
        return {}


@console.doing("Building the trainer")
def build_trainer(cfg: Node) -> Trainer:
    if not isinstance(trainer := build(cfg), Trainer):
        raise ConfigError(f"get_config() must return a trainer.Trainer, not a {type(trainer).__name__}.")
    return trainer


def _rebuilt_for(directory: RunDirectory, trainer: Trainer, cfg: Node | None) -> tuple[Trainer, Node | None]:
    """A trainer and its config, built again if the run in the directory began with other defaults than today's."""
    if cfg is None or (begun := as_begun(cfg, directory)) is cfg:
        return trainer, cfg
    return dataclasses.replace(build_trainer(begun), workdir=trainer.workdir), begun


def _check_what_decides_the_length(trainer: Trainer) -> None:
    for name in _DECIDING_THE_LENGTH:
        if isinstance(getattr(trainer, name), Deferred):
            raise ConfigError(f"references form a cycle: num_train_steps -> {name} -> num_train_steps.")
    check_at_least_one(trainer, "num_train_steps")
    if trainer.num_epochs is not None and not 0 < trainer.num_epochs < math.inf:
        raise ConfigError(f"num_epochs must be above 0, not {trainer.num_epochs}.")
    if not 0 <= trainer.seed < 2**32:
        raise ConfigError(f"seed must lie between 0 and 2**32 - 1, not {trainer.seed}.")


def _check_other_fields(trainer: Trainer) -> None:
    check_at_least_one(trainer, "stop_after_steps", "early_stopping_patience", "max_nonfinite_updates")
    check_at_least_one(trainer, "log_metrics_every", "log_summaries_every")
    if trainer.ema_decay is not None and not 0 < trainer.ema_decay < 1:
        raise ConfigError(f"ema_decay must lie between 0 and 1, not {trainer.ema_decay}.")
    if trainer.profile_steps and not (trainer.workdir and 1 <= trainer.profile_steps[0] <= trainer.profile_steps[1]):
        raise ConfigError("profile_steps needs a workdir, and a first and a last update such as (3, 5).")
    if trainer.early_stopping_patience and not trainer.checkpointer.best_metric:
        raise ConfigError("early_stopping_patience needs checkpointer.best_metric, such as eval/losses/total.")
    if "train" in trainer.evals:
        raise ConfigError("evals.train: that name is taken by the training split.")


@contextlib.contextmanager
def _explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not devices.is_out_of_memory(error):
            raise
        raise TrainingError(
            "out of memory. Lower train_ds.microbatch_tokens (or microbatch_size), which leaves the results as they "
            "are, or train_ds.max_length; or set model.remat, sharding.fsdp, model.lora_rank or model.quantize. With "
            "--check, the same command looks for the smallest change that fits."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise TrainingError("the disk is full. The last checkpoint is intact: make room and launch again.") from error
