"""The base class of summaries, and the values that writers know how to show."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from trainer.core.states import Sums
from trainer.data.runner import Runner
from trainer.metrics.base import Metric
from trainer.system import console

__all__ = ["CountsValue", "HistogramValue", "ImagesValue", "Summary", "TextValue"]

_WIDEST_HEADER = 80


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary(Metric):
    """A metric whose value is a histogram, images or text. It describes one update, or one evaluation.

    Write `get_state` as for a metric, and let `compute` return a `HistogramValue`, an `ImagesValue` or a `TextValue`.
    """


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostSummary(Summary):
    """A summary of the weights that needs the host, as sampling does. The compiled programs hold no state for it."""

    def check(self, model: Runner) -> None:
        """Raises the errors that can be found with no weights."""

    def on_host(self, model: Runner, *args: Any, **inputs: Any) -> "TextValue | None":
        """Returns the value to log, if any, given the arrays at every key. It is called between updates."""
        raise NotImplementedError

    def get_state(self, **inputs: Any) -> Sums:
        return Sums({})

    def compute(self, state: Sums, examples: Sequence[Any]) -> dict[str, Any]:
        return {}


@dataclasses.dataclass(frozen=True)
class HistogramValue:
    """A histogram, as writers are given it.

    Attributes:
        edges: The bounds of the buckets, `[N + 1]`.
        counts: `counts[i]` values lie between `edges[i]` and `edges[i + 1]`.
        total: The sum of the values.
        total_of_squares: The sum of their squares.
    """

    edges: np.ndarray
    counts: np.ndarray
    total: float
    total_of_squares: float


@dataclasses.dataclass(frozen=True)
class ImagesValue:
    """Images, as writers are given them.

    Attributes:
        pixels: `[count, height, width, 3]`, in uint8.
    """

    pixels: np.ndarray


@dataclasses.dataclass(frozen=True)
class TextValue:
    """Text, as writers are given it.

    Attributes:
        texts: They are shown as plain text, whatever markup they hold.
        images: For each text, the pictures that the report shows beside it, as `data:` URLs.
    """

    texts: Sequence[str]
    images: Sequence[Sequence[str]] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class CountsValue(TextValue):
    """A table of counts. The report draws it, and other writers show its one text.

    Attributes:
        caption: A line that says what is counted.
        rows: The name of each row.
        columns: The name of each column.
        counts: For each row, the count in each column.
    """

    caption: str
    rows: Sequence[str]
    columns: Sequence[str]
    counts: Sequence[Sequence[int]]

    @classmethod
    def of(cls, caption: str, rows: Sequence[str], columns: Sequence[str], counts: np.ndarray) -> Self:
        """Returns the value with its text. Long names of columns give way to the numbers of the rows that have them.

        Args:
            caption: A line that says what is counted.
            rows: The name of each row.
            columns: The name of each column.
            counts: Integers `[rows, columns]`.
        """
        names, header = rows, columns
        if list(columns[: len(rows)]) == list(rows) and len("  ".join(columns)) > _WIDEST_HEADER:
            names = [f"#{number} {name}" for number, name in enumerate(rows, 1)]
            header = [*(f"#{number}" for number in range(1, len(rows) + 1)), *columns[len(rows) :]]
        lines = [["", *header], *([name, *map(str, row)] for name, row in zip(names, counts, strict=True))]
        text = console.columns([" ".join(cell.split()) for cell in line] for line in lines)
        return cls([f"{caption}\n{text}"], caption=caption, rows=rows, columns=columns, counts=counts.tolist())
