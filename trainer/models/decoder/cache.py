"""The key-value cache of a decoder, and attention from the next tokens of each row to what the cache holds.

Each kind of layer has its own, and a kind that uses another's keys and values has none. A kind without attention has a
`State`, with the same methods as a `Cache`.

Shapes: L layers, R rows of S places, P prompts of W places, N rows that share a prompt, K key heads, G query heads for
each of those, D head size, Q new tokens in a row. A `State` has C channels, T taps, and H heads with keys of size K and
values of size V.
"""

import dataclasses
from collections.abc import Mapping
from typing import Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from trainer.models.decoder.architecture import Architecture, Mixer
from trainer.models.kernels import Heads, Sinks
from trainer.models.kernels.arithmetic import capped, product
from trainer.models.kernels.plain_attention import FLOOR, MASKED
from trainer.system import devices
from trainer.tokens.batch import TokenBatch


class Cache(NamedTuple):
    """The keys and values of the tokens so far. Each row's tokens lie in consecutive places.

    Attributes:
        keys: [L, R, K, S, D]. With the places before the heads, GPUs and TPUs would transpose the whole cache.
        values: The same shape.
        prompts: The keys and values of prompts that the rows continue, [L, P, K, W, D], each from place 0.
        readers: [P, N]: the rows that continue each prompt, padded with R.
        extent: No row has tokens from this place on. It is known when the program is compiled.
    """

    keys: jax.Array
    values: jax.Array
    prompts: "Cache | None" = None
    readers: jax.Array | None = None
    extent: int | None = None

    def written(self, new: "Cache", rows: jax.Array, places: jax.Array) -> Self:
        """Stores new tokens [L, A, K, B, D] at `rows` and `places` [A, B]. Indices out of range are left out."""
        # With an index for every axis but the last, the compiler writes in place and keeps the cache's layout.
        layers, _, heads, _ = jnp.indices(new.keys.shape[:-1], sparse=True)
        index = (layers, rows[:, None], heads, places[:, None])
        keys = self.keys.at[index].set(new.keys, mode="drop")
        values = self.values.at[index].set(new.values, mode="drop")
        return self._replace(keys=keys, values=values)

    def copied(self, source: jax.Array, target: jax.Array, count: jax.Array) -> Self:
        """Gives the row `target` the first `count` tokens of the row `source`."""

        def copy(x: jax.Array) -> jax.Array:
            is_shared = jnp.arange(x.shape[3])[:, None] < count
            return x.at[:, target].set(jnp.where(is_shared, x[:, source], x[:, target]))

        return self._replace(keys=copy(self.keys), values=copy(self.values))

    def started(self, prompts: "Cache", starts: jax.Array, sources: jax.Array) -> Self:
        """Readies the rows that `starts` [R] marks for new completions. Old keys are never read, so they can stay."""
        return self

    def reading(self, prompts: "Cache | None", readers: jax.Array | None, extent: int | None) -> Self:
        """Returns the cache with these `prompts`, `readers` and `extent`."""
        return self._replace(prompts=prompts, readers=readers, extent=extent)


class State(NamedTuple):
    """The cache of layers that convolve or recur. Its size doesn't depend on the number of tokens so far."""

    recent: jax.Array
    """[L, R, C, T - 1]: the last inputs of the convolution, oldest first."""
    memory: jax.Array | None
    """[L, R, H, K, V], in float32."""

    @classmethod
    def empty(cls, sizes: Mixer, depth: int, rows: int, dtype: DTypeLike) -> Self:
        memory = None if sizes.memory is None else jnp.zeros((depth, rows, *sizes.memory), jnp.float32)
        return cls(jnp.zeros((depth, rows, sizes.channels, sizes.taps - 1), dtype), memory)

    def written(self, new: Self, rows: jax.Array, places: jax.Array) -> Self:
        """The layers return the state of every row, so nothing is left of the old one."""
        return new

    def copied(self, source: jax.Array, target: jax.Array, count: jax.Array) -> Self:
        """The state at a prompt's end already follows from all its tokens."""
        return self

    def started(self, prompts: Self, starts: jax.Array, sources: jax.Array) -> Self:
        """Gives each row that `starts` a copy of the row `sources` [R] of the prompts, or zeros if there is none."""

        def start(old: jax.Array, shared: jax.Array) -> jax.Array:
            copies = shared.at[:, sources].get(mode="fill", fill_value=0)
            return jnp.where(starts.reshape(-1, *[1] * (old.ndim - 2)), copies, old)

        return jax.tree.map(start, self, prompts)

    def reading(self, prompts: Self | None, readers: jax.Array | None, extent: int | None) -> Self:
        """A row has all that it needs of its prompt from the start."""
        return self


Caches = dict[str, Cache | State]
"""The cache of each kind of layer."""


