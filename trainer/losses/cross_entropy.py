"""The cross-entropy that every loss function and class uses, and the `LossConfig` that it follows.

A `Weighting` reduces the loss at each position to one number, in a way that does not depend on how the batch is split.
"""

import dataclasses
import enum
import json
import math
import numbers
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jax.typing import ArrayLike

from trainer.core.states import Average, State, divide
from trainer.errors import ConfigError
from trainer.losses.base import Serializable, check_choice, check_not_negative
from trainer.tokens.scores import IGNORE_INDEX, TokenScores

REDUCTIONS = ("mean", "sum", "none")
_PROBLEM_TYPES = ("regression", "single_label_classification", "multi_label_classification")
_ALIASES = {"num_labels": "num_classification_labels", "problem_type": "classification_problem_type"}


class SpecialLossNormalizingFactor(enum.Enum):
    """The ways to divide a summed loss that depend on the batch.

    This is not an `IntEnum`, because a number as the factor means "divide by this number".

    Attributes:
        NO_WEIGHT_NUM_REAL_TARGET_TOKENS: The mean over the positions that count. Given weights are ignored.
        NUM_REAL_TARGET_TOKENS: The weighted mean over the positions that count.
        NUM_TOTAL_TARGET_TOKENS: The weighted sum, divided by the number of positions, padding included.
        AVERAGE_PER_SEQUENCE: Each sequence's weighted mean, and then the mean over sequences that have any weight.
    """

    NO_WEIGHT_NUM_REAL_TARGET_TOKENS = 0
    NUM_REAL_TARGET_TOKENS = 1
    NUM_TOTAL_TARGET_TOKENS = 2
    AVERAGE_PER_SEQUENCE = 3


Factor = SpecialLossNormalizingFactor
Divisor = Factor | float | jax.Array | None
"""What a summed loss is divided by. `None` leaves the sum."""


def factor_named(name: str) -> Factor:
    """The name may be in any letter case."""
    if name.upper() not in Factor.__members__:
        raise ConfigError(f"unknown loss_normalizing_factor {name!r}. Choose from {', '.join(Factor.__members__)}.")
    return Factor.__members__[name.upper()]


def parse_factor(factor: Divisor | str) -> Divisor:
    return factor_named(factor) if isinstance(factor, str) else factor


