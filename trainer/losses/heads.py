"""Losses of task heads: a label for each example, for each token, or a span."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from trainer.core.keys import Key
from trainer.core.states import State
from trainer.errors import ConfigError
from trainer.losses.configured import ConfiguredLoss, TokenLoss
from trainer.losses.containers import LossConfig
from trainer.losses.cross_entropy import (
    LossStates,
    binary_cross_entropy,
    check_labels,
    cross_entropy,
    cross_entropy_of_logits,
    score_labels,
)
from trainer.losses.inputs import spread, zero_unless
from trainer.losses.normalization import Mixture, Weighting, divide

__all__ = ["QuestionAnswering", "SequenceClassification", "TokenClassification"]

# A span logit this low marks padding, which label smoothing must not treat as a class.
_PADDING_LOGIT = -9e3


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceClassification(ConfiguredLoss):
    """Regression, single-label or multi-label classification, from logits `[..., K]`.

    Without `config.problem_type`, one logit means regression, integer labels with one axis less than the logits
    mean single-label, and anything else multi-label. `mask` has one weight for each example.
    """

    logits: Key = "preds.logits"
    labels: Key = "batch.labels"
    mask: Key | None = "batch.example_mask"

    def get_state(self, logits: Any, labels: Any, mask: Any = None) -> State:
        return classify_sequences(logits, labels, mask, self.config).loss

    def get_metrics(self, logits: Any, labels: Any, mask: Any = None) -> dict[str, State]:
        return _z_loss(classify_sequences(logits, labels, mask, self.config), self.config)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenClassification(TokenLoss):
    """Cross-entropy of logits `[R, W, K]` and the label at the same position."""

    logits: Key = "preds.logits"

    def get_state(self, **inputs: Any) -> State:
        return self._cross_entropy(**inputs).loss

    def get_metrics(self, **inputs: Any) -> dict[str, State]:
        return _z_loss(self._cross_entropy(**inputs), self.config)

    def _cross_entropy(self, logits: Any, labels: Any, batch: Any, mask: Any = None) -> LossStates:
        check_num_labels(logits, self.config)
        weighting = self.weigh(jnp.asarray(labels) != self.config.ignore_index, batch, mask)
        return cross_entropy_of_logits(logits, labels, weighting, self.config)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuestionAnswering(ConfiguredLoss):
    """The mean of the start's and the end's cross-entropy, from logits `[..., L]` and positions `[...]`.

    Logits of -10,000 or less are padding. A position past the sequence does not count.
    """

    start_logits: Key = "preds.start_logits"
    end_logits: Key = "preds.end_logits"
    start_positions: Key = "batch.start_positions"
    end_positions: Key = "batch.end_positions"
    mask: Key | None = "batch.example_mask"

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in ("num_labels", "problem_type"):
            self.refuse(field, "its classes are the positions of the sequence")

    def get_state(self, **inputs: Any) -> State:
        return find_spans(**inputs, config=self.config).loss

    def get_metrics(self, **inputs: Any) -> dict[str, State]:
        return _z_loss(find_spans(**inputs, config=self.config), self.config)


def check_num_labels(logits: Any, config: LossConfig) -> None:
    if config.num_labels not in (None, logits.shape[-1]):
        raise ConfigError(f"config.num_labels is {config.num_labels}, but the logits have shape {logits.shape}.")


def classify_sequences(logits: Any, labels: Any, mask: Any, config: LossConfig) -> LossStates:
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if logits.ndim == 1 or (mask is not None and jnp.shape(mask) == logits.shape):
        logits = logits[..., None]
    check_num_labels(logits, config)
    examples, problem = logits.shape[:-1], config.problem_type or _infer_problem(logits, labels)
    is_single = problem == "single_label_classification"
    # Each example is treated as a sequence: of one class index, or of one target for each logit.
    shape = (*examples, 1 if is_single else logits.shape[-1])
    if labels.shape != shape and (*labels.shape, 1) != shape:
        expected = examples if is_single else shape
        raise ConfigError(f"{problem} with logits of shape {logits.shape} needs labels {expected}, not {labels.shape}.")
    labels = labels.reshape(shape)
    weighting = _weigh_examples(labels != config.ignore_index, mask, config)
    if is_single:
        return cross_entropy_of_logits(logits[..., None, :], labels, weighting, config)

    if config.z_loss or (config.label_smoothing and problem == "regression"):
        raise ConfigError(f"{problem} can't use config.{'z_loss' if config.z_loss else 'label_smoothing'}.")
    logits, labels = (zero_unless(weighting.counted, values) for values in (logits, labels))
    if problem == "regression":
        losses = (logits - labels) ** 2
    else:
        losses = binary_cross_entropy(logits, labels, config.label_smoothing)
    return LossStates(loss=weighting.reduce(losses), by_products={"weight_sum": weighting.weight_sum()})


def find_spans(
    start_logits: Any, end_logits: Any, start_positions: Any, end_positions: Any, config: LossConfig, mask: Any = None
) -> LossStates:
    start = _find_position(start_logits, start_positions, mask, config)
    end = _find_position(end_logits, end_positions, mask, config)
    by_products = {name: Mixture((state, end.by_products[name]), 0.5) for name, state in start.by_products.items()}
    return LossStates(loss=Mixture((start.loss, end.loss), 0.5), by_products=by_products)


def _find_position(logits: Any, positions: Any, mask: Any, config: LossConfig) -> LossStates:
    logits, positions = jnp.asarray(logits), jnp.asarray(positions)
    if positions.shape == (*logits.shape[:-1], 1):
        positions = positions[..., 0]
    check_labels(logits, positions)
    logits, positions = logits[..., None, :], positions[..., None]
    is_token = ~(logits <= _PADDING_LOGIT)  # A NaN is not padding: it has to show in the loss.
    labels = jnp.maximum(positions, 0)  # As in transformers, a position before the sequence means its first token.
    in_sequence = (is_token & (jnp.arange(logits.shape[-1]) == labels[..., None])).any(-1)
    weighting = _weigh_examples(in_sequence & (positions != config.ignore_index), mask, config)
    length = is_token.sum(-1)
    mean_logit = divide(zero_unless(is_token & weighting.counted[..., None], logits).sum(-1), length)
    scores = score_labels(logits, labels, weighting.counted).replace(mean_logit=mean_logit)
    return cross_entropy(scores, labels, weighting, config, num_classes=length)


def _weigh_examples(counted: Any, mask: Any, config: LossConfig) -> Weighting:
    weights = spread(mask, counted.shape)
    return Weighting.from_config(counted & (weights != 0), config, weights=weights, num_positions=(weights != 0).sum())


def _infer_problem(logits: Any, labels: Any) -> str:
    if logits.shape[-1] == 1:
        return "regression"
    if jnp.issubdtype(labels.dtype, jnp.integer) and labels.ndim == logits.ndim - 1:
        return "single_label_classification"
    return "multi_label_classification"


def _z_loss(states: LossStates, config: LossConfig) -> dict[str, State]:
    """All that a head's loss logs. Accuracy is left to the task's own metrics."""
    return {"z_loss": states.by_products["z_loss"]} if config.z_loss else {}
