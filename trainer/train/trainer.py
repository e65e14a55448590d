"""The root of every experiment."""

import contextlib
import dataclasses
import errno
import functools
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import optax

from trainer.checkpoints.checkpointer import Checkpointer, Checkpoints
from trainer.checkpoints.init_transform import InitTransform
from trainer.checkpoints.steps import choose_step
from trainer.config import Node, build
from trainer.core.from_root import inherit
from trainer.data.held_out import HeldOut
from trainer.data.pipeline import Pipeline
from trainer.errors import ConfigError, TrainingError, check_at_least_one
from trainer.losses.base import Loss
from trainer.metrics.base import Metric
from trainer.runs import directory as workdir
from trainer.runs import record as experiment
from trainer.summaries.base import Summary
from trainer.system import devices, files, hosts
from trainer.train.auxiliaries import AuxiliariesState
from trainer.train.callbacks import Callback
from trainer.train.datasets import Datasets
from trainer.train.evaluator import Evaluator
from trainer.train.guard import StaticLossScale
from trainer.train.loop import Run
from trainer.train.plan import TO_NEED_LESS_MEMORY, Plan
from trainer.train.precision import Precision
from trainer.train.rng import RngStreams
from trainer.train.sharding import ShardingStrategy
from trainer.train.state import TrainState
from trainer.train.step import TrainStep
from trainer.writers import TensorBoard, Writer

__all__ = ["Trainer"]

