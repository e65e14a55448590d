"""The body of ModernBERT over packed rows: rotary positions, local and global layers, norms first, and a gated MLP."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.models.encoder.stack import EncoderShape
from trainer.models.layers import Embed, LayerNorm, Linear, activation, dense_attention, stacked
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


class _Layer(nn.Module):
    shape: ModernBertShape
    train: bool
    has_attention_norm: bool = True

    @nn.compact
    def __call__(
        self, carry: tuple[jax.Array, jax.Array], masks: jax.Array, tables: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], None]:
        """`carry` has the hidden states and this layer's number. `masks` and `tables` are global first, then local."""
        shape, (x, number) = self.shape, carry
        kind = jnp.array(shape.is_local, jnp.int32)[number]

        def drop(values: jax.Array, rate: float) -> jax.Array:
            return nn.Dropout(rate, deterministic=not self.train)(values)

        normed = shape.norm("attention_norm")(x) if self.has_attention_norm else x
        fused = Linear(3 * shape.width, shape.attention_bias, name="qkv")(normed)
        query, key, value = jnp.split(fused.reshape(*x.shape[:2], 3 * shape.heads, -1), 3, axis=2)
        query, key = rotate(query, tables[kind]), rotate(key, tables[kind])
        dropout = nn.Dropout(shape.attention_dropout, deterministic=not self.train)
        mixed = dense_attention(query, key, value, masks[kind], scale=query.shape[-1] ** -0.5, dropout=dropout)
        attended = Linear(shape.width, shape.attention_bias, name="attention_output")(mixed.reshape(x.shape))
        x += drop(attended, shape.attention_output_dropout)

        gate, up = jnp.split(Linear(2 * shape.mlp_width, shape.mlp_bias, name="up")(shape.norm("mlp_norm")(x)), 2, -1)
        inner = drop(activation(shape.activation)(gate) * up, shape.mlp_dropout)
        return (x + Linear(shape.width, shape.mlp_bias, name="down")(inner), number + 1), None


class ModernBertStack(nn.Module):
    """Turns `input_ids`, `positions` and `segment_ids` into hidden states [R, W, D]."""

    shape: ModernBertShape
    remat: bool = False

    @nn.compact
    def __call__(self, batch: TokenBatch, train: bool) -> jax.Array:
        shape, segments, positions = self.shape, batch["segment_ids"], batch["positions"]
        together = segments[:, :, None] == segments[:, None]
        masks = jnp.stack([together, together & (abs(positions[:, :, None] - positions[:, None]) <= shape.reach)])
        tables = jnp.stack([shape.global_rope.table(positions), shape.local_rope.table(positions)])
        x = Embed(shape.vocab_size, shape.width, shape.padding_id, name="word_embeddings")(batch["input_ids"])
        x = nn.Dropout(shape.dropout, deterministic=not train)(shape.norm("embeddings_norm")(x))
        # The first layer lacks a norm, so it can't be stacked with the others.
        first = (nn.remat(_Layer) if self.remat else _Layer)(shape, train, has_attention_norm=False, name="first_layer")
        carry, _ = first((x, jnp.int32(0)), masks, tables)
        if shape.depth > 1:
            others = stacked(_Layer, shape.depth - 1, remat=self.remat)(shape, train, name="layer")
            carry, _ = others(carry, masks, tables)
        return shape.norm("final_norm")(carry[0])


def prediction_head(shape: ModernBertShape, x: jax.Array) -> jax.Array:
    """The layer before the output layer of every task. It is pretrained too."""
    x = activation(shape.head_activation)(Linear(shape.width, shape.head_bias, name="pooler")(x))
    return shape.norm("pooler_norm")(x)
