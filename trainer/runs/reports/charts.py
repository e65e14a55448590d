"""Lays out the curves of one value in several runs. The page's template draws the result as SVG."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import numpy as np

MOST_POINTS = 400

_POINTS_IN_A_CHART = 5000
_LEAST_POINTS = 50
_MOST_DOTS = 30
_RUNS_TO_TELL_AN_OUTLIER = 5

# The area of the curves, in the template's box of 720 by 420. Whole numbers are then fine enough, and short.
_LEFT, _RIGHT = 116, 692
_TOP, _BOTTOM = 20, 372


@dataclasses.dataclass(frozen=True)
class Line:
    """One run's curve.

    Attributes:
        run: The run's place in the report.
        path: The line, as an SVG path.
        dots: A path with a dot for each point, if there are few.
    """

    run: int
    path: str
    dots: str


@dataclasses.dataclass(frozen=True)
class Chart:
    """The axes and the curves of one value.

    Attributes:
        steps: The label of each tick along the bottom, by its x.
        values: The label of each grid line, by its y.
        lines: The curves in the order of drawing, which ends with the best.
        cut: How many curves leave the chart. They run along its edge there.
    """

    steps: Mapping[int, str]
    values: Mapping[int, str]
    lines: list[Line]
    cut: int

    @classmethod
    def of(cls, curves: Mapping[int, np.ndarray]) -> Self:
        """`curves` has pairs of a step and a value for each run, with the best run first."""
        most = max(_POINTS_IN_A_CHART // len(curves), _LEAST_POINTS)
        curves = {run: thinned(points, most) for run, points in curves.items()}
        lows = np.array([points[:, 1].min() for points in curves.values()])
        highs = np.array([points[:, 1].max() for points in curves.values()])
        steps = _ticks(0, max(4, *(points[-1, 0] for points in curves.values())), whole=True)
        values = _ticks(*_usual_range(lows, highs))

        def x(step: np.ndarray) -> list[int]:
            return np.interp(step, steps[[0, -1]], [_LEFT, _RIGHT]).round().astype(int).tolist()

        def y(value: np.ndarray) -> list[int]:
            return np.interp(value, values[[0, -1]], [_BOTTOM, _TOP]).round().astype(int).tolist()

        lines = []
        for run, points in reversed(curves.items()):
            pairs = [f"{across} {down}" for across, down in zip(x(points[:, 0]), y(points[:, 1]), strict=True)]
            dots = "".join(f"M{pair}h0" for pair in pairs) if len(pairs) <= _MOST_DOTS else ""
            lines.append(Line(run, "M" + " ".join(pairs), dots))
        return cls(
            steps=dict(zip(x(steps), (f"{step:,.0f}" for step in steps), strict=True)),
            values=dict(zip(y(values), (f"{value:.6g}" for value in values), strict=True)),
            lines=lines,
            cut=int(((lows < values[0]) | (highs > values[-1])).sum()),
        )


def thinned(points: np.ndarray, most: int) -> np.ndarray:
    """A long curve is drawn as the means of neighbouring points."""
    return points if len(points) <= most else np.array([part.mean(0) for part in np.array_split(points, most)])


def _usual_range(lows: np.ndarray, highs: np.ndarray) -> tuple[float, float]:
    """The range of the curves, without those far outside the rest: one run that diverges would flatten all others."""
    low, high = np.quantile(lows, 0.25), np.quantile(highs, 0.75)
    if len(lows) < _RUNS_TO_TELL_AN_OUTLIER or low == high:
        return lows.min(), highs.max()
    reach = 2 * (high - low)
    # The best run is always shown whole.
    return min(lows[0], lows[lows >= low - reach].min()), max(highs[0], highs[highs <= high + reach].max())


def _ticks(low: float, high: float, *, whole: bool = False) -> np.ndarray:
    """Round numbers, from at most `low` to at least `high`."""
    if high - low <= 1e-4 * (size := max(abs(low), abs(high))):
        low, high = low - (size or 1) / 10, high + (size or 1) / 10
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    gap = max(gap, 1) if whole else gap
    return gap * np.arange(math.floor(low / gap), math.ceil(high / gap) + 1)
