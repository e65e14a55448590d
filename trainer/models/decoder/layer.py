"""One layer of a decoder. It sees only the tokens that its own device has."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.cache import Cache, CacheView
from trainer.models.decoder.feed_forward import feed_forward
from trainer.models.decoder.recurrent import Lineage, mixer
from trainer.models.decoder.self_attention import SelfAttention, View
from trainer.models.decoder.states import State
from trainer.models.layers.basic import Hidden, Linear, activation, parameter
from trainer.system import devices
from trainer.system.placement import Axes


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

    @nn.compact
    def __call__(
        self,
        x: Hidden,
        view: View | Lineage,
        cached: CacheView | None,
        layer_input: Hidden | None,
        reused: Cache | None,
    ) -> tuple[Hidden, LayerOutput]:
        """`layer_input` is this layer's embedding of the tokens, and `reused` an earlier layer's keys and values."""
        arch = self.architecture

        normed = _entering(arch, "input_layernorm", x)
        attended, to_cache = self._attend(normed, view, cached, reused)
        x += _leaving(arch, "post_attention_layernorm", attended)

        # Checkpoints with no norm after attention give its name to the norm before the MLP.
        normed = _entering(arch, "pre_feedforward_layernorm" if arch.norm_outputs else "post_attention_layernorm", x)
        transformed, router_logits = feed_forward(arch, normed, residual=x)
        x += _leaving(arch, "post_feedforward_layernorm", transformed)

        if layer_input is not None:
            x += _gated_input(arch, x, layer_input)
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
