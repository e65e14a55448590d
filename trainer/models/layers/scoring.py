"""The vocabulary projection, at scored positions only and a chunk of them at a time.

Shapes: R rows, W width, D hidden size, V vocabulary, N chunks of C positions.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from trainer.models.kernels.products import product, times_transposed
from trainer.models.kernels.soft_cap import before_cap, capped
from trainer.models.layers.basic import Hidden
from trainer.models.layers.vocabulary import TokenSpecs, with_table
from trainer.system import devices
from trainer.system.placement import Shards
from trainer.tokens.scores import IGNORE_INDEX, TokenScores

SCORING = "scoring"
"""The name that the loops over chunks have in a compiled program."""

Gradients = tuple[jax.Array, jax.Array]
"""Those of the table and of the hidden states."""


def project(hidden: jax.Array, table: jax.Array, cap: jax.Array | float | None = None) -> jax.Array:
    """Computes float32 logits [..., V] from hidden states [..., D] and a table [V, D], under an optional soft cap."""
    logits = times_transposed(hidden.reshape(-1, hidden.shape[-1]), table, jnp.float32)
    return capped(logits.reshape(*hidden.shape[:-1], -1), cap)


def rows_at(values: jax.Array, places: jax.Array) -> jax.Array:
    """A place past the end reads zeros, and takes no gradient."""
    return values.at[places].get(mode="fill", fill_value=0)


class _Scores(NamedTuple):
    """The arrays of `TokenScores`."""

    log_prob: jax.Array
    logsumexp: jax.Array
    mean_logit: jax.Array
    argmax: jax.Array
    entropy: jax.Array | None


class _Wanted(NamedTuple):
    vocab_size: int
    """How many of the table's rows are scored."""
    entropy: bool


class _Chunks(NamedTuple):
    labels: jax.Array
    """[N, C]"""
    sources: jax.Array
    """[N, C]: the place of the hidden state that predicts each label."""
    in_use: jax.Array
    """How many of the N chunks have a label."""
    caps: jax.Array | None
    """[N, C]: the soft cap of each label's logits."""

    def cap(self, chunk: jax.Array) -> jax.Array | None:
        return None if self.caps is None else self.caps[chunk][:, None]


class _Scored(NamedTuple):
    """What the backward pass needs."""

    table: jax.Array
    hidden: jax.Array
    chunks: _Chunks
    logsumexp: jax.Array


