"""The body of a decoder: its embeddings, and the loop over its layers.

Shapes: L layers, R rows of W tokens, and D features.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from trainer.core import trees
from trainer.core.trees import Tree
from trainer.models.decoder import costs
from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.cache import Cache, Caches, CacheView, precision_of, views_of
from trainer.models.decoder.feed_forward import stacks_in_place, with_experts_in_place
from trainer.models.decoder.layer import Layer, LayerOutput, View, attention_kernel
from trainer.models.decoder.recurrent import Lineage
from trainer.models.kernels import choice
from trainer.models.layers.basic import Embed, Hidden, Linear, linear_rules
from trainer.models.layers.rope import Rope
from trainer.models.layers.scan import LayerKind, scan_layers, stacked
from trainer.models.layers.vocabulary import TABLE_SPEC, TokenEmbed
from trainer.models.layers.weights import Held, Params, with_masks_of_device
from trainer.system import placement
from trainer.system.placement import Axes, Shards
from trainer.tokens import ancestry
from trainer.tokens.batch import TokenBatch, longest_sequences
from trainer.tokens.mask import NO_WINDOW, CausalMask, Tokens

SHARDING_RULES = (
    *linear_rules(
        split_outputs=("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj", "in_proj*"),
        split_inputs=("o_proj", "out_proj", "down_proj"),
    ),
    ("*.experts.w[13]", PartitionSpec("tp", "fsdp")),
    ("*.experts.w2", PartitionSpec("fsdp", "tp")),
    ("*.per_layer_model_projection.weight", PartitionSpec("fsdp", None)),
    ("*.per_layer_input_gate.weight", PartitionSpec(None, "fsdp")),
    ("*.per_layer_projection.weight", PartitionSpec("fsdp", None)),
    ("*.embed_tokens*.embedding", TABLE_SPEC),
    ("lm_head.embedding", TABLE_SPEC),
)
_MASK_COLUMNS = ("segment_ids", "branch_ids", "positions", "reach", "feature_ids", "rotary_offsets")


class StackOutput(NamedTuple):
    """What a `DecoderStack` returns.

    Attributes:
        hidden: The final hidden states, `[R, W, D]`.
        router_logits: `[layers, R, W, experts]` for the layers that have experts, if any do.
        cache: The cache with the batch's keys and values added, if one was given.
    """

    hidden: Hidden
    router_logits: jax.Array | None
    cache: Caches | None


class DecoderStack(nn.Module):
    """The body of a decoder: the embeddings, the layers and the final norm.

    Attributes:
        architecture: The sizes and settings that decide what it computes.
        remat: As in `Decoder`.
        unroll: As in `Decoder`.
        attention: As in `Decoder`.
        offload: As in `Decoder`.
        stretch: As in `Decoder`.
    """

    architecture: Architecture
    remat: bool | None = None
    unroll: int = 1
    attention: str | None = None
    offload: bool | None = None
    stretch: int | None = None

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
        cache: Caches | None = None,
        slot: jax.Array | int | None = 0,
        additions: Sequence[jax.Array] = (),
    ) -> StackOutput:
        """Reads the batch's `segment_ids`, `branch_ids`, `positions` and any `reach`, and `input_ids` or `embeddings`.

        With a cache, each row of the batch goes on from that row of the cache, and is stored there from `slot` on,
        which is a number or one for each row. If `slot` is None, the batch holds packed prompts and the cache is not
        read. The tokens with segment id `i` are then stored in row `i - 1` of the cache.

        `additions`, each `[R, W, D]`, are added to the outputs of the layers whose kind `adds_features`.
        """
        arch = self.architecture
        x = self.embed(batch["input_ids"]) if embeddings is None else embeddings
        if cache is not None:
            x = x.astype(precision_of(cache))
        if arch.max_positions:
            x += Embed(arch.max_positions, arch.width, name="embed_positions")(jnp.asarray(batch["positions"])).astype(
                x.dtype
            )
        layer_inputs = _layer_inputs(arch, batch["input_ids"], x) if arch.layer_input_width else None
        if additions:
            layer_inputs = jnp.stack(additions)

        if self.is_initializing():
            create = _create_layers if _has_one_kind(arch) else _KindsOfLayers(name="layers")
            x, outputs = create(arch, x, CausalMask.create(batch))
            return StackOutput(arch.norm("norm")(x), _router_logits(arch, outputs), None)

        cached = {} if cache is None else views_of(arch, cache, batch, slot)
        x, outputs = self._run_layers(x, layer_inputs, batch, cached)
        if cache is not None:
            cache = {kind: view.written(outputs[kind].to_cache) for kind, view in cached.items()}
        router_logits = _router_logits(arch, outputs)
        return StackOutput(arch.norm("norm")(x), router_logits, cache)

    @nn.nowrap
    def _run_layers(
        self, x: Hidden, layer_inputs: jax.Array | None, batch: TokenBatch, cached: Mapping[str, CacheView]
    ) -> tuple[Hidden, dict[str, LayerOutput]]:
        """Gives each device its tokens and its parts of the weights, and runs the loop over the layers there."""
        # Under `tp` the compiler splits the products. Along all other axes, a device sees only its own tokens.
        # Sampling is left wholly to the compiler, since it should not gather all weights for each token.
        axes = () if cached else tuple(axis for axis in placement.open_axes() if axis != "tp")
        row_axes, sequence_axes = (
            tuple(axis for axis in split if axis in axes) for split in placement.current().token_axes(x.shape)
        )
        weights = flax.core.unfreeze(self.variables["params"]["layers"])
        shards = jax.tree.map_with_path(functools.partial(self._shards, axes), weights)
        if _has_one_kind(self.architecture):
            weights, shards = {"": weights}, {"": shards}
        loop = _LayerLoop(
            self.architecture,
            costs.Wishes(remat=self.remat, offload=self.offload, stretch=self.stretch),
            self.unroll,
            self.attention,
            shards,
            row_axes,
            sequence_axes,
            cached,
            ancestry.most_open(batch),
        )
        by_token = PartitionSpec(row_axes or None, sequence_axes or None)
        by_layer = PartitionSpec(None, *by_token)
        in_specs = (by_token, by_layer, by_token, by_token, jax.tree.map(lambda weight: weight.spec, shards))
        run = placement.per_device(loop.run, axes, in_specs, (by_token, by_layer))
        columns = {name: jnp.asarray(column) for name, column in batch.items() if name in _MASK_COLUMNS}
        places = jnp.indices(x.shape[:2])[1]
        x, results = run(x, layer_inputs, columns, places, jax.tree.map(Shards.spread, shards, weights))
        if sown := {kind: result.intermediates for kind, result in results.items() if result.intermediates}:
            self.put_variable("intermediates", "layers", sown[""] if _has_one_kind(self.architecture) else sown)
        return x, {kind: result.output for kind, result in results.items()}

    @nn.nowrap
    def _shards(self, axes: Axes, path: jax.tree_util.KeyPath, weight: jax.Array) -> Shards:
        spec = placement.current().weight_spec(".".join([*self.path, "layers", trees.path_name(path)]), weight.shape)
        # Every device has a part of every layer. Norms and biases are small, so they are gathered all at once.
        return Shards.of(PartitionSpec(None, *spec[1:]) if weight.ndim > 2 else PartitionSpec(), weight.ndim, axes)


def _has_one_kind(arch: Architecture) -> bool:
    """If so, the paths of the layers' parameters don't name the kind."""
    return len(arch.layer_numbers) == 1


def _layer_inputs(arch: Architecture, ids: jax.Array, embeddings: Hidden) -> jax.Array:
    """Gemma 4's embedding for each layer, [L, R, W, P]: a second table's vector plus a projection of the first's."""
    size, shape = arch.depth * arch.layer_input_width, (*ids.shape, arch.depth, arch.layer_input_width)
    looked_up = TokenEmbed(arch.vocab_size, size, arch.padding_id, name="embed_tokens_per_layer")(ids)
    looked_up = looked_up.astype(embeddings.dtype).reshape(shape) * arch.layer_input_width**0.5
    # Outside the layers, the compiler sums the devices' gradients, and does so in the type of the product.
    wide = embeddings.astype(jnp.float32) if placement.open_axes() else embeddings
    projected = Linear(size, use_bias=False, name="per_layer_model_projection")(wide).astype(embeddings.dtype)
    projected *= arch.width**-0.5
    projected = arch.norm("per_layer_projection_norm")(projected.reshape(shape))
    return jnp.moveaxis((looked_up + projected) * 0.5**0.5, 2, 0)