def check_smoothing(label_smoothing: float) -> None:
    if not 0 <= label_smoothing <= 1:
        raise ConfigError(f"label_smoothing must be between 0 and 1, not {label_smoothing}.")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LossConfig(Serializable):
    """How a cross-entropy is smoothed and normalized. It can be passed to a jitted function as it is.

    Attributes:
        ignore_index: The label of positions that don't count.
        label_smoothing: The probability ε that is moved from the label to the other classes, as in T5X.
        z_loss: The factor of the squared `logsumexp` of the logits, which is added at each position.
        loss_normalizing_factor: A `SpecialLossNormalizingFactor` or its name, a number to divide by, or `None`
            for the sum.
        num_labels: The number of classes. If it is set, the logits are checked against it.
        problem_type: `"regression"`, `"single_label_classification"` or `"multi_label_classification"`. By default
            it is inferred from the logits and the labels.
        divide_weight_sum: Whether to divide once more, by the sum of the weights.
        shift_tokens: Whether a causal loss compares each position's logits with the next label.
        break_on_nan: Whether a NaN loss stops the run.
        reduction: `"mean"`, `"sum"` or `"none"`. If it is set, it replaces the factor, and smoothing is PyTorch's,
            which spreads ε over all classes.
        num_classification_labels: An alias of `num_labels`.
        classification_problem_type: An alias of `problem_type`.

    Example:
        >>> loss = trainer.losses.CausalLM(config=trainer.losses.LossConfig(label_smoothing=0.1, z_loss=1e-4))
    """

    ignore_index: int = IGNORE_INDEX
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    loss_normalizing_factor: SpecialLossNormalizingFactor | str | float | None = "NUM_REAL_TARGET_TOKENS"
    num_labels: int | None = None
    problem_type: str | None = None
    divide_weight_sum: bool = False
    shift_tokens: bool = True
    break_on_nan: bool = True
    reduction: str | None = None
    num_classification_labels: int | None = None
    classification_problem_type: str | None = None

    def __post_init__(self) -> None:
        for name, alias in _ALIASES.items():
            value, other = getattr(self, name), getattr(self, alias)
            if None not in (value, other) and value != other:
                raise ConfigError(f"{name}={value!r} conflicts with its alias {alias}={other!r}. Set only one.")
            for field in (name, alias):
                object.__setattr__(self, field, other if value is None else value)
        if self.reduction is not None:
            check_choice("reduction", self.reduction, REDUCTIONS)
        if self.problem_type is not None:
            check_choice("problem_type", self.problem_type, _PROBLEM_TYPES)
        check_smoothing(self.label_smoothing)
        check_not_negative(self, "z_loss")
        if self.num_labels is not None and self.num_labels < 1:
            raise ConfigError(f"num_labels must be 1 or more, not {self.num_labels}.")
        factor = parse_factor(self.loss_normalizing_factor)
        if isinstance(factor, numbers.Real) and not 0 < float(factor) < math.inf:
            raise ConfigError(f"a number as loss_normalizing_factor is a divisor and must be above 0, not {factor}.")

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed. A field's alias changes with it."""
        values = self.to_dict()
        for name, alias in _ALIASES.items():
            if name in changes or alias in changes:
                values[name] = values[alias] = None
        return self.from_dict(values | changes)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Returns the config that `to_json` wrote."""
        values = json.loads(text)
        if isinstance(factor := values.get("loss_normalizing_factor"), dict):
            values["loss_normalizing_factor"] = parse_factor(factor["member"])
        return cls.from_dict(values)


DEFAULTS = LossConfig()


def factor_of(config: LossConfig) -> Divisor:
    """The factor in force: a `reduction` takes the place of `loss_normalizing_factor`."""
    if config.reduction is None:
        return parse_factor(config.loss_normalizing_factor)
    return Factor.NUM_REAL_TARGET_TOKENS if config.reduction == "mean" else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighting:
    """What each position weighs in a loss, and what the weighted sum is divided by.

    Attributes:
        weights: 1 where a position counts, times any given weight.
        shares: What each position's loss is multiplied by: `weights`, unless each sequence is averaged first.
        divisors: The divisors that add up over microbatches, such as a count of tokens.
        constant: A divisor that is the same for any number of microbatches.
    """

    weights: jax.Array
    shares: jax.Array
    divisors: tuple[jax.Array, ...] = ()
    constant: float | jax.Array = 1.0

    @classmethod
    def of(
        cls,
        counted: jax.Array,
        factor: Divisor | str,
        *,
        weights: ArrayLike | None = None,
        sequences: jax.Array | None = None,
        num_positions: jax.Array | None = None,
    ) -> Self:
        """Applies a normalizing factor.

        Args:
            counted: Which positions count. The last axis runs along a sequence, or along several if packed.
            factor: As `LossConfig.loss_normalizing_factor`.
            weights: Given weights, which broadcast to `counted`.
            sequences: If packed, the index of each position's sequence in its row, at most the row's width.
            num_positions: The divisor of `NUM_TOTAL_TARGET_TOKENS`, by default the size of `counted`.
        """
        factor = parse_factor(factor)
        if weights is None or factor is Factor.NO_WEIGHT_NUM_REAL_TARGET_TOKENS:
            weights = 1
        weights = jnp.asarray(weights, jnp.float32)
        last_axes = zip(reversed(weights.shape), reversed(counted.shape), strict=False)
        if weights.ndim > counted.ndim or any(size not in (1, needed) for size, needed in last_axes):
            raise ConfigError(f"weights of shape {weights.shape} do not fit labels of shape {counted.shape}.")
        weights = jnp.where(counted, weights, 0)
        if not isinstance(factor, Factor):
            return cls(weights=weights, shares=weights, constant=1.0 if factor is None else factor)
        shares, divisor = weights, weights.sum()
        if factor is Factor.NUM_TOTAL_TARGET_TOKENS:
            divisor = jnp.asarray(counted.size if num_positions is None else num_positions, jnp.float32)
        elif factor is Factor.AVERAGE_PER_SEQUENCE:
            shares, divisor = _average_per_sequence(weights, sequences)
        return cls(weights=weights, shares=shares, divisors=(divisor,))

    @property
    def counted(self) -> jax.Array:
        return self.weights != 0

    def reduce(self, values: jax.Array, config: LossConfig = DEFAULTS) -> Average:
        parts = jnp.where(self.counted, values, 0) * self.shares
        total = parts if config.reduction == "none" else parts.sum()
        divisors = (*self.divisors, self.weights.sum()) if config.divide_weight_sum else self.divisors
        return Average(divide(total, self.constant), divisors)


def number_sequences(segment_ids: jax.Array, positions: jax.Array | None = None) -> jax.Array:
    """Numbers the sequences of each packed row. One starts where the segment changes or the position is 0."""
    starts = segment_ids != jnp.roll(segment_ids, 1, axis=-1)
    return jnp.cumsum(starts if positions is None else starts | (positions == 0), axis=-1)


def _average_per_sequence(weights: jax.Array, sequences: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Weights that sum to 1 in each sequence, and the number of sequences that have any."""
    if sequences is None:
        totals = at_position = weights.sum(-1, keepdims=True)
    else:
        sum_row = jnp.vectorize(lambda w, s: jax.ops.segment_sum(w, s, len(w) + 1), signature="(t),(t)->(s)")
        totals = sum_row(weights, sequences)
        at_position = jnp.take_along_axis(totals, sequences, axis=-1)
    return divide(weights, at_position), (totals != 0).sum(dtype=jnp.float32)


