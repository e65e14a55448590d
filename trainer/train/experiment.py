"""The fields of a `Trainer`, and what follows from them alone."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import optax

from trainer.checkpoints.checkpointer import Checkpointer
from trainer.checkpoints.init_transform import InitTransform
from trainer.core.from_root import inherit
from trainer.core.marks import MayChange
from trainer.data.feed import Feed
from trainer.data.held_out import HeldOut
from trainer.data.pipeline import Pipeline
from trainer.errors import ConfigError, blaming, check_at_least_one
from trainer.losses.base import Loss
from trainer.metrics.base import Metric
from trainer.models.frozen import FrozenModel
from trainer.models.hooks import ModelHooks
from trainer.models.protocol import AnyModel
from trainer.summaries.base import Summary
from trainer.train.callbacks import Callback
from trainer.train.computing import Precision
from trainer.train.datasets import Datasets
from trainer.train.evaluator import BaseEvaluator, Evaluator
from trainer.train.guard import StaticLossScale
from trainer.train.rng import RngStreams
from trainer.train.sharding import ShardingStrategy
from trainer.train.step import TrainStep
from trainer.writers import TensorBoard, Writer

_AT_LEAST_ONE = (
    *("num_train_steps", "stop_after_steps", "early_stopping_patience"),
    *("log_metrics_every", "log_summaries_every", "max_nonfinite_updates"),
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Experiment:
    """The fields of a `Trainer`.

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
        checkify_error_categories: `"nan"`, `"div"`, `"float"`, `"index"`, `"user"`, or a set from `checkify`.
        jit: Turn it off to step through an update in a debugger.
    """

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
        check_at_least_one(self, *_AT_LEAST_ONE)
        if self.num_epochs is not None and not 0 < self.num_epochs < math.inf:
            raise ConfigError(f"num_epochs must be above 0, not {self.num_epochs}.")
        if self.ema_decay is not None and not 0 < self.ema_decay < 1:
            raise ConfigError(f"ema_decay must lie between 0 and 1, not {self.ema_decay}.")
        if self.profile_steps and not (self.workdir and 1 <= self.profile_steps[0] <= self.profile_steps[1]):
            raise ConfigError("profile_steps needs a workdir, and a first and a last update such as (3, 5).")
        if not 0 <= self.seed < 2**32:
            raise ConfigError(f"seed must lie between 0 and 2**32 - 1, not {self.seed}.")
        if self.early_stopping_patience and not self.checkpointer.best_metric:
            raise ConfigError("early_stopping_patience needs checkpointer.best_metric, such as eval/losses/total.")
        if "train" in self.evals:
            raise ConfigError("evals.train: that name is taken by the training split.")
        if isinstance(self.model, ModelHooks):
            object.__setattr__(self, "model", self.model.for_pipeline(inherit(self.train_ds, self)))
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, inherit(getattr(self, field.name), self))

    @functools.cached_property
    def datasets(self) -> Datasets:
        """The loaded data: the training `feed`, the `train` examples, and those of the `evals` by name."""
        evals = {}
        for name, evaluator in self.evals.items():
            with blaming(f"evals.{name}"):
                evals[name] = evaluator.data()
        return Datasets.load(self.train_ds, self.eval_ds).with_evaluators(evals)

    @functools.cached_property
    def total_steps(self) -> int:
        """The run's length in updates. Batches are always full, so the last may reach into another epoch."""
        if self.num_train_steps is not None:
            return self.num_train_steps
        if self.num_epochs is None:
            raise ConfigError("set num_train_steps or num_epochs.")
        if (feed := self.datasets.feed).length is None:
            raise ConfigError("the length of train_ds is not known, so set num_train_steps in place of num_epochs.")
        return math.ceil(round(self.num_epochs * feed.length / feed.batch_size, 9))