def _router_logits(arch: Architecture, outputs: Mapping[str, LayerOutput]) -> jax.Array | None:
    """Joins the logits of the kinds that have experts, in the order of their layers."""
    stacks = {kind: output.router_logits for kind, output in outputs.items() if output.router_logits is not None}
    if len(stacks) < 2:
        return next(iter(stacks.values()), None)
    numbers = [number for kind in stacks for number in arch.layer_numbers[kind]]
    return jnp.concatenate(list(stacks.values()))[np.argsort(numbers)]


# The loop over the layers.


class _Carry(NamedTuple):
    """What a layer hands to the next."""

    hidden: Hidden
    reused: dict[str, Cache]
    """The latest keys and values of each kind whose keys and values later layers use."""

    @classmethod
    def first(cls, architecture: Architecture, x: Hidden) -> Self:
        rows, width, _ = x.shape
        reused = {
            arch.keys_from: Cache(*jnp.zeros((2, rows, arch.key_heads, width, arch.head_size), x.dtype))
            for arch in architecture.by_kind().values()
            if arch.keys_from
        }
        return cls(x, reused)


class _Learned(NamedTuple):
    """What a layer has of its own and gives a gradient to."""

    weights: Params
    layer_input: Hidden | None


class _Numbers(NamedTuple):
    layer: jax.Array
    """The layer's index among those of its kind."""
    view: jax.Array
    """The index of its view among those of its kind."""


