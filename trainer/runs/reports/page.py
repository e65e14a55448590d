"""One HTML page that ranks and compares runs. It has no script and loads nothing. `page.html` is its template."""

import contextlib
import dataclasses
import importlib.resources
import itertools
import json
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence

import jinja2
import numpy as np

from trainer.core.direction import Mode, mode_of
from trainer.errors import ConfigError, suggest
from trainer.runs.history import Row
from trainer.runs.reports.charts import Chart
from trainer.runs.reports.records import RunRecords
from trainer.system import console

_COLUMNS_IN_A_TABLE = 8
_SETTINGS_BESIDE_RESULTS = 4
_SAMPLE_BYTES = 6_000_000

Columns = Mapping[str, Sequence[str]]
"""For each heading, the text of each row."""


@dataclasses.dataclass(frozen=True)
class Criterion:
    """What the runs are ranked by."""

    metric: str
    mode: Mode

    def order(self, value: float | None) -> float:
        """Sorts the best first, and a missing value last."""
        if value is None:
            return math.inf
        return value if self.mode == "min" else -value


def page(runs: Sequence[RunRecords], metric: str | None = None, mode: Mode | None = None) -> str:
    """Ranks the runs by `metric`. By default that is their `best_metric`, or else the evaluation's loss."""
    criterion = _criterion(runs, metric, mode)
    runs = sorted(runs, key=lambda run: criterion.order(run.values.get(criterion.metric)))
    results, settings = _results(runs, criterion.metric), _settings_that_differ(runs)
    shown_samples, samples_left_out = _samples_that_fit(runs)
    environment = jinja2.Environment(autoescape=True, finalize=_printable, trim_blocks=True, lstrip_blocks=True)
    environment.filters["words"] = _words
    template = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        runs=runs,
        criterion=criterion,
        ranks=_ranks([run.values.get(criterion.metric) for run in runs]),
        evaluation_sets=_evaluation_sets(runs, criterion.metric),
        results=results,
        settings=settings,
        tables=_tables(results, settings),
        over_seeds=_over_seeds(runs, settings, criterion),
        charts=_charts(runs, criterion.metric),
        summaries=list(dict.fromkeys(name for run in runs for name in run.summaries)),
        row_of=lambda columns, run: [(name, cells[run]) for name, cells in columns.items() if cells[run]],
        is_shown=lambda row: id(row) in shown_samples,
        samples_left_out=samples_left_out,
    )


def _printable(value: object) -> object:
    return console.printable(value) if type(value) is str else value


def _words(name: str) -> list[str]:
    """Splits a long name where it may wrap."""
    return re.split(r"(?<=[/.,])(?=[A-Za-z])|(?<=_)(?=[A-Za-z]{4})", console.printable(name))


def _criterion(runs: Sequence[RunRecords], metric: str | None, mode: Mode | None) -> Criterion:
    names = list(dict.fromkeys(name for run in runs for name in run.values))
    if metric is not None and metric not in names:
        raise ConfigError(
            f"--metric: no run logged {metric!r} at the step that is its result. {suggest(metric, names)}"
        )
    modes = {run.fields.get("checkpointer.best_metric"): run.fields.get("checkpointer.best_mode") for run in runs}
    if metric is None:
        evaluated = [name for name in names if not name.startswith("train/") and _has_direction(name)]
        usual = ["eval/losses/total", "eval/metrics/reward", *evaluated, "train/metrics/reward"]
        metric = next((name for name in [*modes, *usual] if name and name in names), "train/losses/total")
    if mode is None and (configured := modes.get(metric)) in ("min", "max"):
        mode = "min" if configured == "min" else "max"
    return Criterion(metric, mode or mode_of(metric, "--mode"))


def _has_direction(metric: str) -> bool:
    with contextlib.suppress(ConfigError):
        return bool(mode_of(metric, "--mode"))
    return False


def _ranks(values: Sequence[float | None]) -> list[str]:
    """Equal values share a rank, and a missing one has none."""
    return ["" if value is None else str(values.index(value) + 1) for value in values]


def _evaluation_sets(runs: Sequence[RunRecords], metric: str) -> int:
    """On how many different sets of examples the metric was measured."""
    split = metric.partition("/")[0]
    return len({run.record.get("evaluation_data", {}).get(split) for run in runs} - {None})


