"""Compares two models' logits at the scored positions, a chunk of them at a time, so that neither is ever whole.

Shapes: R rows, W width, D hidden size, V vocabulary, N chunks of C positions.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec

from trainer.models.kernels.products import product
from trainer.models.kernels.soft_cap import capped
from trainer.models.layers.basic import Hidden
from trainer.models.layers.scoring import SCORING, Gradients, project, rows_at, score_labels
from trainer.models.layers.vocabulary import TokenSpecs, with_table
from trainer.system import devices
from trainer.system.placement import Shards
from trainer.tokens.batch import TokenBatch
from trainer.tokens.scores import TokenScores

__all__ = ["LazyLogits"]

Comparison = Callable[[jax.Array, jax.Array], jax.Array]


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
    size = min(count, devices.current().score_chunk)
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
