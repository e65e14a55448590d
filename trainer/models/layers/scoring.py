"""The vocabulary projection, at scored positions only and a chunk of them at a time.

Shapes: R rows, W width, D hidden size, V vocabulary, N chunks of C positions.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from trainer.models.kernels.products import times_transposed
from trainer.models.kernels.soft_cap import before_cap, capped
from trainer.models.layers.vocabulary import with_table
from trainer.system import devices, placement
from trainer.system.placement import Shards
from trainer.tokens.scores import IGNORE_INDEX, TokenScores

__all__ = ["project", "score_labels"]

SCORING = "scoring"
"""The name that the loops over chunks have in a compiled program."""

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Chunks(NamedTuple):
    """Labels [N, C], the places of the hidden states that predict them, and how many of the N chunks are in use."""

    labels: jax.Array
    sources: jax.Array
    in_use: jax.Array
    caps: jax.Array | None
    """The soft cap of each label's logits, if there is one."""

    def cap(self, chunk: jax.Array) -> jax.Array | None:
        return None if self.caps is None else self.caps[chunk][:, None]


class _Wanted(NamedTuple):
    """How many of the table's rows are scored, and whether the entropy is computed too."""

    vocab_size: int
    entropy: bool


def project(hidden: jax.Array, table: jax.Array, cap: jax.Array | float | None = None) -> jax.Array:
    """Computes float32 logits [..., V] from hidden states [..., D] and a table [V, D], under an optional soft cap."""
    logits = times_transposed(hidden.reshape(-1, hidden.shape[-1]), table, jnp.float32)
    return capped(logits.reshape(*hidden.shape[:-1], -1), cap)


def score_labels(
    hidden: jax.Array,
    table: jax.Array,
    labels: jax.Array,
    lookback: jax.Array | int,
    chunk_size: int | None = None,
    *,
    temperature: jax.Array | None = None,
    cap: float | None = None,
    padding: int = 0,
) -> TokenScores:
    """Scores each label [R, W] that is not -100 from the hidden state [R, W, D] `lookback` places before it.

    With a `temperature` [R, W], the scores are those of the logits divided by it, and they include the entropy. The
    soft `cap` comes before that division. The table's last `padding` rows are no tokens, and get no probability.
    """
    wanted = _Wanted(vocab_size=len(table) - padding, entropy=temperature is not None)
    caps = None if cap is None else jnp.full(labels.shape, cap, jnp.float32)
    if temperature is not None:
        # The projection is linear, so the hidden states can be divided instead. Padding has a temperature of 0.
        divisor = jnp.where(temperature > 0, temperature, 1)
        hidden = (hidden / divisor[..., None]).astype(hidden.dtype)
        caps = None if caps is None else caps / divisor  # Dividing a logit and its cap divides the capped logit.
    rows, width = labels.shape
    row_axes, sequence_axes = placement.current().token_axes((rows, width), also=("tp",))
    by_row, by_token = PartitionSpec(row_axes or None), PartitionSpec(row_axes or None, sequence_axes or None)
    sources = jnp.broadcast_to(jnp.arange(width) - lookback, labels.shape).clip(0)
    places = jnp.broadcast_to(jnp.arange(width), labels.shape)

    def score_own(shards: Shards, part: jax.Array, by_place: Any, labels: Any, sources: Any) -> Any:
        """A device scores the labels that are predicted from its stretch of a row, wherever in the row they are."""
        hidden, places, caps = by_place
        sources -= places[:, :1]
        is_own = (labels != IGNORE_INDEX) & (sources >= 0) & (sources < hidden.shape[1])
        sources += hidden.shape[1] * jnp.arange(len(hidden))[:, None]
        caps, own_labels, sources, is_own = jax.tree.map(jnp.ravel, (caps, labels, sources, is_own))
        flat = (hidden.reshape(-1, hidden.shape[-1]), caps, own_labels, sources, is_own)
        size = min(places.size, chunk_size or devices.current().score_chunk)
        return [result.reshape(1, *labels.shape) for result in _score_marked(shards, part, *flat, size, wanted)]

    specs = (by_token, by_row, by_row), PartitionSpec(sequence_axes or None, row_axes or None)
    run = with_table(score_own, table.astype(hidden.dtype), *specs)
    results = run((hidden, places, caps), jnp.asarray(labels), sources)
    log_prob, logsumexp, mean_logit, argmax, *entropy = (result.sum(0) for result in results)
    # A label outside the vocabulary gives NaN, never the score of some other token.
    log_prob += jnp.where((labels != IGNORE_INDEX) & ((labels < 0) | (labels >= wanted.vocab_size)), jnp.nan, 0)
    return TokenScores(log_prob, logsumexp, mean_logit, argmax, wanted.vocab_size, *entropy)


