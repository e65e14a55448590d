"""The records that every run keeps: `metrics.jsonl`, which the run itself also consults, and `texts.jsonl`."""

import itertools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from trainer.system import console, files, hosts
from trainer.summaries.base import TextValue
from trainer.writers.base import Writer
from trainer.writers.log_file import LogFile

FILE_NAME = "metrics.jsonl"
TEXTS_FILE_NAME = "texts.jsonl"


class History(Writer):
    """Each step appears once for each split. A value that is not finite is `null`."""

    def __init__(self) -> None:
        self.evaluations: dict[tuple[str, int], dict[str, Any]] = {}
        self._files: dict[str, LogFile] = {}

    def open(self, workdir: epath.Path | None, step: int) -> None:
        if workdir is None:
            return

        hosts.on_first(lambda: _rewrite(workdir, lambda row: row if step and row["step"] <= step else None))
        for row in read_rows(workdir / FILE_NAME):
            self._remember(row)
        if hosts.is_first():
            self._files = {name: LogFile(workdir / name) for name in (FILE_NAME, TEXTS_FILE_NAME)}

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(value, TextValue):
                self._add(TEXTS_FILE_NAME, {"step": step, "split": split, "name": name, "texts": list(value.texts)})
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        if numbers or split != "train":
            row = {"step": step, "split": split} | {k: v if math.isfinite(v) else None for k, v in numbers.items()}
            self._remember(row)
            self._add(FILE_NAME, row)

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()

    def close(self) -> None:
        self.flush()

    def series(self, metric: str) -> dict[int, float]:
        """The finite values of an evaluator's metric, such as `"eval/losses/total"`, by step."""
        wanted, _, name = metric.partition("/")
        rows = {step: row for (split, step), row in self.evaluations.items() if split == wanted}
        return {step: row[name] for step, row in rows.items() if row.get(name) is not None}

    def _add(self, name: str, row: Mapping[str, Any]) -> None:
        if self._files:
            self._files[name].append(_line(row))
            if row["split"] != "train":
                self.flush()

    def _remember(self, row: dict[str, Any]) -> None:
        if row["split"] != "train":
            values = {name: value for name, value in row.items() if name not in ("step", "split")}
            self.evaluations[row["split"], row["step"]] = values


def read_rows(file: epath.Path) -> list[dict[str, Any]]:
    """The rows of either file, without a last line that a kill cut short."""
    rows = []
    lines = files.read(file).split(b"\n")[:-1] if files.exists(file) else []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            rows.append({"step": int(row["step"]), "split": str(row["split"]), **row})
        except (ValueError, KeyError, TypeError):
            console.say(f"{file}, line {number} is damaged and is left out: {line[:200]!r}")
    return rows


def set_split_aside(workdir: epath.Path, split: str) -> str | None:
    """Renames a split's rows to `SPLIT.old-N`, and gives that name if there were any."""
    splits = {row["split"] for row in read_rows(workdir / FILE_NAME)}
    name = next(f"{split}.old-{n}" for n in itertools.count(1) if f"{split}.old-{n}" not in splits)
    _rewrite(workdir, lambda row: row | {"split": name} if row["split"] == split else row)
    return name if split in splits else None


def _rewrite(workdir: epath.Path, change: Callable[[dict[str, Any]], dict[str, Any] | None]) -> None:
    for file in (workdir / FILE_NAME, workdir / TEXTS_FILE_NAME):
        if files.exists(file):
            files.write_atomically(file, b"".join(map(_line, filter(None, map(change, read_rows(file))))))


def _line(row: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(row)}\n".encode()
