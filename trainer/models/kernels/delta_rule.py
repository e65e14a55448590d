"""The gated delta rule (arXiv:2412.06464) over packed rows, in plain JAX and with loops of fixed length.

Each head has a memory, a float32 matrix from keys to values. `step` is the definition: a token lets its parent's memory
decay, corrects what that holds for its key, and reads it with its query. `over_rows` computes the same a chunk of
tokens at a time. Within a chunk, tokens affect only their descendants. Between chunks it carries the memories
of the few tokens that still have children to come, so a prefix is computed once for all that follow it.

Shapes: R rows of W tokens, in N chunks of C; H heads with keys of size K and values of size V; S memories
are carried, and P are returned.
"""

import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from trainer.models.kernels.arithmetic import product
from trainer.system import placement
from trainer.system.placement import Axes
from trainer.tokens import ancestry
from trainer.tokens.mask import Tokens, in_blocks

CHUNK = 64
_CHUNKS_AT_ONCE = 64  # The backward pass holds the terms of this many chunks, however long the row is.


class Inputs(NamedTuple):
    """What each token brings, for each head. The first three have the dtype to multiply in, and the rest is float32."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    log_decay: jax.Array
    rate: jax.Array
    """From 0 to 1: how much of the error at its key the token corrects."""


class Links(NamedTuple):
    """How the tokens of each chunk descend from each other and from the carried memories."""

    within: jax.Array
    """[N, R, C, C]: each token and its ancestors."""
    continues: jax.Array
    """[N, R, C, S]: the memory that the token's sequence enters the chunk with, if any."""
    hands_on: jax.Array
    """[N, R, S, C]: for each memory that is carried to the next chunk, its token, if that is in this chunk."""
    keeps: jax.Array
    """[N, R, S, S]: or else which of the carried memories it is."""

    @classmethod
    def of(cls, tokens: Tokens, carried: int, chunk: int = CHUNK) -> Self:
        """Takes whole rows, in which at most `carried` tokens are open at any place."""
        rows, width = tokens.end.shape
        chunk = min(chunk, width)
        starts = jnp.arange(0, width + chunk, chunk).clip(max=width)
        open_places = ancestry.open_at(tokens, starts, carried).swapaxes(0, 1)
        before, after = open_places[:-1], open_places[1:]
        chunks = tokens.in_blocks(chunk)
        carriers = Tokens(*(ancestry.at_places(x, jnp.arange(rows)[:, None], before) for x in tokens))
        of_carriers = ancestry.descends(chunks, carriers)
        return cls(
            within=ancestry.descends(chunks, chunks),
            continues=of_carriers & (of_carriers.cumsum(-1) == 1),  # The latest of its ancestors.
            hands_on=after[..., None] == starts[:-1, None, None, None] + jnp.arange(chunk),
            keeps=(after[..., None] == before[..., None, :]) & (after[..., None] != ancestry.NOBODY),
        )


class _Terms(NamedTuple):
    """A token's memory is a weighted sum of the carried memories and of what its chunk wrote at each key."""

    of_carried: jax.Array
    """[..., tokens, S]"""
    of_written: jax.Array
    """[..., tokens, C]"""
    carried: jax.Array
    """[..., S, K, V]"""
    key: jax.Array
    """[..., C, K]"""
    written: jax.Array
    """[..., C, V]"""

    def of_tokens(self, row: jax.Array, chunk: jax.Array, offset: jax.Array) -> "_Terms":
        """Picks P tokens from terms [N, R, H, ...], which gives terms [P, H, ...] of one token each."""
        return _Terms(
            of_carried=self.of_carried[chunk, row, :, offset][:, :, None],
            of_written=self.of_written[chunk, row, :, offset][:, :, None],
            carried=self.carried[chunk, row],
            key=self.key[chunk, row],
            written=self.written[chunk, row],
        )

    def memories(self) -> jax.Array:
        keys = (self.of_written[..., None] * self.key[..., None, :, :]).astype(self.key.dtype)
        kept = (self.of_carried[..., None, None] * self.carried[..., None, :, :, :]).sum(-3)
        return kept + product("...ijk,...jv->...ikv", keys, self.written)


class _Chunk(NamedTuple):
    """What the loop over chunks reads of one. The last two are the terms of the memories that it hands on."""

    key: jax.Array
    value: jax.Array
    solution: jax.Array
    of_carried: jax.Array
    next_of_carried: jax.Array
    next_of_written: jax.Array


