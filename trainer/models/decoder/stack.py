"""The body of a decoder: its embeddings, and the loop over its layers. Shapes: R rows of W tokens, and D features."""

import functools
import itertools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from trainer.core import trees
from trainer.core.trees import Tree
from trainer.models.decoder import remat
from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.cache import Cache, attend_to_cache
from trainer.models.decoder.layer import Layer
from trainer.models.decoder.norms import norm
from trainer.models.decoder.self_attention import View
from trainer.models.kernels import choice
from trainer.models.layers import Embed
from trainer.models.layers.rope import Rope
from trainer.models.layers.scan import scan_layers, stacked
from trainer.models.layers.vocabulary import TABLE_SPEC, TokenEmbed
from trainer.system import placement
from trainer.system.placement import Axes, Shards
from trainer.tokens.batch import TokenBatch
from trainer.tokens.mask import NO_WINDOW, CausalMask, Tokens

__all__ = ["SHARDING_RULES", "Cache", "DecoderStack", "StackOutput"]

_INTO_HEADS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj")
SHARDING_RULES = (
    *((f"*.{name}.weight", PartitionSpec("tp", "fsdp")) for name in _INTO_HEADS),
    *((f"*.{name}.weight", PartitionSpec("fsdp", "tp")) for name in ("o_proj", "down_proj")),
    ("*.experts.w[13]", PartitionSpec("tp", "fsdp")),
    ("*.experts.w2", PartitionSpec("fsdp", "tp")),
    ("*.embed_tokens.embedding", TABLE_SPEC),
    ("lm_head.embedding", TABLE_SPEC),
)


class StackOutput(NamedTuple):
    """What a `DecoderStack` returns.

    Attributes:
        hidden: The final hidden states, `[R, W, D]`.
        router_logits: `[layers, R, W, experts]`, if the model has experts.
        cache: The cache with the batch's keys and values added, if one was given.
    """

    hidden: jax.Array
    router_logits: jax.Array | None
    cache: Cache | None


