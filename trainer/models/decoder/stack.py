"""The body of a decoder: its embeddings, and the loop over its layers. Shapes: R rows of W tokens, and D features."""

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from trainer.core import trees
from trainer.core.trees import Tree
from trainer.models.decoder import remat
from trainer.models.decoder.architecture import Architecture, with_only_kind, without_only_kind
from trainer.models.decoder.cache import Cache, CacheView, precision_of
from trainer.models.decoder.experts import with_experts_in_place
from trainer.models.decoder.layer import Layer
from trainer.models.decoder.layer_inputs import layer_inputs
from trainer.models.decoder.norms import norm
from trainer.models.decoder.recurrent import Lineage
from trainer.models.decoder.self_attention import View, attention_kernel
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

_INTO_HEADS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj", "in_proj*")
SHARDING_RULES = (
    *((f"*.{name}.weight", PartitionSpec("tp", "fsdp")) for name in _INTO_HEADS),
    *((f"*.{name}.weight", PartitionSpec("fsdp", "tp")) for name in ("o_proj", "out_proj", "down_proj")),
    ("*.experts.w[13]", PartitionSpec("tp", "fsdp")),
    ("*.experts.w2", PartitionSpec("fsdp", "tp")),
    ("*.per_layer_model_projection.weight", PartitionSpec("fsdp", None)),
    ("*.per_layer_input_gate.weight", PartitionSpec(None, "fsdp")),
    ("*.per_layer_projection.weight", PartitionSpec("fsdp", None)),
    ("*.embed_tokens*.embedding", TABLE_SPEC),
    ("lm_head.embedding", TABLE_SPEC),
)


