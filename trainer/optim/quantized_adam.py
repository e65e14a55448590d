"""Adam with one byte for each moment of each weight.

The blocks that share a scale are the rows and the columns of a matrix, and a weight uses the smaller of its two scales.
Blocks of a fixed length would straddle the shards of some meshes. Here nothing is reshaped, so the moments are split
exactly as their parameter is.

A scale is the moving average of its block's largest squared gradient, which no second moment in the block can exceed.
It is known before the new moments are, so they are decoded, updated and encoded in one pass, and never held in float32.

The first moment is stored as a multiple of the second one's root. That ratio has a fixed limit, so it needs no scale,
and its error is an error of the same size in the update, however small the weight's gradients are.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from trainer.errors import ConfigError

_LEAST_SIZE = 4096
_GOLDEN_RATIO_BITS = 0x9E3779B9


@dataclasses.dataclass(frozen=True)
class _Code:
    """Maps the integers from 0 to `top` to values from 0 to 1, by squaring, so that small values keep some digits."""

    top: int
    squarings: int

    def decode(self, codes: jax.Array) -> jax.Array:
        return (codes.astype(jnp.float32) / self.top) ** 2**self.squarings

    def encode(self, values: jax.Array, noise: jax.Array) -> jax.Array:
        """Rounds up or down at random, without bias. The nearest code would undo a change of 0.1% in every step."""
        roots = values
        for _ in range(self.squarings):
            roots = jnp.sqrt(roots)
        codes = jnp.floor(roots * self.top)
        below, above = self.decode(codes), self.decode(codes + 1)
        return jnp.minimum(codes + (below + noise * (above - below) < values), self.top)


_FIRST = _Code(top=127, squarings=1)
_SECOND = _Code(top=255, squarings=2)


class QuantizedAdamState(NamedTuple):
    """Each field but `count` is a tree like the parameters, so that the rules which shard those apply to it too."""

    count: jax.Array  # type: ignore[assignment]  # As optax names it, although tuples have such a method.
    mu: optax.Updates
    nu: optax.Updates
    row_scales: optax.Updates
    column_scales: optax.Updates


def scale_by_adam_8bit(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    """Like `optax.scale_by_adam`. Vectors and small matrices, which would save little, keep float32 moments."""
    if not (b1 >= 0 and b1**2 < b2 < 1):
        raise ConfigError(f"8-bit Adam needs b1 ≥ 0 and b1² < b2 < 1, not b1={b1} and b2={b2}.")

    def label(leaf: jax.Array) -> str:
        is_matrix = leaf.ndim >= 2 and min(leaf.shape[-2:]) > 1
        return "8bit" if is_matrix and leaf.size >= _LEAST_SIZE else "float32"

    both = {"8bit": _quantized_adam(b1, b2, eps), "float32": optax.scale_by_adam(b1, b2, eps)}
    return optax.partition(both, lambda params: jax.tree.map(label, params))


def _quantized_adam(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    # The most that |mu| / sqrt(nu) can be, by the Cauchy-Schwarz inequality.
    limit = (1 - b1) / math.sqrt((1 - b2) * (1 - b1**2 / b2))

    def init(params: optax.Params) -> QuantizedAdamState:
        return QuantizedAdamState(
            count=jnp.zeros((), jnp.int32),
            mu=optax.tree.zeros_like(params, jnp.int8),
            nu=optax.tree.zeros_like(params, jnp.uint8),
            row_scales=jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], 1), jnp.float32), params),
            column_scales=jax.tree.map(lambda x: jnp.zeros((*x.shape[:-2], 1, x.shape[-1]), jnp.float32), params),
        )

    def decode_nu(codes: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
        return _SECOND.decode(codes) * jnp.minimum(rows, columns)

    def update(
        grads: optax.Updates, state: QuantizedAdamState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, QuantizedAdamState]:
        count = optax.safe_increment(state.count)

        def update_leaf(
            grad: jax.Array, mu_codes: jax.Array, nu_codes: jax.Array, rows: jax.Array, columns: jax.Array
        ) -> tuple[jax.Array, ...]:
            dtype, grad = grad.dtype, grad.astype(jnp.float32)
            nu = decode_nu(nu_codes, rows, columns)
            mu = jnp.sign(mu_codes) * _FIRST.decode(mu_codes) * limit * jnp.sqrt(nu)

            mu = b1 * mu + (1 - b1) * grad
            nu = b2 * nu + (1 - b2) * grad**2
            direction = mu / (1 - b1**count) / (jnp.sqrt(nu / (1 - b2**count)) + eps)

            rows = b2 * rows + (1 - b2) * jnp.abs(grad).max(-1, keepdims=True) ** 2
            columns = b2 * columns + (1 - b2) * jnp.abs(grad).max(-2, keepdims=True) ** 2
            mu_noise, nu_noise = _noise(grad.shape, count)
            nu_codes = _SECOND.encode(_ratio(nu, jnp.minimum(rows, columns)), nu_noise)
            nu_codes = jnp.maximum(nu_codes, nu > 0)  # A moment that rounded to zero would make the next step huge.
            mu_share = _ratio(jnp.abs(mu), limit * jnp.sqrt(decode_nu(nu_codes, rows, columns)))
            mu_codes = jnp.sign(mu) * _FIRST.encode(mu_share, mu_noise)
            return direction.astype(dtype), mu_codes.astype(jnp.int8), nu_codes.astype(jnp.uint8), rows, columns

        results = jax.tree.map(update_leaf, grads, state.mu, state.nu, state.row_scales, state.column_scales)

        def tree_of(index: int) -> optax.Updates:
            return jax.tree.map(lambda _, result: result[index], grads, results)

        directions, mu, nu, row_scales, column_scales = map(tree_of, range(5))
        return directions, QuantizedAdamState(count, mu, nu, row_scales, column_scales)

    return optax.GradientTransformation(init, update)


def _ratio(part: jax.Array, whole: jax.Array) -> jax.Array:
    return part / jnp.where(whole > 0, whole, jnp.inf)


def _noise(shape: tuple[int, ...], count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns noise between 0 and 1 for each moment, which depends only on the step and the weight's position.

    The first moment's draws are independent. The second moment remembers its errors for a thousand steps, so its draws
    move on by the golden ratio, which spreads them evenly over time. The compiler fuses all this into the update,
    whereas `jax.random` on a CPU would write whole arrays of bits.
    """
    position = jnp.uint32(0)
    for axis, size in enumerate(shape):
        position = position * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    even = _hash(position) + count.astype(jnp.uint32) * jnp.uint32(_GOLDEN_RATIO_BITS)
    return _as_fraction(_hash(even)), _as_fraction(even)


def _hash(bits: jax.Array) -> jax.Array:
    """The last stage of MurmurHash3, after which every bit depends on all the bits of the input."""
    bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def _as_fraction(bits: jax.Array) -> jax.Array:
    return (bits >> 8).astype(jnp.float32) / 2**24  # A float32 holds 24 bits exactly.