class _Shared(NamedTuple):
    """What all layers of a kind get whole."""

    views: View | Lineage
    experts: Mapping[str, Held]


class _Result(NamedTuple):
    output: LayerOutput
    intermediates: Tree


@dataclasses.dataclass(frozen=True, eq=False)
class _LayerLoop:
    """Runs all layers on one device's tokens."""

    architecture: Architecture
    wishes: costs.Wishes
    unroll: int
    attention: str | None
    shards: Mapping[str, Tree]
    """For each kind, the `Shards` of each weight."""
    row_axes: Axes
    sequence_axes: Axes
    cached: Mapping[str, CacheView]
    """Empty unless the model is sampling."""
    most_open: int
    """How many memories a recurrence has to carry."""

    def run(
        self,
        x: Hidden,
        layer_inputs: jax.Array | None,
        own: TokenBatch,
        places: jax.Array,
        spread_weights: Mapping[str, Params],
    ) -> tuple[Hidden, Mapping[str, _Result]]:
        """Takes this device's stretch of the rows, whose tokens lie at `places`."""
        architecture, by_kind = self.architecture, self.architecture.by_kind()
        batch = jax.tree.map(lambda column: placement.whole_rows(column, self.sequence_axes), own)
        masks = {joins: self._mask(batch, places, joins) for joins in {a.two_way_images for a in by_kind.values()}}
        lengths = longest_sequences(own, batch) if architecture.length_switches else None
        weights = jax.tree.map(Shards.own, self.shards, spread_weights)
        weights = with_masks_of_device(weights, (*self.row_axes, *self.sequence_axes))

        savings = costs.Savings(kept=())  # Sampling has no backward pass.
        if not self.cached:
            savings = costs.savings(architecture, self.wishes, places.size, x.dtype, batch["positions"].shape[1])
        unroll = min(self.unroll, architecture.depth)
        # A loop prevents CSE by itself, so the barrier is needed only if some layers may lie outside one.
        prevent_cse = not _has_one_kind(architecture) or 2 * unroll > architecture.depth > 1

        kinds, shared, learned = {}, {}, {}
        for kind, arch in by_kind.items():
            # The layers' inputs need gradients too, so they go with the weights, as one more that is not split.
            own_inputs, unsplit = None, None
            if layer_inputs is not None and (arch.layer_input_width or arch.adds_features):
                own_inputs = layer_inputs[np.array(architecture.layer_numbers[kind])]
                unsplit = Shards.of(PartitionSpec(), layer_inputs.ndim, ())
            learned[kind] = _Learned(weights[kind], own_inputs)
            kernel = attention_kernel(arch, self.attention, x.dtype)
            layer = Layer(arch, kernel, self.sequence_axes, savings.stretch, parent=None)
            step = functools.partial(self._step, kind, layer)
            mask, offsets = masks[arch.two_way_images], own.get("rotary_offsets")
            view_numbers, views = _views(arch, layer.kernel, mask, lengths, offsets, self.most_open)
            shared[kind] = _Shared(views, stacks_in_place(weights[kind], self.shards[kind], sampling=bool(self.cached)))
            kinds[kind] = LayerKind(
                layer=jax.checkpoint(step, policy=savings.policy, prevent_cse=prevent_cse),
                shards=_Learned._make((self.shards[kind], unsplit)),
                per_layer=_Numbers._make((np.arange(arch.depth, dtype=np.int32), view_numbers)),
            )
        carry, results = scan_layers(kinds, architecture.order, _Carry.first(architecture, x), learned, shared, unroll)
        return carry.hidden, results

    def _mask(self, batch: TokenBatch, places: jax.Array, joins_images: bool) -> CausalMask:
        keys, looks_ahead = Tokens.of(batch), joins_images and "feature_ids" in batch
        if looks_ahead:
            keys = keys.joined(batch["feature_ids"] > 0)
        queries = Tokens(*(jnp.take_along_axis(column, places, 1) for column in keys)) if self.sequence_axes else keys
        return CausalMask.between(queries, keys).replace(looks_ahead=looks_ahead)

    def _step(
        self,
        kind: str,
        layer: Layer,
        carry: _Carry,
        learned: _Learned,
        numbers: _Numbers,
        shared: _Shared,
    ) -> tuple[_Carry, _Result]:
        """Runs one layer."""
        view = jax.tree.map(lambda choices: choices[numbers.view if len(choices) > 1 else 0], shared.views)
        source = layer.architecture.keys_from
        weights = with_experts_in_place(learned.weights, shared.experts, numbers.layer, sampling=bool(self.cached))
        cached = None
        if self.cached:
            if source:
                cached = self.cached[source].of_layer(jnp.int32(len(self.architecture.layer_numbers[source]) - 1))
            else:
                cached = self.cached[kind].of_layer(numbers.layer)

        layer = layer.bind({"params": weights}, mutable="intermediates")
        hidden = checkpoint_name(carry.hidden, costs.INPUT)
        hidden, output = layer(hidden, view, cached, learned.layer_input, carry.reused.get(source))

        reused = carry.reused
        if kind in reused:
            assert isinstance(output.to_cache, Cache)
            reused = reused | {kind: output.to_cache}
        if not self.cached:
            output = output._replace(to_cache=None)
        return _Carry(hidden, reused), _Result(output, layer.variables.get("intermediates"))


