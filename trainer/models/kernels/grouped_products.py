"""Products of rows [M, I] with one of several weights [E, O, I] each, where the rows are in groups by weight.

Every function takes the rows, the weights and the groups' sizes [E], and returns [M, O]. Those that work in tiles need
each size to be a multiple of `tile`, and give zeros after the last group. They read only the weights that have rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pallas_triton

from trainer.models.kernels.arithmetic import dot
from trainer.system import devices


def ragged(x: jax.Array, weights: jax.Array, sizes: jax.Array, tile: int) -> jax.Array:
    """XLA's own. On a TPU it is a kernel. Elsewhere it multiplies every row with every weight."""
    return jax.lax.ragged_dot(x, weights.swapaxes(1, 2), sizes)


def loops(x: jax.Array, weights: jax.Array, sizes: jax.Array, tile: int) -> jax.Array:
    """For CPUs: each weight in use is read once, and multiplies its tiles in a loop with a run-time trip count."""
    return _grouped(_Kernels(_loop_product, _loop_weight_gradient), tile, x, weights, sizes)


def triton(x: jax.Array, weights: jax.Array, sizes: jax.Array, tile: int) -> jax.Array:
    """For GPUs: each program reads its group's weight where it lies."""
    return _grouped(_Kernels(_triton_product, _triton_weight_gradient), tile, x, weights, sizes)


class _Tiles(NamedTuple):
    """Each group's first tile, and the tile after its last."""

    firsts: jax.Array
    ends: jax.Array

    @classmethod
    def of(cls, sizes: jax.Array, tile: int) -> Self:
        ends = jnp.cumsum(sizes // tile, dtype=jnp.int32)
        return cls(ends - sizes // tile, ends)


class _Kernels(NamedTuple):
    product: Callable[..., jax.Array]
    weight_gradient: Callable[[int, jax.Array, jax.Array, _Tiles], jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _grouped(kernels: _Kernels, tile: int, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    return kernels.product(tile, x, weights, _Tiles.of(sizes, tile), transposed=True)


def _forward(kernels: _Kernels, tile: int, *inputs: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return _grouped(kernels, tile, *inputs), inputs


def _backward(
    kernels: _Kernels, tile: int, inputs: tuple[jax.Array, ...], d_y: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    x, weights, sizes = inputs
    groups = _Tiles.of(sizes, tile)
    d_x = kernels.product(tile, d_y, weights, groups, transposed=False)
    return d_x, kernels.weight_gradient(tile, d_y, x, groups), None


_grouped.defvjp(_forward, _backward)


def _loop_product(tile: int, x: jax.Array, weights: jax.Array, groups: _Tiles, *, transposed: bool) -> jax.Array:
    tiles = x.reshape(-1, tile, x.shape[1])
    firsts, ends = groups
    in_use = jnp.flatnonzero(ends > firsts, size=len(weights))

    def group(rank: jax.Array, y: jax.Array) -> jax.Array:
        owner = in_use[rank]
        weight = weights[owner].astype(x.dtype)

        def step(number: jax.Array, y: jax.Array) -> jax.Array:
            return y.at[number].set(jnp.einsum("ti,oi->to" if transposed else "to,oi->ti", tiles[number], weight))

        return jax.lax.fori_loop(firsts[owner], ends[owner], step, y)

    start = jnp.zeros((len(tiles), tile, weights.shape[1 if transposed else 2]), x.dtype)
    return jax.lax.fori_loop(0, (ends > firsts).sum(), group, start).reshape(len(x), -1)


def _loop_weight_gradient(tile: int, d_y: jax.Array, x: jax.Array, groups: _Tiles) -> jax.Array:
    d_tiles, tiles = (rows.reshape(-1, tile, rows.shape[1]) for rows in (d_y, x))

    def step(number: jax.Array, total: jax.Array) -> jax.Array:
        return total + dot(d_tiles[number].T, tiles[number])

    zeros = jnp.zeros((d_y.shape[1], x.shape[1]), jnp.float32)
    return jax.lax.map(lambda group: jax.lax.fori_loop(group.firsts, group.ends, step, zeros).astype(x.dtype), groups)


def _triton_product(tile: int, x: jax.Array, weights: jax.Array, groups: _Tiles, *, transposed: bool) -> jax.Array:
    rows, inner = x.shape
    count, outer = len(weights), weights.shape[1 if transposed else 2]
    columns, depth = math.gcd(outer, 128), math.gcd(inner, 128 // x.dtype.itemsize)
    owners = (jnp.arange(rows // tile)[:, None] >= groups.ends).sum(-1, dtype=jnp.int32)

    def kernel(owner_ref: jax.Ref, x_ref: jax.Ref, weights_ref: jax.Ref, y_ref: jax.Ref) -> None:
        owner, wanted = owner_ref[0], pl.ds(pl.program_id(1) * columns, columns)

        def step(number: jax.Array, total: jax.Array) -> jax.Array:
            part = pl.ds(number * depth, depth)
            weight = weights_ref[owner, wanted, part].T if transposed else weights_ref[owner, part, wanted]
            return total + dot(x_ref[:, part], weight.astype(x.dtype))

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


def _triton_weight_gradient(tile: int, d_y: jax.Array, x: jax.Array, groups: _Tiles) -> jax.Array:
    rows, outer = d_y.shape
    inner, count = x.shape[1], len(groups.firsts)
    height, width, depth = math.gcd(outer, 128), math.gcd(inner, 128), math.gcd(tile, 128 // x.dtype.itemsize)

    def kernel(first_ref: jax.Ref, end_ref: jax.Ref, d_y_ref: jax.Ref, x_ref: jax.Ref, out_ref: jax.Ref) -> None:
        def step(number: jax.Array, total: jax.Array) -> jax.Array:
            part = pl.ds(number * depth, depth)
            return total + dot(d_y_ref[part, :].T, x_ref[part, :])

        first, end = (ref[0] * (tile // depth) for ref in (first_ref, end_ref))
        out_ref[...] = jax.lax.fori_loop(first, end, step, jnp.zeros(out_ref.shape, jnp.float32)).astype(out_ref.dtype)

    return _launch(
        kernel,
        out_shape=jax.ShapeDtypeStruct((count, outer, inner), x.dtype),
        grid=(outer // height, inner // width, count),
        in_specs=[
            pl.BlockSpec((1,), lambda o, i, e: (e,)),
            pl.BlockSpec((1,), lambda o, i, e: (e,)),
            pl.BlockSpec((rows, height), lambda o, i, e: (0, o)),
            pl.BlockSpec((rows, width), lambda o, i, e: (0, i)),
        ],
        out_specs=pl.BlockSpec((None, height, width), lambda o, i, e: (e, o, i)),
        name="grouped_weight_gradient",
    )(*groups, d_y, x)


def _launch(kernel: Callable[..., None], **options: Any) -> Callable[..., jax.Array]:
    settings = pallas_triton.CompilerParams(num_warps=8, num_stages=3)
    return pl.pallas_call(kernel, compiler_params=settings, interpret=devices.current().interprets, **options)
