"""The body of ModernBERT over packed rows: rotary positions, local and global layers, norms first, and a gated MLP."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.models.encoder.stack import EncoderLayer, EncoderShape
from trainer.models.layers import Embed, LayerNorm, Linear, activation, stacked
from trainer.models.layers.basic import Hidden
from trainer.models.layers.rope import Rope, rotate
from trainer.tokens.batch import TokenBatch

__all__ = ["ModernBertShape", "ModernBertStack", "prediction_head"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModernBertShape(EncoderShape):
    """What ModernBERT's config says beyond BERT's."""

    is_local: tuple[bool, ...]
    """For each layer, whether a token sees only those within `reach` positions on either side."""
    reach: int
    global_rope: Rope
    local_rope: Rope
    norm_bias: bool
    attention_bias: bool
    mlp_bias: bool
    mlp_dropout: float
    head_bias: bool
    head_activation: str

    def norm(self, name: str) -> LayerNorm:
        return LayerNorm(self.epsilon, use_bias=self.norm_bias, name=name)


class _Carry(NamedTuple):
    hidden: Hidden
    layer: jax.Array
    """The number of the next layer."""


class _ModernBertLayer(EncoderLayer):
    shape: ModernBertShape
    has_attention_norm: bool = True

    @nn.compact
    def __call__(self, carry: _Carry, masks: jax.Array, tables: jax.Array) -> tuple[_Carry, None]:
        """`masks` and the rotary `tables` have the global one first, and then the local one."""
        shape, x = self.shape, carry.hidden
        kind = jnp.array(shape.is_local, jnp.int32)[carry.layer]

        normed = shape.norm("attention_norm")(x) if self.has_attention_norm else x
        fused = Linear(3 * shape.width, shape.attention_bias, name="qkv")(normed)
        query, key, value = jnp.split(fused.reshape(*x.shape[:2], 3 * shape.heads, -1), 3, axis=2)
        query, key = rotate(query, tables[kind]), rotate(key, tables[kind])
        x += self.attend(query, key, value, masks[kind], use_bias=shape.attention_bias)

        normed = shape.norm("mlp_norm")(x)
        gate, up = jnp.split(Linear(2 * shape.mlp_width, shape.mlp_bias, name="up")(normed), 2, -1)
        inner = self.dropout(shape.mlp_dropout)(activation(shape.activation)(gate) * up)
        x += Linear(shape.width, shape.mlp_bias, name="down")(inner)
        return _Carry(x, carry.layer + 1), None


class ModernBertStack(nn.Module):
    """Turns `input_ids`, `positions` and `segment_ids` into hidden states [R, W, D]."""

    shape: ModernBertShape
    remat: bool = False

    @nn.compact
    def __call__(self, batch: TokenBatch, train: bool) -> Hidden:
        shape, segments, positions = self.shape, batch["segment_ids"], batch["positions"]
        together = segments[:, :, None] == segments[:, None]
        masks = jnp.stack([together, together & (abs(positions[:, :, None] - positions[:, None]) <= shape.reach)])
        tables = jnp.stack([shape.global_rope.table(positions), shape.local_rope.table(positions)])
        x = Embed(shape.vocab_size, shape.width, shape.padding_id, name="word_embeddings")(batch["input_ids"])
        x = nn.Dropout(shape.dropout, deterministic=not train)(shape.norm("embeddings_norm")(x))
        # The first layer lacks a norm, so it can't be stacked with the others.
        layer = nn.remat(_ModernBertLayer) if self.remat else _ModernBertLayer
        first = layer(shape, train, has_attention_norm=False, name="first_layer")
        carry, _ = first(_Carry(x, jnp.int32(0)), masks, tables)
        if shape.depth > 1:
            others = stacked(_ModernBertLayer, shape.depth - 1, remat=self.remat)(shape, train, name="layer")
            carry, _ = others(carry, masks, tables)
        return shape.norm("final_norm")(carry.hidden)


def prediction_head(shape: ModernBertShape, x: jax.Array) -> jax.Array:
    """The layer before the output layer of every task. It is pretrained too."""
    x = activation(shape.head_activation)(Linear(shape.width, shape.head_bias, name="pooler")(x))
    return shape.norm("pooler_norm")(x)
