"""The set of labels that a task has, and where it comes from."""

import dataclasses
import functools
import json
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, Self

from etils import epath

from trainer import hub
from trainer.data.tasks.encoder_pipeline import EncoderPipeline
from trainer.errors import ConfigError, DataError, suggest
from trainer.from_root import from_root

__all__ = ["LabelSet", "LabelledPipeline", "label_text"]


class LabelSet:
    """A label is one of the names, or failing that, one in another case or a name's number."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        numbers = {} if any(map(str.isdecimal, names)) else {str(number): number for number in range(len(names))}
        self._exact = {name: number for number, name in enumerate(names)}
        self._lenient = numbers | {name.casefold(): number for name, number in self._exact.items()}

    def __contains__(self, label: str) -> bool:
        return label in self._exact or label.casefold() in self._lenient

    def number(self, label: str) -> int:
        if label not in self:
            raise DataError(
                f"the label {label!r} is not one of the {len(self.names)} known. {suggest(label, self.names)}"
            )
        return self._exact[label] if label in self._exact else self._lenient[label.casefold()]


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

    def with_labels(self, in_data: Iterable[str], task: str) -> Self:
        """This pipeline with `labels` as a list. `in_data` is read only if they were not given."""
        if self.labels is not None:
            names = _read_names(self.labels) if isinstance(self.labels, str) else tuple(self.labels)
            if len(set(names)) < max(2, len(names)):
                raise ConfigError(f"labels must be two or more different names, not {reprlib.repr(names)}.")
            return dataclasses.replace(self, labels=names)
        found, head = set(in_data), LabelSet(self.head_labels(task) or ())
        if len(head.names) > 1 and all(label in head for label in found):
            return dataclasses.replace(self, labels=head.names)
        if len(found) < 2:
            raise DataError(
                f"the data's labels are {sorted(found)}, and at least two are needed. Name all in `labels`."
            )
        in_order = sorted(found, key=lambda label: (label.isdecimal() and len(label), label))
        return dataclasses.replace(self, labels=tuple(in_order))


def label_text(value: Any) -> str:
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
