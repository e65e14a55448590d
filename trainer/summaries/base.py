"""The base class of summaries, and the values that writers know how to show."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from trainer.metrics.base import Metric

__all__ = ["HistogramValue", "ImagesValue", "Summary", "TextValue"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary(Metric):
    """A metric whose value is a histogram, images or text. It describes one update, or one evaluation."""


@dataclasses.dataclass(frozen=True)
class HistogramValue:
    """`counts[i]` values lie between `edges[i]` and `edges[i + 1]`."""

    edges: np.ndarray
    counts: np.ndarray
    total: float
    total_of_squares: float


@dataclasses.dataclass(frozen=True)
class ImagesValue:
    """`[count, height, width, 3]`, in uint8."""

    pixels: np.ndarray


@dataclasses.dataclass(frozen=True)
class TextValue:
    """Shown as plain text, whatever markup it holds."""

    texts: Sequence[str]
