"""Products of rows [M, I] with one of several weights [E, O, I] each, where the rows are in groups by weight.

Every function takes the rows, the weights and the groups' sizes [E], and returns [M, O]. Those that work in tiles need
each size to be a multiple of `tile`, and give zeros after the last group. They read only the weights that have rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pallas_triton

from trainer.system import devices

_dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)


def ragged(x: jax.Array, weights: jax.Array, sizes: jax.Array, tile: int) -> jax.Array:
    """XLA's own. On a TPU it is a kernel. Elsewhere it multiplies every row with every weight."""
    return jax.lax.ragged_dot(x, weights.swapaxes(1, 2), sizes)


def loops(x: jax.Array, weights: jax.Array, sizes: jax.Array, tile: int) -> jax.Array:
    """For CPUs: each weight in use is read once, and multiplies its tiles in a loop with a run-time trip count."""
    return _grouped(_loop_product, _loop_weight_gradient, tile, x, weights, sizes)


def triton(x: jax.Array, weights: jax.Array, sizes: jax.Array, tile: int) -> jax.Array:
    """For GPUs: each program reads its group's weight where it lies."""
    return _grouped(_triton_product, _triton_weight_gradient, tile, x, weights, sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _grouped(product: Any, weight_gradient: Any, tile: int, x: Any, weights: Any, sizes: Any) -> jax.Array:
    return product(tile, x, weights, _tile_ranges(sizes, tile), transposed=True)


def _forward(product: Any, weight_gradient: Any, tile: int, *inputs: Any) -> Any:
    return _grouped(product, weight_gradient, tile, *inputs), inputs


def _backward(product: Any, weight_gradient: Any, tile: int, inputs: Any, d_y: jax.Array) -> Any:
    x, weights, sizes = inputs
    ranges = _tile_ranges(sizes, tile)
    return product(tile, d_y, weights, ranges, transposed=False), weight_gradient(tile, d_y, x, ranges), None


_grouped.defvjp(_forward, _backward)


def _tile_ranges(sizes: jax.Array, tile: int) -> tuple[jax.Array, jax.Array]:
    """Each group's first tile, and the tile after its last."""
    ends = jnp.cumsum(sizes // tile, dtype=jnp.int32)
    return ends - sizes // tile, ends


def _loop_product(tile: int, x: jax.Array, weights: jax.Array, ranges: Any, *, transposed: bool) -> jax.Array:
    tiles = x.reshape(-1, tile, x.shape[1])
    firsts, ends = ranges
    in_use = jnp.flatnonzero(ends > firsts, size=len(weights))

    def group(rank: jax.Array, y: jax.Array) -> jax.Array:
        owner = in_use[rank]
        weight = weights[owner].astype(x.dtype)

        def step(number: jax.Array, y: jax.Array) -> jax.Array:
            return y.at[number].set(jnp.einsum("ti,oi->to" if transposed else "to,oi->ti", tiles[number], weight))

        return jax.lax.fori_loop(firsts[owner], ends[owner], step, y)

    start = jnp.zeros((len(tiles), tile, weights.shape[1 if transposed else 2]), x.dtype)
    return jax.lax.fori_loop(0, (ends > firsts).sum(), group, start).reshape(len(x), -1)


def _loop_weight_gradient(tile: int, d_y: jax.Array, x: jax.Array, ranges: Any) -> jax.Array:
    d_tiles, tiles = (rows.reshape(-1, tile, rows.shape[1]) for rows in (d_y, x))

    def step(number: jax.Array, total: jax.Array) -> jax.Array:
        return total + _dot(d_tiles[number].T, tiles[number])

    zeros = jnp.zeros((d_y.shape[1], x.shape[1]), jnp.float32)
    return jax.lax.map(lambda ends: jax.lax.fori_loop(ends[0], ends[1], step, zeros).astype(x.dtype), ranges)


def _triton_product(tile: int, x: Any, weights: Any, ranges: Any, *, transposed: bool) -> jax.Array:
    (rows, inner), count, outer = x.shape, len(weights), weights.shape[1 if transposed else 2]
    columns, depth = math.gcd(outer, 128), math.gcd(inner, 128 // x.dtype.itemsize)
    owners = (jnp.arange(rows // tile)[:, None] >= ranges[1]).sum(-1, dtype=jnp.int32)

    def kernel(owner_ref: Any, x_ref: Any, weights_ref: Any, y_ref: Any) -> None:
        owner, wanted = owner_ref[0], pl.ds(pl.program_id(1) * columns, columns)

        def step(number: jax.Array, total: jax.Array) -> jax.Array:
            part = pl.ds(number * depth, depth)
            weight = weights_ref[owner, wanted, part].T if transposed else weights_ref[owner, part, wanted]
            return total + _dot(x_ref[:, part], weight.astype(x.dtype))

        steps = (owner < count).astype(jnp.int32) * (inner // depth)
        y_ref[...] = jax.lax.fori_loop(0, steps, step, jnp.zeros(y_ref.shape, jnp.float32)).astype(y_ref.dtype)

    return _launch(
        kernel,
        out_shape=jax.ShapeDtypeStruct((rows, outer), x.dtype),
        grid=(rows // tile, outer // columns),
        in_specs=[
            pl.BlockSpec((1,), lambda t, o: (t,)),
            pl.BlockSpec((tile, inner), lambda t, o: (t, 0)),
            pl.BlockSpec(),
        ],
        out_specs=pl.BlockSpec((tile, columns), lambda t, o: (t, o)),
        name="grouped_product",
    )(owners, x, weights)


def _triton_weight_gradient(tile: int, d_y: jax.Array, x: jax.Array, ranges: Any) -> jax.Array:
    (rows, outer), inner, count = d_y.shape, x.shape[1], len(ranges[0])
    height, width, depth = math.gcd(outer, 128), math.gcd(inner, 128), math.gcd(tile, 128 // x.dtype.itemsize)

    def kernel(first_ref: Any, end_ref: Any, d_y_ref: Any, x_ref: Any, out_ref: Any) -> None:
        def step(number: jax.Array, total: jax.Array) -> jax.Array:
            part = pl.ds(number * depth, depth)
            return total + _dot(d_y_ref[part, :].T, x_ref[part, :])

        first, end = (ref[0] * (tile // depth) for ref in (first_ref, end_ref))
        out_ref[...] = jax.lax.fori_loop(first, end, step, jnp.zeros(out_ref.shape, jnp.float32)).astype(out_ref.dtype)

    return _launch(
        kernel,
        out_shape=jax.ShapeDtypeStruct((count, outer, inner), x.dtype),
        grid=(outer // height, inner // width, count),
        in_specs=[
            *[pl.BlockSpec((1,), lambda o, i, e: (e,))] * 2,
            pl.BlockSpec((rows, height), lambda o, i, e: (0, o)),
            pl.BlockSpec((rows, width), lambda o, i, e: (0, i)),
        ],
        out_specs=pl.BlockSpec((None, height, width), lambda o, i, e: (e, o, i)),
        name="grouped_weight_gradient",
    )(*ranges, d_y, x)


def _launch(kernel: Any, **options: Any) -> Callable[..., jax.Array]:
    settings = pallas_triton.CompilerParams(num_warps=8, num_stages=3)
    return pl.pallas_call(kernel, compiler_params=settings, interpret=devices.current().interprets, **options)
