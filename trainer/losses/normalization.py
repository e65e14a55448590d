"""Reduces a loss at each position to one number, in a way that does not depend on how the batch is split."""

import dataclasses
import enum
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from trainer.core.states import Average, State, divide
from trainer.errors import ConfigError

__all__ = ["Mixture", "SpecialLossNormalizingFactor", "Weighting"]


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


class Mixture(State):
    """The sum of several states' values, times `scale`. Each part keeps its own denominator."""

    parts: tuple[State, ...]
    scale: float = struct.field(pytree_node=False, default=1.0)

    def merge(self, other: Self) -> Self:
        return self.replace(parts=tuple(a.merge(b) for a, b in zip(self.parts, other.parts, strict=True)))

    def compute(self) -> Any:
        return self.scale * sum(part.compute() for part in self.parts)

    def coupling(self) -> Self:
        return self.replace(parts=tuple(part.coupling() for part in self.parts))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighting:
    """What each position weighs in a loss, and what the weighted sum is divided by.

    Attributes:
        weights: 1 where a position counts, times any given weight.
        shares: What each position's loss is multiplied by: `weights`, unless each sequence is averaged first.
        divisors: The divisors that add up over microbatches, such as a count of tokens.
        constant: A divisor that is the same for any number of microbatches.
        keeps_positions: Leaves each position's part of the loss unsummed.
    """

    weights: jax.Array
    shares: jax.Array
    divisors: tuple[jax.Array, ...] = ()
    constant: Any = 1.0
    keeps_positions: bool = False

    @classmethod
    def of(
        cls, counted: jax.Array, factor: Any, *, weights: Any = None, sequences: Any = None, num_positions: Any = None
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
        if weights.ndim > counted.ndim or any(
            m not in (1, n) for m, n in zip(weights.shape[::-1], counted.shape[::-1], strict=False)
        ):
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

    def reduce(self, values: jax.Array) -> Average:
        parts = jnp.where(self.counted, values, 0) * self.shares
        return Average(divide(parts if self.keeps_positions else parts.sum(), self.constant), self.divisors)

    def weight_sum(self) -> Average:
        return Average(self.weights.sum())


def parse_factor(factor: Any) -> Any:
    """Turns a factor's name, in any letter case, into its member. A member, a number and `None` stay as they are."""
    if isinstance(factor, str) and factor.upper() not in Factor.__members__:
        raise ConfigError(f"unknown loss_normalizing_factor {factor!r}. Choose from {', '.join(Factor.__members__)}.")
    return Factor.__members__[factor.upper()] if isinstance(factor, str) else factor


def number_sequences(segment_ids: jax.Array, positions: Any = None) -> jax.Array:
    """Numbers the sequences of each packed row. One starts where the segment changes or the position is 0."""
    starts = segment_ids != jnp.roll(segment_ids, 1, axis=-1)
    return jnp.cumsum(starts if positions is None else starts | (positions == 0), axis=-1)


def _average_per_sequence(weights: jax.Array, sequences: Any) -> tuple[jax.Array, jax.Array]:
    """Weights that sum to 1 in each sequence, and the number of sequences that have any."""
    if sequences is None:
        totals = at_position = weights.sum(-1, keepdims=True)
    else:
        sum_row = jnp.vectorize(lambda w, s: jax.ops.segment_sum(w, s, len(w) + 1), signature="(t),(t)->(s)")
        totals = sum_row(weights, sequences)
        at_position = jnp.take_along_axis(totals, sequences, axis=-1)
    return divide(weights, at_position), (totals != 0).sum(dtype=jnp.float32)
