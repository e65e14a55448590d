"""One text or a pair of texts, with a label, several labels or scores."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, get_args

import numpy as np

from trainer.data.example import Example, Tally
from trainer.data.readers import Record
from trainer.data.readers.record import folded, number_readings
from trainer.data.tasks.encoder_pipeline import first_column
from trainer.data.tasks.labels import LabelledPipeline, label_text
from trainer.data.text.messages import parse_json
from trainer.errors import DataError

__all__ = ["Classification"]

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]

_TASK = "ForSequenceClassification"
_FIRST_TEXT = ("text", "sentence", "sentence1", "premise")
_SECOND_TEXT = ("text_pair", "sentence2", "hypothesis")
_SEPARATOR = re.compile("[,;|]")
_TARGET = ("label", "labels", "score")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(LabelledPipeline):
    """Reads `text`, perhaps `text_pair`, and `label`, `labels` or `score`, or else the only other column.

    Attributes:
        problem_type: By default a `score` or a fraction means regression, and a list, or commas in `labels`, means
            several labels.
        score_columns: For regression on several numbers, their columns.
        multi_hot: Whether a list has a 0 or 1 for each label, instead of naming some. By default, if every row's could.
    """

    problem_type: ProblemType | None = None
    score_columns: Sequence[str] = ()
    multi_hot: bool | None = None

    @functools.cached_property
    def problem(self) -> ProblemType:
        """`problem_type`, or what the data shows it to be."""
        if self.problem_type or self.score_columns:
            return self.problem_type or "regression"
        return max(self.survey(_problem_shown_by), key=get_args(ProblemType).index, default="regression")

    def fitted(self) -> Self:
        if self.problem != "regression":
            multi_hot = all(self.survey(_flags)) if self.multi_hot is None else self.multi_hot
            known = dataclasses.replace(self, problem_type=self.problem, multi_hot=multi_hot)
            read = (lambda record: map(str, range(len(_flags(record))))) if multi_hot else known._labels_of
            return known.with_labels((label for labels in self.survey(read) for label in labels), _TASK)
        names, head = tuple(self.score_columns or ["score"]), self.head_labels(_TASK) or ()
        return dataclasses.replace(
            self, problem_type=self.problem, labels=head if len(head) == len(names) == 1 else names
        )

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        columns = [first_column(record, _FIRST_TEXT) or "text", first_column(record, _SECOND_TEXT)]
        texts = [record.text(column) for column in columns if column]
        pieces = [self.pieces(text) for text in texts]
        if self.problem == "single_label_classification" and _SEPARATOR.search(self._labels_of(record)[0]):
            tally.count("have a separator in their label, which is taken as one name; see problem_type")
        if not all(pieces):
            tally.count("have an empty text")
        if (excess := sum(map(len, pieces)) + len(pieces) + 1 - self.max_length) > 0:
            tally.count(f"truncated to max_length={self.max_length}")
            for _ in range(excess):
                max(pieces, key=len).pop()
        yield Example(tokens=self.frame(*pieces), values={"labels": self._target_array(record)}, group=texts[0])

    def show(self, example: Example) -> str:
        target = example.values["labels"]
        if self.problem == "regression":
            shown = [f"{value:g}" for value in target]
        else:
            shown = [self.label_names[n] for n in (np.flatnonzero(target) if target.ndim else [int(target)])]
        return f"{super().show(example)} ⟦{', '.join(shown)}⟧"

    def _target_array(self, record: Record) -> np.ndarray:
        if self.problem == "regression":
            columns = self.score_columns or [_target_column(record)]
            return np.array([record.number(column) for column in columns], np.float32)
        if self.multi_hot:
            if len(flags := _flags(record)) != len(self.label_names):
                raise DataError(f"the labels should be a list of {len(self.label_names)} zeros and ones.")
            return np.array(flags, np.float32)
        numbers = [self.label_set.number(label) for label in self._labels_of(record)]
        if self.problem == "single_label_classification":
            return np.array(numbers[0], np.int32)
        return np.isin(np.arange(len(self.label_names)), numbers).astype(np.float32)

    def _labels_of(self, record: Record) -> list[str]:
        value = record.get(_target_column(record))
        if self.problem == "single_label_classification":
            return [label_text(value)]
        if isinstance(value, str):
            value = (
                parse_json(value, "labels")
                if value.startswith("[")
                else list(filter(str.strip, _SEPARATOR.split(value)))
            )
        return [label_text(label) for label in (value if isinstance(value, list) else [value])]


def _flags(record: Record) -> list[Any]:
    """The row's labels if they are a list of zeros and ones, and otherwise nothing."""
    value = record.get(_target_column(record))
    value = parse_json(value, "labels") if isinstance(value, str) and value.startswith("[") else value
    return value if isinstance(value, list) and len(value) > 1 and all(flag in (0, 1) for flag in value) else []


def _problem_shown_by(record: Record) -> ProblemType:
    value = record.get(column := _target_column(record))
    readings = {value} if isinstance(value, float) else number_readings(value)
    if column == "score":
        return "regression"
    if isinstance(value, list) or str(value).startswith("[") or (column == "labels" and _SEPARATOR.search(str(value))):
        return "multi_label_classification"
    if any(reading % 1 for reading in readings):
        if "," in str(value):
            raise DataError(f"{value!r} may be a number or two labels. Set problem_type.")
        return "regression"
    return "single_label_classification"


def _target_column(record: Record) -> str:
    others = [name for name in record.values if folded(name) not in (*_FIRST_TEXT, *_SECOND_TEXT)]
    return first_column(record, _TARGET) or (others[0] if len(others) == 1 else "label")
