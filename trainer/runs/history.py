"""A run's logs: numbers in `metrics.jsonl`, summaries in `texts.jsonl`, and samples in `rollouts.jsonl`."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from etils import epath
from PIL import Image

from trainer.data.images.reading import small_copy
from trainer.runs.directory import RunDirectory
from trainer.runs.log_file import LogFile, lines_of
from trainer.summaries.base import CountsValue, ImagesValue, TextValue
from trainer.system import console, files, hosts

Row = dict[str, Any]
"""One line of a log: `step`, `split`, and values by name. A value that is not finite is `None`."""

_PICTURE_SIDE = 384


class History:
    """The writer of the logs. It also remembers the evaluations, which decide the best step and early stopping.

    Attributes:
        evaluations: The values of each evaluation so far, by split and step.
        rows: Every row of numbers, if the run has no directory to keep them in.
    """

    def __init__(self) -> None:
        self.evaluations: dict[tuple[str, int], dict[str, Any]] = {}
        self.rows: list[Row] = []
        self._first_texts: dict[tuple[str, str, int], str] = {}
        self._in_memory = True
        self._metrics: LogFile | None = None
        self._texts: LogFile | None = None
        self._rollouts: LogFile | None = None

    def open(self, workdir: epath.Path | None, step: int) -> None:
        if workdir is None:
            return
        self._in_memory, directory = False, RunDirectory(workdir)
        hosts.on_first(lambda: _rewrite(directory, lambda row: row if step and row["step"] <= step else None))
        for row in read_rows(directory.metrics_file):
            self._remember(row)
        for row in read_rows(directory.texts_file):
            self._remember_text(row)
        if hosts.is_first():
            self._metrics, self._texts = LogFile(directory.metrics_file), LogFile(directory.texts_file)
            self._rollouts = LogFile(directory.rollouts_file)

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if shown := _as_texts(value):
                row: Row = {"step": step, "split": split, "name": name, **shown}
                self._remember_text(row)
                if self._texts:
                    self._texts.append(_line(row))
        if (numbers := numbers_in(values)) or split != "train":
            self._remember(row := {"step": step, "split": split, **numbers})
            if self._metrics:
                self._metrics.append(_line(row))
        if split != "train":
            self.flush()

    def write_rollouts(self, step: int, rollouts: Iterable[Mapping[str, Any]]) -> None:
        """Logs the completions that were sampled for this update."""
        if self._rollouts:
            self._rollouts.append(b"".join(_line({"step": step, "split": "train", **each}) for each in rollouts))

    def flush(self) -> None:
        # A row of numbers marks its evaluation as done, so the texts are written first.
        for file in filter(None, (self._rollouts, self._texts, self._metrics)):
            file.flush()

    def close(self) -> None:
        self.flush()

    def _remember(self, row: Row) -> None:
        if self._in_memory:
            self.rows.append(row)
        if row["split"] != "train":
            values = {name: value for name, value in row.items() if name not in ("step", "split")}
            self.evaluations[row["split"], row["step"]] = values

    def _remember_text(self, row: Row) -> None:
        if row["split"] != "train" and row.get("texts"):
            self._first_texts[row["split"], str(row.get("name")), row["step"]] = str(row["texts"][0])

    def describe(self, last_step: int) -> Iterator[str]:
        """What the evaluators found at the end: their numbers, and each summary's first text then and at the start."""
        after = f"after {last_step:,} updates"
        for (split, step), values in self.evaluations.items():
            if step == last_step:
                yield f"{split} {after}:\n{console.table(values)}"
        for (split, name, step), text in self._first_texts.items():
            if step in (0, last_step):
                yield console.quoted(f"{split}/{name} {after if step else 'before training'}", text)

    def series(self, metric: str) -> dict[int, float]:
        """The finite values so far of an evaluator's metric, such as `"eval/losses/total"`, by step."""
        rows = ({"split": split, "step": step, **values} for (split, step), values in self.evaluations.items())
        return series(rows, metric)


