"""One layer of a decoder, and its attention. It sees only the tokens that its own device has.

Shapes: R rows of W tokens, and D features.
"""

import functools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from trainer.core import trees
from trainer.core.quantized import is_lazy
from trainer.core.trees import Tree
from trainer.hf.weight_names import is_adapter
from trainer.models.decoder import costs
from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.cache import Cache, CacheView, State, attend_to_cache
from trainer.models.decoder.feed_forward import feed_forward
from trainer.models.decoder.recurrent import Lineage, mixer
from trainer.models.kernels import Heads, PreparedMask, Sinks, choice
from trainer.models.layers.basic import Hidden, Linear, RMSNorm, activation, parameter
from trainer.models.layers.rope import rotate
from trainer.models.layers.weights import with_other_masks
from trainer.system import devices, placement
from trainer.system.placement import Axes
from trainer.tokens.mask import in_blocks


class View(NamedTuple):
    """What attention needs to know of the tokens. Layers with the same window and rotary embedding share one view."""

    mask: PreparedMask
    rope_table: jax.Array | None
    """[2, R, W, 1, pairs]"""
    window: jax.Array
    positions: jax.Array
    """[R, W]"""


class LayerOutput(NamedTuple):
    """What a layer gives beside the hidden states."""

    router_logits: jax.Array | None
    """[R, W, experts]"""
    to_cache: Cache | State | None


class Layer(nn.Module):
    architecture: Architecture
    kernel: str
    sequence_axes: Axes = ()
    """The mesh axes along which other devices have the rest of each row."""
    stretch: int | None = None
    """If set, the MLP takes so many tokens of each row at a time."""

    @nn.compact
    def __call__(
        self,
        x: Hidden,
        view: View | Lineage,
        cached: CacheView | None,
        layer_input: Hidden | None,
        reused: Cache | None,
    ) -> tuple[Hidden, LayerOutput]:
        """`layer_input` has this layer's own vectors for the tokens, and `reused` an earlier one's keys and values."""
        arch = self.architecture

        normed = _entering(arch, "input_layernorm", x)
        attended, to_cache = self._attend(normed, view, cached, reused)
        x += _leaving(arch, "post_attention_layernorm", attended)

        x, router_logits = _transformed(arch, x) if self.stretch is None else self._by_stretches(x, self.stretch)

        if layer_input is not None:
            x += layer_input if arch.adds_features else _gated_input(arch, x, layer_input)
        if arch.layer_scalar:
            x *= parameter(self, "layer_scalar", (1,), nn.initializers.ones).astype(x.dtype)
        return x, LayerOutput(router_logits, to_cache)

    @nn.nowrap
    def _attend(
        self, x: Hidden, view: View | Lineage, cached: CacheView | None, reused: Cache | None
    ) -> tuple[Hidden, Cache | State | None]:
        """Runs attention, or the mixer that this kind of layer has in its place."""
        if isinstance(view, Lineage):
            return mixer(self.architecture, self.sequence_axes)(x, view, cached)
        attention = SelfAttention(self.architecture, self.kernel, self.sequence_axes, name="self_attn")
        return attention(x, view, cached, reused)

    @nn.nowrap
    def _by_stretches(self, x: Hidden, size: int) -> tuple[Hidden, jax.Array | None]:
        """`_transformed`, in a loop. The backward pass computes each stretch again, so its wide values never add up."""
        params, half = self.variables["params"], _SecondHalf(self.architecture, parent=None)
        has_frozen_base = placement.current().is_mostly_frozen

        # A weight's gradient is summed over the stretches in the type that the weight has outside the loop.
        def widened(path: jax.tree_util.KeyPath, weight: Tree) -> Tree:
            is_frozen = is_lazy(weight) or (has_frozen_base and not is_adapter(trees.path_name(path)))
            return weight if is_frozen else trees.cast_floats(weight, jnp.float32)

        wide = jax.tree.map_with_path(widened, params, is_leaf=is_lazy)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def of_stretch(numbered: tuple[jax.Array, Hidden]) -> Tree:
            number, stretch = numbered
            return half.apply({"params": with_other_masks(wide, number)}, stretch)

        stretches = in_blocks(x, math.ceil(x.shape[1] / math.ceil(x.shape[1] / size)))  # Equal ones need no padding.
        results = jax.lax.map(of_stretch, (jnp.arange(len(stretches)), stretches))
        return jax.tree.map(lambda y: y.swapaxes(0, 1).reshape(len(x), -1, y.shape[-1])[:, : x.shape[1]], results)


