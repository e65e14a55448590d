"""The compiled programs of the sampler: `prefill` computes prompts, `decode` samples, and `extend` reads replies.

`encode` runs a model's image encoder.

The weights are an argument and stay where they are. On a mesh, the compiler moves a step's few activations to them.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer.core.quantized import is_lazy
from trainer.core.trees import Tree
from trainer.sampling.prompt import TokenPrompt
from trainer.sampling.settings import SamplingSettings, draw, log_probs
from trainer.system import devices

NOT_FINITE = -1
"""What `Slots.tokens` holds where the logits were NaN or infinite."""

_LEAST_REPLY_WIDTH = 8


class CausalModel(Protocol):
    """What the sampler needs of a model: a hashable linen module with the method `cached_logits`, such as `Decoder`.

    A prompt's tokens but the last go through `prefill`, and `decode` starts from the last. An encoder-decoder adds the
    token that starts its decoder, so that `prefill` is its encoder and `decode` its decoder.
    """

    def __hash__(self) -> int: ...

    def check_prompts(self, prompts: Sequence[TokenPrompt], max_new_tokens: int) -> None:
        """Raises if the model can't continue one of the prompts by so many tokens."""

    def with_answer_start(self, prompt: TokenPrompt) -> TokenPrompt:
        """The prompt, ending in the token that `decode` starts from."""

    def length_switches(self) -> Sequence[int]:
        """The lengths at which a whole sequence is computed in another way."""

    def empty_cache(self, rows: int, places: int, dtype: str) -> Tree:
        """A dictionary with a cache for each kind of layer. Its arrays are `[layers, rows, heads, ...]`."""

    def apply(self, variables: Tree, *args: Any, method: str) -> Any: ...


