"""Finds what a trainer has produced: its logged values, and its state at a step."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax

from trainer.checkpoints.checkpointer import Checkpointer, Checkpoints
from trainer.checkpoints.steps import choose_step
from trainer.errors import ConfigError
from trainer.runs.directory import RunDirectory
from trainer.runs.history import Row, read_history, series
from trainer.system import console
from trainer.train.loop import Run
from trainer.train.state import TrainState

Step = int | Literal["best", "last"] | None
"""A number of updates, `"best"` by `checkpointer.best_metric`, or `"last"`. `None` is the best if there is one."""


class Results:
    """Reads them from the run's directory. Without one, they are those of the last `train()` in this process."""

    def __init__(self, directory: RunDirectory | None, checkpointer: Checkpointer) -> None:
        self.directory, self._checkpointer = directory, checkpointer
        self.run_in_memory: Run | None = None
        self.learned_in_memory: Mapping[str, Any] | None = None

    def history(self) -> list[Row]:
        if self.directory is not None:
            return read_history(self.directory)
        return [dict(row) for row in self.run_in_memory.history.rows] if self.run_in_memory else []

    def learned_fields(self) -> Mapping[str, Any] | None:
        """What the pipeline learned from its data, or `None` if the run has not recorded that."""
        if self.directory is not None:
            return self.directory.read_record().get("learned") if self.directory.has_record() else None
        return self.learned_in_memory

    def choose(self, step: Step) -> int:
        """The number of a step whose state can be had. Step 0 always can, because it is made again."""
        if step is None:
            step = self._best_step() if self.directory else None
        elif step == "last":
            step = None
        elif step == "best":
            if self._checkpointer.best_metric is None:
                raise ConfigError("there is no best step without checkpointer.best_metric, such as eval/losses/total.")
            if (step := self._best_step()) is None:
                raise ConfigError(f"there is no best step: no saved step has a {self._checkpointer.best_metric}.")
        elif isinstance(step, bool) or not isinstance(step, numbers.Integral):
            raise ConfigError(f'step must be a number, "best", "last" or None, not {step!r}.')
        if step == 0:
            return 0
        if self.directory is not None:
            return choose_step(self.directory.checkpoints, None if step is None else int(step))
        last = int(self._state_in_memory().step)
        if step not in (None, last):
            raise ConfigError(f"without a workdir only the last step, {last}, is kept, and not step {step}.")
        return last

    @console.doing("Loading the weights")
    def state(
        self, step: int, shapes: Callable[[], TrainState], initial: Callable[[], TrainState]
    ) -> tuple[TrainState, dict[str, Any]]:
        """The state at a step from `choose`, and the note that was saved with it."""
        if step == 0:
            return initial(), {}
        if self.directory is None:
            return self._state_in_memory(), {}
        return Checkpoints(self.directory.checkpoints, initial).restore(step, shapes())

    def _best_step(self) -> int | None:
        if (metric := self._checkpointer.best_metric) is None:
            return None
        values = series(self.history(), metric)
        if self.directory is None:
            return self._checkpointer.best_step(values)
        return self._checkpointer.best_saved_step(values, self.directory.checkpoints)

    def _state_in_memory(self) -> TrainState:
        if self.run_in_memory is None:
            raise ConfigError("there is no trained model yet: call train() first, or give the workdir of a run.")
        state = self.run_in_memory.state
        if any(leaf.is_deleted() for leaf in jax.tree.leaves(state.params)):
            raise ConfigError("the trained state has been donated to a step, and there is no workdir to load it from.")
        return state
