"""Causal attention over packed rows, in blocks: memory is linear in length, and fully masked blocks cost nothing.

Shapes: R rows, W width, H query heads, K key heads, D head size, N blocks of B tokens, Q = B * H / K queries a block.
Rows may lie on different devices, so they keep their own axis and walk through the same pairs of blocks.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name

__all__ = ["NO_WINDOW", "CausalMask", "attend", "attend_to_cache"]

NO_WINDOW = 2**30
COSTLY = "costly"
"""Names the values that a layer keeps for its backward pass although they aren't plain matrix products."""

# Finite, so that no NaN arises even on the way. A query that sees no key gets weights exp(_MASKED - _FLOOR) = 0.
_MASKED, _FLOOR = -1e30, -1e29

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Tokens(NamedTuple):
    place: jax.Array
    segment: jax.Array
    branch: jax.Array
    position: jax.Array


class CausalMask(struct.PyTreeNode):
    """A token sees itself and the earlier tokens of its example that are in the prompt or in its own branch."""

    tokens: _Tokens
    """Each [N, R, B]."""
    nearest: jax.Array
    """[N, N]: the shortest distance at which a query block sees a key block."""

    @classmethod
    def create(
        cls, segment_ids: jax.Array, branch_ids: jax.Array, positions: jax.Array, block_size: int | None = None
    ) -> Self:
        rows, width = segment_ids.shape
        # Small blocks skip more and stay in a CPU's cache; an accelerator needs large ones to be kept busy.
        size = min(width, block_size or (64 if jax.default_backend() == "cpu" else 512))
        places = jnp.broadcast_to(jnp.arange(width), (rows, width))
        tokens = _Tokens(*(_blocks(x, size) for x in (places, segment_ids, branch_ids, positions)))
        nearest = jax.lax.map(lambda queries: _distance(queries, tokens).min((1, 2, 3)), tokens)
        return cls(tokens, nearest)

    def dense(self, window: jax.Array | int) -> jax.Array:
        """[R, N * B, N * B]: which keys each query sees."""
        tokens = _Tokens(*(x.swapaxes(0, 1).reshape(x.shape[1], -1) for x in self.tokens))
        return _distance(tokens, tokens) < window

    def fold_keys(self, block: jax.Array, window: jax.Array, step: Any, carry: Any) -> Any:
        """Runs `step(key_block, allowed [R, 1, 1, B, B], carry)` for the key blocks that this query block sees."""
        active = self.nearest[block] < window
        order = jnp.argsort(~active)
        queries = _take(self.tokens, block)

        def body(count: jax.Array, carry: Any) -> Any:
            allowed = _distance(queries, _take(self.tokens, order[count])) < window
            return step(order[count], allowed[:, None, None], carry)

        return jax.lax.fori_loop(0, active.sum(), body, carry)


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: CausalMask, window: jax.Array | int = NO_WINDOW
) -> jax.Array:
    """Scaled queries [R, W, H, D] attend to keys [R, W, K, D] fewer than `window` positions back. Padding gives 0."""
    rows, width, heads, depth = query.shape
    count, _, size = mask.tokens.place.shape
    key_heads = key.shape[2]
    query, key, value = (
        _blocks(x, size).swapaxes(2, 3).reshape(count, rows, key_heads, -1, depth) for x in (query, key, value)
    )
    output = _attend(query, key, value, mask, jnp.asarray(window)).reshape(count, rows, heads, size, depth)
    return output.transpose(1, 0, 3, 2, 4).reshape(rows, -1, heads, depth)[:, :width]


def attend_to_cache(query: jax.Array, keys: jax.Array, values: jax.Array, allowed: jax.Array) -> jax.Array:
    """One scaled query a row, [R, 1, H, D], attends to the slots of [R, S, K, D] that `allowed` [R, S] marks."""
    grouped = query.reshape(len(query), keys.shape[2], -1, query.shape[-1])
    scores = jnp.where(allowed[:, None, None], _product("rkgd,rskd->rkgs", grouped, keys), _MASKED)
    output = _product("rkgs,rskd->rkgd", jax.nn.softmax(scores).astype(values.dtype), values)
    return output.reshape(query.shape).astype(query.dtype)