class StackOutput(NamedTuple):
    """What a `DecoderStack` returns.

    Attributes:
        hidden: The final hidden states, `[R, W, D]`.
        router_logits: `[layers, R, W, experts]` for the layers that have experts, if any do.
        cache: The cache with the batch's keys and values added, if one was given.
    """

    hidden: jax.Array
    router_logits: jax.Array | None
    cache: Tree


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
        cache: Tree = None,
        slot: jax.Array | int | None = 0,
    ) -> StackOutput:
        """Reads the batch's `segment_ids`, `branch_ids` and `positions`, and either its `input_ids` or `embeddings`.

        With a cache, the tokens are stored in it from `slot` on, which is a number or one for each row. The batch is
        then either the prompts, or the next token of each row. Only in the second case is the cache read. If `slot`
        is None, the prompts are packed, and the one with segment id `i` is stored in row `i - 1` of the cache.
        A model with several kinds of layer takes a dictionary with a cache for each kind.
        """
        arch, tokens = self.architecture, Tokens.of(batch["segment_ids"], batch["branch_ids"], batch["positions"])
        x = self.embed(batch["input_ids"]) if embeddings is None else embeddings
        x = x if cache is None else x.astype(precision_of(cache))
        if arch.max_positions:
            x += Embed(arch.max_positions, arch.width, name="embed_positions")(tokens.position).astype(x.dtype)
        inputs = layer_inputs(arch, batch["input_ids"], x) if arch.layer_input_width else None
        if self.is_initializing():
            x, router_logits = self._create_layers(x, tokens)
            return StackOutput(norm(arch, "norm")(x), _in_order(arch, router_logits), None)

        # Under `tp` the compiler splits the products. Along all other axes, a device sees only its own tokens.
        # Sampling is left wholly to the compiler, since it should not gather all weights for each token.
        axes = tuple(axis for axis in placement.open_axes() if axis != "tp" and cache is None)
        rows, sequence = (
            tuple(axis for axis in split if axis in axes) for split in placement.current().token_axes(x.shape)
        )
        weights = flax.core.unfreeze(self.variables["params"]["layers"])
        shards = jax.tree.map_with_path(functools.partial(self._shards, axes), weights)
        weights, shards = with_only_kind(arch, weights), with_only_kind(arch, shards)
        caches = {} if cache is None else with_only_kind(arch, cache)
        by_token = PartitionSpec(rows or None, sequence or None)
        by_layer = PartitionSpec(None, *by_token)
        specs = (by_token, by_layer, by_token, jax.tree.map(lambda each: each.spec, shards))
        destination = _destination(tokens, slot)
        if arch.two_way_id is not None:
            tokens = tokens.joined(batch["input_ids"] == arch.two_way_id)
        layers = functools.partial(self._layers, shards, sequence, caches, destination)
        run = placement.per_device(layers, axes, specs, (by_token, by_layer))
        x, outputs = run(x, inputs, tokens, jax.tree.map(Shards.spread, shards, weights))
        if cache is not None:
            cache = without_only_kind(
                {kind: own.written(outputs[kind].new, *destination) for kind, own in caches.items()}
            )
        if captured := {kind: own.captured for kind, own in outputs.items() if own.captured}:
            self.put_variable("intermediates", "layers", without_only_kind(captured))
        router_logits = _in_order(arch, {kind: own.router_logits for kind, own in outputs.items()})
        return StackOutput(norm(arch, "norm")(x), router_logits, cache)

    @nn.nowrap
    def _layers(
        self,
        shards: Tree,
        sequence: Axes,
        caches: Tree,
        destination: tuple[jax.Array, jax.Array],
        x: jax.Array,
        inputs: jax.Array | None,
        tokens: Tokens,
        weights: Tree,
    ) -> tuple[jax.Array, Tree]:
        """Runs all layers on one device's tokens, given that device's parts of the weights."""
        architecture, kinds = self.architecture, self.architecture.by_kind()
        mask = CausalMask.between(tokens, Tokens(*(placement.whole_rows(own, sequence) for own in tokens)))
        mask = mask.replace(looks_ahead=architecture.two_way_id is not None)
        stacks = jax.tree.map(Shards.own, shards, weights)

        def layer(kind: str, kernel: str, carry: Tree, learned: Tree, own: Tree, views: Tree) -> Tree:
            (x, latest), (weights, own_input), (number, view_number) = carry, learned, own
            view = jax.tree.map(lambda each: each[view_number if len(each) > 1 else 0], views)
            weights = with_experts_in_place(weights, stacks[kind], number) if caches else weights
            source = kinds[kind].keys_from
            owner, number = (source, jnp.int32(kinds[source].depth - 1)) if source else (kind, number)
            cached = CacheView(caches[owner], number, *destination, tokens.position) if caches else None
            module = Layer(kinds[kind], kernel, sequence, parent=None)
            module = module.bind({"params": weights}, mutable="intermediates")
            x, (router_logits, new) = module(x, view, cached, own_input, latest.get(source))
            carry = x, latest | {kind: new} if kind in latest else latest
            return carry, _LayerOutput(router_logits, new if caches else None, module.variables.get("intermediates"))

        kept = jax.checkpoint_policies.save_only_these_names(
            *remat.kept(architecture, self.remat, tokens.place.size, x.dtype, mask.keys.place.shape[1])
        )
        unroll = min(self.unroll, architecture.depth)
        # A loop prevents CSE by itself, so the barrier is needed only if some layers may lie outside one.
        prevent_cse = len(kinds) > 1 or 2 * unroll > architecture.depth > 1
        layers, per_layer, views = {}, {}, {}
        for kind, arch in kinds.items():
            kernel = attention_kernel(arch, self.attention, x.dtype)
            view_numbers, views[kind] = _views(arch, kernel, mask)
            per_layer[kind] = np.arange(arch.depth, dtype=np.int32), view_numbers
            layers[kind] = jax.checkpoint(functools.partial(layer, kind, kernel), policy=kept, prevent_cse=prevent_cse)
        # The layers' own inputs need gradients too, so they go with the weights, as one more that is not split.
        own_inputs = _by_kind(architecture, inputs)
        unsplit = jax.tree.map(lambda own: Shards.of(PartitionSpec(), own.ndim, ()), own_inputs)
        learned = {kind: (stacks[kind], own_inputs[kind]) for kind in kinds}
        shards = {kind: (shards[kind], unsplit[kind]) for kind in kinds}
        start = x, _reused_keys(architecture, x)
        (x, _), outputs = scan_layers(layers, architecture.order, start, learned, shards, per_layer, views, unroll)
        return x, outputs

    @nn.nowrap
    def _shards(self, axes: Axes, path: jax.tree_util.KeyPath, weight: jax.Array) -> Shards:
        spec = placement.current().weight_spec(".".join([*self.path, "layers", trees.path_name(path)]), weight.shape)
        # Every device has a part of every layer. Norms and biases are small, so they are gathered all at once.
        return Shards.of(PartitionSpec(None, *spec[1:]) if weight.ndim > 2 else PartitionSpec(), weight.ndim, axes)

    @nn.nowrap
    def _create_layers(self, x: jax.Array, tokens: Tokens) -> tuple[jax.Array, Tree]:
        """Creates each kind's stack of parameters. Of the results, only the shapes mean anything."""
        mask = CausalMask.between(tokens, tokens)
        if len(self.architecture.layer_numbers) == 1:
            return _create_stacks(self.architecture, x, mask)
        return _Stacks(self.architecture, name="layers")(x, mask)


