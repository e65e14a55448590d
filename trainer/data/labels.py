"""The set of labels that a task has, and where it comes from."""

import collections
import functools
import json
import re
import reprlib
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from etils import epath

from trainer.data.example import Tally
from trainer.errors import ConfigError, DataError, suggest

_LABELS_LISTED = 100
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(\.0*)?")
_FULL_STOP = re.compile(r"(?<=\w\w)\.$")
_NO_LABEL = {"n/a", "#n/a", "na", "<na>", "nan", "null", "\\n", "unlabeled", "unlabelled"}
_NO_LABEL_AMONG_WORDS = {"?", "-", "--", "."}
_NO_LABEL_AMONG_NUMBERS = {"none", "unknown"}
_NO_CLASS_NUMBER = {"-1", "-100"}


class LabelSet:
    """Finds a label's number. A label may be one of the names, another spelling of one, or a name's number."""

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

    def numbers(self, labels: Sequence[str], class_names: Sequence[str], tally: Tally) -> list[int]:
        """Returns the numbers of one row's labels."""
        numbers = [self.number(label, class_names) for label in labels]
        if not class_names and any(map(self.is_respelled, labels)):
            tally.count("have a label that is merged with another spelling of it; `labels` can keep them apart")
        return numbers

    def counts(self, numbers: Iterable[np.ndarray]) -> str:
        """Lists each label with how often it occurs. If there are very many, lists the commonest and the rarest."""
        names = self.names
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


def choose_labels(
    given: str | Sequence[str] | None, in_data: Iterable[str], class_names: Sequence[str], in_head: Sequence[str] = ()
) -> tuple[str, ...]:
    """Decides a task's label names and their order.

    Args:
        given: The names that the user gave, or a file with them. If there are any, nothing else is read.
        in_data: Every label in the training data. Where the file has `class_names`, these are names and not numbers.
        class_names: The file's names for its class numbers.
        in_head: The labels of a pretrained head. They are used if they cover the data.
    """
    if given is not None:
        names = _read_names(given) if isinstance(given, str) else tuple(given)
        if len(set(names)) < max(2, len(names)):
            raise ConfigError(f"labels must be two or more different names, not {reprlib.repr(names)}.")
        return names
    counts, head = collections.Counter(in_data), LabelSet(in_head)
    if len(head.names) > 1 and _covers(head, counts, class_names):
        return head.names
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
    return tuple(found)


def _covers(head: LabelSet, labels: Iterable[str], class_names: Sequence[str]) -> bool:
    if not class_names:
        return all(label in head for label in labels)
    if all(name == f"LABEL_{number}" for number, name in enumerate(head.names)):  # A head with no names of its own.
        return set(labels) <= set(class_names[: len(head.names)])
    return all(map(head.has_name, labels))


def spelling(label: str) -> str:
    """Normalizes a label, so that `Very  good.` equals `very good`, and `1.0` equals `1`."""
    label = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    label = _FULL_STOP.sub("", label)
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(label)) else label


def class_name(label: str, class_names: Sequence[str]) -> str:
    """The name that a file gives to a class's number. Any other label is its own name."""
    return class_names[int(label)] if label.isdecimal() and int(label) < len(class_names) else label


def count_labels(labels: Iterable[str], class_names: Sequence[str]) -> collections.Counter[str]:
    """Counts the labels, apart from those that mean "no label"."""
    counts = collections.Counter(labels)
    for mark in _marks_for_no_label(counts, class_names):
        del counts[mark]
    return counts


def _marks_for_no_label(labels: Collection[str], class_names: Sequence[str] = ()) -> set[str]:
    """Finds the labels that mean "no label". Some, such as -1, mean that only beside certain other labels."""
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
