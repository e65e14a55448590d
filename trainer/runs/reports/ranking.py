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
from trainer.runs.history import read_rows
from trainer.system import console


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One point. `values` are the last that each split logged, under names such as `eval/losses/total`."""

    point: Mapping[str, str]
    directory: RunDirectory
    status: str
    values: Mapping[str, float | None]

    @classmethod
    def read(cls, point: Mapping[str, str], directory: RunDirectory, *, failed: bool) -> Self:
        last = {row["split"]: row for row in read_rows(directory.metrics_file)}
        values = {f"{split}/{name}": value for split, row in last.items() for name, value in row.items() if "/" in name}
        finished = False
        with contextlib.suppress(ConfigError, StorageError):
            finished = directory.is_finished()
        return cls(point, directory, "failed" if failed else "finished" if finished else "unfinished", values)


class Ranking:
    def __init__(self, outcomes: Sequence[Outcome], metric: str, mode: str) -> None:
        self._outcomes, self._metric = outcomes, metric
        self._paths = [path for path in dict.fromkeys(p for each in outcomes for p in each.point) if path != "seed"]
        settings: dict[tuple[str, ...], list[Outcome]] = {}
        for outcome in outcomes:
            settings.setdefault(tuple(outcome.point.get(path, "") for path in self._paths), []).append(outcome)
        sign = 1 if mode == "min" else -1
        rows = [self._summary(setting, seeds) for setting, seeds in settings.items()]
        self._rows = sorted(rows, key=lambda row: math.inf if row[metric] is None else sign * row[metric])

    def check_metric(self) -> None:
        names = [name for outcome in self._outcomes if outcome.status == "finished" for name in outcome.values]
        if names and self._metric not in names:
            raise ConfigError(f"--metric: no point logged {self._metric!r}. {suggest(self._metric, set(names))}")

    def table(self) -> str:
        columns = ["rank", *self._paths, self._metric, "std", "seeds", "status"]
        lines = [columns, *([_shown(row[name]) for name in columns] for row in self._ranked())]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def csv(self) -> str:
        rows, text = self._ranked(), io.StringIO()
        csv.writer(text).writerows([map(_inert, rows[0]), *(map(_inert, row.values()) for row in rows)])
        return text.getvalue()

    def _ranked(self) -> list[dict[str, Any]]:
        return [{"rank": n if row["seeds"] else None, **row} for n, row in enumerate(self._rows, 1)]

    def _summary(self, setting: Sequence[str], seeds: Sequence[Outcome]) -> dict[str, Any]:
        found = (outcome.values.get(self._metric) for outcome in seeds if outcome.status == "finished")
        values, statuses = [value for value in found if value is not None], [outcome.status for outcome in seeds]
        troubles = [f"{statuses.count(status)} {status}" for status in ("failed", "unfinished") if status in statuses]
        return {
            **dict(zip(self._paths, setting, strict=True)),
            self._metric: statistics.fmean(values) if values else None,
            "std": statistics.stdev(values) if len(values) > 1 else None,
            "seeds": len(values),
            "status": ", ".join(troubles) or "finished",
            "workdirs": " ".join(outcome.directory.path.name for outcome in seeds),
        }


def _shown(value: Any) -> str:
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return " ".join(console.printable(text).split())


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        try:
            float(value)
        except ValueError:
            return f"'{value}"
    return value
