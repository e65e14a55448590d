"""What the report reads of a run. It keeps little of the logs, so that many long runs fit in memory."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from trainer import config
from trainer.runs.directory import RunDirectory
from trainer.runs.history import Row, best_step_of, each_row, read_history, result_values
from trainer.runs.reports.charts import MOST_POINTS, thinned
from trainer.system import files

_ROLLOUTS_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class RunRecords:
    """Values, curves and summaries have names such as `eval/losses/total`.

    Attributes:
        name: What the report calls the run.
        record: Its `config.json`.
        last_step: The latest step that it has logged.
        values: Its result, which is that of its best step or its last.
        curves: Pairs of a step and a finite value, by split and name.
        summaries: Of each summary, the row at the run's result, and then the first row and the last.
        rollouts: The completions with the highest and with the lowest rewards.
    """

    name: str
    record: Mapping[str, Any]
    last_step: int
    values: Mapping[str, float | None]
    curves: Mapping[tuple[str, str], np.ndarray]
    summaries: Mapping[str, Sequence[Row]]
    rollouts: Mapping[str, Sequence[Row]]

    @classmethod
    def read(cls, name: str, directory: RunDirectory) -> Self:
        record, rows = directory.read_record(), read_history(directory)
        best_step = best_step_of(record)
        return cls(
            name=name,
            record=record,
            last_step=max((row["step"] for row in rows), default=0),
            values=result_values(rows, best_step),
            curves=_curves(rows),
            summaries=files.retry(lambda: _summaries(directory, best_step), f"read {directory.texts_file}"),
            rollouts=files.retry(lambda: _best_and_worst(directory), f"read {directory.rollouts_file}"),
        )

    @functools.cached_property
    def fields(self) -> dict[str, str]:
        """Every field of the config as text, but for the directory. A call is shown as the name of what it calls."""
        fields = config.flatten(self.record["config"]) if self.record["config"] else {}
        fields.pop("workdir", None)
        return {
            path: value.removesuffix("(...)") if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for path, value in fields.items()
        }

    @property
    def progress(self) -> str:
        """The step of the run's result, and its length if that is another."""
        best_step, total = best_step_of(self.record), self.record["total_steps"]
        if best_step is not None:
            return f"{best_step:,} (best)"
        return f"{total:,}" if self.last_step == total else f"{self.last_step:,} of {total:,}"

    @property
    def data(self) -> dict[str, str]:
        return {
            f"{split} {name}": "\n".join(value) if isinstance(value, list) else f"{value:,}"
            for split, counts in self.record["datasets"].items()
            for name, value in counts.items()
            if value
        }


def _curves(rows: Sequence[Row]) -> dict[tuple[str, str], np.ndarray]:
    points: dict[tuple[str, str], list[tuple[int, float]]] = {}
    for row in rows:
        for name, value in row.items():
            if "/" in name and isinstance(value, int | float):
                points.setdefault((row["split"], name), []).append((row["step"], value))
    return {key: thinned(np.array(pairs, float), MOST_POINTS) for key, pairs in points.items()}


def _summaries(directory: RunDirectory, best_step: int | None) -> dict[str, Sequence[Row]]:
    kept: dict[str, dict[str, Row]] = {}
    for each in (directory, *directory.followers()):
        for row in each_row(each.texts_file):
            rows = kept.setdefault(f"{row['split']}/{row.get('name')}", {"result": row, "first": row})
            rows["last"] = row
            if best_step is None or row["step"] <= best_step:
                rows["result"] = row
    return {name: list({row["step"]: row for row in rows.values()}.values()) for name, rows in kept.items()}


def _best_and_worst(directory: RunDirectory) -> dict[str, Sequence[Row]]:
    """The completions with the highest and the lowest rewards. Among equals, those of the latest steps are shown."""
    best: list[Row] = []
    worst: list[Row] = []
    for row in each_row(directory.rollouts_file):
        if isinstance(row.get("reward"), int | float):
            best = sorted([row, *best], key=lambda kept: -kept["reward"])[:_ROLLOUTS_SHOWN]
            worst = sorted([row, *worst], key=lambda kept: kept["reward"])[:_ROLLOUTS_SHOWN]
    return {"Best": best, "Worst": worst} if best else {}
