"""Our attention kernel for GPUs, in Pallas on Triton. It makes the mask from the tokens and visits only needed blocks.

There is one kernel for the output, one for the queries' gradient and one for that of the keys and values. None of them
adds to what another program writes, so the results repeat bit for bit. Each program holds one block of one head, and
visits the blocks that this block meets.

Shapes: R rows, W tokens in a row, K key heads, G query heads for each of those, D head size, N blocks of B tokens.
The kernels take queries [R, W, K, G, D], keys and values [R, W, K, 1, D], and sinks [1, 1, K, G].
"""

import functools
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from trainer.models.kernels import Heads, Inputs, Saved, Sinks
from trainer.models.kernels.arithmetic import before_cap, capped, dot, sink_gradient, with_sinks
from trainer.models.kernels.plain_attention import ATTENDED, FLOOR, MASKED
from trainer.system import devices
from trainer.tokens.mask import CausalMask, Tokens, distance, pad_rows, visits

_LEAST_SIDE = 16  # Of a matrix in a product.
_WIDEST_NARROW_HEAD = 256  # In bytes. A wider head leaves no shared memory for loading the next block early.

_Refs = Sequence[jax.Ref]


class Walk(struct.PyTreeNode):
    """Which blocks each block of tokens visits. Inside a kernel, the arrays are references to one program's part."""

    window: jax.Array
    order: jax.Array
    """[R, N, visited blocks]: the blocks to visit, and after them the others."""
    counts: jax.Array
    """[R, N]: how many there are to visit."""
    held: Tokens
    visited: Tokens
    block_size: int = struct.field(pytree_node=False)

    def in_blocks_of(self, size: int) -> "Walk":
        """The same walk through smaller blocks."""
        parts = self.block_size // size
        order = (self.order[..., None] * parts + jnp.arange(parts)).reshape(*self.counts.shape, -1)
        order, counts = jnp.repeat(order, parts, axis=1), jnp.repeat(self.counts * parts, parts, axis=1)
        return self.replace(order=order, counts=counts, block_size=size)


class Walks(NamedTuple):
    of_queries: Walk
    of_keys: Walk


def prepare(mask: CausalMask, window: int) -> Walks:
    size, needed, limit = mask.block_size, mask.nearest < window, jnp.full(1, window, jnp.int32)
    queries, keys = mask.queries.padded(size), mask.keys.padded(size)
    return Walks(
        of_queries=Walk(limit, *visits(needed), queries, keys, size),
        of_keys=Walk(limit, *visits(needed.swapaxes(1, 2)), keys, queries, size),
    )


