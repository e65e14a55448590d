"""Products of rows [M, I] with one of several weights [E, O, I] each, where the rows are in groups by weight.

Every function takes the rows, the weights and the groups' sizes [E], and returns [M, O]. Those that work in tiles need
each size to be a multiple of `tile`, and give zeros after the last group. They read only the weights that have rows.
Their weights may be quantized, and are then dequantized only as they are read.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from trainer.core.quantized import Quantized, is_lazy, values_of
from trainer.core.trees import Tree
from trainer.models.kernels.arithmetic import dot

Weights = jax.Array | Quantized


def ragged(x: jax.Array, weights: Weights, sizes: jax.Array, tile: int) -> jax.Array:
    """XLA's own. On a TPU it is a kernel. Elsewhere it multiplies every row with every weight."""
    return jax.lax.ragged_dot(x, values_of(weights).astype(x.dtype).swapaxes(1, 2), sizes)


def loops(x: jax.Array, weights: Weights, sizes: jax.Array, tile: int) -> jax.Array:
    """For CPUs: each weight in use is read once, and multiplies its tiles in a loop with a run-time trip count."""
    return grouped(Kernels(_loop_product, _loop_weight_gradient), tile, x, weights, sizes)


class Tiles(NamedTuple):
    """Each group's first tile, and the tile after its last."""

    firsts: jax.Array
    ends: jax.Array

    @classmethod
    def of(cls, sizes: jax.Array, tile: int) -> Self:
        ends = jnp.cumsum(sizes // tile, dtype=jnp.int32)
        return cls(ends - sizes // tile, ends)


class Kernels(NamedTuple):
    product: Callable[..., jax.Array]
    weight_gradient: Callable[[int, jax.Array, jax.Array, Tiles], jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def grouped(kernels: Kernels, tile: int, x: jax.Array, weights: Weights, sizes: jax.Array) -> jax.Array:
    """The product by one device's kernels, which also give its gradients."""
    return kernels.product(tile, x, weights, Tiles.of(sizes, tile), transposed=True)


def _forward(kernels: Kernels, tile: int, *inputs: Tree) -> tuple[jax.Array, tuple[Tree, ...]]:
    return grouped(kernels, tile, *inputs), inputs


def _backward(
    kernels: Kernels, tile: int, inputs: tuple[Tree, ...], d_y: jax.Array
) -> tuple[jax.Array, jax.Array | None, None]:
    x, weights, sizes = inputs
    groups = Tiles.of(sizes, tile)
    d_x = kernels.product(tile, d_y, weights, groups, transposed=False)
    return d_x, None if is_lazy(weights) else kernels.weight_gradient(tile, d_y, x, groups), None


grouped.defvjp(_forward, _backward)


def _loop_product(tile: int, x: jax.Array, weights: Weights, groups: Tiles, *, transposed: bool) -> jax.Array:
    tiles = x.reshape(-1, tile, x.shape[1])
    firsts, ends = groups
    in_use = jnp.flatnonzero(ends > firsts, size=weights.shape[0])

    def group(rank: jax.Array, y: jax.Array) -> jax.Array:
        owner = in_use[rank]
        weight = values_of(jax.tree.map(lambda leaf: leaf[owner], weights)).astype(x.dtype)

        def step(number: jax.Array, y: jax.Array) -> jax.Array:
            return y.at[number].set(jnp.einsum("ti,oi->to" if transposed else "to,oi->ti", tiles[number], weight))

        return jax.lax.fori_loop(firsts[owner], ends[owner], step, y)

    start = jnp.zeros((len(tiles), tile, weights.shape[1 if transposed else 2]), x.dtype)
    return jax.lax.fori_loop(0, (ends > firsts).sum(), group, start).reshape(len(x), -1)


def _loop_weight_gradient(tile: int, d_y: jax.Array, x: jax.Array, groups: Tiles) -> jax.Array:
    d_tiles, tiles = (rows.reshape(-1, tile, rows.shape[1]) for rows in (d_y, x))

    def step(number: jax.Array, total: jax.Array) -> jax.Array:
        return total + dot(d_tiles[number].T, tiles[number])

    zeros = jnp.zeros((d_y.shape[1], x.shape[1]), jnp.float32)
    return jax.lax.map(lambda group: jax.lax.fori_loop(group.firsts, group.ends, step, zeros).astype(x.dtype), groups)