class Slots(NamedTuple):
    """The completions in progress, one in each of R slots.

    The host fills the slots as NumPy arrays, and `decode` advances them on the devices.

    Attributes:
        tokens: `[R, 1 + max_new_tokens]`. The prompt's last token, then the new ones.
        log_probs: The same shape, with the log-probability of each token that was sampled.
        count: `[R]`. The number of new tokens. The cache has all but the latest.
        limit: `[R]`. The count at which the turn is cut.
        running: `[R]`. Whether the completion goes on.
        prompt_row: `[R]`. The row of the prompt cache that holds the rest of the prompt.
        prompt_length: `[R]`. The number of tokens in that row.
        shift: `[R]`. The rotary offset of the next text, which images make negative.
        identity: `[R, 2]`. The prompt's number and the completion's index in its group, which decide its draws.
    """

    tokens: Any
    log_probs: Any
    count: Any
    limit: Any
    running: Any
    prompt_row: Any
    prompt_length: Any
    shift: Any
    identity: Any

    @classmethod
    def empty(cls, count: int, max_new_tokens: int) -> Self:
        return cls(
            tokens=np.zeros((count, 1 + max_new_tokens), np.int32),
            log_probs=np.zeros((count, 1 + max_new_tokens), np.float32),
            count=np.zeros(count, np.int32),
            limit=np.zeros(count, np.int32),
            running=np.zeros(count, bool),
            prompt_row=np.zeros(count, np.int32),
            prompt_length=np.zeros(count, np.int32),
            shift=np.zeros(count, np.int32),
            identity=np.zeros((count, 2), np.uint32),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Program:
    """All that a compilation depends on, beside the shapes of the weights. Equal programs are compiled once."""

    model: CausalModel
    settings: SamplingSettings
    end_ids: tuple[int, ...]
    dtype: str
    mesh: Mesh | None
    slots: int
    group_size: int
    prompt_rows: int
    prompt_width: int
    compiler_options: devices.Options = ()

    def jitted(self, method: Callable[..., Tree]) -> Any:
        """One of the methods below as a compiled function, whose first argument is the program."""
        return _jitted(method, self.compiler_options)

    def run(self, method: Callable[..., Tree], *arguments: Any) -> Tree:
        return self.jitted(method)(self, *arguments)

    @property
    def reply_width(self) -> int:
        """How many tokens `extend` takes for each slot."""
        width = max(_LEAST_REPLY_WIDTH, devices.current().reply_tokens * row_shards(self.mesh) // self.slots)
        return min(width, self.settings.max_new_tokens)

    def extent(self, places: int) -> int:
        """The part of the cache that a program reads, so that it sees this many places.

        Where attention can't loop over the blocks in use, there is a program for each power of two.
        """
        target, most = devices.current(), self.settings.max_new_tokens
        return min(most, power_of_two(max(places, target.row_multiple))) if target.loops_wait_for_host else most

    def narrowed(self, params: Tree) -> Tree:
        """The weights in the type of the computation, as the step has them. Otherwise each token would convert them."""

        def narrow(leaf: Any) -> Any:
            is_float = not is_lazy(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
            if not is_float or leaf.dtype.itemsize <= jnp.dtype(self.dtype).itemsize:
                return leaf
            return leaf.update(dtype=self.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf.astype(self.dtype)

        return jax.tree.map(narrow, params, is_leaf=is_lazy)

    def empty_caches(self) -> tuple[Tree, Tree]:
        """The cache of the prompts, and that of the completions."""
        prompts = self.model.empty_cache(self.prompt_rows, self.prompt_width, self.dtype)
        completions = self.model.empty_cache(self.slots, self.settings.max_new_tokens, self.dtype)
        return self._split(prompts), self._split(completions)

    def encode(self, params: Tree, batch: Mapping[str, jax.Array]) -> jax.Array:
        """Runs the image encoder of a `VisionLanguageModel` on one buffer for each device."""
        batch = self._placed(batch, _row_axes(self.mesh) or None)
        return self._placed(self._apply("encode_images", params, batch, self.dtype))

    def prefill(self, params: Tree, cache: Tree, batch: Mapping[str, jax.Array], copies: jax.Array) -> Tree:
        """Computes a batch of packed prompts. The one with segment id `i` goes to row `i - 1` of their cache.

        Each of `copies` then gives a row the tokens that it shares: it has the source row, that row and their number.
        """

        def copy(index: jax.Array, cache: Tree) -> Tree:
            return self._split(_map_kinds(lambda kind: kind.copied(*copies[index]), cache))

        cache = self._split(self._apply("cached_logits", params, batch, cache, None)[1])
        return jax.lax.fori_loop(0, jnp.count_nonzero(copies[:, -1]), copy, cache)

    def extend(
        self,
        params: Tree,
        prompts: Tree,
        cache: Tree,
        slots: Slots,
        known: jax.Array,
        is_real: jax.Array,
        images: Mapping[str, jax.Array],
        extent: int,
    ) -> Tree:
        """Adds to the cache, which has `known` [R] tokens of each slot, the next ones that `is_real` [R, Q] marks."""
        slots = slots._replace(running=is_real[:, 0])
        return self._continued(params, prompts, cache, slots, self._readers(slots), known, is_real, images, extent)[1]

    def decode(
        self,
        params: Tree,
        prompts: Tree,
        cache: Tree,
        slots: Slots,
        key: jax.Array,
        steps: int,
        until: int,
        extent: int,
    ) -> tuple[Tree, Slots]:
        """Adds up to `steps` tokens to each running slot, and returns early once only `until` slots are running."""
        readers = self._readers(slots)
        keys = jax.vmap(lambda identity: functools.reduce(jax.random.fold_in, identity, key))(slots.identity)
        # A prompt of one token has written nothing, so its row of the cache still holds an earlier prompt.
        sources = jnp.where(slots.prompt_length > 0, slots.prompt_row, self.prompt_rows)
        cache = _map_kinds(lambda kind, shared: kind.started(shared, slots.count == 0, sources), cache, prompts)

        def step(carry: tuple[jax.Array, Tree, Slots]) -> tuple[jax.Array, Tree, Slots]:
            done, cache, slots = carry
            is_real = slots.running[:, None]
            logits, cache = self._continued(params, prompts, cache, slots, readers, slots.count, is_real, {}, extent)
            token = draw(self.settings, jax.vmap(jax.random.fold_in)(keys, slots.count), logits)
            log_prob = log_probs(self.settings, logits, token)
            token = jnp.where(jnp.isfinite(logits.max(-1)), token, NOT_FINITE)
            return done + 1, cache, self._placed(self._appended(slots, token, log_prob))

        def goes_on(carry: tuple[jax.Array, Tree, Slots]) -> jax.Array:
            done, _, slots = carry
            return (done < steps) & (slots.running.sum() > until)

        _, cache, slots = jax.lax.while_loop(goes_on, step, (jnp.int32(0), cache, slots))
        return self._split(cache), self._placed(slots)

    def _continued(
        self,
        params: Tree,
        prompts: Tree,
        cache: Tree,
        slots: Slots,
        readers: jax.Array,
        place: jax.Array,
        is_real: jax.Array,
        images: Mapping[str, jax.Array],
        extent: int,
    ) -> tuple[jax.Array, Tree]:
        """Runs the model on each slot's tokens from `place` [R] on, as far as `is_real` [R, Q] marks them."""
        place = place * slots.running
        places = place[:, None] + jnp.arange(is_real.shape[1])
        batch = {
            "input_ids": jnp.where(is_real, jnp.take_along_axis(slots.tokens, places, 1, mode="clip"), 0),
            "positions": jnp.where(is_real, slots.prompt_length[:, None] + places, 0),
            "segment_ids": is_real.astype(jnp.int32),
            "branch_ids": jnp.zeros(is_real.shape, jnp.int32),
            **images,
            "rotary_offsets": slots.shift[:, None, None]
            + images.get("rotary_offsets", np.zeros((*places.shape, 3), int)),
        }
        cache = _map_kinds(lambda kind, shared: kind.reading(shared, readers, extent), cache, prompts)
        logits, cache = self._apply("cached_logits", params, batch, cache, place)
        return logits, self._split(cache)

    def _appended(self, slots: Slots, token: jax.Array, log_prob: jax.Array) -> Slots:
        """Adds a token [R] to each running slot, and stops those whose turn it finishes."""
        count = slots.count + slots.running
        is_new = slots.running[:, None] & (jnp.arange(slots.tokens.shape[1]) == count[:, None])
        has_ended = jnp.isin(token, jnp.array([NOT_FINITE, *self.end_ids]))
        return slots._replace(
            tokens=jnp.where(is_new, token[:, None], slots.tokens),
            log_probs=jnp.where(is_new, log_prob[:, None], slots.log_probs),
            count=count,
            running=slots.running & (count < slots.limit) & ~has_ended,
        )

    def _readers(self, slots: Slots) -> jax.Array:
        """For each row of the prompt cache, the running slots that continue it."""
        rows = jnp.where(slots.running, slots.prompt_row, self.prompt_rows)
        rank = jnp.tril(rows[:, None] == rows, -1).sum(1)
        nobody = jnp.full((self.prompt_rows, self.group_size), self.slots)
        return nobody.at[rows, rank].set(jnp.arange(self.slots), mode="drop")

    def _apply(self, method: str, params: Tree, *arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            # As in training, float32 means float32. By default, accelerators round the factors of a product.
            if self.dtype == "float32" and jax.config.jax_default_matmul_precision is None:
                stack.enter_context(jax.default_matmul_precision("highest"))
            if self.mesh is not None:
                stack.enter_context(jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh))
            return self.model.apply({"params": params}, *arguments, method=method)

    def cache_spec(self, array: jax.Array) -> PartitionSpec:
        """Splits a cache's heads along `tp`, if that divides them, and its rows along the other axes."""
        sizes = self.mesh.shape if self.mesh else {}
        heads = "tp" if "tp" in sizes and array.shape[2] % sizes["tp"] == 0 else None
        return PartitionSpec(None, _row_axes(self.mesh) or None, heads)

    def _split(self, cache: Tree) -> Tree:
        cache = _map_kinds(lambda kind: kind.reading(None, None, None), cache)
        return jax.tree.map(lambda array: self._placed(array, *self.cache_spec(array)), cache)

    def _placed(self, arrays: Tree, *spec: str | tuple[str, ...] | None) -> Tree:
        """With no `spec`, every device and host has the whole of the arrays."""
        if self.mesh is None:
            return arrays
        return jax.lax.with_sharding_constraint(arrays, NamedSharding(self.mesh, PartitionSpec(*spec)))


@functools.cache
def _jitted(method: Callable[..., Tree], options: devices.Options) -> Any:
    names = inspect.signature(method).parameters.keys()
    static, donated = names & {"self", "extent"}, names & {"cache"}
    return jax.jit(method, static_argnames=static, donate_argnames=donated, compiler_options=dict(options))


def _map_kinds(function: Callable[..., Tree], *caches: Tree) -> Tree:
    """Applies a function to the cache of each kind of layer."""
    return {kind: function(*(cache[kind] for cache in caches)) for kind in sorted(caches[0])}


def _row_axes(mesh: Mesh | None) -> tuple[str, ...]:
    """The axes that split the rows of a cache."""
    return tuple(axis for axis in mesh.axis_names if axis != "tp") if mesh else ()


def row_shards(mesh: Mesh | None) -> int:
    return math.prod(mesh.shape[axis] for axis in _row_axes(mesh)) if mesh else 1


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