def _number(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def _results(runs: Sequence[RunRecords], metric: str) -> Columns:
    """The metric, the evaluators' other values, and the training loss."""
    evaluated = (name for run in runs for name in run.values if not name.startswith("train/"))
    return {
        name: [_number(run.values[name]) if name in run.values else "" for run in runs]
        for name in dict.fromkeys([metric, *evaluated, "train/losses/total"])
        if name == metric or not _repeats_total(runs, name)
    }


def _repeats_total(runs: Sequence[RunRecords], name: str) -> bool:
    """Whether this is the only loss of its split, in every run that has it."""
    split, is_loss, loss = name.partition("/losses/")
    if not is_loss or loss == "total":
        return False
    losses = ({each for each in run.values if each.startswith(f"{split}/losses/")} for run in runs)
    return all(names == {name, f"{split}/losses/total"} for names in losses if name in names)


def _settings_that_differ(runs: Sequence[RunRecords]) -> Columns:
    """The fields that most runs have come first, and among them those with the most values."""
    paths = dict.fromkeys(path for run in runs for path in run.fields)
    columns = {path: [run.fields.get(path, "") for run in runs] for path in paths}
    differing = [path for path, cells in columns.items() if len(set(cells)) > 1]
    differing.sort(key=lambda path: (columns[path].count(""), -len(set(columns[path]))))
    return {path: columns[path] for path in differing}


def _tables(results: Columns, settings: Columns) -> list[Columns]:
    """Deals the columns out to tables that fit a page. The first has the main results and the main settings."""
    count = _COLUMNS_IN_A_TABLE - min(len(settings), _SETTINGS_BESIDE_RESULTS)
    main_settings = list(settings)[: _COLUMNS_IN_A_TABLE - min(count, len(results))]
    columns = {**results, **settings}
    names = list(dict.fromkeys([*list(results)[:count], *main_settings, *columns]))
    starts = range(0, len(names), _COLUMNS_IN_A_TABLE)
    return [{name: columns[name] for name in names[start : start + _COLUMNS_IN_A_TABLE]} for start in starts]


def _over_seeds(runs: Sequence[RunRecords], settings: Columns, criterion: Criterion) -> list[dict[str, str]]:
    """Ranks the settings by their mean over finished runs, if some runs differ only in their seed."""
    groups: dict[str, list[float | None]] = {}
    for number, run in enumerate(runs):
        if run.record.get("finished") and criterion.metric in run.values:
            setting = ", ".join(f"{path}={cells[number]}" for path, cells in settings.items() if path != "seed")
            groups.setdefault(setting or "all runs", []).append(run.values[criterion.metric])
    if "seed" not in settings or all(len(values) == 1 for values in groups.values()):
        return []
    rows = []
    for setting, values in groups.items():
        finite = [value for value in values if value is not None]
        mean = statistics.fmean(finite) if finite == values else None  # A seed that diverged counts against it.
        spread = _number(statistics.stdev(finite)) if finite == values and len(values) > 1 else ""
        rows.append((mean, {"setting": setting, "mean": _number(mean), "std": spread, "seeds": str(len(values))}))
    return [row for _, row in sorted(rows, key=lambda pair: criterion.order(pair[0]))]


def _charts(runs: Sequence[RunRecords], metric: str) -> dict[str, dict[str, Chart]]:
    """The charts by split and name, starting with the metric's."""
    curves: dict[tuple[str, str], dict[int, np.ndarray]] = {}
    for number, run in enumerate(runs):
        for (split, name), points in run.curves.items():
            curves.setdefault((split, name), {})[number] = points
    charts: dict[str, dict[str, Chart]] = {}
    for split, name in sorted(curves, key=lambda key: ("/".join(key) != metric, key[1].startswith("perf/"))):
        if f"{split}/{name}" == metric or not _repeats_total(runs, f"{split}/{name}"):
            charts.setdefault(split, {})[name] = Chart.of(curves[split, name])
    return charts


def _samples_that_fit(runs: Sequence[RunRecords]) -> tuple[set[int], int]:
    """The `id` of each row of summaries and rollouts that the page has room for, and how many others there are.

    The best runs come first, and every run's result before any run's other steps.
    """

    def at_results(run: RunRecords) -> Iterable[Row]:
        return itertools.chain((rows[0] for rows in run.summaries.values()), *run.rollouts.values())

    rows = [row for run in runs for row in at_results(run)]
    rows += [row for run in runs for steps in run.summaries.values() for row in steps[1:]]
    shown, room = set(), _SAMPLE_BYTES
    for row in rows:
        if (size := len(json.dumps(row))) <= room:
            shown.add(id(row))
            room -= size
    return shown, len({*map(id, rows)} - shown)
