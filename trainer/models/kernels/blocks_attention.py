"""Attention for CPUs, in blocks: memory is linear in length, and fully masked blocks cost nothing.

Its loops have run-time trip counts, and a GPU would wait for the host at each iteration.

Shapes: R rows, W width, H query heads, K key heads, D head size, N blocks of B tokens, Q = B * H / K queries a block.
The loops take queries [N, R, K, Q, D], keys and values [N, R, K, B, D], and sinks [1, 1, K, Q, 1].
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from trainer.models.kernels import Heads, Inputs, Saved, Sinks
from trainer.models.kernels.arithmetic import before_cap, capped, product, sink_gradient, with_sinks
from trainer.models.kernels.plain_attention import ATTENDED, FLOOR, MASKED
from trainer.tokens.mask import CausalMask, Tokens, distance, in_blocks, visits

Carry = TypeVar("Carry")
_Prepared = tuple[CausalMask, jax.Array]  # The mask and the window.
_Two = tuple[jax.Array, jax.Array]
_Three = tuple[jax.Array, jax.Array, jax.Array]


def prepare(mask: CausalMask, window: int) -> _Prepared:
    return mask, jnp.asarray(window)


def attend(
    query: Heads,
    key: Heads,
    value: Heads,
    prepared: _Prepared,
    sinks: Sinks | None = None,
    cap: float | None = None,
) -> Heads:
    rows, width, heads, depth = query.shape
    key_heads, size = key.shape[2], prepared[0].block_size
    query, key, value = (
        in_blocks(x, size).swapaxes(2, 3).reshape(-1, rows, key_heads, size * x.shape[2] // key_heads, depth)
        for x in (query, key, value)
    )
    if sinks is not None:
        sinks = jnp.repeat(sinks, size).reshape(1, 1, key_heads, -1, 1)
    output = _attend(cap, Inputs(query, key, value, sinks), prepared).reshape(-1, rows, heads, size, depth)
    return output.transpose(1, 0, 3, 2, 4).reshape(rows, -1, heads, depth)[:, :width]


def fold_keys(
    mask: CausalMask,
    block: jax.Array,
    window: jax.Array,
    step: Callable[[jax.Array, jax.Array, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Runs `step(key_block, allowed [R, 1, 1, B, B], carry)` for the key blocks that this query block sees."""
    size = mask.block_size
    order, count = visits(mask.nearest[:, block].min(0) < window)
    queries, keys = mask.queries.padded(size), mask.keys.padded(size)

    def tokens_in(tokens: Tokens, block: jax.Array) -> Tokens:
        return Tokens(*(jax.lax.dynamic_slice_in_dim(x, block * size, size, 1) for x in tokens))

    queries_here = tokens_in(queries, block)

    def body(number: jax.Array, carry: Carry) -> Carry:
        allowed = distance(queries_here, tokens_in(keys, order[number])) < window
        return step(order[number], allowed[:, None, None], carry)

    return jax.lax.fori_loop(0, count, body, carry)


# The loops have run-time trip counts, which JAX can't differentiate in reverse.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(cap: float | None, inputs: Inputs, prepared: _Prepared) -> jax.Array:
    return _forward(cap, inputs, prepared)[0]


def _forward(cap: float | None, inputs: Inputs, prepared: _Prepared) -> tuple[jax.Array, Saved[_Prepared]]:
    query, key, value, sinks = inputs
    mask, window = prepared

    def query_block(numbered: _Two) -> _Two:
        block, q = numbered

        def step(key_block: jax.Array, allowed: jax.Array, carry: _Three) -> _Three:
            peak, total, output = carry
            k, v = _take(key, key_block), _take(value, key_block)
            scores = _masked(_scores(q, k, cap), allowed)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            output = decay * output + product("rkqb,rkbd->rkqd", weights.astype(v.dtype), v)
            return new_peak, decay * total + weights.sum(-1, keepdims=True), output

        zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        start = (zeros + FLOOR, zeros, jnp.zeros(q.shape, jnp.float32))
        peak, total, output = fold_keys(mask, block, window, step, start)
        total = jnp.where(total == 0, 1, total)
        return (output / total).astype(q.dtype), peak + jnp.log(total)

    output, logsumexp = jax.lax.map(query_block, (jnp.arange(len(query)), query))
    if sinks is not None:
        output, logsumexp = with_sinks(output, logsumexp, sinks)
    output, logsumexp = checkpoint_name(output, ATTENDED), checkpoint_name(logsumexp, ATTENDED)
    return output, Saved(inputs, prepared, output, logsumexp)


def _backward(cap: float | None, saved: Saved[_Prepared], d_output: jax.Array) -> tuple[Inputs, None]:
    query, key, value, sinks = saved.inputs
    mask, window = saved.mask
    mean_d_weight = (d_output.astype(jnp.float32) * saved.output.astype(jnp.float32)).sum(-1, keepdims=True)

    def query_block(d_key_value: _Two, of_block: tuple[jax.Array, ...]) -> tuple[_Two, jax.Array]:
        block, q, d_out, normalizer, mean = of_block

        def step(key_block: jax.Array, allowed: jax.Array, carry: _Three) -> _Three:
            d_q, d_key, d_value = carry
            k, v = _take(key, key_block), _take(value, key_block)
            scores = _scores(q, k, cap)
            weights = jnp.exp(_masked(scores, allowed) - normalizer)
            d_scores = before_cap(weights * (product("rkqd,rkbd->rkqb", d_out, v) - mean), scores, cap).astype(q.dtype)
            return (
                d_q + product("rkqb,rkbd->rkqd", d_scores, k),
                _add_at(d_key, key_block, product("rkqb,rkqd->rkbd", d_scores, q)),
                _add_at(d_value, key_block, product("rkqb,rkqd->rkbd", weights.astype(v.dtype), d_out)),
            )

        start = (jnp.zeros(q.shape, jnp.float32), *d_key_value)
        d_q, d_key, d_value = fold_keys(mask, block, window, step, start)
        return (d_key, d_value), d_q.astype(q.dtype)

    zeros = jnp.zeros(key.shape, jnp.float32)
    of_blocks = (jnp.arange(len(query)), query, d_output, saved.logsumexp, mean_d_weight)
    (d_key, d_value), d_query = jax.lax.scan(query_block, (zeros, zeros), of_blocks)
    d_sinks = None if sinks is None else sink_gradient(sinks, saved.logsumexp, mean_d_weight)
    return Inputs(d_query, d_key.astype(key.dtype), d_value.astype(value.dtype), d_sinks), None


_attend.defvjp(_forward, _backward)


def _scores(query: jax.Array, key: jax.Array, cap: float | None) -> jax.Array:
    return capped(product("rkqd,rkbd->rkqb", query, key), cap)


def _masked(scores: jax.Array, allowed: jax.Array) -> jax.Array:
    by_head = scores.reshape(*scores.shape[:2], -1, *allowed.shape[-2:])
    return jnp.where(allowed, by_head, MASKED).reshape(scores.shape)


def _take(blocks: jax.Array, block: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(blocks, block, keepdims=False)


def _add_at(blocks: jax.Array, block: jax.Array, addend: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, _take(blocks, block) + addend, block, 0)
