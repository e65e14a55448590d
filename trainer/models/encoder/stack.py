"""The bodies of the encoders, over packed rows. The layers are one scanned module.

BERT has learned positions and norms last. ModernBERT has rotary positions, local and global layers, norms first, and a
gated MLP.
"""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.models.kernels import Heads
from trainer.models.layers import Embed, LayerNorm, Linear, activation, dense_attention, stacked
from trainer.models.layers.basic import Hidden
from trainer.models.layers.rope import Rope, rotate
from trainer.tokens.batch import TokenBatch


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderShape:
    """The sizes and settings that decide what an encoder computes."""

    vocab_size: int
    max_positions: int
    token_types: int
    padding_id: int | None
    width: int
    mlp_width: int
    depth: int
    heads: int
    activation: str
    epsilon: float
    dropout: float
    attention_dropout: float
    attention_output_dropout: float
    pooled_dropout: float
    token_dropout: float
    span_dropout: float
    pooler_input_dropout: float | None = None
    pools_by_mean: bool = False
    """Whether a sequence's head reads the mean of its tokens, and not the first."""
    positions_follow_padding: bool = False
    """Whether the first token's position is `padding_id + 1`, as in RoBERTa."""

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence."""
        return self.max_positions - ((self.padding_id or 0) + 1 if self.positions_follow_padding else 0)


class EncoderLayer(nn.Module):
    """What the layers of all families have in common. Flax numbers the dropouts, so their order decides their keys."""

    shape: EncoderShape
    train: bool

    @nn.nowrap
    def dropout(self, rate: float) -> nn.Dropout:
        return nn.Dropout(rate, deterministic=not self.train)

    @nn.nowrap
    def attend(
        self, query: Heads, key: Heads, value: Heads, allowed: jax.Array | None, *, use_bias: bool = True
    ) -> Hidden:
        shape = self.shape
        dropout = self.dropout(shape.attention_dropout)
        mixed = dense_attention(query, key, value, allowed, scale=query.shape[-1] ** -0.5, dropout=dropout)
        attended = Linear(shape.width, use_bias, name="attention_output")(mixed.reshape(*query.shape[:2], -1))
        return self.dropout(shape.attention_output_dropout)(attended)


class _BertLayer(EncoderLayer):
    @nn.compact
    def __call__(self, x: Hidden, allowed: jax.Array) -> tuple[Hidden, None]:
        shape = self.shape
        query, key, value = (
            Linear(shape.width, name=name)(x).reshape(*x.shape[:2], shape.heads, -1)
            for name in ("query", "key", "value")
        )
        x += self.attend(query, key, value, allowed)
        x = LayerNorm(shape.epsilon, name="attention_norm")(x)

        inner = activation(shape.activation)(Linear(shape.mlp_width, name="up")(x))
        x += self.dropout(shape.dropout)(Linear(shape.width, name="down")(inner))
        return LayerNorm(shape.epsilon, name="output_norm")(x), None


class EncoderStack(nn.Module):
    """Turns `input_ids`, `positions`, `token_type_ids` and `segment_ids` into hidden states [R, W, D]."""

    shape: EncoderShape
    remat: bool = False

    @nn.compact
    def __call__(self, batch: TokenBatch, train: bool) -> Hidden:
        shape, segments = self.shape, batch["segment_ids"]
        x = Embed(shape.vocab_size, shape.width, shape.padding_id, name="word_embeddings")(batch["input_ids"])
        padding = shape.padding_id if shape.positions_follow_padding else None
        positions = batch["positions"] if padding is None else _positions_after(padding, batch)
        x += Embed(shape.max_positions, shape.width, padding, name="position_embeddings")(positions)
        if shape.token_types:  # A model with one type doesn't tell the texts of a pair apart.
            types = batch["token_type_ids"] if shape.token_types > 1 else jnp.zeros_like(positions)
            x += Embed(shape.token_types, shape.width, name="token_type_embeddings")(types)
        x = nn.Dropout(shape.dropout, deterministic=not train)(LayerNorm(shape.epsilon, name="embeddings_norm")(x))
        layers = stacked(_BertLayer, shape.depth, remat=self.remat)(shape, train, name="layer")
        return layers(x, segments[:, :, None] == segments[:, None])[0]


def _positions_after(padding_id: int, batch: TokenBatch) -> jax.Array:
    """Counts each example's tokens from `padding_id + 1`. A pad token in its text is skipped, and gets `padding_id`."""
    counted = batch["input_ids"] != padding_id
    before = counted.cumsum(1) - counted
    starts = jnp.arange(counted.shape[1]) - batch["positions"]
    return padding_id + counted * (1 + before - jnp.take_along_axis(before, starts, axis=1))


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
