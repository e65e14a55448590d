"""Code of one's own that runs at points of the training loop."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import jax
from etils import epath

from trainer.system import console, files
from trainer.train.auxiliaries import AuxiliariesState
from trainer.train.state import TrainState

__all__ = ["Callback"]


@runtime_checkable
class Callback(Protocol):
    """Code that runs at points of the training loop, on every process. Subclass it and override what you need.

    A state is donated to the next update, so copy what you want to keep. Reading an array waits for the device.

    Example:
        >>> class Announce(trainer.Callback):
        ...     def on_evaluation(self, step, name, values):
        ...         print(name, step, values["losses/total"])
        >>> Announce().on_evaluation(100, "eval", {"losses/total": 0.5})
        eval 100 0.5
    """

    def __init__(self) -> None:
        super().__init__()  # Without this, a plain `Callback()` could not be made.

    def on_start(self, step: int, state: TrainState) -> None:
        """Called before a launch's first update, when `step` updates have been made."""
        return

    def on_step(self, step: int, state: TrainState, aux: AuxiliariesState) -> None:
        """Called once update number `step` has been started. `aux.compute()` gives its losses and metrics."""
        return

    def on_evaluation(self, step: int, name: str, values: Mapping[str, Any]) -> None:
        """Called with the `values` that the evaluator `name` has given."""
        return

    def on_save(self, step: int, folder: epath.Path) -> None:
        """Called once the checkpoint in `folder` is completely written."""
        return

    def on_end(self) -> None:
        """Called when the launch ends, even with an error."""
        return


class Profile(Callback):
    """Records a `jax.profiler` trace from update `first` to update `last`."""

    def __init__(self, first: int, last: int, folder: epath.Path) -> None:
        self._steps, self._folder, self._tracing = range(first, last + 1), folder, False

    def on_start(self, step: int, state: TrainState) -> None:
        if (step + 1 in self._steps) == self._tracing:
            return
        jax.block_until_ready(state)
        if self._tracing:
            self.on_end()
        else:
            jax.profiler.start_trace(str(self._folder))
            self._tracing = True

    def on_step(self, step: int, state: TrainState, aux: AuxiliariesState) -> None:
        self.on_start(step, state)

    def on_end(self) -> None:
        if self._tracing:
            jax.profiler.stop_trace()
            self._tracing = False
            console.say(f"The profile is in {files.shown(self._folder)}")
