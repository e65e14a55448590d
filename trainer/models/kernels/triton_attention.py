"""Our attention kernel for GPUs, in Pallas on Triton. It makes the mask from the tokens and visits only needed blocks.

There is one kernel for the output, one for the queries' gradient and one for that of the keys and values. None of them
adds to what another program writes, so the results repeat bit for bit.

Shapes: R rows, W tokens in a row, K key heads, G query heads for each of those, D head size, B tokens in a block.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from trainer.models.kernels.plain_attention import ATTENDED, FLOOR, MASKED
from trainer.models.kernels.sinks import sink_gradient, with_sinks
from trainer.models.kernels.soft_cap import before_cap, capped
from trainer.system import devices
from trainer.tokens.mask import CausalMask, Tokens, distance, pad_rows, visits

_LEAST_SIDE = 16  # Of a matrix in a product.
_WIDEST_NARROW_HEAD = 256  # In bytes. A wider head leaves no shared memory for loading the next block early.


class Walk(struct.PyTreeNode):
    """For each block of `own` tokens [R, N]: the blocks of `others` in the order to visit them, and how many count."""

    window: jax.Array
    order: jax.Array
    counts: jax.Array
    own: Tokens
    others: Tokens
    block_size: int = struct.field(pytree_node=False)

    def in_blocks_of(self, size: int) -> "Walk":
        """The same walk through smaller blocks."""
        parts = self.block_size // size
        order = (self.order[..., None] * parts + jnp.arange(parts)).reshape(*self.counts.shape, -1)
        order, counts = jnp.repeat(order, parts, axis=1), jnp.repeat(self.counts * parts, parts, axis=1)
        return self.replace(order=order, counts=counts, block_size=size)


def prepare(mask: CausalMask, window: int) -> tuple[Walk, Walk]:
    """The walk of the queries through the keys, and that of the keys through the queries."""
    size, needed, limit = mask.block_size, mask.nearest < window, jnp.full(1, window, jnp.int32)
    queries, keys = mask.queries.padded(size), mask.keys.padded(size)
    by_query = Walk(limit, *visits(needed), queries, keys, size)
    return by_query, Walk(limit, *visits(needed.swapaxes(1, 2)), keys, queries, size)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    walks: tuple[Walk, Walk],
    sinks: jax.Array | None = None,
    cap: float | None = None,
) -> jax.Array:
    (rows, width, heads, depth), key_heads = query.shape, key.shape[2]
    extra = max(_LEAST_SIDE, pl.next_power_of_2(depth)) - depth
    padded_to = walks[0].block_size
    fitting = max(_LEAST_SIDE, devices.current().block_bytes // ((depth + extra) * query.dtype.itemsize))
    if fitting < padded_to:
        walks = walks[0].in_blocks_of(fitting), walks[1].in_blocks_of(fitting)

    def arranged(x: jax.Array) -> jax.Array:
        x = jnp.pad(pad_rows(x, padded_to), [(0, 0)] * 3 + [(0, extra)])
        return x.reshape(*x.shape[:2], key_heads, -1, x.shape[-1])

    sinks = None if sinks is None else sinks.reshape(1, 1, key_heads, -1)
    output = _attend(cap, *map(arranged, (query, key, value)), sinks, walks)
    return output.reshape(rows, -1, heads, depth + extra)[:, :width, :, :depth]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(cap: float | None, *inputs: Any) -> jax.Array:
    return _forward(cap, *inputs)[0]


def _forward(cap: float | None, *inputs: Any) -> Any:
    query, key, value, sinks, walks = inputs
    per_query = jax.ShapeDtypeStruct(query.shape[:-1], jnp.float32)
    output, logsumexp = _launch(_output_kernel, cap, walks[0], [query], [key, value], like=[query, per_query])
    if sinks is not None:
        output, logsumexp = with_sinks(output, logsumexp[..., None], sinks[..., None])
        logsumexp = logsumexp[..., 0]
    output, logsumexp = checkpoint_name(output, ATTENDED), checkpoint_name(logsumexp, ATTENDED)
    return output, (*inputs, output, logsumexp)


def _backward(cap: float | None, saved: Any, d_output: jax.Array) -> Any:
    query, key, value, sinks, (by_query, by_key), output, logsumexp = saved
    mean_d_weight = (d_output.astype(jnp.float32) * output.astype(jnp.float32)).sum(-1)
    of_queries = [query, d_output, logsumexp, mean_d_weight]
    (d_query,) = _launch(_query_gradient_kernel, cap, by_query, of_queries, [key, value], like=[query])
    d_key, d_value = _launch(_key_gradient_kernel, cap, by_key, [key, value], of_queries, like=[key, value])
    d_sinks = None if sinks is None else sink_gradient(sinks, logsumexp, mean_d_weight)
    return d_query, d_key, d_value, d_sinks, None


_attend.defvjp(_forward, _backward)


def _launch(
    kernel: Any, cap: float | None, walk: Walk, own: list[Any], others: list[Any], *, like: list[Any]
) -> list[jax.Array]:
    """Runs one program for each block and head of `own`, [R, W, K, G, ...], which walks through blocks of `others`."""
    size, (rows, width, key_heads, group, depth) = walk.block_size, own[0].shape

    def one_block(x: Any) -> pl.BlockSpec:
        rest = x.shape[4:]
        return pl.BlockSpec(
            (None, size, None, None, *rest),
            lambda block, head, row: (row, block, jax.lax.div(head, group), jax.lax.rem(head, group), *[0] * len(rest)),
        )

    def whole_row(x: Any) -> pl.BlockSpec:
        rest = x.shape[3:]
        return pl.BlockSpec(
            (None, x.shape[1], None, *rest),
            lambda block, head, row: (row, 0, jax.lax.div(head, group), *[0] * len(rest)),
        )

    is_narrow = depth * own[0].dtype.itemsize <= _WIDEST_NARROW_HEAD
    return pl.pallas_call(
        functools.partial(kernel, cap),
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like],
        grid=(width // size, key_heads * group, rows),
        in_specs=[
            pl.BlockSpec((1,), lambda block, head, row: (0,)),
            pl.BlockSpec((None, None, walk.order.shape[2]), lambda block, head, row: (row, block, 0)),
            pl.BlockSpec((None, 1), lambda block, head, row: (row, block)),
            jax.tree.map(lambda _: pl.BlockSpec((None, size), lambda block, head, row: (row, block)), walk.own),
            jax.tree.map(lambda x: pl.BlockSpec((None, x.shape[1]), lambda block, head, row: (row, 0)), walk.others),
            list(map(one_block, own)),
            list(map(whole_row, others)),
        ],
        out_specs=list(map(one_block, like)),
        compiler_params=triton.CompilerParams(num_warps=4 if is_narrow else 8, num_stages=2 if is_narrow else 1),
        interpret=devices.current().interprets,
        name=f"attention{kernel.__name__}",
    )(walk.window, walk.order, walk.counts, walk.own, walk.others, own, others)


def _output_kernel(
    cap: float | None, window: Any, order: Any, count: Any, queries: Any, keys: Any, own: Any, others: Any, *out: Any
) -> None:
    q, tokens, limit = own[0][...], _read(queries, ...), window[0]

    def step(number: jax.Array, carry: Any) -> Any:
        peak, total, output = carry
        block = _block(order[number], len(q))
        k, v = (ref[block, 0] for ref in others)
        scores = jnp.where(distance(tokens, _read(keys, block)) < limit, capped(_dot(q, k.T), cap), MASKED)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        return new_peak, decay * total + weights.sum(1), decay[:, None] * output + _dot(weights.astype(v.dtype), v)

    zeros = jnp.zeros(len(q), jnp.float32)
    peak, total, output = jax.lax.fori_loop(0, count[0], step, (zeros + FLOOR, zeros, jnp.zeros(q.shape, jnp.float32)))
    total = jnp.where(total == 0, 1, total)
    out[0][...] = (output / total[:, None]).astype(q.dtype)
    out[1][...] = peak + jnp.log(total)


def _query_gradient_kernel(
    cap: float | None, window: Any, order: Any, count: Any, queries: Any, keys: Any, own: Any, others: Any, out: Any
) -> None:
    (q, d_out, logsumexp, mean), tokens, limit = (ref[...] for ref in own), _read(queries, ...), window[0]

    def step(number: jax.Array, d_q: jax.Array) -> jax.Array:
        block = _block(order[number], len(q))
        k, v = (ref[block, 0] for ref in others)
        allowed, scores = distance(tokens, _read(keys, block)) < limit, capped(_dot(q, k.T), cap)
        weights = jnp.exp(jnp.where(allowed, scores, MASKED) - logsumexp[:, None])
        d_scores = before_cap(weights * (_dot(d_out, v.T) - mean[:, None]), scores, cap)
        return d_q + _dot(d_scores.astype(k.dtype), k)

    out[...] = jax.lax.fori_loop(0, count[0], step, jnp.zeros(q.shape, jnp.float32)).astype(q.dtype)


def _key_gradient_kernel(
    cap: float | None, window: Any, order: Any, count: Any, keys: Any, queries: Any, own: Any, others: Any, *out: Any
) -> None:
    """Its scores have the keys first, so that no product takes a computed matrix transposed."""
    (k, v), tokens, limit, group = (ref[...] for ref in own), _read(keys, ...), window[0], others[0].shape[1]

    def step(number: jax.Array, carry: Any) -> Any:
        block = _block(order[jax.lax.div(number, group)], len(k))
        q, d_out, logsumexp, mean = (ref[block, jax.lax.rem(number, group)] for ref in others)
        allowed = distance(_read(queries, block), tokens, keys_first=True) < limit
        scores = capped(_dot(k, q.T), cap)
        weights = jnp.exp(jnp.where(allowed, scores, MASKED) - logsumexp[None])
        d_scores = before_cap(weights * (_dot(v, d_out.T) - mean[None]), scores, cap)
        return carry[0] + _dot(d_scores.astype(q.dtype), q), carry[1] + _dot(weights.astype(q.dtype), d_out)

    zeros = jnp.zeros(k.shape, jnp.float32)
    for ref, gradient in zip(out, jax.lax.fori_loop(0, count[0] * group, step, (zeros, zeros)), strict=True):
        ref[...] = gradient.astype(k.dtype)


def _block(number: jax.Array, size: int) -> Any:
    return pl.ds(number * size, size)


def _read(tokens: Tokens, index: Any) -> Tokens:
    return Tokens(*(ref[index] for ref in tokens))


_dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