def attend(
    query: Heads, key: Heads, value: Heads, walks: Walks, sinks: Sinks | None = None, cap: float | None = None
) -> Heads:
    rows, width, heads, depth = query.shape
    key_heads, block_size = key.shape[2], walks.of_queries.block_size
    padded_depth = max(_LEAST_SIDE, pl.next_power_of_2(depth))
    fitting = max(_LEAST_SIDE, devices.current().block_bytes // (padded_depth * query.dtype.itemsize))
    if fitting < block_size:
        walks = Walks(*(walk.in_blocks_of(fitting) for walk in walks))

    def arranged(x: Heads) -> jax.Array:
        x = jnp.pad(pad_rows(x, block_size), [(0, 0), (0, 0), (0, 0), (0, padded_depth - depth)])
        return x.reshape(*x.shape[:2], key_heads, -1, padded_depth)

    if sinks is not None:
        sinks = sinks.reshape(1, 1, key_heads, -1)
    output = _attend(cap, Inputs(arranged(query), arranged(key), arranged(value), sinks), walks)
    return output.reshape(rows, -1, heads, padded_depth)[:, :width, :, :depth]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(cap: float | None, inputs: Inputs, walks: Walks) -> jax.Array:
    return _forward(cap, inputs, walks)[0]


def _forward(cap: float | None, inputs: Inputs, walks: Walks) -> tuple[jax.Array, Saved[Walks]]:
    query, key, value, sinks = inputs
    per_query = jax.ShapeDtypeStruct(query.shape[:-1], jnp.float32)
    output, logsumexp = _launch(_output_kernel, cap, walks.of_queries, [query], [key, value], like=[query, per_query])
    if sinks is not None:
        output, logsumexp = with_sinks(output, logsumexp[..., None], sinks[..., None])
        logsumexp = logsumexp[..., 0]
    output, logsumexp = checkpoint_name(output, ATTENDED), checkpoint_name(logsumexp, ATTENDED)
    return output, Saved(inputs, walks, output, logsumexp)


def _backward(cap: float | None, saved: Saved[Walks], d_output: jax.Array) -> tuple[Inputs, None]:
    query, key, value, sinks = saved.inputs
    mean_d_weight = (d_output.astype(jnp.float32) * saved.output.astype(jnp.float32)).sum(-1)
    per_query, per_key = [query, d_output, saved.logsumexp, mean_d_weight], [key, value]
    (d_query,) = _launch(_query_gradient_kernel, cap, saved.mask.of_queries, per_query, per_key, like=[query])
    d_key, d_value = _launch(_key_gradient_kernel, cap, saved.mask.of_keys, per_key, per_query, like=per_key)
    d_sinks = None if sinks is None else sink_gradient(sinks, saved.logsumexp, mean_d_weight)
    return Inputs(d_query, d_key, d_value, d_sinks), None


_attend.defvjp(_forward, _backward)


def _launch(
    kernel: Callable[..., None],
    cap: float | None,
    walk: Walk,
    held: list[jax.Array],
    visited: list[jax.Array],
    *,
    like: Sequence[jax.Array | jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """Runs one program for each block and head of `held`, [R, W, K, G, ...], which walks through `visited`."""
    size = walk.block_size
    rows, width, key_heads, group, depth = held[0].shape

    def one_block(x: jax.Array | jax.ShapeDtypeStruct) -> pl.BlockSpec:
        rest = x.shape[4:]
        return pl.BlockSpec(
            (None, size, None, None, *rest),
            lambda block, head, row: (row, block, jax.lax.div(head, group), jax.lax.rem(head, group), *[0] * len(rest)),
        )

    def whole_row(x: jax.Array) -> pl.BlockSpec:
        rest = x.shape[3:]
        return pl.BlockSpec(
            (None, x.shape[1], None, *rest),
            lambda block, head, row: (row, 0, jax.lax.div(head, group), *[0] * len(rest)),
        )

    part_of_walk = walk.replace(
        window=pl.BlockSpec((1,), lambda block, head, row: (0,)),
        order=pl.BlockSpec((None, None, walk.order.shape[2]), lambda block, head, row: (row, block, 0)),
        counts=pl.BlockSpec((None, 1), lambda block, head, row: (row, block)),
        held=jax.tree.map(lambda _: pl.BlockSpec((None, size), lambda block, head, row: (row, block)), walk.held),
        visited=jax.tree.map(lambda x: pl.BlockSpec((None, x.shape[1]), lambda _, head, row: (row, 0)), walk.visited),
    )
    is_narrow = depth * held[0].dtype.itemsize <= _WIDEST_NARROW_HEAD
    return pl.pallas_call(
        functools.partial(kernel, cap),
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like],
        grid=(width // size, key_heads * group, rows),
        in_specs=[part_of_walk, list(map(one_block, held)), list(map(whole_row, visited))],
        out_specs=list(map(one_block, like)),
        compiler_params=triton.CompilerParams(num_warps=4 if is_narrow else 8, num_stages=2 if is_narrow else 1),
        interpret=devices.current().interprets,
        name=f"attention{kernel.__name__}",
    )(walk, held, visited)


def _output_kernel(cap: float | None, walk: Walk, held: _Refs, visited: _Refs, *out: jax.Ref) -> None:
    q, queries, window = held[0][...], _read(walk.held, ...), walk.window[0]

    def step(number: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, output = carry
        block = _block(walk.order[number], len(q))
        k, v = (ref[block, 0] for ref in visited)
        allowed = distance(queries, _read(walk.visited, block)) < window
        scores = jnp.where(allowed, capped(dot(q, k.T), cap), MASKED)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        return new_peak, decay * total + weights.sum(1), decay[:, None] * output + dot(weights.astype(v.dtype), v)

    zeros, count = jnp.zeros(len(q), jnp.float32), walk.counts[0]
    peak, total, output = jax.lax.fori_loop(0, count, step, (zeros + FLOOR, zeros, jnp.zeros(q.shape, jnp.float32)))
    total = jnp.where(total == 0, 1, total)
    out[0][...] = (output / total[:, None]).astype(q.dtype)
    out[1][...] = peak + jnp.log(total)


def _query_gradient_kernel(cap: float | None, walk: Walk, held: _Refs, visited: _Refs, out: jax.Ref) -> None:
    queries, window = _read(walk.held, ...), walk.window[0]
    q, d_out, logsumexp, mean = (ref[...] for ref in held)

    def step(number: jax.Array, d_q: jax.Array) -> jax.Array:
        block = _block(walk.order[number], len(q))
        k, v = (ref[block, 0] for ref in visited)
        allowed = distance(queries, _read(walk.visited, block)) < window
        scores = capped(dot(q, k.T), cap)
        weights = jnp.exp(jnp.where(allowed, scores, MASKED) - logsumexp[:, None])
        d_scores = before_cap(weights * (dot(d_out, v.T) - mean[:, None]), scores, cap)
        return d_q + dot(d_scores.astype(k.dtype), k)

    out[...] = jax.lax.fori_loop(0, walk.counts[0], step, jnp.zeros(q.shape, jnp.float32)).astype(q.dtype)


def _key_gradient_kernel(cap: float | None, walk: Walk, held: _Refs, visited: _Refs, *out: jax.Ref) -> None:
    """Its scores have the keys first, so that no product takes a computed matrix transposed."""
    keys, window, group = _read(walk.held, ...), walk.window[0], visited[0].shape[1]
    k, v = (ref[...] for ref in held)

    def step(number: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        d_k, d_v = carry
        block = _block(walk.order[jax.lax.div(number, group)], len(k))
        q, d_out, logsumexp, mean = (ref[block, jax.lax.rem(number, group)] for ref in visited)
        allowed = distance(_read(walk.visited, block), keys, keys_first=True) < window
        scores = capped(dot(k, q.T), cap)
        weights = jnp.exp(jnp.where(allowed, scores, MASKED) - logsumexp[None])
        d_scores = before_cap(weights * (dot(v, d_out.T) - mean[None]), scores, cap)
        return d_k + dot(d_scores.astype(q.dtype), q), d_v + dot(weights.astype(q.dtype), d_out)

    zeros = jnp.zeros(k.shape, jnp.float32)
    for ref, gradient in zip(out, jax.lax.fori_loop(0, walk.counts[0] * group, step, (zeros, zeros)), strict=True):
        ref[...] = gradient.astype(k.dtype)


def _block(number: jax.Array, size: int) -> pl.Slice:
    return pl.ds(number * size, size)


def _read(tokens: Tokens, index: pl.Slice | EllipsisType) -> Tokens:
    return Tokens(*(ref[index] for ref in tokens))
