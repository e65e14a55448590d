"""Dense attention, written as its definition. It runs on any device, and the other kernels are checked against it.

Shapes: R rows, Q queries and S keys in a row, K key heads, G query heads for each of those, D head size.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from trainer.models.kernels import Heads, Sinks
from trainer.models.kernels.arithmetic import capped, product, with_sinks
from trainer.tokens.mask import CausalMask, Tokens, distance, in_blocks

ATTENDED = "attended"
"""The name under which a kernel offers its output to be kept for the backward pass. cuDNN's can't be kept."""

# Finite, so that no NaN arises even on the way. A query that sees no key gets weights exp(MASKED - FLOOR) = 0.
MASKED, FLOOR = -1e30, -1e29
_QUERIES_AT_ONCE = 512


def prepare(mask: CausalMask, window: int) -> tuple[Tokens, Tokens, jax.Array]:
    return mask.queries, mask.keys, jnp.asarray(window)


def attend(
    query: Heads,
    key: Heads,
    value: Heads,
    prepared: tuple[Tokens, Tokens, jax.Array],
    sinks: Sinks | None = None,
    cap: float | None = None,
) -> Heads:
    queries, keys, window = prepared

    @jax.checkpoint  # Otherwise the backward pass would keep a score for every pair of tokens.
    def attend_block(block: tuple[Heads, Tokens]) -> Heads:
        heads, tokens = block
        return dense_attention(heads, key, value, distance(tokens, keys) < window, sinks=sinks, cap=cap)

    size = min(query.shape[1], _QUERIES_AT_ONCE)
    output = jax.lax.map(attend_block, (in_blocks(query, size), queries.in_blocks(size)))
    output = output.swapaxes(0, 1).reshape(len(query), -1, *query.shape[2:])
    return checkpoint_name(output[:, : query.shape[1]], ATTENDED)


def dense_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    allowed: jax.Array | None = None,
    *,
    scale: float | None = None,
    bias: jax.Array | None = None,
    dropout: Callable[[jax.Array], jax.Array] | None = None,
    sinks: jax.Array | None = None,
    cap: float | None = None,
) -> jax.Array:
    """Computes attention with a score for every pair of tokens. The scores and the softmax are float32.

    Args:
        query: `[R, Q, H, D]` for R rows, Q queries and H heads of size D.
        key: `[R, S, K, D]` for S keys. Each of the K key heads serves H / K consecutive query heads.
        value: `[R, S, K, D]`.
        allowed: Booleans `[R, Q, S]` that mark the keys which each query may see. By default it sees all of them.
            A query that may see none gets the mean of all values.
        scale: A factor for the scores, usually `D ** -0.5`. By default they are not scaled.
        bias: `[H, Q, S]`, added to the scaled scores of every row.
        dropout: A function that is applied to the attention weights.
        sinks: `[H]`, one more score in each head's softmax, for a key whose value is zero.
        cap: With this soft cap c, a scaled score s becomes `c * tanh(s / c)`, before the bias is added.

    Returns:
        `[R, Q, H, D]`, in the dtype of the queries.

    Example:
        >>> x = jax.ShapeDtypeStruct((1, 5, 4, 8), jnp.float32)
        >>> jax.eval_shape(trainer.models.layers.dense_attention, x, x, x).shape
        (1, 5, 4, 8)
    """
    grouped = query.reshape(*query.shape[:2], key.shape[2], -1, query.shape[-1])
    scores = product("rqkgd,rskd->rkgqs", grouped, key)
    if scale is not None:
        scores *= scale
    scores = capped(scores, cap)
    if bias is not None:
        scores += bias.reshape(scores.shape[1:])
    if allowed is not None:
        scores = jnp.where(allowed[:, None, None], scores, MASKED)
    weights = jax.nn.softmax(scores)
    if sinks is not None:
        by_head = sinks.reshape(key.shape[2], -1, 1, 1)
        weights, _ = with_sinks(weights, jax.nn.logsumexp(scores, -1, keepdims=True), by_head)
    weights = weights.astype(value.dtype)
    output = product("rkgqs,rskd->rqkgd", dropout(weights) if dropout else weights, value)
    return output.reshape(query.shape).astype(query.dtype)
