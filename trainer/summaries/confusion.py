"""Which labels a classifier takes for which."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from trainer.core.keys import Key
from trainer.core.states import Collected
from trainer.errors import ConfigError, check_at_least_one
from trainer.metrics.roc import classified_examples
from trainer.summaries.base import CountsValue, Summary

__all__ = ["ConfusionMatrix"]

_OUTCOMES = ("found", "missed", "wrongly given", "rightly withheld")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfusionMatrix(Summary):
    """Counts the examples of each true label by their predicted label. TensorBoard shows it under Text.

    Where an example can have several labels, it counts how often each label was found, missed, wrongly given and
    rightly withheld.

    Attributes:
        label_names: The name of each logit. By default they are numbered.
        logits: The scores of `K` labels, `[..., K]`.
        labels: Class indices `[...]`, of which -100 does not count. Or 1 for each of an example's labels, `[..., K]`.
        mask: Nonzero at the examples that count. It covers their leading axes.
        threshold: With several labels to an example, a label is predicted if its probability is above this.
        max_labels: If there are more labels, those with the most errors are shown.

    Example:
        >>> matrix = trainer.summaries.ConfusionMatrix(label_names=["cat", "dog"])
        >>> matrix.compute(matrix.get_state(np.eye(2)[[0, 1, 1]], np.array([0, 0, 1])), ()).counts
        [[1, 1], [0, 1]]
    """

    label_names: Sequence[str] | None = None
    logits: Key = "preds.logits"
    labels: Key = "batch.labels"
    mask: Key | None = None
    threshold: float = 0.5
    max_labels: int = 20

    def __post_init__(self) -> None:
        check_at_least_one(self, "max_labels")

    def get_state(self, logits: jax.Array, labels: jax.Array, mask: jax.Array | None = None) -> Collected:
        logits, labels, counted = classified_examples(logits, labels, mask)
        if self.label_names is not None and len(self.label_names) != logits.shape[-1]:
            raise ConfigError(f"label_names has {len(self.label_names)} names for {logits.shape[-1]} logits.")
        # With many labels, a pair for each example is much smaller than the matrix.
        predicted = jax.nn.sigmoid(logits) > self.threshold if labels.ndim == logits.ndim else logits.argmax(-1)
        return Collected.of(counted, true=labels, predicted=predicted)

    def compute(self, state: Collected, examples: Sequence[Any]) -> CountsValue:
        rows = state.rows()
        true, predicted = rows["true"], rows["predicted"]
        return self._by_class(true, predicted) if true.ndim == 1 else self._by_outcome(true, predicted)

    def _by_class(self, true: np.ndarray, predicted: np.ndarray) -> CountsValue:
        count = len(self.label_names or ()) or 1 + max(true.max(initial=0), predicted.max(initial=0))
        wrong = np.concatenate([true[true != predicted], predicted[true != predicted]])
        shown, names, note = self._choose(np.bincount(wrong[wrong >= 0], minlength=count)[:count])
        counts = np.array([np.bincount(predicted[true == label], minlength=count) for label in shown])
        columns, cells = names, counts[:, shown]
        if len(shown) < count:
            columns, cells = [*names, "(another)"], np.column_stack([cells, counts.sum(1) - cells.sum(1)])
        return CountsValue.of(f"Rows are true labels, and columns predicted ones.{note}", names, columns, cells)

    def _by_outcome(self, true: np.ndarray, predicted: np.ndarray) -> CountsValue:
        shown, names, note = self._choose((true != predicted).sum(0))
        outcomes = np.stack([true & predicted, true & ~predicted, ~true & predicted, ~true & ~predicted], -1)
        return CountsValue.of(f"Each row counts all examples.{note}", names, _OUTCOMES, outcomes.sum(0)[shown])

    def _choose(self, errors: np.ndarray) -> tuple[np.ndarray, list[str], str]:
        """The numbers and names of the labels to show, and a sentence if some are left out."""
        shown = np.sort(np.argsort(-errors, kind="stable")[: self.max_labels])
        names = [str(self.label_names[number] if self.label_names else number) for number in shown]
        note = f" These {len(shown)} of the {len(errors):,} labels have the most errors."
        return shown, names, note if len(shown) < len(errors) else ""