def step(inputs: Inputs, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Takes one token [R, H, ...] and its parent's memory [R, H, K, V]. Returns its output [R, H, V] and memory."""
    query, key = inputs.query[..., None], inputs.key[..., None]
    memory *= jnp.exp(inputs.log_decay)[..., None, None]
    written = inputs.rate[..., None] * (inputs.value - (key * memory).sum(-2))
    memory += key * written[..., None, :]
    return (query * memory).sum(-2).astype(inputs.value.dtype), memory


def on_devices(inputs: Inputs, links: Links, sequence_axes: Axes) -> jax.Array:
    """Runs `over_rows` for a device's stretch of the rows. Devices trade their stretches for a share of the heads."""

    def run(inputs: Inputs, links: Links) -> jax.Array:
        if not sequence_axes:
            return over_rows(inputs, links)[0]
        heads = inputs.rate.shape[2]
        spare = -heads % placement.size_of(sequence_axes)

        def traded(x: jax.Array) -> jax.Array:
            padded = jnp.pad(x, [(0, spare if axis == 2 else 0) for axis in range(x.ndim)])
            return jax.lax.all_to_all(padded, sequence_axes, 2, 1, tiled=True)

        output, _ = over_rows(jax.tree.map(traded, inputs), links)
        return jax.lax.all_to_all(output, sequence_axes, 1, 2, tiled=True)[:, :, :heads]

    by_head = PartitionSpec(None, None, placement.dividing(("tp",), inputs.rate.shape[2]) or None)
    return placement.per_device(run, placement.open_axes(), (by_head, PartitionSpec()), by_head)(inputs, links)


def over_rows(
    inputs: Inputs,
    links: Links,
    ends: tuple[jax.Array, jax.Array] | None = None,
    chunks_at_once: int = _CHUNKS_AT_ONCE,
) -> tuple[jax.Array, jax.Array | None]:
    """Takes whole rows [R, W, H, ...], and returns their outputs [R, W, H, V].

    Given the rows and places of P tokens as `ends`, it also returns those tokens' memories [P, H, K, V].
    """
    rows, width, heads, key_size = inputs.key.shape
    chunk, carried = links.continues.shape[2:]
    rounds = math.ceil(width / (chunk * chunks_at_once)) if ends is None else 1
    chunks = Inputs(*(in_blocks(x, chunk).swapaxes(2, 3) for x in inputs)), links
    empty = jnp.zeros((rows, heads, carried, key_size, inputs.value.shape[-1]), jnp.float32)
    memories = None
    if rounds > 1:
        run = jax.checkpoint(lambda carried, chunks: _run(carried, *chunks)[:2], prevent_cse=False)
        _, output = jax.lax.scan(run, empty, jax.tree.map(functools.partial(_in_rounds, rounds), chunks))
        output = output.reshape(-1, *output.shape[2:])
    else:
        _, output, terms = _run(empty, *chunks)
        if ends is not None:
            row, place = ends
            memories = terms.of_tokens(row, *jnp.divmod(place, chunk)).memories()[:, :, 0]
    return output.transpose(1, 0, 3, 2, 4).reshape(rows, -1, *inputs.value.shape[2:])[:, :width], memories


def _in_rounds(rounds: int, x: jax.Array) -> jax.Array:
    padded = jnp.pad(x, [(0, -len(x) % rounds)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(rounds, -1, *x.shape[1:])


def _run(carried: jax.Array, inputs: Inputs, links: Links) -> tuple[jax.Array, jax.Array, _Terms]:
    """Takes chunks [N, R, H, C, ...]. Returns the memories to carry on, the outputs, and every token's terms."""
    query, key, value, log_decay, rate = inputs
    within, continues, hands_on, keeps = (x[:, :, None] for x in links)
    so_far = jnp.where(within, log_decay[..., None, :], 0).sum(-1)
    of_written = jnp.exp(jnp.where(within, so_far[..., None] - so_far[..., None, :], -jnp.inf))
    of_carried = jnp.exp(so_far)[..., None] * continues

    # What a token writes depends linearly on what its ancestors wrote, so a triangular system gives all of it.
    overlaps = rate[..., None] * of_written * product("...ik,...jk->...ij", key, key)
    solution = (_inverse(overlaps) * rate[..., None, :]).astype(value.dtype)

    def one_chunk(carried: jax.Array, chunk: _Chunk) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        errors = (chunk.value - _read(chunk.key, chunk.of_carried, carried)).astype(value.dtype)
        written = product("...ij,...jv->...iv", chunk.solution, errors).astype(value.dtype)
        handed_on = _Terms(chunk.next_of_carried, chunk.next_of_written, carried, chunk.key, written)
        return handed_on.memories(), (carried, written)

    next_of_carried, next_of_written = (
        (hands_on[..., None] * x[..., None, :, :]).sum(-2) for x in (of_carried, of_written)
    )
    chunks = _Chunk(key, value, solution, of_carried, next_of_carried + keeps, next_of_written)
    last, by_chunk = jax.lax.scan(one_chunk, carried, chunks)
    carried, written = by_chunk

    scores = (of_written * product("...ik,...jk->...ij", query, key)).astype(value.dtype)
    output = _read(query, of_carried, carried) + product("...ij,...jv->...iv", scores, written)
    return last, output.astype(value.dtype), _Terms(of_carried, of_written, carried, key, written)


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """Inverts the matrices that have ones on the diagonal, and below it the entries of `lower`.

    It joins the inverses of diagonal blocks in pairs. `solve_triangular` would call LAPACK, which can hang on a mesh.
    """
    row, column = np.indices(lower.shape[-2:])
    inverse = np.eye(len(row), dtype=lower.dtype) - jnp.where((row > column) & (row ^ column == 1), lower, 0)
    size = 2
    while size < len(row):
        between = jnp.where((row > column) & ((row ^ column) // size == 1), lower, 0)
        inverse -= _sandwich(inverse, between)
        size *= 2
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*primals)
    return inverse, -_sandwich(inverse, jnp.tril(tangents[0], -1))


def _sandwich(outer: jax.Array, inner: jax.Array) -> jax.Array:
    return jnp.matmul(jnp.matmul(outer, inner, precision="highest"), outer, precision="highest")


def _read(keys: jax.Array, of_carried: jax.Array, carried: jax.Array) -> jax.Array:
    """Returns what is left of the carried memories at each token's key, [..., C, V]."""
    weighted = (of_carried[..., None] * keys[..., None, :]).astype(keys.dtype)
    return product("...isk,...skv->...iv", weighted, carried.astype(keys.dtype))
