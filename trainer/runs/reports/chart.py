"""A line chart as SVG."""

import html
import math
from collections.abc import Sequence

import numpy as np

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")
DASHES = ("none", "6 3", "2 3")

_WIDTH, _HEIGHT = 360, 210
_LEFT, _RIGHT = 58, 346
_TOP, _BOTTOM = 10, 186
_MOST_POINTS = 400
_MOST_DOTS = 30

Curve = tuple[int, str, Sequence[tuple[int, float]]]
"""The run's number, its name, and the value at each step."""


def stroke(number: int) -> str:
    return f'stroke="{COLORS[number % len(COLORS)]}" stroke-dasharray="{DASHES[number // len(COLORS) % len(DASHES)]}"'


def chart(curves: Sequence[Curve]) -> str:
    points = [_thinned(np.array(values, float)) for _, _, values in curves]
    every = np.concatenate(points)
    steps = _ticks(0, max(every[:, 0].max(), 4), whole=True)
    values = _ticks(every[:, 1].min(), every[:, 1].max())

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps[-1], 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - values[0]) / (values[-1] - values[0]), 1)

    parts = [f'<text x="{x(step)}" y="{_BOTTOM + 17}" text-anchor="middle">{step:,.0f}</text>' for step in steps]
    for value in values:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:.6g}</text>')
    for (number, name, _), line in zip(curves, points, strict=True):
        path = " ".join(f"{x(step)},{y(value)}" for step, value in line)
        parts.append(f'<polyline {stroke(number)} points="{path}"><title>{html.escape(name)}</title></polyline>')
        if len(line) <= _MOST_DOTS:
            parts += [
                f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5" fill="{COLORS[number % len(COLORS)]}">'
                f"<title>{html.escape(name)}, step {step:,.0f}: {value:.5g}</title></circle>"
                for step, value in line
            ]
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts)}</svg>'


def _thinned(points: np.ndarray) -> np.ndarray:
    """A long run is drawn as the means of neighbouring points."""
    return np.array([part.mean(0) for part in np.array_split(points, min(len(points), _MOST_POINTS))])


def _ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Round numbers, from at most `low` to at least `high`."""
    if high - low <= 1e-4 * (size := max(abs(low), abs(high))):
        low, high = low - (size or 1) / 10, high + (size or 1) / 10
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    gap = max(gap, 1) if whole else gap
    return [gap * number for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
