"""The protocol of writers."""

from collections.abc import Mapping
from typing import Any

from etils import epath

__all__ = ["Writer"]


class Writer:
    """Receives what a run logs. Every method does nothing until it is overridden."""

    def open(self, workdir: epath.Path | None, step: int) -> None:
        """A launch goes on after `step` updates. What was written about later steps no longer holds."""

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        """`values` are floats, and under `summaries/` histograms, images and text."""

    def flush(self) -> None:
        """A checkpoint is about to be saved: what was written so far will not be written again."""

    def close(self) -> None:
        """The launch ends, well or not."""
