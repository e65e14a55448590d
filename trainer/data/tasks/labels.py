"""What the encoder pipelines with a set of labels share."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

from trainer.core.from_root import from_root
from trainer.core.marks import Location
from trainer.data.labels import LabelSet, choose_labels
from trainer.data.tasks.encoder_pipeline import ROW_TOKENS, Framing, check_max_length
from trainer.data.token_pipeline import TokenPipeline
from trainer.hf import hub
from trainer.tokens.spec import TokenSpec

__all__ = ["LabelledPipeline"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelledPipeline(TokenPipeline):
    """A pipeline whose model has one logit for each label.

    Attributes:
        labels: The names in order, or a file with them: a JSON list, or one on each line. By default those of the
            checkpoint's head if they cover the training data, and otherwise those in the training data.
        checkpoint: The model whose head that is.
    """

    grouped_by: ClassVar[str] = "text"

    max_length: int = 512
    microbatch_tokens: int = ROW_TOKENS
    labels: str | Sequence[str] | None = None
    checkpoint: Location[str | None] = from_root("model.pretrained", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_length(self.max_length)

    @functools.cached_property
    def framing(self) -> Framing:
        """The part that tokenizes texts and adds the special tokens around them."""
        return Framing(self.loaded_tokenizer)

    @functools.cached_property
    def label_names(self) -> tuple[str, ...]:
        """The names of the labels, in the order of the model's logits."""
        return tuple(self.learned.labels or ())

    @functools.cached_property
    def label_set(self) -> LabelSet:
        """Finds the number of a label."""
        return LabelSet(self.label_names)

    def token_spec(self) -> TokenSpec:
        return dataclasses.replace(super().token_spec(), label_names=self.label_names)

    def head_labels(self, task: str) -> tuple[str, ...] | None:
        """Returns the labels of the checkpoint's head, if it has a head for this task."""
        if self.checkpoint is None:
            return None
        return hub.head_labels(hub.read_json(hub.model_folder(self.checkpoint) / "config.json"), task)

    def with_labels(self, in_data: Iterable[str], task: str, class_names: Sequence[str] = ()) -> Self:
        """Returns this pipeline with `labels` as a list. `in_data` is read only if they were not given.

        Where the file has `class_names` for its numbers, `in_data` holds those names.
        """
        in_head = self.head_labels(task) if self.labels is None else None
        return dataclasses.replace(self, labels=choose_labels(self.labels, in_data, class_names, in_head or ()))