def empty_cache(architecture: Architecture, rows: int, places: int, dtype: DTypeLike) -> Caches:
    caches: Caches = {}
    for kind, arch in architecture.by_kind().items():
        if arch.mixer:
            caches[kind] = State.empty(arch.mixer, arch.depth, rows, dtype)
        elif not arch.keys_from:
            shape = (arch.depth, rows, arch.key_heads, places, arch.head_size)
            caches[kind] = Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
    return caches


def precision_of(cache: Mapping[str, Cache | State]) -> jnp.dtype:
    """The narrowest type in a cache is the one to compute in. A running state may be held in a wider one."""
    floats = (dtype for dtype in map(jnp.result_type, jax.tree.leaves(cache)) if jnp.issubdtype(dtype, jnp.floating))
    return min(floats, key=lambda dtype: dtype.itemsize)


Stored = TypeVar("Stored", Cache, State)


@dataclasses.dataclass(frozen=True, eq=False)
class CacheView(Generic[Stored]):
    """What a layer knows of its kind's cache."""

    cache: Stored
    layer: jax.Array | int
    """The layer's index among those of its kind."""
    rows: jax.Array
    """Like `places`, it says where each of the batch's tokens will go."""
    places: jax.Array
    positions: jax.Array
    continues: bool
    """Whether each row of the batch goes on from that row of the cache. Otherwise the cache is not read."""
    later_seen: jax.Array | None = None
    """[R, Q]: how many of the tokens that follow it each one sees, if those of an image see one another."""

    @classmethod
    def of(
        cls, cache: Stored, batch: TokenBatch, slot: jax.Array | int | None, later_seen: jax.Array | None = None
    ) -> Self:
        """The view of the first layer. `slot` is as in `DecoderStack`."""
        segments, positions = jnp.asarray(batch["segment_ids"], jnp.int32), jnp.asarray(batch["positions"], jnp.int32)
        if slot is None:
            rows, places = segments - 1, positions
        else:
            rows, offsets = jnp.indices(segments.shape)
            places = jnp.reshape(slot, (-1, 1)) + offsets
        rows = jnp.where(segments > 0, rows, jnp.iinfo(jnp.int32).max)  # Padding is left out.
        return cls(cache, 0, rows, places, positions, slot is not None, later_seen)

    def of_layer(self, layer: jax.Array | int) -> "CacheView[Stored]":
        return dataclasses.replace(self, layer=layer)

    def written(self, new: Stored) -> Stored:
        """Returns the cache with what all its layers made of the batch."""
        return self.cache.written(new, self.rows, self.places)


def views_of(
    architecture: Architecture, caches: Caches, batch: TokenBatch, slot: jax.Array | int | None
) -> dict[str, CacheView]:
    """The view of each kind's first layer."""
    later_seen = None
    if slot is not None and "feature_ids" in batch:
        indices = jnp.arange(batch["feature_ids"].shape[1])
        next_text = jax.lax.cummin(jnp.where(batch["feature_ids"] > 0, len(indices), indices), axis=1, reverse=True)
        later_seen = jnp.maximum(next_text - indices - 1, 0)
    seen = {kind: later_seen if arch.two_way_images else None for kind, arch in architecture.by_kind().items()}
    return {kind: CacheView.of(cache, batch, slot, seen[kind]) for kind, cache in caches.items()}


class _Softmax(NamedTuple):
    """Queries [R, N, K, G, D], with the running terms of their softmax over the keys seen so far."""

    query: jax.Array
    peak: jax.Array
    total: jax.Array
    weighted_values: jax.Array


def attend_to_cache(
    cached: CacheView[Cache],
    window: jax.Array | int,
    query: Heads,
    new: Cache,
    sinks: Sinks | None = None,
    cap: float | None = None,
    bias: jax.Array | None = None,
) -> Heads:
    """Scaled queries [R, Q, K * G, D] attend to their own tokens, to their row and to the row's prompt.

    `new` holds the tokens' own keys and values [R, K, Q, D], which the cache does not have yet. A `bias` [R, K, S] is
    added to the scores of the row's earlier places.
    """
    cache, layer, place, position = cached.cache, cached.layer, cached.places, cached.positions
    query, new = jax.tree.map(_beside_weights, (query, new))
    grouped = query.reshape(*query.shape[:2], new.keys.shape[1], -1, query.shape[-1])
    peak = capped(product("rnkgd,rknd->rnkg", grouped, new.keys), cap)
    own_value = jnp.broadcast_to(new.values.swapaxes(1, 2)[:, :, :, None], grouped.shape).astype(jnp.float32)
    state = _Softmax(grouped, peak, jnp.ones_like(peak), own_value)
    visible, start = jnp.minimum(position, window - 1), jnp.broadcast_to(place[:, :1], place.shape)
    if query.shape[1] > 1:
        together, index = Cache(new.keys[None], new.values[None]), place - start
        state = _add_keys(state, together, 0, index - visible, index, cap)
        if cached.later_seen is not None:
            state = _add_keys(state, together, 0, index + 1, index + 1 + cached.later_seen, cap)
    state = _add_keys(state, cache, layer, place - visible, start, cap, bias)
    if cache.prompts is not None:
        state = _add_prompts(state, cached, position - visible, cap)
    total = state.total if sinks is None else state.total + jnp.exp(sinks.reshape(peak.shape[2:]) - state.peak)
    return _attended(state._replace(total=total))