def _score_marked(
    shards: Shards,
    part: jax.Array,
    hidden: jax.Array,
    caps: jax.Array | None,
    labels: jax.Array,
    sources: jax.Array,
    marked: jax.Array,
    size: int,
    wanted: _Wanted,
) -> list[jax.Array]:
    """Moves the marked labels to the front, scores as many chunks as they fill, and moves the results back."""
    order = jnp.pad(jnp.argsort(~marked), (0, -len(marked) % size)).reshape(-1, size)
    in_use = jnp.arange(order.size).reshape(order.shape) < marked.sum()
    # An index past the end reads zeros, and takes no gradient.
    sources = jnp.where(in_use, sources[order], len(hidden))
    caps = None if caps is None else caps.at[sources].get(mode="clip")
    chunks = _Chunks(labels[order], sources, in_use[:, 0].sum().clip(1), caps)
    results = _score(shards, wanted, part, hidden, chunks)
    return [jnp.where(marked, result.ravel()[(marked.cumsum() - 1).clip(0)], 0) for result in results]


def _rows(hidden: jax.Array, sources: jax.Array) -> jax.Array:
    return hidden.at[sources].get(mode="fill", fill_value=0)


# The loops have run-time trip counts, which JAX can't differentiate in reverse.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _score(shards: Shards, wanted: _Wanted, part: jax.Array, hidden: jax.Array, chunks: _Chunks) -> Any:
    return _forward(shards, wanted, part, hidden, chunks)[0]


def _forward(shards: Shards, wanted: _Wanted, part: jax.Array, hidden: jax.Array, chunks: _Chunks) -> Any:
    table, (labels, sources, chunk_count, _) = shards.gather(part), chunks
    size = wanted.vocab_size

    def step(chunk: jax.Array, results: Any) -> Any:
        logits = project(_rows(hidden, sources[chunk]), table, chunks.cap(chunk))[:, :size]
        peak = logits.max(-1, keepdims=True)
        logsumexp = peak[..., 0] + jnp.log(jnp.exp(logits - peak).sum(-1))
        label = labels[chunk][..., None].clip(0, size - 1)
        label_logit = jnp.take_along_axis(logits, label, axis=-1)[..., 0]
        # The first place with the peak. As a minimum it is vectorized on a CPU, which argmax is not.
        argmax = jnp.where(logits == peak, jnp.arange(size), size - 1).min(-1)
        values = [label_logit - logsumexp, logsumexp, logits.mean(-1), argmax]
        if wanted.entropy:
            log_probs = logits - logsumexp[..., None]
            values.append(-(jnp.exp(log_probs) * log_probs).sum(-1))
        return tuple(result.at[chunk].set(value) for result, value in zip(results, values, strict=True))

    zeros = jnp.zeros(labels.shape, jnp.float32)
    start = (zeros, zeros, zeros, zeros.astype(jnp.int32), *[zeros] * wanted.entropy)
    with jax.named_scope(SCORING):
        results = jax.lax.fori_loop(0, chunk_count, step, start)
    return results, (table, hidden, chunks, results[1])


def _backward(shards: Shards, wanted: _Wanted, saved: Any, cotangents: Any) -> Any:
    table, hidden, chunks, logsumexp = saved
    labels, sources, chunk_count, _ = chunks
    size = wanted.vocab_size

    def step(chunk: jax.Array, carry: Any) -> Any:
        d_table, d_hidden = carry
        label, normalizer, d_log_prob, d_logsumexp, d_mean = (
            x[chunk].reshape(-1, 1) for x in (labels, logsumexp, *cotangents[:3])
        )
        inputs = _rows(hidden, sources[chunk])
        logits = project(inputs, table, chunks.cap(chunk))[:, :size]
        d_logits = jnp.exp(logits - normalizer) * (d_logsumexp - d_log_prob) + d_mean / size
        d_logits += jnp.where(label == jnp.arange(size), d_log_prob, 0)
        d_logits = before_cap(d_logits, logits, chunks.cap(chunk)).astype(table.dtype)
        d_logits = jnp.pad(d_logits, [(0, 0), (0, len(table) - size)])
        d_inputs = _product("tv,vd->td", d_logits, table).astype(hidden.dtype)
        d_table = jnp.where(chunk == 0, 0, d_table)  # Cheaper than filling it with zeros first.
        return d_table + _product("tv,td->vd", d_logits, inputs), d_hidden.at[sources[chunk]].add(d_inputs, mode="drop")

    start = (jax.lax.empty(table.shape, jnp.float32), jnp.zeros_like(hidden))
    with jax.named_scope(SCORING):
        d_table, d_hidden = jax.lax.fori_loop(0, chunk_count, step, start)
    return shards.scatter(d_table, table.dtype), d_hidden, None


_score.defvjp(_forward, _backward)
