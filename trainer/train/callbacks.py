"""Code of one's own that runs at points of the training loop."""

from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from trainer.system import console, files
from trainer.train.auxiliaries import AuxiliariesState
from trainer.train.state import TrainState

__all__ = ["Callback"]


class Callback:
    """Every method does nothing until it is overridden. They run on every process.

    A state is donated to the next update, so copy what you want to keep. Reading an array waits for the device.
    """

    def on_start(self, step: int, state: TrainState) -> None:
        """A launch is about to go on after `step` updates."""

    def on_step(self, step: int, state: TrainState, aux: AuxiliariesState) -> None:
        """Update number `step` has been started. `aux.compute()` gives its losses and metrics."""

    def on_evaluation(self, step: int, name: str, values: Mapping[str, Any]) -> None:
        """The evaluator `name` has run."""

    def on_save(self, step: int, folder: epath.Path) -> None:
        """The checkpoint in `folder` is complete. This is said before the next one is begun, or as the launch ends."""

    def on_end(self) -> None:
        """The launch ends, well or not."""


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