def _blocks(x: jax.Array, size: int) -> jax.Array:
    """[R, W, ...] becomes [N, R, B, ...], padded with zeros."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2))
    return x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)


def _take(tree: Any, block: jax.Array) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, block, keepdims=False), tree)


def _distance(queries: _Tokens, keys: _Tokens) -> jax.Array:
    """[..., B, B]: how many positions back each key is, or `NO_WINDOW` if the query may not see it."""
    q, k = _Tokens(*(x[..., :, None] for x in queries)), _Tokens(*(x[..., None, :] for x in keys))
    same_example = (q.segment == k.segment) & (q.segment != 0)
    visible = same_example & (k.place <= q.place) & ((k.branch == 0) | (k.branch == q.branch))
    return jnp.where(visible, q.position - k.position, NO_WINDOW)


def _scores(query: jax.Array, key: jax.Array, allowed: jax.Array) -> jax.Array:
    scores = _product("rkqd,rkbd->rkqb", query, key)
    by_head = scores.reshape(*scores.shape[:2], -1, *allowed.shape[-2:])
    return jnp.where(allowed, by_head, _MASKED).reshape(scores.shape)


# The loops have run-time trip counts, which JAX can't differentiate in reverse.
@jax.custom_vjp
def _attend(query: jax.Array, key: jax.Array, value: jax.Array, mask: CausalMask, window: jax.Array) -> jax.Array:
    return _forward(query, key, value, mask, window)[0]


def _forward(query: jax.Array, key: jax.Array, value: jax.Array, mask: CausalMask, window: jax.Array) -> Any:
    def query_block(inputs: Any) -> tuple[jax.Array, jax.Array]:
        block, q = inputs

        def step(key_block: jax.Array, allowed: jax.Array, carry: Any) -> Any:
            peak, total, output = carry
            k, v = _take((key, value), key_block)
            scores = _scores(q, k, allowed)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            output = decay * output + _product("rkqb,rkbd->rkqd", weights.astype(v.dtype), v)
            return new_peak, decay * total + weights.sum(-1, keepdims=True), output

        zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        start = (zeros + _FLOOR, zeros, jnp.zeros(q.shape, jnp.float32))
        peak, total, output = mask.fold_keys(block, window, step, start)
        total = jnp.where(total == 0, 1, total)
        return (output / total).astype(q.dtype), peak + jnp.log(total)

    results = jax.lax.map(query_block, (jnp.arange(len(query)), query))
    output, logsumexp = (checkpoint_name(result, COSTLY) for result in results)
    return output, (query, key, value, mask, window, output, logsumexp)


def _backward(saved: Any, d_output: jax.Array) -> Any:
    query, key, value, mask, window, output, logsumexp = saved
    mean_d_weight = (d_output.astype(jnp.float32) * output.astype(jnp.float32)).sum(-1, keepdims=True)

    def query_block(d_key_value: Any, inputs: Any) -> Any:
        block, q, d_out, normalizer, mean = inputs

        def step(key_block: jax.Array, allowed: jax.Array, carry: Any) -> Any:
            d_q, d_key, d_value = carry
            k, v = _take((key, value), key_block)
            weights = jnp.exp(_scores(q, k, allowed) - normalizer)
            d_scores = (weights * (_product("rkqd,rkbd->rkqb", d_out, v) - mean)).astype(q.dtype)
            return (
                d_q + _product("rkqb,rkbd->rkqd", d_scores, k),
                _add_at(d_key, key_block, _product("rkqb,rkqd->rkbd", d_scores, q)),
                _add_at(d_value, key_block, _product("rkqb,rkqd->rkbd", weights.astype(v.dtype), d_out)),
            )

        d_q, d_key, d_value = mask.fold_keys(block, window, step, (jnp.zeros(q.shape, jnp.float32), *d_key_value))
        return (d_key, d_value), d_q.astype(q.dtype)

    zeros = jnp.zeros(key.shape, jnp.float32)
    inputs = (jnp.arange(len(query)), query, d_output, logsumexp, mean_d_weight)
    (d_key, d_value), d_query = jax.lax.scan(query_block, (zeros, zeros), inputs)
    return d_query, d_key.astype(key.dtype), d_value.astype(value.dtype), None, None


def _add_at(blocks: jax.Array, block: jax.Array, addend: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, _take(blocks, block) + addend, block, 0)


_attend.defvjp(_forward, _backward)
