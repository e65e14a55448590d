"""The protocol that every writer follows."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from etils import epath


@runtime_checkable
class Writer(Protocol):
    """Receives what a run logs. Only the first process of a run calls its writers.

    Any object with these four methods is a writer. A subclass needs only the methods that it uses, because the
    inherited ones do nothing.

    Example:
        >>> class Printer(trainer.writers.Writer):
        ...     def write(self, step, split, values):
        ...         print(step, split, values["losses/total"])
        >>> Printer().write(10, "train", {"losses/total": 0.25})
        10 train 0.25
    """

    def __init__(self) -> None:
        super().__init__()  # Without this, a plain `Writer()` could not be made.

    def open(self, workdir: epath.Path | None, step: int) -> None:
        """Called when a launch starts.

        Args:
            workdir: The run's directory, if it has one.
            step: The number of updates done so far. Anything that was logged about later steps is out of date.
        """

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        """Called with each set of values that the run logs.

        Args:
            step: The number of updates done.
            split: `"train"`, or the name of an evaluator.
            values: Floats by name, such as `losses/total`. Those under `summaries/` are histograms, images and text.
        """

    def flush(self) -> None:
        """Called before a checkpoint is saved. A resumed run does not log the steps up to its checkpoint again."""

    def close(self) -> None:
        """Called when the launch ends, whether or not it succeeded."""


@runtime_checkable
class ShowsStatus(Protocol):
    """A writer that tells a launch that succeeded from one that did not."""

    def fail(self) -> None:
        """Called before `close` if an error or a signal ends the launch."""