def attend_to_prompt(cached: CacheView[Cache], query: Heads) -> Heads:
    """Scaled queries [R, Q, K, D] attend to their row's prompt alone, as an encoder-decoder's cross-attention does."""
    grouped = _beside_weights(query)[:, :, :, None]
    # The first real score wipes out this start. An idle row sees none, and gets zeros.
    peak = jnp.full(grouped.shape[:-1], FLOOR, jnp.float32)
    state = _Softmax(grouped, peak, jnp.ones_like(peak), jnp.zeros(grouped.shape, jnp.float32))
    return _attended(_add_prompts(state, cached, jnp.zeros_like(cached.places), cap=None))


def _add_prompts(state: _Softmax, cached: CacheView[Cache], first: jax.Array, cap: float | None) -> _Softmax:
    """Adds each row's prompt from place `first` [R, Q] on. The queries move there, being smaller than its keys."""
    prompts, readers = cached.cache.prompts, cached.cache.readers
    assert prompts is not None and readers is not None

    def to_prompt(x: jax.Array) -> jax.Array:
        return jax.lax.collapse(x.at[readers].get(mode="fill", fill_value=0), 1, 3)

    def to_rows(x: jax.Array, moved: jax.Array) -> jax.Array:
        return x.at[readers].set(moved.reshape(*readers.shape, *x.shape[1:]), mode="drop")

    shared, first, end = jax.tree.map(to_prompt, (state, first, cached.positions - cached.places))
    return jax.tree.map(to_rows, state, _add_keys(shared, prompts, cached.layer, first, end, cap))


def _attended(state: _Softmax) -> Heads:
    """The output of attention, [R, Q, K * G, D], once all keys are added."""
    output = jax.lax.collapse(state.weighted_values / state.total[..., None], 2, 4)
    return _beside_weights(output.astype(state.query.dtype))


def _beside_weights(x: jax.Array) -> jax.Array:
    """Splits rows along `dp` alone. If `fsdp` split them, as in the cache, each token would gather the weights."""
    if "dp" not in jax.sharding.get_abstract_mesh().axis_names:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec("dp", *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1)))


def _add_keys(
    state: _Softmax,
    cache: Cache,
    layer: jax.Array | int,
    first: jax.Array,
    end: jax.Array,
    cap: float | None,
    bias: jax.Array | None = None,
) -> _Softmax:
    """Adds the places from `first` up to `end` [R, N]. Where a loop is cheap, it reads only the blocks in use."""
    _, rows, heads, length, head_size = cache.keys.shape
    length, target = cache.extent or length, devices.current()
    size = length if target.loops_wait_for_host else min(length, target.row_multiple)

    # With all queries of a key head along one axis, no block is transposed.
    _, count, _, group, _ = state.query.shape
    by_head = jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(1, 2), 2, 4), state)
    first, end = (jnp.repeat(x, group, axis=1)[:, None, :, None] for x in (first, end))

    def add_block(block: jax.Array | int, state: _Softmax) -> _Softmax:
        start = jnp.minimum(block * size, length - size)  # The last block may overlap the one before.
        keys, values = (
            jax.lax.dynamic_slice(x, (layer, 0, 0, start, 0), (1, rows, heads, size, head_size))[0]
            for x in (cache.keys, cache.values)
        )
        places = start + jnp.arange(size)
        scores = capped(product("rkqd,rksd->rkqs", state.query, keys), cap)
        if bias is not None:
            scores += jax.lax.dynamic_slice_in_dim(bias, start, size, axis=2)[:, :, None]
        scores = jnp.where((places >= jnp.maximum(first, block * size)) & (places < end), scores, MASKED)
        peak = jnp.maximum(state.peak, scores.max(-1))
        kept, weights = jnp.exp(state.peak - peak), jnp.exp(scores - peak[..., None])
        added = product("rkqs,rksd->rkqd", weights.astype(values.dtype), values)
        total = kept * state.total + weights.sum(-1)
        return _Softmax(state.query, peak, total, kept[..., None] * state.weighted_values + added)

    if size == length:
        by_head = add_block(0, by_head)
    else:
        by_head = jax.lax.fori_loop(0, -(-end.max() // size), add_block, by_head)
    return jax.tree.map(lambda x: x.reshape(rows, heads, count, group, *x.shape[3:]).swapaxes(1, 2), by_head)
