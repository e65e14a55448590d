"""`metrics.jsonl`: the record of a run's numbers, which the run itself also consults."""

import json
import math
from collections.abc import Mapping
from typing import Any

from etils import epath

from trainer import console, files
from trainer.writers.base import Writer

FILE_NAME = "metrics.jsonl"


class History(Writer):
    """Each step appears once for each split. A value that is not finite is `null`."""

    def __init__(self) -> None:
        self.evaluations: dict[tuple[str, int], dict[str, Any]] = {}
        self._file: epath.Path | None = None

    def open(self, workdir: epath.Path | None, step: int) -> None:
        if workdir is None:
            return
        self._file = workdir / FILE_NAME
        rows = [row for row in read_rows(self._file) if step and row["step"] <= step]
        files.write_atomically(self._file, "".join(f"{json.dumps(row)}\n" for row in rows).encode())
        for row in rows:
            self._remember(row)

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        row = {"step": step, "split": split} | {k: v if math.isfinite(v) else None for k, v in numbers.items()}
        self._remember(row)
        if self._file is not None:
            with self._file.open("a") as file:
                file.write(f"{json.dumps(row)}\n")

    def series(self, metric: str) -> dict[int, float]:
        """The finite values of an evaluator's metric, such as `"eval/losses/total"`, by step."""
        wanted, _, name = metric.partition("/")
        rows = {step: row for (split, step), row in self.evaluations.items() if split == wanted}
        return {step: row[name] for step, row in rows.items() if row.get(name) is not None}

    def _remember(self, row: dict[str, Any]) -> None:
        if row["split"] != "train":
            values = {name: value for name, value in row.items() if name not in ("step", "split")}
            self.evaluations[row["split"], row["step"]] = values


def read_rows(file: epath.Path) -> list[dict[str, Any]]:
    """The rows of a `metrics.jsonl`, without a last line that a kill cut short."""
    rows = []
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            rows.append({"step": int(row["step"]), "split": str(row["split"]), **row})
        except (ValueError, KeyError, TypeError):
            console.say(f"{file}, line {number} is damaged and is left out: {line[:200]!r}")
    return rows
