"""Our grouped product for GPUs, in Pallas on Triton. `grouped_products` describes the arguments."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pallas_triton

from trainer.core.quantized import BLOCK, Quantized
from trainer.core.trees import Tree
from trainer.models.kernels.arithmetic import dot
from trainer.models.kernels.grouped_products import Kernels, Tiles, Weights, grouped
from trainer.system import devices


def triton(x: jax.Array, weights: Weights, sizes: jax.Array, tile: int) -> jax.Array:
    """Each program reads its group's weight where it lies."""
    return grouped(Kernels(_product, _weight_gradient), tile, x, weights, sizes)


def _product(tile: int, x: jax.Array, weights: Weights, groups: Tiles, *, transposed: bool) -> jax.Array:
    rows, inner = x.shape
    count, outer = weights.shape[0], weights.shape[1 if transposed else 2]
    columns, depth = math.gcd(outer, 128), math.gcd(inner, 128 // x.dtype.itemsize)
    held: Tree = weights
    if isinstance(weights, Quantized):
        held, depth = _in_words(weights), math.gcd(inner, BLOCK)
    owners = (jnp.arange(rows // tile)[:, None] >= groups.ends).sum(-1, dtype=jnp.int32)

    def kernel(owner_ref: jax.Ref, x_ref: jax.Ref, weights_ref: Tree, y_ref: jax.Ref) -> None:
        owner, wanted = owner_ref[0], pl.ds(pl.program_id(1) * columns, columns)

        def block(outputs: pl.Slice, inputs: pl.Slice) -> jax.Array:
            if isinstance(weights, Quantized):
                return _dequantized(weights, weights_ref, owner, outputs, inputs)
            return weights_ref[owner, outputs, inputs]

        def step(number: jax.Array, total: jax.Array) -> jax.Array:
            part = pl.ds(number * depth, depth)
            weight = block(wanted, part).T if transposed else block(part, wanted)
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
            jax.tree.map(lambda _: pl.BlockSpec(), held),
        ],
        out_specs=pl.BlockSpec((tile, columns), lambda t, o: (t, o)),
        name="grouped_product",
    )(owners, x, held)


def _in_words(weights: Quantized) -> tuple[jax.Array, jax.Array]:
    """Views the codes two bytes at a time. Pallas's offsets overflow in an array of 2 to 4 billion single bytes."""
    return jax.lax.bitcast_convert_type(weights.codes.reshape(*weights.shape[:2], -1, 2), jnp.uint16), weights.scales


def _dequantized(
    like: Quantized, refs: tuple[jax.Ref, jax.Ref], owner: jax.Array, rows: pl.Slice, columns: pl.Slice
) -> jax.Array:
    """Reads a block of one matrix from what `_in_words` returned. In NF4 it must hold whole groups."""

    def read(ref: jax.Ref) -> jax.Array:
        weights_in_one = like.shape[-1] // ref.shape[-1]
        part = pl.ds(jax.lax.div(columns.start, weights_in_one), max(1, columns.size // weights_in_one))
        return ref[owner, rows, part]

    words, scales = map(read, refs)
    codes = words.astype(jnp.int32)[..., None] >> 8 * jnp.arange(2)
    return Quantized(codes.reshape(rows.size, -1).astype(like.codes.dtype), scales).values()


def _weight_gradient(tile: int, d_y: jax.Array, x: jax.Array, groups: Tiles) -> jax.Array:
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
