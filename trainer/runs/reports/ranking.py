"""Ranks a sweep's points, averaging over the seeds of each setting."""

import contextlib
import csv
import dataclasses
import io
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Self

from trainer.errors import ConfigError, StorageError, suggest
from trainer.runs.directory import RunDirectory
from trainer.runs.history import best_step_of, read_rows, result_values
from trainer.system import console


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One point. `values` are those of its best step or its last, under names such as `eval/losses/total`."""

    point: Mapping[str, str]
    directory: RunDirectory
    status: str
    values: Mapping[str, float | None]

    @classmethod
    def read(cls, point: Mapping[str, str], directory: RunDirectory, *, failed: bool) -> Self:
        record = {}
        with contextlib.suppress(ConfigError, StorageError):
            record = directory.read_record()
        values = result_values(read_rows(directory.metrics_file), best_step_of(record))
        status = "finished" if record.get("finished") else "unfinished"
        return cls(point, directory, "failed" if failed else status, values)


class Ranking:
    def __init__(self, outcomes: Sequence[Outcome], metric: str, mode: str) -> None:
        self._outcomes, self._metric = outcomes, metric
        self._paths = list(dict.fromkeys(path for outcome in outcomes for path in outcome.point if path != "seed"))
        settings: dict[tuple[str, ...], list[Outcome]] = {}
        for outcome in outcomes:
            settings.setdefault(tuple(outcome.point.get(path, "") for path in self._paths), []).append(outcome)
        sign = 1 if mode == "min" else -1
        rows = [self._summary(setting, seeds) for setting, seeds in settings.items()]
        self._rows = sorted(rows, key=lambda row: math.inf if row[metric] is None else sign * row[metric])

    def check_metric(self) -> None:
        names = [name for outcome in self._outcomes if outcome.status == "finished" for name in outcome.values]
        if names and self._metric not in names:
            hint = suggest(self._metric, set(names))
            raise ConfigError(f"--metric: no point logged {self._metric!r} at the step that is its result. {hint}")

    def table(self) -> str:
        columns = ["rank", *self._paths, self._metric, "std", "seeds", "status"]
        rows = [[_shown(row[name]) for name in columns] for row in self._ranked()]
        return console.columns([columns, *rows])

    def csv(self) -> str:
        rows, text = self._ranked(), io.StringIO()
        csv.writer(text).writerows([map(_inert, rows[0]), *(map(_inert, row.values()) for row in rows)])
        return text.getvalue()

    def _ranked(self) -> list[dict[str, Any]]:
        return [{"rank": n if row["seeds"] else None, **row} for n, row in enumerate(self._rows, 1)]

    def _summary(self, setting: Sequence[str], seeds: Sequence[Outcome]) -> dict[str, Any]:
        found = (outcome.values.get(self._metric) for outcome in seeds if outcome.status == "finished")
        values = [value for value in found if value is not None]
        statuses = [outcome.status for outcome in seeds]
        troubles = [f"{statuses.count(status)} {status}" for status in ("failed", "unfinished") if status in statuses]
        return {
            **dict(zip(self._paths, setting, strict=True)),
            self._metric: statistics.fmean(values) if values else None,
            "std": statistics.stdev(values) if len(values) > 1 else None,
            "seeds": len(values),
            "status": ", ".join(troubles) or "finished",
            "workdirs": " ".join(outcome.directory.path.name for outcome in seeds),
        }


def _shown(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return " ".join(console.printable(str(value)).split())


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        try:
            float(value)
        except ValueError:
            return f"'{value}"
    return value