_AT_LEAST_ONE = (
    *("num_train_steps", "stop_after_steps", "early_stopping_patience"),
    *("log_metrics_every", "log_summaries_every", "max_nonfinite_updates"),
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Trainer:
    """A data pipeline, a model, losses and an optimizer, joined by keys.

    Attributes:
        seed: Drives initialization, shuffling, the held-out split and dropout.
        workdir: The run's directory. With none, nothing is written; the command line picks one under `runs/`.
        eval_ds: What the evaluators read unless they name their own data. `None` turns them off.
        schedules: Functions of the step, or numbers, to log. Pass them on with `cfg.ref.schedules[name]`.
        freeze: Patterns over dotted parameter paths. What they match gets no gradient and no optimizer state.
        precision: The type of the computation, over float32 weights. By default the best for the device.
        loss_scale: By default dynamic for float16, and otherwise none.
        deterministic: On a GPU, use only operations that give the same bits each time, at some cost in speed.
        skip_nonfinite: An update whose loss or gradient is not finite changes nothing but the step, and is counted.
        max_nonfinite_updates: So many of those in a row stop the run.
        break_on_nan: Stop at the first NaN loss.
        ema_decay: Keeps a moving average of the weights, such as 0.999, which is what is evaluated and exported.
        num_train_steps: The run's length in updates. If unset, `num_epochs` gives it.
        stop_after_steps: End this launch after so many updates. The run's length and schedules stay as they are.
        early_stopping_patience: Finish after so many evaluations with no better `checkpointer.best_metric`.
        writers: Where logs go besides `metrics.jsonl`.
        callbacks: Code to run after updates, evaluations and saves.
        profile_steps: The first and the last update to record with `jax.profiler`.
        peak_flops: One device's FLOP/s at best, for `perf/flops_utilization`, if it is no device that we know.
        shared_cache: Where reference scores are kept instead of in `workdir`, so that several runs share them.
        checkify_error_categories: `"nan"`, `"div"`, `"float"`, `"index"`, `"user"`, or a set from `checkify`.
        jit: Turn it off to step through an update in a debugger.
    """

    # A field's `from_root` defaults may point to any field above it.
    seed: int = 0
    workdir: str | os.PathLike[str] | None = None
    model: nn.Module
    train_ds: Pipeline
    eval_ds: Pipeline | HeldOut | None = None
    optimizer: optax.GradientTransformation
    schedules: Mapping[str, Callable[[Any], Any] | float] = dataclasses.field(default_factory=dict)
    rng_streams: RngStreams = RngStreams()
    sharding: ShardingStrategy = ShardingStrategy()
    init_transform: InitTransform | None = None
    freeze: Sequence[str] = ()
    precision: Precision | None = None
    loss_scale: StaticLossScale | None = None
    deterministic: bool = False
    skip_nonfinite: bool = True
    max_nonfinite_updates: int = 20
    break_on_nan: bool = False
    ema_decay: float | None = None
    train_losses: Mapping[str, Loss] = dataclasses.field(default_factory=dict)
    train_metrics: Mapping[str, Metric] = dataclasses.field(default_factory=dict)
    train_summaries: Mapping[str, Summary] = dataclasses.field(default_factory=dict)
    trainstep: TrainStep = TrainStep()
    evals: Mapping[str, Evaluator] = dataclasses.field(default_factory=lambda: {"eval": Evaluator()})
    checkpointer: Checkpointer = Checkpointer()
    num_train_steps: int | None = None
    num_epochs: float | None = None
    stop_after_steps: int | None = None
    early_stopping_patience: int | None = None
    log_metrics_every: int = 10
    log_summaries_every: int = 500
    writers: Sequence[Writer] = dataclasses.field(default_factory=lambda: [TensorBoard()])
    callbacks: Sequence[Callback] = ()
    profile_steps: tuple[int, int] | None = None
    peak_flops: float | None = None
    shared_cache: str | os.PathLike[str] | None = None
    checkify_error_categories: Collection[Any] = frozenset()
    jit: bool = True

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
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, inherit(getattr(self, field.name), self))

    def train(
        self, *, config: Node | None = None, fresh: bool = False, allow_changes: bool = False
    ) -> tuple[TrainState, AuxiliariesState]:
        """Trains to the end, going on from the newest checkpoint in `workdir`. Returns the last update's results.

        Args:
            config: What this trainer was built from, to record in `workdir` and to compare with what is there.
            fresh: Move a run that is in `workdir` aside and start again.
            allow_changes: Go on from a run in `workdir` even if its config, data or code differ.
        """
        self.check()
        with _explaining_exhaustion():
            if self.workdir is None:
                return Run(self._plan, None, {}).go()
            folder = files.absolute(self.workdir)
            record = experiment.describe(config, self.trainstep.model, self.datasets, self.total_steps)
            with hosts.entered_on_first(workdir.claim(folder, record, fresh=fresh, allow_changes=allow_changes)):
                return Run(self._plan, folder, record).go()

    def evaluate(self, step: int | None = None) -> dict[str, dict[str, Any]]:
        """Every evaluator's values at a checkpoint in `workdir`: by default the newest, and at 0 the initial model."""
        if self.workdir is None:
            raise ConfigError("evaluate() needs the workdir of a run.")
        plan, checkpoints = self._plan, Checkpoints(files.absolute(self.workdir) / "checkpoints", self.init_state)
        self.check()
        with _explaining_exhaustion():
            if step == 0:
                state, lent = (start := self.init_state()), {"at_hand": start}
            else:
                state, note = checkpoints.restore(choose_step(checkpoints.folder, step), plan.state_shapes)
                lent = {"digests": note["initial_weights"]}
            data = plan.datasets(examples=0, evaluators=plan.evaluations, **lent)
            return {name: each.run(state, data.evals[name], lambda: None) for name, each in plan.evaluations.items()}

    def check(self) -> None:
        """Reads the data and resolves every key against the real shapes, with no weights loaded."""
        self.datasets.describe()
        self._plan.check()
        self._plan.describe()

    def init_state(self) -> TrainState:
        """The state before the first update."""
        return self._plan.init_state()

    @functools.cached_property
    def datasets(self) -> Datasets:
        return Datasets.load(self.train_ds, self.eval_ds, self.evals)

    @functools.cached_property
    def total_steps(self) -> int:
        """The run's length in updates. Batches are always full, so the last may reach into another epoch."""
        if self.num_train_steps is not None:
            return self.num_train_steps
        if self.num_epochs is None:
            raise ConfigError("set num_train_steps or num_epochs.")
        return math.ceil(round(self.num_epochs * len(self.datasets.train) / self.train_ds.batch_size, 9))

    @classmethod
    def derive_num_train_steps(cls, model: Any, train_ds: Any, eval_ds: Any, seed: int, num_epochs: Any) -> int:
        """What `cfg.ref.num_train_steps` stands for while that field is unset."""
        fields = {"model": model, "train_ds": train_ds, "eval_ds": eval_ds, "seed": seed, "num_epochs": num_epochs}
        return Trainer(**fields, optimizer=optax.identity()).total_steps

    @functools.cached_property
    def _plan(self) -> Plan:
        return Plan.fitting(self)


def build_trainer(cfg: Node) -> Trainer:
    if not isinstance(trainer := build(cfg), Trainer):
        raise ConfigError(f"get_config() must return a trainer.Trainer, not a {type(trainer).__name__}.")
    return trainer


@contextlib.contextmanager
def _explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not devices.is_out_of_memory(error):
            raise
        raise TrainingError(f"out of memory. {TO_NEED_LESS_MEMORY}") from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise TrainingError("the disk is full. The last checkpoint is intact: make room and launch again.") from error
