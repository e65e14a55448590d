"""Attention for CPUs, in blocks: memory is linear in length, and fully masked blocks cost nothing.

Its loops have run-time trip counts, and a GPU would wait for the host at each iteration.

Shapes: R rows, W width, H query heads, K key heads, D head size, N blocks of B tokens, Q = B * H / K queries a block.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from trainer.models.kernels.plain_attention import ATTENDED, FLOOR, MASKED, product
from trainer.models.kernels.sinks import sink_gradient, with_sinks
from trainer.models.kernels.soft_cap import before_cap, capped
from trainer.tokens.mask import CausalMask, Tokens, distance, in_blocks, visits


def prepare(mask: CausalMask, window: int) -> tuple[CausalMask, jax.Array]:
    return mask, jnp.asarray(window)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    prepared: tuple[CausalMask, jax.Array],
    sinks: jax.Array | None = None,
    cap: float | None = None,
) -> jax.Array:
    mask, window = prepared
    (rows, width, heads, depth), key_heads, size = query.shape, key.shape[2], mask.block_size
    query, key, value = (
        in_blocks(x, size).swapaxes(2, 3).reshape(-1, rows, key_heads, size * x.shape[2] // key_heads, depth)
        for x in (query, key, value)
    )
    sinks = None if sinks is None else jnp.repeat(sinks, size).reshape(1, 1, key_heads, -1, 1)
    output = _attend(cap, query, key, value, sinks, mask, window).reshape(-1, rows, heads, size, depth)
    return output.transpose(1, 0, 3, 2, 4).reshape(rows, -1, heads, depth)[:, :width]


def fold_keys(mask: CausalMask, block: jax.Array, window: jax.Array, step: Any, carry: Any) -> Any:
    """Runs `step(key_block, allowed [R, 1, 1, B, B], carry)` for the key blocks that this query block sees."""
    size = mask.block_size
    order, count = visits(mask.nearest[:, block].min(0) < window)
    queries, keys = mask.queries.padded(size), mask.keys.padded(size)

    def tokens_in(tokens: Tokens, block: jax.Array) -> Tokens:
        return Tokens(*(jax.lax.dynamic_slice_in_dim(x, block * size, size, 1) for x in tokens))

    own = tokens_in(queries, block)

    def body(number: jax.Array, carry: Any) -> Any:
        allowed = distance(own, tokens_in(keys, order[number])) < window
        return step(order[number], allowed[:, None, None], carry)

    return jax.lax.fori_loop(0, count, body, carry)


def _take(tree: Any, block: jax.Array) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, block, keepdims=False), tree)


def _scores(query: jax.Array, key: jax.Array, cap: float | None) -> jax.Array:
    return capped(product("rkqd,rkbd->rkqb", query, key), cap)


def _masked(scores: jax.Array, allowed: jax.Array) -> jax.Array:
    by_head = scores.reshape(*scores.shape[:2], -1, *allowed.shape[-2:])
    return jnp.where(allowed, by_head, MASKED).reshape(scores.shape)


# The loops have run-time trip counts, which JAX can't differentiate in reverse.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(cap: float | None, *inputs: Any) -> jax.Array:
    return _forward(cap, *inputs)[0]


def _forward(cap: float | None, *inputs: Any) -> Any:
    query, key, value, sinks, mask, window = inputs

    def query_block(inputs: Any) -> tuple[jax.Array, jax.Array]:
        block, q = inputs

        def step(key_block: jax.Array, allowed: jax.Array, carry: Any) -> Any:
            peak, total, output = carry
            k, v = _take((key, value), key_block)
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
    results = (output, logsumexp) if sinks is None else with_sinks(output, logsumexp, sinks)
    output, logsumexp = (checkpoint_name(result, ATTENDED) for result in results)
    return output, (*inputs, output, logsumexp)


def _backward(cap: float | None, saved: Any, d_output: jax.Array) -> Any:
    query, key, value, sinks, mask, window, output, logsumexp = saved
    mean_d_weight = (d_output.astype(jnp.float32) * output.astype(jnp.float32)).sum(-1, keepdims=True)

    def query_block(d_key_value: Any, inputs: Any) -> Any:
        block, q, d_out, normalizer, mean = inputs

        def step(key_block: jax.Array, allowed: jax.Array, carry: Any) -> Any:
            d_q, d_key, d_value = carry
            k, v = _take((key, value), key_block)
            scores = _scores(q, k, cap)
            weights = jnp.exp(_masked(scores, allowed) - normalizer)
            d_scores = before_cap(weights * (product("rkqd,rkbd->rkqb", d_out, v) - mean), scores, cap).astype(q.dtype)
            return (
                d_q + product("rkqb,rkbd->rkqd", d_scores, k),
                _add_at(d_key, key_block, product("rkqb,rkqd->rkbd", d_scores, q)),
                _add_at(d_value, key_block, product("rkqb,rkqd->rkbd", weights.astype(v.dtype), d_out)),
            )

        d_q, d_key, d_value = fold_keys(mask, block, window, step, (jnp.zeros(q.shape, jnp.float32), *d_key_value))
        return (d_key, d_value), d_q.astype(q.dtype)

    zeros = jnp.zeros(key.shape, jnp.float32)
    inputs = (jnp.arange(len(query)), query, d_output, logsumexp, mean_d_weight)
    (d_key, d_value), d_query = jax.lax.scan(query_block, (zeros, zeros), inputs)
    d_sinks = None if sinks is None else sink_gradient(sinks, logsumexp, mean_d_weight)
    return d_query, d_key.astype(key.dtype), d_value.astype(value.dtype), d_sinks, None, None


def _add_at(blocks: jax.Array, block: jax.Array, addend: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, _take(blocks, block) + addend, block, 0)


_attend.defvjp(_forward, _backward)