def _as_texts(value: object) -> dict[str, Any]:
    """What `texts.jsonl` keeps of a summary, for the report. Images have no text, and are kept as small copies."""
    match value:
        case CountsValue(texts, caption=caption, rows=rows, columns=columns, counts=counts):
            return {"texts": texts, "table": {"caption": caption, "rows": rows, "columns": columns, "counts": counts}}
        case TextValue(texts, images):
            return {"texts": list(texts), **({"images": list(map(list, images))} if any(images) else {})}
        case ImagesValue(pixels) if len(pixels):
            return {"texts": [], "pictures": [small_copy(Image.fromarray(each), _PICTURE_SIDE) for each in pixels]}
    return {}


def numbers_in(values: Mapping[str, Any]) -> dict[str, float | None]:
    """The values that are numbers, as JSON can hold them."""
    numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}


def series(rows: Iterable[Row], metric: str) -> dict[int, float]:
    """The finite values of a metric, such as `"eval/losses/total"`, by step."""
    split, _, name = metric.partition("/")
    return {row["step"]: row[name] for row in rows if row["split"] == split and row.get(name) is not None}


def best_step_of(record: Mapping[str, Any]) -> int | None:
    """The step that `checkpointer.best_metric` made a finished run's result."""
    return record.get("best_step") if record.get("finished") else None


def result_values(rows: Iterable[Row], best_step: int | None) -> dict[str, float | None]:
    """The values of the best step, or without one the last of each split, under names such as `eval/losses/total`."""
    if best_step is not None:
        # Training's row covers an interval, which need not end at that step.
        rows = (
            row for row in rows if row["step"] == best_step or (row["split"] == "train" and row["step"] < best_step)
        )
    last = {row["split"]: row for row in rows}
    return {f"{split}/{name}": value for split, row in last.items() for name, value in row.items() if "/" in name}


def read_history(directory: RunDirectory) -> list[Row]:
    """The rows of numbers that the run and its followers have logged, in order of step."""
    logs = (each.metrics_file for each in (directory, *directory.followers()))
    return sorted((row for log in logs for row in read_rows(log)), key=lambda row: row["step"])


def read_rows(file: epath.Path) -> list[Row]:
    """The rows of one log, without a last line that a kill cut short."""
    return files.retry(lambda: list(each_row(file)), f"read {file}")


def each_row(file: epath.Path) -> Iterator[Row]:
    """Yields the rows of `read_rows` one at a time, for a log that may not fit in memory."""
    for part in LogFile(file).parts():
        for number, line in enumerate(lines_of(part), 1):
            if row := _row(line):
                yield row
            elif line.endswith(b"\n"):
                console.say(f"{part}, line {number} is damaged and is left out: {line.rstrip()[:200]!r}")


def set_split_aside(directory: RunDirectory, split: str) -> str | None:
    """Renames a split's rows to `SPLIT.old-N`. Returns that name if there were any rows."""
    splits = {row["split"] for row in read_rows(directory.metrics_file)}
    name = next(f"{split}.old-{n}" for n in itertools.count(1) if f"{split}.old-{n}" not in splits)
    _rewrite(directory, lambda row: row | {"split": name} if row["split"] == split else row)
    return name if split in splits else None


def _rewrite(directory: RunDirectory, change: Callable[[Row], Row | None]) -> None:
    """Changes or drops each row of the logs. A last line that a kill cut short is dropped too."""

    def changed_line(line: bytes) -> bytes:
        if (row := _row(line)) is None:
            return line if line.endswith(b"\n") else b""
        if (changed := change(row)) is None:
            return b""
        return line if changed is row else _line(changed)

    for file in (directory.metrics_file, directory.texts_file, directory.rollouts_file):
        LogFile(file).rewrite(changed_line)


def _row(line: bytes) -> Row | None:
    """The row of a line, or `None` if the line is damaged or cut short."""
    try:
        row = json.loads(line)
        return {**row, "step": int(row["step"]), "split": str(row["split"])} if line.endswith(b"\n") else None
    except (ValueError, KeyError, TypeError):
        return None


def _line(row: Row) -> bytes:
    return f"{json.dumps(row)}\n".encode()