def cross_entropy(
    config: LossConfig,
    output: TokenScores | jax.Array,
    labels: jax.Array,
    weighting: Weighting,
    num_classes: jax.Array | None = None,
) -> dict[str, State]:
    """Returns the states of the `loss` and of its by-products: `accuracy`, `z_loss` and `weight_sum`.

    `output` is scores, or logits at the labels' own positions. `num_classes` is for rows of logits that are padded, and
    so have fewer classes than the scores' `vocab_size`.
    """
    scores = output if isinstance(output, TokenScores) else score_labels(output, labels, weighting.counted)
    smoothing = config.label_smoothing
    if not smoothing:  # A logit of -inf is fine unless smoothing gives its class some probability.
        losses = -scores.log_prob
    elif config.reduction is not None:  # As in PyTorch.
        losses = -(1 - smoothing) * scores.log_prob - smoothing * (scores.mean_logit - scores.logsumexp)
    else:
        losses = _smoothed_like_t5x(scores, smoothing, scores.vocab_size if num_classes is None else num_classes)
    z_losses = config.z_loss * scores.logsumexp**2 if config.z_loss else jnp.zeros_like(losses)
    return {
        "loss": weighting.reduce(losses + z_losses, config),
        "accuracy": Average.of(scores.argmax == labels, weighting.weights),
        "z_loss": weighting.reduce(z_losses, config),
        "weight_sum": Average(weighting.weights.sum()),
    }


def mean_over_examples(
    scores: TokenScores,
    labels: jax.Array,
    counted: jax.Array,
    sequences: jax.Array | None,
    num_examples: jax.Array | int,
) -> tuple[Average, Average]:
    """Returns the loss and the accuracy as means of each example's mean. An example with nothing counted adds 0."""
    weighting = Weighting.of(counted, Factor.AVERAGE_PER_SEQUENCE, sequences=sequences)
    count = jnp.asarray(num_examples, jnp.float32)
    loss = weighting.reduce(-scores.log_prob)
    correct = weighting.reduce(scores.argmax == labels)
    return Average(loss.total, count), Average(correct.total, count)


def check_labels(logits: jax.Array, labels: jax.Array) -> None:
    if logits.shape[:-1] != labels.shape:
        raise ConfigError(
            f"logits of shape {logits.shape} need one class index each, so labels of shape {logits.shape[:-1]}, "
            f"not {labels.shape}."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ConfigError(f"labels must be integer class indices, not {labels.dtype}.")


def score_labels(logits: jax.Array, labels: jax.Array, counted: jax.Array) -> TokenScores:
    """Scores each label by the logits at its own position."""
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    check_labels(logits, labels)
    return TokenScores.from_logits(logits, labels, counted)


def score_next_tokens(
    logits: jax.Array, labels: jax.Array, counted: jax.Array, lookback: jax.Array | None = None
) -> TokenScores:
    """Scores each label by the logits one place before it, or `lookback` places. A row's first label scores 0."""
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    check_labels(logits, labels)
    if lookback is None:
        logits = logits[..., :-1, :]
    else:
        sources = jnp.arange(labels.shape[-1]) - lookback
        logits = jnp.take_along_axis(logits, sources[..., 1:, None], axis=-2, mode="clip")
    return jax.tree.map(pad_front, TokenScores.from_logits(logits, labels[..., 1:], counted[..., 1:]))


def has_predecessor(shape: tuple[int, ...], sequences: jax.Array | None = None) -> jax.Array:
    """Which positions follow another of their own sequence, and so can be predicted."""
    sequences = jnp.zeros(shape, jnp.int32) if sequences is None else sequences
    return pad_front(sequences[..., 1:] == sequences[..., :-1])


def for_shifted_labels(values: jax.Array, labels: jax.Array, name: str) -> jax.Array:
    """A column that is as long as the labels, or already one shorter, lined up with the shifted labels."""
    values, shifted = jnp.asarray(values), labels[..., 1:].shape
    if values.shape not in (labels.shape, shifted):
        raise ConfigError(f"{name} must have shape {labels.shape} or {shifted}, not {values.shape}.")
    return values if values.shape == shifted else values[..., 1:]


def pad_front(values: jax.Array) -> jax.Array:
    """Lines up values for the shifted labels with the unshifted ones."""
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(1, 0)])


def binary_cross_entropy(logits: jax.Array, labels: jax.Array | float, smoothing: float = 0.0) -> jax.Array:
    labels = labels * (1 - smoothing) + smoothing / 2
    return -labels * jax.nn.log_sigmoid(logits) - (1 - labels) * jax.nn.log_sigmoid(-logits)


def _smoothed_like_t5x(scores: TokenScores, smoothing: float, num_classes: jax.Array | int) -> jax.Array:
    """Spreads the smoothing over the other classes, and subtracts that label's entropy so that the least loss is 0."""
    on, off = 1.0 - smoothing, smoothing / jnp.maximum(num_classes - 1, 1)
    other_log_probs = num_classes * (scores.mean_logit - scores.logsumexp) - scores.log_prob
    entropy = -xlogy(on, on) - smoothing * jnp.log(off)
    return -on * scores.log_prob - off * other_log_probs - entropy