def _views(
    arch: Architecture,
    kernel: str,
    mask: CausalMask,
    lengths: jax.Array | None,
    offsets: jax.Array | None,
    most_open: int,
) -> tuple[np.ndarray, View | Lineage]:
    """The index of each layer's view, and the distinct views, stacked."""
    settings = list(itertools.zip_longest(arch.windows, arch.ropes))
    distinct = list(dict.fromkeys(settings))
    views = [
        Lineage.of(mask, arch.mixer, most_open) if arch.mixer else _view(kernel, mask, window, rope, lengths, offsets)
        for window, rope in distinct
    ]
    numbers = np.array([distinct.index(setting) for setting in settings], np.int32)
    return numbers, jax.tree.map(lambda *arrays: jnp.stack(arrays), *views)


def _view(
    kernel: str,
    mask: CausalMask,
    window: int,
    rope: Rope | None = None,
    lengths: jax.Array | None = None,
    offsets: jax.Array | None = None,
) -> View:
    positions = mask.queries.position
    rotary = positions[..., None] + offsets if rope and rope.axes and offsets is not None else positions
    rope_table = rope.table(rotary, 0 if lengths is None else lengths) if rope else None
    return View(choice.attention_module(kernel).prepare(mask, window), rope_table, jnp.asarray(window), positions)


# Creating the parameters.


def _create_layers(architecture: Architecture, x: Hidden, mask: CausalMask) -> tuple[Hidden, dict[str, LayerOutput]]:
    """Adds each kind's stack of parameters to the calling module. Of the results, only the shapes mean anything."""
    outputs, reused = {}, _Carry.first(architecture, x).reused
    for kind, arch in architecture.by_kind().items():
        layer_input = jnp.zeros((*x.shape[:2], arch.layer_input_width), x.dtype) if arch.layer_input_width else None
        layers = stacked(Layer, arch.depth)(arch, "plain", name=kind or "layers")
        view = Lineage.of(mask, arch.mixer, most_open=1) if arch.mixer else _view("plain", mask, NO_WINDOW)
        x, outputs[kind] = layers(x, view, None, layer_input, reused.get(arch.keys_from))
    return x, outputs


class _KindsOfLayers(nn.Module):
    """Holds several kinds' stacks under one name."""

    @nn.compact
    def __call__(self, arch: Architecture, x: Hidden, mask: CausalMask) -> tuple[Hidden, dict[str, LayerOutput]]:
        return _create_layers(arch, x, mask)
