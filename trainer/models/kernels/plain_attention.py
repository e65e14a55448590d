"""Attention as its definition reads. It runs on any device with no run-time loop, and the kernels are tried against it.

Shapes: R rows, Q queries and S keys in a row, K key heads, G query heads for each of those, D head size.
"""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from trainer.tokens.mask import CausalMask, Tokens, distance, in_blocks

ATTENDED = "attended"
"""The name under which a kernel offers its output to be kept for the backward pass. cuDNN's can't be kept."""

# Finite, so that no NaN arises even on the way. A query that sees no key gets weights exp(MASKED - FLOOR) = 0.
MASKED, FLOOR = -1e30, -1e29
_QUERIES_AT_ONCE = 512

product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def prepare(mask: CausalMask, window: int) -> tuple[Tokens, Tokens, jax.Array]:
    return mask.queries, mask.keys, jnp.asarray(window)


def attend(query: jax.Array, key: jax.Array, value: jax.Array, prepared: tuple[Tokens, Tokens, jax.Array]) -> jax.Array:
    queries, keys, window = prepared

    @jax.checkpoint  # Or the backward pass would keep a score for every pair of tokens.
    def some(inputs: tuple[jax.Array, Tokens]) -> jax.Array:
        return attend_where(inputs[0], key, value, distance(inputs[1], keys) < window)

    size = min(query.shape[1], _QUERIES_AT_ONCE)
    output = jax.lax.map(some, (in_blocks(query, size), queries.in_blocks(size)))
    return checkpoint_name(
        output.swapaxes(0, 1).reshape(len(query), -1, *query.shape[2:])[:, : query.shape[1]], ATTENDED
    )


def attend_where(query: jax.Array, key: jax.Array, value: jax.Array, allowed: jax.Array) -> jax.Array:
    """Scaled queries [R, Q, K * G, D] attend to the keys [R, S, K, D] that `allowed` [R, Q, S] marks."""
    grouped = query.reshape(*query.shape[:2], key.shape[2], -1, query.shape[-1])
    scores = jnp.where(allowed[:, None, None], product("rqkgd,rskd->rkgqs", grouped, key), MASKED)
    output = product("rkgqs,rskd->rqkgd", jax.nn.softmax(scores).astype(value.dtype), value)
    return output.reshape(query.shape).astype(query.dtype)
