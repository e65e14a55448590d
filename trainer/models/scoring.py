"""The vocabulary projection, at scored positions only and a chunk of them at a time.

Shapes: R rows, W width, D hidden size, V vocabulary, N chunks of C positions.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from trainer.losses.token_scores import IGNORE_INDEX, TokenScores

__all__ = ["project", "score_labels"]

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def project(hidden: jax.Array, table: jax.Array) -> jax.Array:
    """Float32 logits [..., V] from hidden states [..., D] and a table [V, D]."""
    logits = _product("td,vd->tv", hidden.reshape(-1, hidden.shape[-1]), table.astype(hidden.dtype))
    return logits.reshape(*hidden.shape[:-1], -1)


def score_labels(
    hidden: jax.Array, table: jax.Array, labels: jax.Array, lookback: jax.Array | int, chunk_size: int | None = None
) -> TokenScores:
    """Scores each label [R, W] that is not -100 from the hidden state [R, W, D] `lookback` places before it."""
    rows, width = labels.shape
    size = min(width, chunk_size or (128 if jax.default_backend() == "cpu" else 1024))
    counted = labels != IGNORE_INDEX
    # Each row moves its scored positions to the front. Rows stay apart, since they may be on different devices.
    order = jnp.pad(jnp.argsort(~counted, axis=1), [(0, 0), (0, -width % size)])
    in_use = jnp.arange(order.shape[1]) < counted.sum(1, keepdims=True)
    sources = _take(jnp.broadcast_to(jnp.arange(width) - lookback, labels.shape), order)
    inputs = jnp.where(in_use[..., None], _take(hidden, sources), 0)
    chunks = (x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (inputs, _take(labels, order)))
    results = _score(table.astype(hidden.dtype), *chunks, (counted.sum(1).max() + size - 1) // size)
    place = counted.cumsum(1) - 1
    log_prob, logsumexp, mean_logit, argmax = (
        jnp.where(counted, _take(result.swapaxes(0, 1).reshape(rows, -1), place), 0) for result in results
    )
    # A label outside the vocabulary gives NaN, never the score of some other token.
    log_prob += jnp.where(counted & ((labels < 0) | (labels >= len(table))), jnp.nan, 0)
    return TokenScores(log_prob, logsumexp, mean_logit, argmax, vocab_size=len(table))


def _take(x: jax.Array, places: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, row_places: jnp.take(row, row_places, axis=0, mode="clip"))(x, places.clip(0))


# The loops have run-time trip counts, which JAX can't differentiate in reverse.
@jax.custom_vjp
def _score(table: jax.Array, hidden: jax.Array, labels: jax.Array, chunk_count: jax.Array) -> Any:
    return _forward(table, hidden, labels, chunk_count)[0]


def _forward(table: jax.Array, hidden: jax.Array, labels: jax.Array, chunk_count: jax.Array) -> Any:
    def step(chunk: jax.Array, results: Any) -> Any:
        logits = project(hidden[chunk], table)
        peak = logits.max(-1, keepdims=True)
        logsumexp = peak[..., 0] + jnp.log(jnp.exp(logits - peak).sum(-1))
        label = labels[chunk][..., None].clip(0, len(table) - 1)
        label_logit = jnp.take_along_axis(logits, label, axis=-1)[..., 0]
        # The first place with the peak. As a minimum it is vectorized on a CPU, which argmax is not.
        argmax = jnp.where(logits == peak, jnp.arange(len(table)), len(table) - 1).min(-1)
        values = (label_logit - logsumexp, logsumexp, logits.mean(-1), argmax)
        return tuple(result.at[chunk].set(value) for result, value in zip(results, values, strict=True))

    zeros = jnp.zeros(labels.shape, jnp.float32)
    results = jax.lax.fori_loop(0, chunk_count, step, (zeros, zeros, zeros, zeros.astype(jnp.int32)))
    return results, (table, hidden, labels, chunk_count, results[1])


def _backward(saved: Any, cotangents: Any) -> Any:
    table, hidden, labels, chunk_count, logsumexp = saved

    def step(chunk: jax.Array, carry: Any) -> Any:
        d_table, d_hidden = carry
        label, normalizer, d_log_prob, d_logsumexp, d_mean = (
            x[chunk].reshape(-1, 1) for x in (labels, logsumexp, *cotangents[:3])
        )
        inputs = hidden[chunk].reshape(len(label), -1)
        d_logits = jnp.exp(project(inputs, table) - normalizer) * (d_logsumexp - d_log_prob) + d_mean / len(table)
        d_logits = (d_logits + jnp.where(label == jnp.arange(len(table)), d_log_prob, 0)).astype(table.dtype)
        d_inputs = _product("tv,vd->td", d_logits, table).astype(hidden.dtype).reshape(hidden.shape[1:])
        return d_table + _product("tv,td->vd", d_logits, inputs), d_hidden.at[chunk].set(d_inputs)

    start = (jnp.zeros(table.shape, jnp.float32), jnp.zeros_like(hidden))
    d_table, d_hidden = jax.lax.fori_loop(0, chunk_count, step, start)
    return d_table.astype(table.dtype), d_hidden, None, None


_score.defvjp(_forward, _backward)
