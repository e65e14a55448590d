"""Compares two models' logits at the scored positions, a chunk of them at a time, so that neither is ever whole.

Shapes: R rows, W width, D hidden size, V vocabulary, N chunks of C positions.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec

from trainer.models.kernels.soft_cap import capped
from trainer.models.layers.scoring import SCORING, project, score_labels
from trainer.models.layers.vocabulary import with_table
from trainer.system import devices, placement
from trainer.system.placement import Shards
from trainer.tokens.batch import TokenBatch
from trainer.tokens.scores import TokenScores

__all__ = ["LazyLogits"]

Comparison = Callable[[jax.Array, jax.Array], jax.Array]

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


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
        row_axes, sequence_axes = placement.current().token_axes(counted.shape, also=("tp",))
        by_row, by_token = PartitionSpec(row_axes or None), PartitionSpec(row_axes or None, sequence_axes or None)
        places = jnp.broadcast_to(jnp.arange(counted.shape[1]), counted.shape)
        sources = jnp.where(counted, (places - lookback).clip(0), -1)

        cap, other_cap, shared = self.cap, other.cap, min(self.vocab_size, other.vocab_size)

        def of_products(own: jax.Array, others: jax.Array) -> jax.Array:
            return function(capped(own[:, :shared], cap), capped(others[:, :shared], other_cap))

        def compare_own(shards: Shards, part: Any, other_table: Any, by_place: Any, sources: Any) -> jax.Array:
            """A device compares at its own stretch of a row, wherever in the row the predicted tokens are."""
            *hiddens, places = by_place
            (rows, width), count = places.shape, places.size
            sources -= places[:, :1]
            # At the index `count`, which is past the end, zeros are read and what is written is dropped.
            sources = jnp.where((sources >= 0) & (sources < width), sources + width * jnp.arange(rows)[:, None], count)
            needed = jnp.zeros(count, bool).at[sources].set(True, mode="drop")
            size = min(count, devices.current().score_chunk)
            chunks = jnp.flatnonzero(needed, size=count + -count % size, fill_value=count).reshape(-1, size)
            hidden, other_hidden = (each.reshape(count, -1) for each in hiddens)
            fixed = _Fixed(other_hidden, other_table, chunks, (needed.sum() + size - 1) // size)
            values = _compare(shards, of_products, part, hidden, fixed)
            return values.at[sources].get(mode="fill", fill_value=0)[None]

        specs = (PartitionSpec(), by_token, by_row), PartitionSpec(sequence_axes or None, row_axes or None)
        run, other = with_table(compare_own, self.table.astype(self.hidden.dtype), *specs), jax.lax.stop_gradient(other)
        return run(other.table, (self.hidden, other.hidden, places), sources).sum(0)


class _Fixed(NamedTuple):
    """The other model's factors, the places `[N, C]` to compare at, and how many of the N chunks are in use."""

    hidden: jax.Array
    table: jax.Array
    places: jax.Array
    in_use: jax.Array

    def rows(self, values: jax.Array, chunk: jax.Array) -> jax.Array:
        return values.at[self.places[chunk]].get(mode="fill", fill_value=0)

    def logits(self, chunk: jax.Array) -> jax.Array:
        return project(self.rows(self.hidden, chunk), self.table)


# The loops have run-time trip counts, which JAX can't differentiate in reverse.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _compare(shards: Shards, function: Comparison, part: jax.Array, hidden: jax.Array, fixed: _Fixed) -> jax.Array:
    return _forward(shards, function, part, hidden, fixed)[0]


def _forward(shards: Shards, function: Comparison, part: jax.Array, hidden: jax.Array, fixed: _Fixed) -> Any:
    table = shards.gather(part)

    def step(chunk: jax.Array, values: jax.Array) -> jax.Array:
        compared = function(project(fixed.rows(hidden, chunk), table), fixed.logits(chunk))
        return values.at[fixed.places[chunk]].set(compared, mode="drop")

    with jax.named_scope(SCORING):
        values = jax.lax.fori_loop(0, fixed.in_use, step, jnp.zeros(len(hidden), jnp.float32))
    return values, (table, hidden, fixed)


def _backward(shards: Shards, function: Comparison, saved: Any, d_values: jax.Array) -> Any:
    table, hidden, fixed = saved

    def step(chunk: jax.Array, carry: Any) -> Any:
        d_table, d_hidden = carry
        inputs, other_logits = fixed.rows(hidden, chunk), fixed.logits(chunk)
        _, pull_back = jax.vjp(lambda logits: function(logits, other_logits), project(inputs, table))
        d_logits = pull_back(fixed.rows(d_values, chunk))[0].astype(table.dtype)
        d_inputs = _product("tv,vd->td", d_logits, table).astype(hidden.dtype)
        d_hidden = d_hidden.at[fixed.places[chunk]].set(d_inputs, mode="drop")
        return d_table + _product("tv,td->vd", d_logits, inputs), d_hidden

    start = (jnp.zeros(table.shape, jnp.float32), jnp.zeros_like(hidden))
    with jax.named_scope(SCORING):
        d_table, d_hidden = jax.lax.fori_loop(0, fixed.in_use, step, start)
    return shards.scatter(d_table, table.dtype), d_hidden, None


_compare.defvjp(_forward, _backward)