def _transformed(arch: Architecture, x: Hidden) -> tuple[Hidden, jax.Array | None]:
    """The half of a layer that takes each token alone. It adds its modules to the calling one."""
    # Checkpoints with no norm after attention give its name to the norm before the MLP.
    normed = _entering(arch, "pre_feedforward_layernorm" if arch.norm_outputs else "post_attention_layernorm", x)
    transformed, router_logits = feed_forward(arch, normed, residual=x)
    return x + _leaving(arch, "post_feedforward_layernorm", transformed), router_logits


class _SecondHalf(nn.Module):
    """Runs `_transformed` on a `Layer`'s parameters."""

    architecture: Architecture

    @nn.compact
    def __call__(self, x: Hidden) -> tuple[Hidden, jax.Array | None]:
        return _transformed(self.architecture, x)


def _entering(arch: Architecture, norm_name: str, x: Hidden) -> Hidden:
    """The input of attention or of the MLP: the hidden states, after a norm if the architecture has one there."""
    if devices.current().pins_layout:
        x = with_layout_constraint(x, Layout(major_to_minor=(0, 1, 2)))
    return arch.norm(norm_name)(x) if arch.norm_inputs else x


def _leaving(arch: Architecture, norm_name: str, y: Hidden) -> Hidden:
    """What attention or the MLP adds to the hidden states: its output, after any norm and scale."""
    if arch.norm_outputs:
        y = arch.norm(norm_name)(y)
    if arch.residual_scale != 1:  # In 16 bits, the scale itself would be rounded, the same way in every layer.
        y = (y.astype(jnp.float32) * arch.residual_scale).astype(y.dtype)
    return y


def _gated_input(arch: Architecture, x: Hidden, layer_input: Hidden) -> Hidden:
    """What a layer of Gemma 4 adds to the hidden states for its own embedding of the tokens."""
    gate = activation(arch.activation)(Linear(arch.layer_input_width, use_bias=False, name="per_layer_input_gate")(x))
    projected = Linear(arch.width, use_bias=False, name="per_layer_projection")(gate * layer_input)
    return arch.norm("post_per_layer_input_norm")(projected)


def attention_kernel(arch: Architecture, wanted: str | None, dtype: DTypeLike) -> str:
    """Chooses the kernel for one kind of layer."""
    group, is_capped = arch.heads // arch.key_heads, arch.attention_cap is not None
    return choice.attention(wanted, dtype, arch.head_size, group, arch.attention_sinks, is_capped)


