"""The body of a BERT-family encoder, over packed rows. The layers are one scanned module."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.models.kernels import Heads
from trainer.models.layers import Embed, LayerNorm, Linear, activation, dense_attention, stacked
from trainer.models.layers.basic import Hidden
from trainer.tokens.batch import TokenBatch

__all__ = ["EncoderShape", "EncoderStack"]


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
    def attend(self, query: Heads, key: Heads, value: Heads, allowed: jax.Array, *, use_bias: bool = True) -> Hidden:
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
