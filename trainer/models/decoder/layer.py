"""One layer of a decoder. It sees only the tokens that its own device has."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from trainer.core.trees import Tree
from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.cache import Cache, CacheView
from trainer.models.decoder.feed_forward import feed_forward
from trainer.models.decoder.layer_inputs import gated_input
from trainer.models.decoder.norms import norm
from trainer.models.decoder.recurrent import Lineage, mixer
from trainer.models.decoder.self_attention import SelfAttention, View
from trainer.models.layers import parameter
from trainer.system import devices
from trainer.system.placement import Axes


def _row_major(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout(major_to_minor=(0, 1, 2))) if devices.current().pins_layout else x


def _block_input(arch: Architecture, norm_name: str, x: jax.Array) -> jax.Array:
    return norm(arch, norm_name)(_row_major(x)) if arch.norm_inputs else _row_major(x)


def _block_output(arch: Architecture, norm_name: str, y: jax.Array) -> jax.Array:
    y = norm(arch, norm_name)(y) if arch.norm_outputs else y
    # In 16 bits, the scale itself would be rounded, the same way in every layer.
    return y if arch.residual_scale == 1 else (y.astype(jnp.float32) * arch.residual_scale).astype(y.dtype)


class Layer(nn.Module):
    architecture: Architecture
    kernel: str
    sequence_axes: Axes = ()
    """The mesh axes along which other devices have the rest of each row."""

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        view: View | Lineage,
        cached: CacheView | None,
        own_input: jax.Array | None,
        reused: Cache | None,
    ) -> tuple[jax.Array, Tree]:
        arch = self.architecture
        y = _block_input(arch, "input_layernorm", x)
        if isinstance(view, Lineage):
            y, new = mixer(arch, self.sequence_axes)(y, view, cached)
        else:
            y, new = SelfAttention(arch, self.kernel, self.sequence_axes, name="self_attn")(y, view, cached, reused)
        x += _block_output(arch, "post_attention_layernorm", y)

        y = _block_input(arch, "pre_feedforward_layernorm" if arch.norm_outputs else "post_attention_layernorm", x)
        y, router_logits = feed_forward(arch, y, x)
        x += _block_output(arch, "post_feedforward_layernorm", y)

        if own_input is not None:
            x += gated_input(arch, x, own_input)
        if arch.layer_scalar:
            x *= parameter(self, "layer_scalar", (1,), nn.initializers.ones).astype(x.dtype)
        return x, (router_logits, new)