def score_labels(
    hidden: Hidden,
    table: jax.Array,
    labels: jax.Array,
    lookback: jax.Array | int,
    chunk_size: int | None = None,
    *,
    temperature: jax.Array | None = None,
    cap: float | None = None,
    padding: int = 0,
) -> TokenScores:
    """Scores each label [R, W] that is not -100 from the hidden state `lookback` places before it.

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
    width, specs = labels.shape[1], TokenSpecs.of(labels.shape)
    sources = jnp.broadcast_to(jnp.arange(width) - lookback, labels.shape).clip(0)
    places = jnp.broadcast_to(jnp.arange(width), labels.shape)
    run = with_table(
        functools.partial(_score_stretch, wanted, chunk_size or devices.current().score_chunk),
        table.astype(hidden.dtype),
        (specs.by_token, specs.by_token, specs.by_token, specs.by_row, specs.by_row),
        specs.terms,
    )
    scores = jax.tree.map(lambda terms: terms.sum(0), run(hidden, places, caps, jnp.asarray(labels), sources))
    # A label outside the vocabulary gives NaN, never the score of some other token.
    is_unknown = (labels != IGNORE_INDEX) & ((labels < 0) | (labels >= wanted.vocab_size))
    log_prob = scores.log_prob + jnp.where(is_unknown, jnp.nan, 0)
    return TokenScores(log_prob, scores.logsumexp, scores.mean_logit, scores.argmax, wanted.vocab_size, scores.entropy)


def _score_stretch(
    wanted: _Wanted,
    chunk_size: int,
    shards: Shards,
    part: jax.Array,
    hidden: Hidden,
    places: jax.Array,
    caps: jax.Array | None,
    labels: jax.Array,
    sources: jax.Array,
) -> _Scores:
    """A device scores the labels that are predicted from its stretch of the rows, wherever in the rows they are."""
    shape, (rows, width) = labels.shape, places.shape
    sources -= places[:, :1]
    is_here = (labels != IGNORE_INDEX) & (sources >= 0) & (sources < width)
    sources += width * jnp.arange(rows)[:, None]
    caps, labels, sources, is_here = jax.tree.map(jnp.ravel, (caps, labels, sources, is_here))
    hidden = hidden.reshape(rows * width, -1)

    # Those labels move to the front, only the chunks that they fill are scored, and the scores move back.
    size = min(len(hidden), chunk_size)
    order = jnp.pad(jnp.argsort(~is_here), (0, -len(is_here) % size)).reshape(-1, size)
    in_use = jnp.arange(order.size).reshape(order.shape) < is_here.sum()
    sources = jnp.where(in_use, sources[order], len(hidden))
    if caps is not None:
        caps = caps.at[sources].get(mode="clip")
    scores = _score(shards, wanted, part, hidden, _Chunks(labels[order], sources, in_use[:, 0].sum().clip(1), caps))
    scores = jax.tree.map(lambda x: jnp.where(is_here, x.ravel()[(is_here.cumsum() - 1).clip(0)], 0), scores)
    return jax.tree.map(lambda x: x.reshape(1, *shape), scores)


# The loops have run-time trip counts, which JAX can't differentiate in reverse.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _score(shards: Shards, wanted: _Wanted, part: jax.Array, hidden: jax.Array, chunks: _Chunks) -> _Scores:
    return _score_forward(shards, wanted, part, hidden, chunks)[0]


def _score_forward(
    shards: Shards, wanted: _Wanted, part: jax.Array, hidden: jax.Array, chunks: _Chunks
) -> tuple[_Scores, _Scored]:
    table, size = shards.gather(part), wanted.vocab_size

    def step(chunk: jax.Array, scores: _Scores) -> _Scores:
        logits = project(rows_at(hidden, chunks.sources[chunk]), table, chunks.cap(chunk))[:, :size]
        peak = logits.max(-1, keepdims=True)
        logsumexp = peak[..., 0] + jnp.log(jnp.exp(logits - peak).sum(-1))
        label = chunks.labels[chunk][..., None].clip(0, size - 1)
        label_logit = jnp.take_along_axis(logits, label, axis=-1)[..., 0]
        # The first place with the peak. As a minimum it is vectorized on a CPU, which argmax is not.
        argmax = jnp.where(logits == peak, jnp.arange(size), size - 1).min(-1)
        new = _Scores(label_logit - logsumexp, logsumexp, logits.mean(-1), argmax, entropy=None)
        if wanted.entropy:
            log_probs = logits - logsumexp[..., None]
            new = new._replace(entropy=-(jnp.exp(log_probs) * log_probs).sum(-1))
        return jax.tree.map(lambda whole, of_chunk: whole.at[chunk].set(of_chunk), scores, new)

    zeros = jnp.zeros(chunks.labels.shape, jnp.float32)
    start = _Scores(zeros, zeros, zeros, zeros.astype(jnp.int32), zeros if wanted.entropy else None)
    with jax.named_scope(SCORING):
        scores = jax.lax.fori_loop(0, chunks.in_use, step, start)
    return scores, _Scored(table, hidden, chunks, scores.logsumexp)


def _score_backward(
    shards: Shards, wanted: _Wanted, saved: _Scored, d_scores: _Scores
) -> tuple[jax.Array, jax.Array, None]:
    table, hidden, chunks, logsumexp = saved
    size = wanted.vocab_size

    def step(chunk: jax.Array, gradients: Gradients) -> Gradients:
        d_table, d_hidden = gradients
        label, normalizer, d_log_prob, d_logsumexp, d_mean = (
            x[chunk].reshape(-1, 1)
            for x in (chunks.labels, logsumexp, d_scores.log_prob, d_scores.logsumexp, d_scores.mean_logit)
        )
        inputs = rows_at(hidden, chunks.sources[chunk])
        logits = project(inputs, table, chunks.cap(chunk))[:, :size]
        d_logits = jnp.exp(logits - normalizer) * (d_logsumexp - d_log_prob) + d_mean / size
        d_logits += jnp.where(label == jnp.arange(size), d_log_prob, 0)
        d_logits = before_cap(d_logits, logits, chunks.cap(chunk)).astype(table.dtype)
        d_logits = jnp.pad(d_logits, [(0, 0), (0, len(table) - size)])
        d_inputs = product("tv,vd->td", d_logits, table).astype(hidden.dtype)
        d_table = jnp.where(chunk == 0, 0, d_table)  # Cheaper than filling it with zeros first.
        d_table += product("tv,td->vd", d_logits, inputs)
        return d_table, d_hidden.at[chunks.sources[chunk]].add(d_inputs, mode="drop")

    start = (jax.lax.empty(table.shape, jnp.float32), jnp.zeros_like(hidden))
    with jax.named_scope(SCORING):
        d_table, d_hidden = jax.lax.fori_loop(0, chunks.in_use, step, start)
    return shards.scatter(d_table, table.dtype), d_hidden, None


_score.defvjp(_score_forward, _score_backward)
