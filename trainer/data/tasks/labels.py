"""The set of labels that a task has, and where it comes from."""

import collections
import dataclasses
import functools
import json
import re
import reprlib
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Self

import numpy as np
from etils import epath

from trainer.core.from_root import from_root
from trainer.data.example import Tally
from trainer.data.tasks.encoder_pipeline import EncoderPipeline
from trainer.errors import ConfigError, DataError, suggest
from trainer.hf import hub

__all__ = ["LabelSet", "LabelledPipeline", "class_name", "label_text", "marks_for_no_label"]

_LABELS_LISTED = 100
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(\.0*)?")
_FULL_STOP = re.compile(r"(?<=\w\w)\.$")
_NO_LABEL = {"n/a", "#n/a", "na", "<na>", "nan", "null", "\\n", "unlabeled", "unlabelled"}
_NO_LABEL_AMONG_WORDS = {"?", "-", "--", "."}
_NO_LABEL_AMONG_NUMBERS = {"none", "unknown"}
_NO_CLASS_NUMBER = {"-1", "-100"}


class LabelSet:
    """A label is one of the names, or failing that, another spelling of one or a name's number."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._exact = {name: number for number, name in enumerate(names)}
        self._named = {spelling(name): number for name, number in self._exact.items()}
        numbers = {} if any(map(str.isdecimal, self._named)) else {str(number): number for number in range(len(names))}
        self._lenient = numbers | self._named
        self._shares_a_name = functools.cache(lambda names: any(map(self.has_name, names)))

    def __contains__(self, label: str) -> bool:
        return label in self._exact or label.casefold() in self._lenient

    def has_name(self, label: str) -> bool:
        return spelling(label) in self._named

    def is_respelled(self, label: str) -> bool:
        return label not in self._exact and self.has_name(label)

    def number(self, label: str, class_names: Sequence[str] = ()) -> int:
        """`class_names` are the file's names for its numbers. They decide, unless this set has none of them."""
        if class_names and self._shares_a_name(tuple(class_names)):
            label = class_name(label, class_names)
        if label in self._exact:
            return self._exact[label]
        if (key := spelling(label)) in self._lenient:
            return self._lenient[key]
        if key in _NO_LABEL | _NO_LABEL_AMONG_WORDS | _NO_LABEL_AMONG_NUMBERS | _NO_CLASS_NUMBER:
            raise DataError(
                f"{label!r} usually means that there is no label. Set skip_bad_rows=True to leave such rows out, "
                "or if it is a class, list all classes in `labels`."
            )
        raise DataError(f"the label {label!r} is not one of the {len(self.names)} known. {suggest(label, self.names)}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelledPipeline(EncoderPipeline):
    """A pipeline whose model has one logit for each label.

    Attributes:
        labels: The names in order, or a file with them: a JSON list, or one on each line. By default those of the
            checkpoint's head if they cover the training data, and otherwise those in the training data.
        checkpoint: The model whose head that is.
    """

    labels: str | Sequence[str] | None = None
    checkpoint: str | None = from_root("model.pretrained", None)

    @functools.cached_property
    def label_names(self) -> tuple[str, ...]:
        return tuple(self.fitted().labels or ())

    @functools.cached_property
    def label_set(self) -> LabelSet:
        return LabelSet(self.label_names)

    def head_labels(self, task: str) -> tuple[str, ...] | None:
        if self.checkpoint is None:
            return None
        return hub.head_labels(hub.read_json(hub.model_folder(self.checkpoint) / "config.json"), task)

    def with_labels(self, in_data: Iterable[str], task: str, class_names: Sequence[str] = ()) -> Self:
        """This pipeline with `labels` as a list. `in_data` is read only if they were not given.

        Where the file has `class_names` for its numbers, `in_data` holds those names.
        """
        if self.labels is not None:
            names = _read_names(self.labels) if isinstance(self.labels, str) else tuple(self.labels)
            if len(set(names)) < max(2, len(names)):
                raise ConfigError(f"labels must be two or more different names, not {reprlib.repr(names)}.")
            return dataclasses.replace(self, labels=names)
        counts, head = collections.Counter(in_data), LabelSet(self.head_labels(task) or ())
        if len(head.names) > 1 and _covers(head, counts, class_names):
            return dataclasses.replace(self, labels=head.names)
        places = {name: place for place, name in enumerate(class_names)}
        commonest_spellings: dict[str, str] = {}
        for label, _ in counts.most_common():
            commonest_spellings.setdefault(label if label in places else spelling(label), label)
        found = sorted(
            commonest_spellings.values(),
            key=lambda label: (places.get(label, len(places)), label.isdecimal() and len(label), label),
        )
        if len(found) < 2:
            raise DataError(f"the data's labels are {found}, and at least two are needed. Name all in `labels`.")
        return dataclasses.replace(self, labels=tuple(found))

    def label_numbers(self, labels: Sequence[str], class_names: Sequence[str], tally: Tally) -> list[int]:
        """The numbers of one row's labels."""
        numbers = [self.label_set.number(label, class_names) for label in labels]
        if not class_names and any(map(self.label_set.is_respelled, labels)):
            tally.count("have a label that is merged with another spelling of it; `labels` can keep them apart")
        return numbers

    def label_counts(self, numbers: Iterable[np.ndarray]) -> str:
        """Each label and how often it is among `numbers`. Of very many, the commonest and the rarest."""
        names = self.label_names
        counts = np.zeros(len(names), int)
        for some in numbers:
            np.add.at(counts, some, 1)

        def listed(places: Iterable[int]) -> str:
            return ", ".join(f"{names[place]!r} {counts[place]:,}" for place in places)

        if len(names) <= _LABELS_LISTED:
            return f"{len(names)} labels: {listed(range(len(names)))}"
        order = np.argsort(-counts, kind="stable")
        return (
            f"{len(names):,} labels, from the commonest to the rarest: {listed(order[:20])}, ..., {listed(order[-5:])}"
        )


def _covers(head: LabelSet, labels: Iterable[str], class_names: Sequence[str]) -> bool:
    if not class_names:
        return all(label in head for label in labels)
    if all(name == f"LABEL_{number}" for number, name in enumerate(head.names)):  # A head with no names of its own.
        return set(labels) <= set(class_names[: len(head.names)])
    return all(map(head.has_name, labels))


def spelling(label: str) -> str:
    """What the spellings of one label share: `Very  good.` and `very good`, or `1` and `1.0`."""
    label = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    label = _FULL_STOP.sub("", label)
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(label)) else label


