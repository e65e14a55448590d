"""The causal attention mask of a packed row.

A row is a forest that is laid out depth first, so a token's descendants lie right after it. The place where they end is
all that the mask needs: a key is seen by the queries from its own place up to there.

Shapes: R rows, Q queries and K keys in a row, in N and M blocks.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from trainer.tokens.batch import PROMPT, TokenBatch

NO_WINDOW = 2**30
_BLOCK_SIZE = 64  # Small enough to skip most of what is masked, and to stay in a CPU's cache or a GPU's registers.


class Tokens(NamedTuple):
    """What the mask knows of each token."""

    place: jax.Array
    end: jax.Array
    """The place after its last descendant, or 0 for padding."""
    position: jax.Array

    @classmethod
    def of(cls, batch: TokenBatch) -> Self:
        """A prompt's subtree is its example and whatever it has in `reach`. A completion's is the rest of itself."""
        segments, branches = jnp.asarray(batch["segment_ids"]), jnp.asarray(batch["branch_ids"])
        places = jnp.broadcast_to(jnp.arange(segments.shape[1], dtype=jnp.int32), segments.shape)
        is_real = segments != 0
        example_ends = _run_ends(segments, is_real, places)
        branch_ends = jnp.minimum(example_ends, _run_ends(branches, is_real, places))
        ends = jnp.where(branches == PROMPT, example_ends, branch_ends) + batch.get("reach", 0)
        return cls(places, jnp.where(is_real, ends, 0), jnp.asarray(batch["positions"], jnp.int32))

    @property
    def is_real(self) -> jax.Array:
        return self.end != 0

    def joined(self, is_joined: jax.Array) -> "Tokens":
        """Gives each run of marked tokens the place of its first, so that they all see one another."""
        goes_on = is_joined & (self.end > self.place + 1)
        follows_own_run = is_joined & jnp.pad(goes_on[:, :-1], [(0, 0), (1, 0)])
        return self._replace(place=jax.lax.cummax(jnp.where(follows_own_run, 0, self.place), axis=1))

    def padded(self, multiple: int) -> "Tokens":
        return Tokens(*(pad_rows(x, multiple) for x in self))

    def in_blocks(self, size: int) -> "Tokens":
        return Tokens(*(in_blocks(x, size) for x in self))


def _run_ends(values: jax.Array, is_real: jax.Array, places: jax.Array) -> jax.Array:
    """Returns the place of the next real token that has another value, or the row's width."""
    width = places.shape[1]
    latest = jax.lax.cummax(jnp.where(is_real, places, 0), axis=1)
    held = jnp.take_along_axis(values, latest, axis=1)  # Padding holds the value before it, so it breaks no run.
    changes = jnp.where(held[:, 1:] != held[:, :-1], places[:, 1:], width)
    return jax.lax.cummin(jnp.pad(changes, [(0, 0), (0, 1)], constant_values=width), axis=1, reverse=True)


class CausalMask(struct.PyTreeNode):
    """A token sees itself and its ancestors."""

    queries: Tokens
    """[R, Q]: the tokens of the rows, or this device's stretch of them."""
    keys: Tokens
    """[R, K]: all tokens of the rows."""
    nearest: jax.Array
    """[R, N, M]: the shortest distance at which a query block sees a key block."""
    block_size: int = struct.field(pytree_node=False)
    looks_ahead: bool = struct.field(pytree_node=False, default=False)
    """Whether tokens may have been `joined`, so that the mask is not empty above its diagonal."""

    @classmethod
    def create(cls, batch: TokenBatch, block_size: int | None = None) -> Self:
        tokens = Tokens.of(batch)
        return cls.between(tokens, tokens, block_size)

    @classmethod
    def between(cls, queries: Tokens, keys: Tokens, block_size: int | None = None) -> Self:
        size = block_size or _BLOCK_SIZE
        key_blocks = keys.in_blocks(size)
        nearest = jax.lax.map(lambda block: distance(block, key_blocks).min((2, 3)), queries.in_blocks(size))
        return cls(queries, keys, nearest.transpose(2, 0, 1), size)

    def dense(self, window: jax.Array | int, multiple: int = 1) -> jax.Array:
        """Returns the mask as booleans [R, Q, K], padded to a multiple. Padding sees itself, so softmax is defined."""
        queries, keys = self.queries.padded(multiple), self.keys.padded(multiple)
        is_own = queries.place[:, :, None] == jnp.arange(keys.place.shape[1])
        return (distance(queries, keys) < window) | (is_own & ~queries.is_real[:, :, None])


def distance(queries: Tokens, keys: Tokens, *, keys_first: bool = False) -> jax.Array:
    """Returns how many positions back each key is, or `NO_WINDOW` if it is masked: [..., Q, K] or [..., K, Q]."""
    xp = queries.place.__array_namespace__()  # NumPy or JAX.
    q = Tokens(*(xp.expand_dims(x, -2 if keys_first else -1) for x in queries))
    k = Tokens(*(xp.expand_dims(x, -1 if keys_first else -2) for x in keys))
    visible = (k.place <= q.place) & (q.place < k.end) & q.is_real
    return xp.where(visible, q.position - k.position, NO_WINDOW)


def visits(needed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the indices along the last axis with the needed ones first, and the number of needed ones."""
    return jnp.argsort(~needed, axis=-1).astype(jnp.int32), needed.sum(-1, dtype=jnp.int32)


def pad_rows(x: jax.Array, multiple: int) -> jax.Array:
    """Pads [R, W, ...] with zeros until W is a multiple."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2))


def in_blocks(x: jax.Array, size: int) -> jax.Array:
    """[R, W, ...] becomes [blocks, R, size, ...], padded with zeros."""
    return pad_rows(x, size).reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)
