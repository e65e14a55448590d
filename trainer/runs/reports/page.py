"""One HTML page that compares runs, with charts as SVG. It has no script and loads nothing."""

import dataclasses
import html
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jinja2
import numpy as np

from trainer import config
from trainer.runs.directory import RunDirectory
from trainer.runs.history import Row, best_step_of, each_row, read_history, result_rows
from trainer.system import console, files

_TEXT_STEPS_SHOWN = 3
_ROLLOUTS_SHOWN = 3
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ runs | map(attribute="name") | join(", ") }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 1200px; margin: 0 auto;
  padding: 0 16px 40px }
h2 { margin-top: 1.6em } figure { margin: 0 } figcaption { font-weight: 600; font-size: 13px; overflow-wrap: anywhere }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(280px, 1fr)); gap: 16px }
svg text { font-size: 11px; fill: #555 } .grid { stroke: #e4e4e4 } polyline { fill: none; stroke-width: 1.6 }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 4px 20px 4px 0; border-bottom: 1px solid #e4e4e4 }
td, pre { white-space: pre-wrap; overflow-wrap: anywhere } pre { background: #f5f5f5; padding: 8px; margin: 6px 0 }
.sample { display: flex; flex-wrap: wrap; align-items: flex-start } .sample pre { flex: 1 1 240px }
img { margin: 6px 8px 6px 0; border: 1px solid #e4e4e4; vertical-align: top }
</style>
{% macro label(number) %}<svg width="22" height="10"><path d="M0 5H22" stroke-width="3" {{ stroke(number) | safe }}/>
</svg> {{ runs[number].name }}{% endmacro %}
{% macro pictures(urls) %}{% for url in urls if url.startswith("data:image/") %}<img alt="an image" src="{{ url }}">
{%- endfor %}{% endmacro %}
{% macro compare(rows) %}<div class="scroll"><table><tr><th>{% for _ in runs %}<th>{{ label(loop.index0) }}{% endfor %}
{% for name, cells in rows.items() %}<tr><th>{{ name }}{% for cell in cells %}<td>{{ cell }}</td>{% endfor %}
{% endfor %}</table></div>{% endmacro %}
<h1>{{ runs | length }} run{{ "s" if runs | length > 1 }}</h1>
{{ compare(results) }}
{% if runs | length > 1 %}<h2>Config differences</h2>
{{ compare(differences) if differences else "There are none." }}{% endif %}
{% for split, charts in curves.items() %}<h2>{{ split }}, by step</h2>
<p>{% for _ in runs %}{{ label(loop.index0) }} &nbsp; {% endfor %}</p><div class="charts">
{% for name, svg in charts.items() %}<figure><figcaption>{{ name }}</figcaption>{{ svg | safe }}</figure>{% endfor %}
</div>{% endfor %}
<h2>Data</h2>
{{ compare(data) }}
{% for run in runs if run.texts %}<h2>Samples from {{ run.name }}</h2>
{% for row in run.texts %}<h3>{{ row.split }}/{{ row.name }} at step {{ row.step }}</h3>
{% for text in row.texts %}<div class="sample">{{ pictures(row.images[loop.index0] if row.images else []) }}
<pre>{{ text }}</pre></div>{% endfor %}{% endfor %}{% endfor %}
{% for run in runs if run.rollouts %}<h2>Rollouts of {{ run.name }}</h2>
{% for title, rows in run.rollouts.items() %}<h3>{{ title }}</h3>
<div class="scroll"><table><tr><th>step<th>reward<th>prompt<th>completion
{% for row in rows %}<tr><th>{{ row.step }}<th>{{ "%.4g" % row.reward }}<td>
{{- pictures(row.images or []) }}{{ row.prompt }}<td>{{ row.completion }}
{% endfor %}</table></div>{% endfor %}{% endfor %}
</html>
"""

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")
DASHES = ("none", "6 3", "2 3")

_WIDTH, _HEIGHT = 360, 210
_LEFT, _RIGHT = 58, 346
_TOP, _BOTTOM = 10, 186
_MOST_POINTS = 400
_MOST_DOTS = 30

Curve = tuple[int, str, Sequence[tuple[int, float]]]
"""The run's number, its name, and the value at each step."""


@dataclasses.dataclass(frozen=True)
class RunRecords:
    name: str
    record: Mapping[str, Any]
    rows: Sequence[Row]
    texts: Sequence[Row]
    rollouts: Mapping[str, Sequence[Row]]

    @classmethod
    def read(cls, name: str, directory: RunDirectory) -> Self:
        texts = read_history(directory, texts=True)
        steps = sorted({row["step"] for row in texts})
        shown = {*steps[:1], *steps[1 - _TEXT_STEPS_SHOWN :]}
        texts = [row for row in texts if row["step"] in shown]
        rollouts = files.retry(lambda: _best_and_worst(directory), f"read {directory.rollouts_file}")
        return cls(name, directory.read_record(), read_history(directory), texts, rollouts)


def _best_and_worst(directory: RunDirectory) -> dict[str, Sequence[Row]]:
    """The completions with the highest and the lowest rewards. Among equals, those of the latest steps are shown."""
    best: list[Row] = []
    worst: list[Row] = []
    for row in each_row(directory.rollouts_file):
        if isinstance(row.get("reward"), int | float):
            best = sorted([row, *best], key=lambda kept: -kept["reward"])[:_ROLLOUTS_SHOWN]
            worst = sorted([row, *worst], key=lambda kept: kept["reward"])[:_ROLLOUTS_SHOWN]
    return {"Best": best, "Worst": worst} if best else {}


def page(runs: Sequence[RunRecords]) -> str:
    environment = jinja2.Environment(autoescape=True, finalize=_printable)
    fields = _side_by_side([_fields(run) for run in runs])
    return environment.from_string(_PAGE).render(
        runs=runs,
        stroke=stroke,
        results=_side_by_side([_results(run) for run in runs]),
        differences={path: cells for path, cells in fields.items() if len(set(cells)) > 1 and path != "workdir"},
        curves=_charts(runs),
        data=_side_by_side([_data(run) for run in runs]),
    )


def _printable(value: object) -> object:
    return console.printable(value) if type(value) is str else value


def _side_by_side(columns: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    return {name: [column.get(name, "") for column in columns] for column in columns for name in column}


def _fields(run: RunRecords) -> dict[str, str]:
    fields = config.flatten(run.record["config"]) if run.record["config"] else {}
    return {path: value if isinstance(value, str) else json.dumps(value) for path, value in fields.items()}


def _results(run: RunRecords) -> dict[str, str]:
    results = {"updates": f"{max((row['step'] for row in run.rows), default=0):,} of {run.record['total_steps']:,}"}
    if (best_step := best_step_of(run.record)) is not None:
        results["values at the best step"] = f"{best_step:,}"
    for split, row in result_rows(run.rows, best_step).items():
        for name, value in row.items():
            if name == "losses/total" or (split != "train" and "/" in name):
                results[f"{split}/{name}"] = "not finite" if value is None else f"{value:.4g}"
    return results


def _data(run: RunRecords) -> dict[str, str]:
    return {
        f"{split} {name}": "\n".join(value) if isinstance(value, list) else f"{value:,}"
        for split, counts in run.record["datasets"].items()
        for name, value in counts.items()
        if value
    }


def _charts(runs: Sequence[RunRecords]) -> dict[str, dict[str, str]]:
    series: dict[str, dict[str, dict[int, list[tuple[int, float]]]]] = {"train": {}}
    for number, run in enumerate(runs):
        for row in run.rows:
            for name, value in row.items():
                if "/" in name and isinstance(value, int | float):
                    by_run = series.setdefault(row["split"], {}).setdefault(name, {})
                    by_run.setdefault(number, []).append((row["step"], value))
    return {
        split: {
            name: chart([(number, runs[number].name, points) for number, points in by_run.items()])
            for name, by_run in charts.items()
        }
        for split, charts in series.items()
        if charts
    }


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
