"""The table of token vectors: looking tokens up in it, scoring labels with it, and comparing two models' logits.

On a mesh, each device gathers the whole table, and uses it for its own tokens only. But a lookup moves the tokens'
vectors if they are at most half as many as the table's. Logits are computed at the scored positions only and a chunk of
them at a time, so they are never whole.

Shapes: R rows, W width, D hidden size, V vocabulary, N chunks of C positions.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec

from trainer.core.trees import Tree
from trainer.models.kernels.arithmetic import before_cap, capped, product, times_transposed
from trainer.models.layers.basic import Embed, Hidden
from trainer.system import devices, placement
from trainer.system.placement import Shards
from trainer.tokens.batch import TokenBatch
from trainer.tokens.scores import IGNORE_INDEX, TokenScores

TABLE_SPEC = PartitionSpec(("tp", "fsdp"), None)

SCORING = "scoring"
"""The name that the loops over chunks have in a compiled program."""

Gradients = tuple[jax.Array, jax.Array]
"""Those of the table and of the hidden states."""

Comparison = Callable[[jax.Array, jax.Array], jax.Array]
Result = TypeVar("Result")


class TokenSpecs(NamedTuple):
    """How devices share the work on a batch `[R, W]`. The table isn't split here, so `tp` splits the rows' tokens."""

    by_row: PartitionSpec
    by_token: PartitionSpec
    terms: PartitionSpec
    """For results `[stretches, R, W]`, whose sum over the first axis is wanted."""

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> Self:
        rows, sequence = (axes or None for axes in placement.current().token_axes(shape, also=("tp",)))
        return cls(PartitionSpec(rows), PartitionSpec(rows, sequence), PartitionSpec(sequence, rows))


def with_table(
    function: Callable[..., Result], table: jax.Array, in_specs: tuple[PartitionSpec, ...], out_spec: PartitionSpec
) -> Callable[..., Result]:
    """Returns a function of the inputs that calls `function(shards, part of the table, *inputs)` on each device.

    `function` gathers the table and scatters its gradient itself, since it has that gradient in float32.
    """
    axes = placement.open_axes()
    shards = Shards.of(PartitionSpec(placement.dividing(TABLE_SPEC[0], len(table))), table.ndim, axes)

    def local(parts: jax.Array, *inputs: Tree) -> Result:
        return function(shards, shards.own(parts), *inputs)

    run = placement.per_device(local, axes, (shards.spec, *in_specs), out_spec)
    return lambda *inputs: run(shards.spread(table), *inputs)


class TokenEmbed(Embed):
    """Looks up ids [R, W]. A frequent token's gradient is a long sum, so it is summed in float32."""

    @nn.nowrap
    def _look_up(self, ids: jax.Array) -> jax.Array:
        by_token = TokenSpecs.of(ids.shape).by_token if ids.ndim == 2 else PartitionSpec()
        return with_table(_vectors_of, self.weight, (by_token,), by_token)(ids)


def _vectors_of(shards: Shards, part: jax.Array, ids: jax.Array) -> jax.Array:
    axes = shards.split[0]
    if not axes or 2 * ids.size > len(part):
        return _look_up(shards, part, ids)
    # Each device looks up all devices' tokens in its own part. Only one of the terms of each sum is not zero.
    rows = jax.lax.all_gather(ids, axes) - jax.lax.axis_index(axes) * len(part)
    vectors = jax.lax.psum_scatter(_own_rows(part, jnp.where(rows < 0, len(part), rows)), axes)
    is_known = (ids >= 0) & (ids < placement.size_of(axes) * len(part))
    return jnp.where(is_known[..., None], vectors, jnp.nan)


@jax.custom_vjp
def _own_rows(part: jax.Array, rows: jax.Array) -> jax.Array:
    return rows_at(part, rows)


_own_rows.defvjp(
    lambda part, rows: (rows_at(part, rows), (part[:, :0], rows)),
    lambda saved, d_vectors: (_table_gradient(saved, d_vectors).astype(d_vectors.dtype), None),
)


def _table_gradient(saved: tuple[jax.Array, jax.Array], d_vectors: jax.Array) -> jax.Array:
    no_columns, ids = saved
    return jnp.zeros((len(no_columns), d_vectors.shape[-1]), jnp.float32).at[ids].add(d_vectors.astype(jnp.float32))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _look_up(shards: Shards, part: jax.Array, ids: jax.Array) -> jax.Array:
    return _look_up_forward(shards, part, ids)[0]