class DecoderStack(nn.Module):
    """The body of a decoder: the embeddings, the layers and the final norm.

    Attributes:
        architecture: The sizes and settings that decide what it computes.
        remat: As in `Decoder`.
        unroll: As in `Decoder`.
        attention: As in `Decoder`.
    """

    architecture: Architecture
    remat: bool | None = None
    unroll: int = 1
    attention: str | None = None

    def setup(self) -> None:
        """Creates the table of token vectors."""
        arch = self.architecture
        self.embed_tokens = TokenEmbed(arch.vocab_size, arch.width, arch.padding_id)

    def embed(self, input_ids: jax.Array) -> jax.Array:
        """Maps ids `[R, W]` to the first layer's input `[R, W, D]`."""
        return self.embed_tokens(input_ids) * self.architecture.embedding_scale

    @nn.compact
    def __call__(
        self,
        batch: TokenBatch,
        embeddings: jax.Array | None = None,
        cache: Cache | None = None,
        slot: jax.Array | int = 0,
    ) -> StackOutput:
        """Reads the batch's `segment_ids`, `branch_ids` and `positions`, and either its `input_ids` or `embeddings`.

        With a cache, the tokens are stored in it from `slot` on, which is a number or one for each row. The batch is
        then either the prompts, or the next token of each row. Only in the second case is the cache read.
        """
        arch, tokens = self.architecture, Tokens.of(batch["segment_ids"], batch["branch_ids"], batch["positions"])
        x = self.embed(batch["input_ids"]) if embeddings is None else embeddings
        x = x if cache is None else x.astype(cache.keys.dtype)
        if arch.max_positions:
            x += Embed(arch.max_positions, arch.width, name="embed_positions")(tokens.position).astype(x.dtype)
        if self.is_initializing():
            x, (router_logits, _) = self._create_layers(x, tokens)
            return StackOutput(norm(arch, "norm")(x), router_logits, None)

        # Under `tp` the compiler splits the products. Along all other axes, a device sees only its own tokens.
        # Sampling is left wholly to the compiler, since it should not gather all weights for each token.
        axes = tuple(axis for axis in placement.open_axes() if axis != "tp" and cache is None)
        rows, sequence = (
            tuple(axis for axis in split if axis in axes) for split in placement.current().token_axes(x.shape)
        )
        weights = dict(self.variables["params"]["layers"])
        shards = jax.tree.map_with_path(functools.partial(self._shards, axes), weights)
        by_token = PartitionSpec(rows or None, sequence or None)
        by_layer = PartitionSpec(None, *by_token)
        specs = (by_token, by_token, jax.tree.map(lambda each: each.spec, shards))
        places = jnp.reshape(slot, (-1, 1)) + tokens.place
        layers = functools.partial(self._layers, shards, sequence, cache, places)
        run = placement.per_device(layers, axes, specs, (by_token, by_layer))
        x, (router_logits, new, captured) = run(x, tokens, jax.tree.map(Shards.spread, shards, weights))
        if cache is not None:
            cache = cache.written(new, jnp.arange(len(x))[:, None], places)
        if captured:
            self.put_variable("intermediates", "layers", captured)
        return StackOutput(norm(arch, "norm")(x), router_logits, cache)

    @nn.nowrap
    def _layers(
        self,
        shards: Tree,
        sequence: Axes,
        cache: Cache | None,
        places: jax.Array,
        x: jax.Array,
        tokens: Tokens,
        weights: Tree,
    ) -> tuple[jax.Array, Tree]:
        """Runs all layers on one device's tokens, given that device's parts of the weights."""
        arch, kinds = self.architecture, _kinds(self.architecture)
        kernel = choice.attention(self.attention, x.dtype, arch.head_size, arch.heads // arch.key_heads)
        mask = CausalMask.between(tokens, Tokens(*(placement.whole_rows(own, sequence) for own in tokens)))
        distinct = list(dict.fromkeys(kinds))
        views = jax.tree.map(lambda *xs: jnp.stack(xs), *(_view(kernel, mask, *kind) for kind in distinct))

        def layer(x: jax.Array, weights: Tree, own: Tree, views: View) -> tuple[jax.Array, Tree]:
            number, kind = own
            view = jax.tree.map(lambda each: each[kind if len(each) > 1 else 0], views)
            from_cache = None
            if cache is not None and x.shape[1] == 1:
                from_cache = functools.partial(attend_to_cache, cache, number, places, tokens.position, view.window)
            module = Layer(arch, kernel, sequence, parent=None).bind({"params": weights}, mutable="intermediates")
            x, (router_logits, new) = module(x, view, from_cache)
            return x, (router_logits, None if cache is None else new, module.variables.get("intermediates"))

        kept = jax.checkpoint_policies.save_only_these_names(
            *remat.kept(arch, self.remat, tokens.place.size, x.dtype, mask.keys.place.shape[1])
        )
        unroll = min(self.unroll, arch.depth)
        per_layer = jnp.arange(arch.depth), jnp.asarray([distinct.index(kind) for kind in kinds])
        weights = jax.tree.map(lambda copies: copies[0], weights)
        # A loop prevents CSE by itself, so the barrier is needed only if the layers are mostly unrolled.
        layer = jax.checkpoint(layer, policy=kept, prevent_cse=2 * unroll > arch.depth > 1)
        return scan_layers(layer, x, weights, shards, per_layer, views, unroll)

    @nn.nowrap
    def _shards(self, axes: Axes, path: jax.tree_util.KeyPath, weight: jax.Array) -> Shards:
        spec = placement.current().weight_spec(".".join([*self.path, "layers", trees.path_name(path)]), weight.shape)
        # Every device has a part of every layer. Norms and biases are small, so they are gathered all at once.
        return Shards.of(PartitionSpec(None, *spec[1:]) if weight.ndim > 2 else PartitionSpec(), weight.ndim, axes)

    @nn.nowrap
    def _create_layers(self, x: jax.Array, tokens: Tokens) -> tuple[jax.Array, Tree]:
        view = _view("plain", CausalMask.between(tokens, tokens), NO_WINDOW, None)
        return stacked(Layer, self.architecture.depth)(self.architecture, "plain", name="layers")(x, view, None)


def _kinds(arch: Architecture) -> list[tuple[int, Rope | None]]:
    return list(itertools.zip_longest(arch.windows, arch.ropes))


def _view(kernel: str, mask: CausalMask, window: int, rope: Rope | None) -> View:
    rope_table = rope.table(mask.queries.position) if rope else None
    return View(choice.attention_module(kernel).prepare(mask, window), rope_table, jnp.asarray(window))
