"""The root of every experiment."""

import contextlib
import dataclasses
import errno
import functools
from collections.abc import Iterator
from typing import Any

import jax
import optax

from trainer.checkpoints.checkpointer import Checkpoints
from trainer.checkpoints.steps import choose_step
from trainer.config import Node, build
from trainer.errors import ConfigError, TrainingError
from trainer.runs import directory as workdir
from trainer.runs import record as experiment
from trainer.system import devices, files, hosts
from trainer.train.auxiliaries import AuxiliariesState
from trainer.train.experiment import Experiment
from trainer.train.loop import Run
from trainer.train.plan import TO_NEED_LESS_MEMORY, Plan
from trainer.train.state import TrainState

__all__ = ["Trainer"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Trainer(Experiment):
    """A data pipeline, a model, losses and an optimizer, joined by keys. It is the root of every config.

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
                return Run(self._plan, None, {}).train()
            folder = files.absolute(self.workdir)
            record = experiment.describe(config, self.trainstep.model, self.datasets, self.total_steps)
            with hosts.entered_on_first(workdir.claim(folder, record, fresh=fresh, allow_changes=allow_changes)):
                return Run(self._plan, folder, record).train()

    def evaluate(self, step: int | None = None) -> dict[str, dict[str, Any]]:
        """Every evaluator's values at a checkpoint in `workdir`: by default the newest, and at 0 the initial model."""
        if self.workdir is None:
            raise ConfigError("evaluate() needs the workdir of a run.")
        plan, checkpoints = self._plan, Checkpoints(files.absolute(self.workdir) / "checkpoints", self.init_state)
        self.check()
        with _explaining_exhaustion():
            note: dict[str, Any] = {}
            if step == 0:
                state = self.init_state()
            else:
                state, note = checkpoints.restore(choose_step(checkpoints.folder, step), plan.state_shapes)
            data = plan.evaluation_data(plan.evaluations, plan.initial_model(state, note.get("initial_weights", {})))
            return {name: each.run(state, data[name], lambda: None) for name, each in plan.evaluations.items()}

    def check(self) -> None:
        """Reads the data and resolves every key against the real shapes, with no weights loaded."""
        self.datasets.describe()
        self._plan.check()
        self._plan.describe()

    def init_state(self) -> TrainState:
        """The state before the first update."""
        return self._plan.init_state()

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