def _look_up_forward(shards: Shards, part: jax.Array, ids: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    table = shards.gather(part)
    return jnp.take(table, ids, axis=0), (table[:, :0], ids)  # Only its length is kept, so it is freed at once.


def _look_up_backward(
    shards: Shards, saved: tuple[jax.Array, jax.Array], d_vectors: jax.Array
) -> tuple[jax.Array, None]:
    return shards.scatter(_table_gradient(saved, d_vectors), d_vectors.dtype), None


_look_up.defvjp(_look_up_forward, _look_up_backward)


# Scoring labels.


def chunk_for(vocab_size: int) -> int:
    """How many positions to score at once. Each chunk reads the whole table, so it shrinks only if memory is short."""
    target, spare = devices.current(), placement.current().spare_bytes
    chunk_bytes = 8 * vocab_size * target.score_chunk if target.has_own_memory else 0
    if spare is not None and chunk_bytes > max(0, spare / 2):
        return target.score_chunk // 4
    is_small_card = chunk_bytes > target.memory_bytes / 32  # For this vocabulary.
    return target.score_chunk // 2 if is_small_card else target.score_chunk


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
    entropy: jax.Array | None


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
        functools.partial(_score_stretch, wanted, chunk_size or chunk_for(len(table))),
        table.astype(hidden.dtype),
        (specs.by_token, specs.by_token, specs.by_token, specs.by_row, specs.by_row),
        specs.terms,
    )
    scores = jax.tree.map(lambda terms: terms.sum(0), run(hidden, places, caps, jnp.asarray(labels), sources))
    # A label outside the vocabulary gives NaN, never the score of some other token.
    is_unknown = (labels != IGNORE_INDEX) & ((labels < 0) | (labels >= wanted.vocab_size))
    log_prob = scores.log_prob + jnp.where(is_unknown, jnp.nan, 0)
    entropies = jax.lax.stop_gradient(scores.entropy), scores.entropy
    return TokenScores(log_prob, scores.logsumexp, scores.mean_logit, scores.argmax, wanted.vocab_size, *entropies)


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
    return scores, _Scored(table, hidden, chunks, scores.logsumexp, scores.entropy)


def _score_backward(
    shards: Shards, wanted: _Wanted, saved: _Scored, d_scores: _Scores
) -> tuple[jax.Array, jax.Array, None]:
    table, hidden, chunks, logsumexp, entropy = saved
    size = wanted.vocab_size

    def step(chunk: jax.Array, gradients: Gradients) -> Gradients:
        d_table, d_hidden = gradients
        label, normalizer, d_log_prob, d_logsumexp, d_mean = (
            x[chunk].reshape(-1, 1)
            for x in (chunks.labels, logsumexp, d_scores.log_prob, d_scores.logsumexp, d_scores.mean_logit)
        )
        inputs = rows_at(hidden, chunks.sources[chunk])
        logits = project(inputs, table, chunks.cap(chunk))[:, :size]
        factor = d_logsumexp - d_log_prob
        if entropy is not None and d_scores.entropy is not None:
            factor -= d_scores.entropy[chunk][:, None] * (logits - normalizer + entropy[chunk][:, None])
        d_logits = jnp.exp(logits - normalizer) * factor + d_mean / size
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


# Comparing two models' logits.


class LazyLogits(struct.PyTreeNode):
    """The two factors of a decoder's logits. They cost a step nothing unless a loss reads them.

    Attributes:
        hidden: The last hidden states, `[R, W, D]`.
        table: A vector for each token of the vocabulary, `[V, D]`.
        cap: The model's soft cap c, if it has one. A product z then gives the logit `c * tanh(z / c)`.
        padding: How many rows at the table's end only round up its size, and so have no logits.
    """

    hidden: jax.Array
    table: jax.Array
    cap: float | None = struct.field(pytree_node=False, default=None)
    padding: int = struct.field(pytree_node=False, default=0)

    @property
    def vocab_size(self) -> int:
        """The number of logits at each position."""
        return len(self.table) - self.padding

    def compute(self) -> jax.Array:
        """Returns the float32 logits at every position, `[R, W, V]`."""
        return project(self.hidden, self.table, self.cap)[..., : self.vocab_size]

    def score(self, batch: TokenBatch) -> TokenScores:
        """Scores the labels of a packed batch in the causal layout."""
        return score_labels(
            self.hidden,
            self.table,
            batch["labels"],
            batch["lookback"],
            temperature=batch.get("temperature"),
            cap=self.cap,
            padding=self.padding,
        )

    def compare(self, other: Self, function: Comparison, counted: jax.Array, lookback: jax.Array) -> jax.Array:
        """Computes a number for each counted token from the logits with which both models predict it.

        Args:
            other: Another model's logits for the same batch. They get no gradient.
            function: Takes these logits and the other's, each `[C, V]` in float32, and returns `[C]`. V is the
                smaller `vocab_size` of the two.
            counted: Booleans `[R, W]`.
            lookback: `[R, W]`, how many places before each token it is predicted.

        Returns:
            `[R, W]`, with 0 where a token is not counted.
        """
        places = jnp.broadcast_to(jnp.arange(counted.shape[1]), counted.shape)
        sources = jnp.where(counted, (places - lookback).clip(0), -1)
        cap, other_cap, shared = self.cap, other.cap, min(self.vocab_size, other.vocab_size)

        def of_products(ours: jax.Array, theirs: jax.Array) -> jax.Array:
            return function(capped(ours[:, :shared], cap), capped(theirs[:, :shared], other_cap))

        specs = TokenSpecs.of(counted.shape)
        run = with_table(
            functools.partial(_compare_stretch, of_products),
            self.table.astype(self.hidden.dtype),
            (PartitionSpec(), specs.by_token, specs.by_token, specs.by_token, specs.by_row),
            specs.terms,
        )
        other = jax.lax.stop_gradient(other)
        return run(other.table, self.hidden, other.hidden, places, sources).sum(0)


