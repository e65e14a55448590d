"""One text or a pair of texts, with a label, several labels or scores."""

import ast
import collections
import contextlib
import dataclasses
import json
import math
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, cast, get_args

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.example import Example, Tally
from trainer.data.labels import class_name, count_labels, label_text
from trainer.data.predictors import Output, Prediction, best_label
from trainer.data.readers import Record
from trainer.data.readers.record import folded, number_readings
from trainer.data.tasks.bert import LabelledPipeline, first_column
from trainer.errors import DataError

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]

_TASK = "ForSequenceClassification"
_FIRST_TEXT = ("text", "sentence", "sentence1", "premise")
_SECOND_TEXT = ("text_pair", "sentence2", "hypothesis")
_SEPARATOR = re.compile("[,;|]")
_TARGET = ("label", "labels", "score")
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d*)?|True|False"""
_PRINTED_LIST = re.compile(rf"[\[({{]\s*(?:(?:{_ITEM})(?:[,\s]+|(?=.$)))*[\])}}]|set\(\)")
_ONE_ITEM_IN_PARENTHESES = re.compile(rf"\((?:{_ITEM})\)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(LabelledPipeline):
    """Reads `text`, perhaps `text_pair`, and `label`, `labels` or `score`, or else the only other column.

    `Positive`, `positive` and `positive.` are one label, as are `1` and `1.0`, unless `labels` lists both. The
    commonest spelling names it, and the others are counted. An empty label, `N/A`, `NA`, `NaN`, `null` or `unlabeled`
    makes a bad row. So do `?`, `-` and `.`, and among class numbers `None`, `unknown`, `-1` and `-100`, except for `-1`
    beside only `0` and `1`. A column that differs in over 90% of the rows is refused as an id unless `problem_type` is
    set. That applies from 50 rows on, or from 5 if the column isn't named as a label.

    Where the data has `ClassLabel` names, they are the labels. A head must have the same names in any order, or just
    `LABEL_0` and so on. A list in `labels` that has none of the names renames the numbers.

    Attributes:
        problem_type: By default a `score` or a fraction means regression, and a list, or commas in `labels`, means
            several labels.
        score_columns: For regression on several numbers, their columns.
        multi_hot: Whether a row's list has a 0 or 1 for each label, instead of naming some labels. By default it does
            if every row's list holds only zeros and ones.
    """

    problem_type: ProblemType | None = None
    score_columns: Sequence[str] = ()
    multi_hot: bool | None = None

    @property
    def problem(self) -> ProblemType:
        """The kind of problem: `problem_type` if that is given, and otherwise what the data shows."""
        return self.problem_type or cast(ProblemType, self.learned.problem_type)

    def fitted(self) -> Self:
        problem = self.problem_type
        if problem is None:
            shown = () if self.score_columns else self.survey(_problem_shown_by)
            problem = max(shown, key=get_args(ProblemType).index, default="regression")
        if problem == "regression":
            names, head = tuple(self.score_columns or ["score"]), self.head_labels(_TASK) or ()
            return dataclasses.replace(
                self, problem_type=problem, labels=head if len(head) == len(names) == 1 else names
            )
        may_be_flags = self.multi_hot is None and problem == "multi_label_classification"
        multi_hot = all(self.survey(_flags)) if may_be_flags else bool(self.multi_hot)
        known = dataclasses.replace(self, problem_type=problem, multi_hot=multi_hot)
        if self.labels is not None:
            return known.with_labels((), _TASK)
        column, class_names = next(self.survey(_target_and_class_names), ("label", ()))
        counts = count_labels((label for labels in self.survey(known._names_in) for label in labels), class_names)
        if not self.problem_type and problem == "single_label_classification" and not class_names:
            _check_labels_repeat(counts, column)
        return known.with_labels(counts.elements(), _TASK, class_names)

    def load(self) -> Dataset:
        dataset = super().load()
        return dataset.with_notes(self.learned._describe(example.values["labels"] for example in dataset.examples))

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        (example,) = self.encode_input(record, tally)
        if self.problem == "single_label_classification" and _SEPARATOR.search(self._labels_of(record)[0]):
            tally.count("have a separator in their label, which is taken as one name; see problem_type")
        yield example.with_values(labels=self._target_array(record, tally))

    def encode_input(self, record: Record, tally: Tally) -> Iterable[Example]:
        columns = [first_column(record, _FIRST_TEXT) or "text", first_column(record, _SECOND_TEXT)]
        texts = [record.text(column) for column in columns if column]
        pieces = [self.framing.pieces(text) for text in texts]
        if not all(pieces):
            tally.count("have an empty text")
        if (excess := sum(map(len, pieces)) + self.framing.size(len(pieces)) - self.max_length) > 0:
            tally.count(f"truncated to max_length={self.max_length}")
            for _ in range(excess):
                max(pieces, key=len).pop()
        yield Example(tokens=self.framing.frame(*pieces), group=texts[0])

    def read_prediction(self, outputs: Sequence[Output]) -> Prediction:
        logits = outputs[0].for_example("preds.logits").astype(np.float64)
        if self.problem == "single_label_classification":
            return best_label(self.label_names, logits)
        if self.problem == "multi_label_classification":
            scores = dict(zip(self.label_names, np.exp(-np.logaddexp(0, -logits)).tolist(), strict=True))
            return {"labels": [name for name, score in scores.items() if score > 0.5], "scores": scores}
        if len(logits) == 1:
            return {"score": logits.item()}
        return {"scores": dict(zip(self.label_names, logits.tolist(), strict=True))}

    def show(self, example: Example) -> str:
        target = example.values["labels"]
        if self.problem == "regression":
            shown = [f"{value:g}" for value in target]
        else:
            shown = [self.label_names[n] for n in (np.flatnonzero(target) if target.ndim else [int(target)])]
        return f"{super().show(example)} ⟦{', '.join(shown)}⟧"

    def _describe(self, targets: Iterable[np.ndarray]) -> str:
        if self.problem == "single_label_classification":
            return f"single-label classification with {self.label_set.counts(targets)}"
        if self.problem == "multi_label_classification":
            return f"multi-label classification with {self.label_set.counts(np.flatnonzero(t != 0) for t in targets)}"
        columns = zip(self.label_names, np.transpose(list(targets)), strict=True)
        ranges = (f"{name!r} from {row.min():g} to {row.max():g} (mean {row.mean():.4g})" for name, row in columns)
        return f"regression on {', '.join(ranges)}"

    def _target_array(self, record: Record, tally: Tally) -> np.ndarray:
        if self.problem == "regression":
            columns = self.score_columns or [_target_column(record)]
            return np.array([record.number(column) for column in columns], np.float32)
        if self.multi_hot:
            if len(flags := _flags(record)) != len(self.label_names):
                raise DataError(f"the labels should be a list of {len(self.label_names)} zeros and ones.")
            return np.array(flags, np.float32)
        numbers = self.label_set.numbers(self._labels_of(record), _target_and_class_names(record)[1], tally)
        if self.problem == "single_label_classification":
            return np.array(numbers[0], np.int32)
        target = np.zeros(len(self.label_names), np.float32)
        target[numbers] = 1
        return target

    def _names_in(self, record: Record) -> list[str]:
        if self.multi_hot:
            return [str(number) for number in range(len(_flags(record)))]
        _, class_names = _target_and_class_names(record)
        return [class_name(label, class_names) for label in self._labels_of(record)]

    def _labels_of(self, record: Record) -> list[str]:
        value = record.get(_target_column(record))
        if self.problem == "single_label_classification":
            return [label_text(value)]
        if (labels := _as_list(value)) is None:
            labels = list(filter(str.strip, _SEPARATOR.split(value))) if isinstance(value, str) else [value]
        return [label_text(label) for label in labels]


def _as_list(value: Any) -> list[Any] | None:
    """Reads a list, which a table's cell may hold as JSON, Python or NumPy prints it. Otherwise returns None."""
    if isinstance(value, list | tuple | set | frozenset | np.ndarray):
        return list(value)
    if not isinstance(value, str):
        return None
    text = value.strip()
    with contextlib.suppress(ValueError, RecursionError):
        if text.startswith("["):
            return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError):
        if _PRINTED_LIST.fullmatch(text) and not _ONE_ITEM_IN_PARENTHESES.fullmatch(text):
            return [ast.literal_eval(item) for item in re.findall(_ITEM, text)]
    if text.startswith(("[", "('", '("', "{'", '{"')):
        raise DataError(f'{reprlib.repr(value)} is no list of labels such as ["a", "b"].')
    return None