class _Stacks(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array, mask: CausalMask) -> tuple[jax.Array, Tree]:
        return _create_stacks(self.architecture, x, mask)


def _create_stacks(architecture: Architecture, x: jax.Array, mask: CausalMask) -> tuple[jax.Array, Tree]:
    router_logits, reused = {}, _reused_keys(architecture, x)
    for kind, arch in architecture.by_kind().items():
        own_input = jnp.zeros((*x.shape[:2], arch.layer_input_width), x.dtype) if arch.layer_input_width else None
        stack = stacked(Layer, arch.depth)(arch, "plain", name=kind or "layers")
        view = _view(arch, "plain", mask, NO_WINDOW, None)
        x, (router_logits[kind], _) = stack(x, view, None, own_input, reused.get(arch.keys_from))
    return x, router_logits


def _reused_keys(architecture: Architecture, x: jax.Array) -> dict[str, Cache]:
    """For each kind whose keys and values later layers use, the place for its latest ones. It is passed on with `x`."""
    return {
        arch.keys_from: Cache(*jnp.zeros((2, len(x), arch.key_heads, x.shape[1], arch.head_size), x.dtype))
        for arch in architecture.by_kind().values()
        if arch.keys_from
    }


class _LayerOutput(NamedTuple):
    router_logits: jax.Array | None
    new: Tree
    """What the layer adds to its cache."""
    captured: Tree


def _destination(tokens: Tokens, slot: jax.Array | int | None) -> tuple[jax.Array, jax.Array]:
    """The row and the place in the cache of each token. Padding among packed prompts gets a row that no cache has."""
    if slot is None:
        return jnp.where(tokens.segment > 0, tokens.segment - 1, jnp.iinfo(jnp.int32).max), tokens.position
    return jnp.arange(len(tokens.place))[:, None], jnp.reshape(slot, (-1, 1)) + tokens.place


def _by_kind(arch: Architecture, stack: jax.Array | None) -> Tree:
    """Splits an array with an entry for each layer into one for each kind."""
    return {kind: None if stack is None else stack[np.array(own)] for kind, own in arch.layer_numbers.items()}


def _in_order(arch: Architecture, stacks: Mapping[str, jax.Array | None]) -> jax.Array | None:
    """Joins the arrays of the kinds that have one, in the order of their layers."""
    present = {kind: stack for kind, stack in stacks.items() if stack is not None}
    if len(present) < 2:
        return next(iter(present.values()), None)
    numbers = [number for kind in present for number in arch.layer_numbers[kind]]
    return jnp.concatenate(list(present.values()))[np.argsort(numbers)]


def _views(arch: Architecture, kernel: str, mask: CausalMask) -> tuple[np.ndarray, View | Lineage]:
    """The index of each layer's view, and the distinct views, stacked."""
    settings = list(itertools.zip_longest(arch.windows, arch.ropes))
    distinct = list(dict.fromkeys(settings))
    views = jax.tree.map(lambda *xs: jnp.stack(xs), *(_view(arch, kernel, mask, *each) for each in distinct))
    return np.array([distinct.index(each) for each in settings], np.int32), views


def _view(arch: Architecture, kernel: str, mask: CausalMask, window: int, rope: Rope | None) -> View | Lineage:
    if arch.mixer:
        return Lineage.of(mask, arch.mixer.taps)
    positions = mask.queries.position
    rope_table = rope.table(positions, mask.longest_sequences() if rope.switch else 0) if rope else None
    return View(choice.attention_module(kernel).prepare(mask, window), rope_table, jnp.asarray(window), positions)