class SelfAttention(nn.Module):
    architecture: Architecture
    kernel: str
    sequence_axes: Axes

    @nn.compact
    def __call__(
        self, x: Hidden, view: View, cached: CacheView[Cache] | None, reused: Cache | None = None
    ) -> tuple[Hidden, Cache | None]:
        """Returns the output, and the layer's keys and values. With `keys_from`, it is given another's instead."""
        arch = self.architecture
        continues = cached is not None and cached.continues
        # Splitting into heads can transpose the weight, which is not worth it for a few tokens in each row.
        projected = self._project(x, None if continues else arch.head_size)

        query = projected["q_proj"]
        if arch.gated_attention:
            query, gate = jnp.unstack(query.reshape(*x.shape[:2], arch.heads, 2, -1), axis=3)
        query = _scaled(arch, _rotated(_normed(arch, "q_norm", query), view), view.positions)
        if reused is None:
            key = _rotated(_normed(arch, "k_norm", projected["k_proj"]), view)
            value = projected["k_proj" if arch.values_from_keys else "v_proj"]
            if arch.norm_values:
                value = RMSNorm(arch.epsilon, use_weight=False)(value)
        else:
            key, value = reused.keys.swapaxes(1, 2), reused.values.swapaxes(1, 2)
        new = Cache(key.swapaxes(1, 2), value.swapaxes(1, 2))

        if cached is not None and continues:
            attended = attend_to_cache(cached, view.window, query, new, self._sinks(), arch.attention_cap)
        else:
            # Each device keeps its own queries, and gathers the keys and values of the whole row for this layer.
            key = placement.whole_rows(key, self.sequence_axes)
            value = placement.whole_rows(value, self.sequence_axes)
            attended = _attend_by_head(self.kernel, query, key, value, view.mask, self._sinks(), arch.attention_cap)
        if arch.gated_attention:
            attended *= jax.nn.sigmoid(gate)

        mixed = Linear(arch.width, arch.output_bias, name="o_proj")(attended.reshape(*x.shape[:2], -1))
        return checkpoint_name(mixed, costs.MIXED), new if reused is None else None

    @nn.nowrap
    def _project(self, x: Hidden, head_size: int | None) -> dict[str, Heads]:
        """Returns the result of each of the architecture's `projected_heads`."""
        arch = self.architecture
        widths = {name: heads * arch.head_size for name, heads in arch.projected_heads.items()}
        if arch.fused_qkv:
            fused = Linear(arch.projected_width, arch.qkv_bias, name="qkv_proj")(x)
            parts = jax.lax.split(fused, list(widths.values()), axis=2)
        else:
            parts = [Linear(width, arch.qkv_bias, name=name)(x, head_size) for name, width in widths.items()]
        return {
            name: checkpoint_name(part.reshape(*x.shape[:2], -1, arch.head_size), costs.HEADS)
            for name, part in zip(widths, parts, strict=True)
        }

    @nn.nowrap
    def _sinks(self) -> Sinks | None:
        if not self.architecture.attention_sinks:
            return None
        return parameter(self, "sinks", (self.architecture.heads,), nn.initializers.zeros).astype(jnp.float32)


def _normed(arch: Architecture, name: str, heads: Heads) -> Heads:
    if arch.norm_across_heads:
        return arch.norm(name)(heads.reshape(*heads.shape[:2], -1)).reshape(heads.shape)
    return arch.norm(name)(heads) if arch.norm_heads else heads


def _rotated(heads: Heads, view: View) -> Heads:
    return heads if view.rope_table is None else rotate(heads, view.rope_table)


def _scaled(arch: Architecture, query: Heads, positions: jax.Array) -> Heads:
    if arch.query_growth is None:
        return query * arch.query_scale
    strength, span = arch.query_growth
    scales = arch.query_scale * (1 + strength * jnp.log1p(positions // span))
    return (query * scales[..., None, None]).astype(query.dtype)


def _attend_by_head(
    kernel: str,
    query: Heads,
    key: Heads,
    value: Heads,
    mask: PreparedMask,
    sinks: Sinks | None = None,
    cap: float | None = None,
) -> Heads:
    """Runs the kernel for scaled queries and a mask that it prepared. Each device takes its share of the heads.

    `sinks` [H] and the soft `cap` are as in `dense_attention`.
    """
    heads, key_heads = query.shape[2], key.shape[2]
    axes = placement.dividing(("tp",), heads)
    # With fewer key heads than devices, several devices get a copy of the same one.
    copies = math.lcm(key_heads, placement.size_of(axes)) // key_heads
    key, value = (jnp.repeat(x, copies, axis=2) for x in (key, value))
    by_head = PartitionSpec(None, None, axes or None)
    specs = (by_head, by_head, by_head, PartitionSpec(), PartitionSpec(axes or None))
    local = functools.partial(choice.attention_module(kernel).attend, cap=cap)
    return placement.per_device(local, placement.open_axes(), specs, by_head)(query, key, value, mask, sinks)