def _check_labels_repeat(counts: collections.Counter[str], column: str) -> None:
    """Refuses labels that almost never repeat. Fewer rows are needed if the column isn't named as a label."""
    if counts.total() >= (50 if column in _TARGET else 5) and len(counts) > 0.9 * counts.total():
        raise DataError(
            f"column {column!r} has {len(counts):,} different values in {counts.total():,} rows, as an id or a "
            "measurement would. Name the labels' column with columns={'label': ...}, or set problem_type."
        )


def _flags(record: Record) -> list[Any]:
    """The row's labels if they are a list of zeros and ones, and otherwise nothing."""
    column, class_names = _target_and_class_names(record)
    flags = _as_list(record.get(column)) or []
    return flags if not class_names and len(flags) > 1 and all(flag in (0, 1) for flag in flags) else []


def _problem_shown_by(record: Record) -> ProblemType:
    value = record.get(column := _target_column(record))
    readings = {value} if isinstance(value, float | np.floating) else number_readings(value)
    if column == "score" and not record.names_of_classes(column):
        return "regression"
    if _as_list(value) is not None or (column == "labels" and _SEPARATOR.search(str(value))):
        return "multi_label_classification"
    if any(math.isfinite(reading) and reading % 1 for reading in readings):
        if "," in str(value):
            raise DataError(f"{value!r} may be a number or two labels. Set problem_type.")
        return "regression"
    return "single_label_classification"


def _target_and_class_names(record: Record) -> tuple[str, Sequence[str]]:
    column = _target_column(record)
    return column, record.names_of_classes(column)


def _target_column(record: Record) -> str:
    others = [name for name in record.values if folded(name) not in (*_FIRST_TEXT, *_SECOND_TEXT)]
    return first_column(record, _TARGET) or (others[0] if len(others) == 1 else "label")
