"""A launch's checkpoints, which are written in the background while it trains."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.checkpoints.checkpointer import Checkpoints
from trainer.core.context import FROZEN
from trainer.core.trees import Tree
from trainer.runs.directory import RunDirectory
from trainer.runs.history import History
from trainer.runs.migrations import upgraded_note
from trainer.system import console, hosts
from trainer.train.callbacks import Callback
from trainer.train.plan import Plan
from trainer.train.state import TrainState


class Saves:
    """Knows which step is saved, which is being saved and which is the best. Without a directory it saves nothing."""

    def __init__(
        self, plan: Plan, directory: RunDirectory | None, history: History, callbacks: Sequence[Callback]
    ) -> None:
        self._plan, self._history, self._callbacks = plan, history, callbacks
        self._checkpointer = plan.trainer.checkpointer
        self._checkpoints = None if directory is None else Checkpoints(directory.checkpoints, plan.init_state)
        self._saved: int | None = None
        self._being_saved: int | None = None

    @console.doing("Loading the weights")
    def restore(self) -> tuple[TrainState, dict[str, Any]]:
        """The newest state and the note that was saved with it, or else the initial state."""
        restored = self._checkpoints and self._checkpoints.restore_newest(self._plan.state_shapes)
        state, note = restored or (self._plan.init_state(), {})
        self._saved = int(state.step)
        return state, upgraded_note(note)

    def lacks(self, step: int) -> bool:
        return self._checkpoints is not None and step != self._saved

    @console.doing("Saving")
    def start(self, step: int, state: TrainState, note: Mapping[str, Any]) -> None:
        assert self._checkpoints is not None
        self.prune()
        self._checkpoints.save(step, state, note)
        self._saved = self._being_saved = step

    @console.doing("Saving")
    def wait(self) -> None:
        """Waits for the step that is being saved. If that has failed, it is lacking again."""
        step, self._being_saved = self._being_saved, None
        if self._checkpoints is None or step is None:
            return
        if not self._checkpoints.wait():
            self._saved = None
            return
        for callback in self._callbacks:
            callback.on_save(step, self._checkpoints.folder / str(step))

    def prune(self) -> None:
        self.wait()
        if self._checkpoints is not None:
            self._checkpoints.prune(self._checkpointer.keep_last, also_keep=[self.best_step()])

    def best_step(self) -> int | None:
        """The best of the saved steps by `checkpointer.best_metric`."""
        checkpointer, checkpoints = self._checkpointer, self._checkpoints
        if not checkpointer.best_metric or checkpoints is None:
            return None
        values = self._history.series(checkpointer.best_metric)
        return hosts.on_first(lambda: checkpointer.best_saved_step(values, checkpoints.folder))

    def weights_at(self, step: int, now: TrainState) -> Tree:
        """The weights to export. Those of an earlier step are read without the frozen ones, which never change."""
        if step == int(now.step) or self._checkpoints is None:
            return now.for_inference.all_params
        shapes = self._plan.state_shapes
        changing = {name: tree for name, tree in shapes.collections.items() if name != FROZEN}
        wanted = shapes.replace(collections=changing, opt_state=None, frozen_models={})
        state, _ = self._checkpoints.restore(step, wanted)
        return state.replace(collections={**now.collections, **state.collections}).for_inference.all_params
