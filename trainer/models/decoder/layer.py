"""One layer of a decoder, for the tokens that one device has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint

from trainer.models.decoder.cache import Cache
from trainer.models.decoder.families import Architecture
from trainer.models.layers import remat, rope
from trainer.models.layers.attention import attend
from trainer.models.layers.basic import LayerNorm, Linear, RMSNorm, activation
from trainer.models.layers.experts import MixtureOfExperts
from trainer.system import devices
from trainer.system.placement import Axes, whole_rows

AttendToCache = Callable[[jax.Array, Cache], jax.Array]
"""Attention while decoding: from a token's query, and its own key and value, to the output."""


class View(NamedTuple):
    """What a layer knows of the tokens. Layers with the same window and the same rotary embedding share one."""

    mask: Any
    """As the attention kernel prepared it."""
    rope_table: jax.Array | None
    window: jax.Array


def make_norm(architecture: Architecture, name: str) -> nn.Module:
    if architecture.layer_norm:
        return LayerNorm(architecture.epsilon, name=name)
    return RMSNorm(architecture.epsilon, architecture.norm_offset, name=name)


def _row_major(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout(major_to_minor=(0, 1, 2))) if devices.current().pins_layout else x


class SelfAttention(nn.Module):
    architecture: Architecture
    kernel: str
    sequence_axes: Axes

    @nn.compact
    def __call__(self, x: jax.Array, view: View, attend_to_cache: AttendToCache | None) -> tuple[jax.Array, Cache]:
        arch = self.architecture
        if arch.fused_qkv:
            projected = jnp.split(Linear(3 * arch.width, arch.qkv_bias, name="qkv_proj")(x), 3, axis=-1)
        else:
            heads = {"q_proj": arch.heads, "k_proj": arch.key_heads, "v_proj": arch.key_heads}
            projected = [
                Linear(count * arch.head_size, arch.qkv_bias, name=name)(x, arch.head_size)
                for name, count in heads.items()
            ]
        query, key, value = (
            checkpoint_name(y.reshape(*x.shape[:2], -1, arch.head_size), remat.HEADS) for y in projected
        )
        if arch.norm_heads:
            query, key = make_norm(arch, "q_norm")(query), make_norm(arch, "k_norm")(key)
        if view.rope_table is not None:
            query, key = rope.rotate(query, view.rope_table), rope.rotate(key, view.rope_table)
        query *= arch.query_scale

        new = Cache(key, value)
        if attend_to_cache is not None:
            output = attend_to_cache(query, new)
        else:
            # Each device keeps its own queries, and borrows the keys and values of the whole row for this layer.
            key, value = (whole_rows(own, self.sequence_axes) for own in (key, value))
            output = attend(self.kernel, query, key, value, view.mask)
        mixed = Linear(arch.width, arch.output_bias, name="o_proj")(output.reshape(*x.shape[:2], -1))
        return checkpoint_name(mixed, remat.MIXED), new


class Mlp(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        arch, activate = self.architecture, activation(self.architecture.activation)
        inner = checkpoint_name(Linear(arch.mlp_width, arch.mlp_bias, name="up_proj")(x), remat.UP)
        if arch.gated_mlp:
            inner *= activate(checkpoint_name(Linear(arch.mlp_width, arch.mlp_bias, name="gate_proj")(x), remat.GATE))
        else:
            inner = activate(inner)
        return checkpoint_name(Linear(arch.width, arch.mlp_bias, name="down_proj")(inner), remat.DOWN)


class Layer(nn.Module):
    architecture: Architecture
    kernel: str
    sequence_axes: Axes = ()
    """The mesh axes along which other devices have the rest of each row."""

    @nn.compact
    def __call__(self, x: jax.Array, view: View, attend_to_cache: AttendToCache | None) -> tuple[jax.Array, Any]:
        arch = self.architecture
        attention = SelfAttention(arch, self.kernel, self.sequence_axes, name="self_attn")
        y, new = attention(make_norm(arch, "input_layernorm")(_row_major(x)), view, attend_to_cache)
        x += make_norm(arch, "post_attention_layernorm")(y) if arch.norm_outputs else y

        y = make_norm(arch, "pre_feedforward_layernorm" if arch.norm_outputs else "post_attention_layernorm")(
            _row_major(x)
        )
        if arch.experts:
            y, router_logits = MixtureOfExperts(arch, name="block_sparse_moe")(y)
        else:
            y, router_logits = Mlp(arch, name="mlp")(y), None
        x += make_norm(arch, "post_feedforward_layernorm")(y) if arch.norm_outputs else y
        return x, (router_logits, new)
