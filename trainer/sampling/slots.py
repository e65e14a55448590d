"""The compiled programs of the sampler: one computes prompts, and one extends the completions in a fixed set of slots.

The weights are an argument and stay where they are. On a mesh, the compiler moves a step's few activations to them.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer.core.trees import Tree
from trainer.sampling.prompt import TokenPrompt
from trainer.sampling.settings import SamplingSettings, draw

EMPTY, NOT_FINITE = -1, -2
"""What `Slots.tokens` holds after a completion's end, and where the logits were NaN or infinite."""


class CausalModel(Protocol):
    """What the sampler needs of a model: a hashable linen module with the method `cached_logits`, such as `Decoder`."""

    def check_prompts(self, prompts: Sequence[TokenPrompt], max_new_tokens: int) -> None:
        """Raises if the model can't continue one of the prompts by so many tokens."""

    def empty_cache(self, rows: int, places: int, dtype: str) -> Tree:
        """A dictionary with a cache for each kind of layer. Its arrays are `[layers, rows, heads, ...]`."""

    def apply(self, variables: Tree, *args: Any, method: str) -> Any: ...


class Slots(NamedTuple):
    """The completions in progress, one in each of R slots.

    The host fills the slots as NumPy arrays, and `decode` advances them on the devices.

    Attributes:
        tokens: `[R, 1 + max_new_tokens]`. The prompt's last token, then the new ones.
        count: `[R]`. The number of new tokens.
        running: `[R]`. Whether the completion goes on.
        prompt_row: `[R]`. The row of the prompt cache that holds the rest of the prompt.
        prompt_length: `[R]`. The number of tokens in that row.
        identity: `[R, 2]`. The prompt's number and the completion's index in its group, which decide its draws.
    """

    tokens: Any
    count: Any
    running: Any
    prompt_row: Any
    prompt_length: Any
    identity: Any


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

    @functools.partial(jax.jit, static_argnums=0)
    def empty_caches(self) -> tuple[Tree, Tree]:
        """The cache of the prompts, and that of the completions."""
        prompts = self.model.empty_cache(self.prompt_rows, self.prompt_width, self.dtype)
        completions = self.model.empty_cache(self.slots, self.settings.max_new_tokens, self.dtype)
        return self._split(prompts), self._split(completions)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def prefill(self, params: Tree, prompts: Tree, batch: Mapping[str, jax.Array]) -> Tree:
        """Computes a batch of packed prompts. The one with segment id `i` goes to row `i - 1` of their cache."""
        return self._split(self._logits(params, batch, prompts, None)[1])

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
    def decode(
        self, params: Tree, prompts: Tree, cache: Tree, slots: Slots, key: jax.Array, steps: int, until: int
    ) -> tuple[Tree, Slots]:
        """Adds up to `steps` tokens to each running slot, and returns early once only `until` slots are running."""
        readers = self._readers(slots)
        keys = jax.vmap(lambda identity: functools.reduce(jax.random.fold_in, identity, key))(slots.identity)
        # A prompt of one token has written nothing, so its row of the cache still holds an earlier prompt.
        sources = jnp.where(slots.prompt_length > 0, slots.prompt_row, self.prompt_rows)
        cache = _map_kinds(lambda kind, shared: kind.started(shared, slots.count == 0, sources), cache, prompts)

        def step(carry: tuple[jax.Array, Tree, Slots]) -> tuple[jax.Array, Tree, Slots]:
            done, cache, slots = carry
            place = slots.count * slots.running
            length = slots.prompt_length * slots.running
            latest = slots.tokens[jnp.arange(self.slots), place]
            batch = {
                "input_ids": jnp.where(slots.running, latest, 0)[:, None],
                "positions": (length + place)[:, None],
                "segment_ids": jnp.ones((self.slots, 1), jnp.int32),
                "branch_ids": jnp.zeros((self.slots, 1), jnp.int32),
            }
            cache = _map_kinds(lambda kind, shared: kind.reading(shared, readers), cache, prompts)
            logits, cache = self._logits(params, batch, cache, place)
            token = draw(self.settings, jax.vmap(jax.random.fold_in)(keys, place), logits)
            token = jnp.where(jnp.isfinite(logits.max(-1)), token, NOT_FINITE)
            return done + 1, self._split(cache), self._placed(self._appended(slots, token))

        def goes_on(carry: tuple[jax.Array, Tree, Slots]) -> jax.Array:
            done, _, slots = carry
            return (done < steps) & (slots.running.sum() > until)

        _, cache, slots = jax.lax.while_loop(goes_on, step, (jnp.int32(0), cache, slots))
        return self._split(cache), self._placed(slots)

    def _appended(self, slots: Slots, token: jax.Array) -> Slots:
        """Adds a token [R] to each running slot, and stops those that it finishes."""
        rows, count = jnp.arange(self.slots), slots.count + slots.running
        tokens = slots.tokens.at[rows, count].set(jnp.where(slots.running, token, slots.tokens[rows, count]))
        has_room = count < self.settings.max_new_tokens
        has_ended = jnp.isin(token, jnp.array([NOT_FINITE, *self.end_ids]))
        return slots._replace(tokens=tokens, count=count, running=slots.running & has_room & ~has_ended)

    def _readers(self, slots: Slots) -> jax.Array:
        """For each row of the prompt cache, the running slots that continue it."""
        rows = jnp.where(slots.running, slots.prompt_row, self.prompt_rows)
        rank = jnp.tril(rows[:, None] == rows, -1).sum(1)
        nobody = jnp.full((self.prompt_rows, self.group_size), self.slots)
        return nobody.at[rows, rank].set(jnp.arange(self.slots), mode="drop")

    def _logits(self, params: Tree, batch: Tree, cache: Tree, place: jax.Array | None) -> tuple[jax.Array, Tree]:
        with contextlib.ExitStack() as stack:
            # As in training, float32 means float32. By default, accelerators round the factors of a product.
            if self.dtype == "float32" and jax.config.jax_default_matmul_precision is None:
                stack.enter_context(jax.default_matmul_precision("highest"))
            if self.mesh is not None:
                stack.enter_context(jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh))
            return self.model.apply({"params": params}, batch, cache, place, method="cached_logits")

    def _split(self, cache: Tree) -> Tree:
        """Splits a cache's heads along `tp`, if that divides them, and its rows along the other axes."""
        sizes = self.mesh.shape if self.mesh else {}

        def split(array: jax.Array) -> jax.Array:
            heads = "tp" if "tp" in sizes and array.shape[2] % sizes["tp"] == 0 else None
            return self._placed(array, None, row_axes(self.mesh) or None, heads)

        return jax.tree.map(split, _map_kinds(lambda kind: kind.reading(None, None), cache))

    def _placed(self, arrays: Tree, *spec: str | tuple[str, ...] | None) -> Tree:
        """With no `spec`, every device and host has the whole of the arrays."""
        if self.mesh is None:
            return arrays
        return jax.lax.with_sharding_constraint(arrays, NamedSharding(self.mesh, PartitionSpec(*spec)))


def _map_kinds(function: Callable[..., Tree], *caches: Tree) -> Tree:
    """Applies a function to the cache of each kind of layer."""
    return {kind: function(*(cache[kind] for cache in caches)) for kind in sorted(caches[0])}


def row_axes(mesh: Mesh | None) -> tuple[str, ...]:
    """The axes that split the rows of a cache."""
    return tuple(axis for axis in mesh.axis_names if axis != "tp") if mesh else ()
