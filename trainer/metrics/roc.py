"""The area under the ROC curve."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.keys import Key
from trainer.core.states import Collected, expand_mask
from trainer.errors import ConfigError
from trainer.metrics.base import Metric
from trainer.tokens.scores import IGNORE_INDEX


@dataclasses.dataclass(frozen=True, kw_only=True)
class RocAuc(Metric):
    """The chance that an example with a label scores higher for it than one without. A tie counts as half.

    It is the plain mean over the labels, each against the rest, as with scikit-learn's `average="macro"`. A label that
    no example has, or that all have, is left out, and if that leaves none, the value is NaN. The value is exact,
    because the state keeps every logit. So it suits an evaluator better than `train_metrics`.

    Attributes:
        logits: The scores of `K` labels, `[..., K]`. For yes or no, one score is enough: `[N]` or `[N, 1]`.
        labels: Class indices `[...]`, of which -100 does not count. The classes are then ranked by their softmax. Or,
            in the shape of the logits, 1 where an example has the label and 0 elsewhere.
        mask: Nonzero at the examples that count. It covers their leading axes.

    Example:
        >>> state = trainer.metrics.RocAuc().get_state(np.array([0.1, 0.4, 0.35, 0.8]), np.array([0, 0, 1, 1]))
        >>> state.compute()
        0.75
    """

    logits: Key = "preds.logits"
    labels: Key = "batch.labels"
    mask: Key | None = None

    def get_state(self, logits: jax.Array, labels: jax.Array, mask: jax.Array | None = None) -> Collected:
        logits, labels, counted = classified_examples(logits, labels, mask)
        return _Scores.of(counted, logits=logits.astype(jnp.float32), labels=labels)


def classified_examples(
    logits: jax.Array, labels: jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns logits `[..., K]`, class indices `[...]` or flags `[..., K]`, and which examples `[...]` count."""
    if logits.ndim == 1:
        logits = logits[:, None]
    if logits.shape[-1] == 1 and labels.shape == logits.shape[:-1]:
        labels = labels[..., None]
    if labels.shape not in (logits.shape, logits.shape[:-1]):
        raise ConfigError(
            f"logits {logits.shape} need labels {logits.shape[:-1]} or {logits.shape}, not {labels.shape}."
        )
    counted = expand_mask(1 if mask is None else mask, logits.shape[:-1]) != 0
    if labels.shape == logits.shape:
        return logits, labels > 0.5, counted & (labels != IGNORE_INDEX).all(-1)
    return logits, labels.astype(jnp.int32), counted & (labels != IGNORE_INDEX)


class _Scores(Collected):
    def compute(self) -> float:
        rows = self.rows()
        scores, has_label = rows["logits"].astype(np.float64), rows["labels"]
        if has_label.ndim == 1:
            scores, has_label = _log_odds(scores), has_label[:, None] == np.arange(scores.shape[1])
        columns = zip(scores.T, has_label.T, strict=True)
        areas = [_area(score[has], score[~has]) for score, has in columns if has.any() and not has.all()]
        return float(np.mean(areas)) if areas and not np.isnan(scores).any() else np.nan


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """They rank examples as the softmax does, but confident ones don't all round to 1."""
    with np.errstate(divide="ignore", invalid="ignore"):
        shifted = logits - logits.max(-1, keepdims=True)
        # Summed from the least likely class up, equal odds stay equal whatever the order of the other classes.
        totals = np.logaddexp.accumulate(np.sort(shifted), -1)
        all_but_the_best, whole = totals[:, -2:-1], totals[:, -1:]
        return shifted - np.where(shifted == 0, all_but_the_best, whole + np.log1p(-np.exp(shifted - whole)))


def _area(positives: np.ndarray, negatives: np.ndarray) -> float:
    negatives = np.sort(negatives)
    below, not_above = (np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return (below + not_above) / (2 * len(positives) * len(negatives))