def class_name(label: str, class_names: Sequence[str]) -> str:
    """The name that a file gives to a class's number. Any other label is its own name."""
    return class_names[int(label)] if label.isdecimal() and int(label) < len(class_names) else label


def marks_for_no_label(labels: Collection[str], class_names: Sequence[str] = ()) -> set[str]:
    """Those among a data set's labels that stand for none. Some do so only beside certain others."""
    if class_names:
        return _NO_CLASS_NUMBER & set(labels) - set(class_names)
    spellings = set(map(spelling, labels))
    others = spellings - _NO_LABEL - _NO_LABEL_AMONG_WORDS
    marks = _NO_LABEL | (_NO_LABEL_AMONG_WORDS if all(any(map(str.isalnum, other)) for other in others) else set())
    numbers = others - _NO_LABEL_AMONG_NUMBERS - _NO_CLASS_NUMBER
    if len(numbers) > 1 and all(map(str.isdecimal, numbers)):
        marks |= _NO_LABEL_AMONG_NUMBERS | _NO_CLASS_NUMBER
        marks -= {"-1"} if numbers == {"0", "1"} else set()  # Negative, neutral and positive.
    return {label for label in labels if spelling(label) in marks}


def label_text(value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int) or not str(value).strip():
        raise DataError(f"a label should be a name or a whole number, not {reprlib.repr(value)}.")
    return str(value).strip()


def _read_names(path: str) -> tuple[str, ...]:
    try:
        text = epath.Path(path).read_bytes().decode("utf-8-sig")
        names = json.loads(text) if text.lstrip().startswith("[") else filter(str.strip, text.splitlines())
        return tuple(map(label_text, names))
    except (OSError, ValueError) as error:
        raise ConfigError(f"labels is neither a list such as [a,b] nor a file of names: {error}") from None
