"""The losses of task heads, which predict a label for each example, a label for each token, or a span."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from trainer.core.keys import Key
from trainer.core.states import Average, State, divide
from trainer.errors import ConfigError
from trainer.losses.base import Columns, SumOfParts, spread, zero_unless
from trainer.losses.configured import ConfiguredLoss, TokenLoss
from trainer.losses.cross_entropy import (
    LossConfig,
    Weighting,
    binary_cross_entropy,
    check_labels,
    cross_entropy,
    factor_of,
    score_labels,
)

# A span logit this low marks padding, which label smoothing must not treat as a class.
_PADDING_LOGIT = -9e3


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceClassification(ConfiguredLoss):
    """The loss of regression, single-label or multi-label classification.

    Unless `config.problem_type` is set, one logit means regression, integer labels with one axis less than the logits
    mean single-label, and anything else means multi-label.

    Attributes:
        logits: The key of the logits, `[..., K]`.
        labels: The key of the class indices `[...]`, or of the targets `[..., K]`.
        mask: The key of a weight for each example.
    """

    logits: Key = "preds.logits"
    labels: Key = "batch.labels"
    mask: Key | None = "batch.example_mask"

    def _states(self, logits: jax.Array, labels: jax.Array, mask: jax.Array | None = None) -> dict[str, State]:
        return classify_sequences(logits, labels, mask, self.config)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenClassification(TokenLoss):
    """The cross-entropy of each token's logits and its own label.

    Attributes:
        logits: The key of the logits, `[R, W, K]`.
    """

    logits: Key = "preds.logits"

    def _states(
        self, logits: jax.Array, labels: jax.Array, batch: Columns, mask: jax.Array | None = None
    ) -> dict[str, State]:
        check_num_labels(logits, self.config)
        weighting = self.weigh(jnp.asarray(labels) != self.config.ignore_index, batch, mask)
        return cross_entropy(self.config, logits, labels, weighting)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuestionAnswering(ConfiguredLoss):
    """The mean of the cross-entropies of an answer's start and end.

    Attributes:
        start_logits: The key of the start's logits, `[..., L]`. A logit of -10,000 or less marks padding.
        end_logits: The key of the end's logits, likewise.
        start_positions: The key of the answers' first positions, `[...]`. One past the sequence does not count.
        end_positions: The key of the answers' last positions, likewise.
        mask: The key of a weight for each example.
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

    def _states(self, **inputs: Any) -> dict[str, State]:
        return find_spans(**inputs, config=self.config)


def check_num_labels(logits: jax.Array, config: LossConfig) -> None:
    if config.num_labels not in (None, logits.shape[-1]):
        raise ConfigError(f"config.num_labels is {config.num_labels}, but the logits have shape {logits.shape}.")


def classify_sequences(
    logits: jax.Array, labels: jax.Array, mask: jax.Array | None, config: LossConfig
) -> dict[str, State]:
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if logits.ndim == 1 or (mask is not None and jnp.shape(mask) == logits.shape):
        logits = logits[..., None]
    check_num_labels(logits, config)
    examples = logits.shape[:-1]
    problem = config.problem_type or _infer_problem(logits, labels)
    is_single = problem == "single_label_classification"
    # Each example is treated as a sequence: of one class index, or of one target for each logit.
    shape = (*examples, 1 if is_single else logits.shape[-1])
    if labels.shape != shape and (*labels.shape, 1) != shape:
        expected = examples if is_single else shape
        raise ConfigError(f"{problem} with logits of shape {logits.shape} needs labels {expected}, not {labels.shape}.")
    labels = labels.reshape(shape)
    weighting = _weigh_examples(labels != config.ignore_index, mask, config)
    if is_single:
        return cross_entropy(config, logits[..., None, :], labels, weighting)

    if config.z_loss:
        raise ConfigError(f"{problem} can't use config.z_loss.")
    if config.label_smoothing and problem == "regression":
        raise ConfigError(f"{problem} can't use config.label_smoothing.")
    logits, labels = (zero_unless(weighting.counted, values) for values in (logits, labels))
    if problem == "regression":
        losses = (logits - labels) ** 2
    else:
        losses = binary_cross_entropy(logits, labels, config.label_smoothing)
    return {"loss": weighting.reduce(losses, config), "weight_sum": Average(weighting.weights.sum())}


def find_spans(
    start_logits: jax.Array,
    end_logits: jax.Array,
    start_positions: jax.Array,
    end_positions: jax.Array,
    config: LossConfig,
    mask: jax.Array | None = None,
) -> dict[str, State]:
    start = _find_position(start_logits, start_positions, mask, config)
    end = _find_position(end_logits, end_positions, mask, config)
    return {name: SumOfParts((start[name], end[name]), 0.5) for name in start}


def _find_position(
    logits: jax.Array, positions: jax.Array, mask: jax.Array | None, config: LossConfig
) -> dict[str, State]:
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
    return cross_entropy(config, scores, labels, weighting, num_classes=length)


def _weigh_examples(counted: jax.Array, mask: jax.Array | None, config: LossConfig) -> Weighting:
    weights = spread(mask, counted.shape)
    is_real = weights != 0
    return Weighting.of(counted & is_real, factor_of(config), weights=weights, num_positions=is_real.sum())


def _infer_problem(logits: jax.Array, labels: jax.Array) -> str:
    if logits.shape[-1] == 1:
        return "regression"
    if jnp.issubdtype(labels.dtype, jnp.integer) and labels.ndim == logits.ndim - 1:
        return "single_label_classification"
    return "multi_label_classification"