class _Other(NamedTuple):
    """The other model's factors, the places `[N, C]` to compare at, and how many of the N chunks are in use."""

    hidden: jax.Array
    table: jax.Array
    places: jax.Array
    in_use: jax.Array

    def logits(self, chunk: jax.Array) -> jax.Array:
        return project(rows_at(self.hidden, self.places[chunk]), self.table)


def _compare_stretch(
    function: Comparison,
    shards: Shards,
    part: jax.Array,
    other_table: jax.Array,
    hidden: Hidden,
    other_hidden: Hidden,
    places: jax.Array,
    sources: jax.Array,
) -> jax.Array:
    """A device compares at its stretch of the rows, wherever in the rows the predicted tokens are."""
    rows, width = places.shape
    count = rows * width
    sources -= places[:, :1]
    # At the index `count`, which is past the end, zeros are read and what is written is dropped.
    sources = jnp.where((sources >= 0) & (sources < width), sources + width * jnp.arange(rows)[:, None], count)
    needed = jnp.zeros(count, bool).at[sources].set(True, mode="drop")
    size = min(count, chunk_for(len(other_table)))
    chunks = jnp.flatnonzero(needed, size=count + -count % size, fill_value=count).reshape(-1, size)
    hidden = hidden.reshape(count, -1)
    other = _Other(other_hidden.reshape(count, -1), other_table, chunks, (needed.sum() + size - 1) // size)
    return rows_at(_compare(shards, function, part, hidden, other), sources)[None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _compare(shards: Shards, function: Comparison, part: jax.Array, hidden: jax.Array, other: _Other) -> jax.Array:
    return _compare_forward(shards, function, part, hidden, other)[0]


def _compare_forward(
    shards: Shards, function: Comparison, part: jax.Array, hidden: jax.Array, other: _Other
) -> tuple[jax.Array, tuple[jax.Array, jax.Array, _Other]]:
    table = shards.gather(part)

    def step(chunk: jax.Array, values: jax.Array) -> jax.Array:
        compared = function(project(rows_at(hidden, other.places[chunk]), table), other.logits(chunk))
        return values.at[other.places[chunk]].set(compared, mode="drop")

    with jax.named_scope(SCORING):
        values = jax.lax.fori_loop(0, other.in_use, step, jnp.zeros(len(hidden), jnp.float32))
    return values, (table, hidden, other)


def _compare_backward(
    shards: Shards, function: Comparison, saved: tuple[jax.Array, jax.Array, _Other], d_values: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    table, hidden, other = saved

    def step(chunk: jax.Array, gradients: Gradients) -> Gradients:
        d_table, d_hidden = gradients
        inputs, other_logits = rows_at(hidden, other.places[chunk]), other.logits(chunk)
        _, pull_back = jax.vjp(lambda logits: function(logits, other_logits), project(inputs, table))
        d_logits = pull_back(rows_at(d_values, other.places[chunk]))[0].astype(table.dtype)
        d_inputs = product("tv,vd->td", d_logits, table).astype(hidden.dtype)
        d_hidden = d_hidden.at[other.places[chunk]].set(d_inputs, mode="drop")
        return d_table + product("tv,td->vd", d_logits, inputs), d_hidden

    start = (jnp.zeros(table.shape, jnp.float32), jnp.zeros_like(hidden))
    with jax.named_scope(SCORING):
        d_table, d_hidden = jax.lax.fori_loop(0, other.in_use, step, start)
    return shards.scatter(d_table, table.dtype), d_hidden, None


_compare.defvjp(_compare_forward, _compare_backward)
