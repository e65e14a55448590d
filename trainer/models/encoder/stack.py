"""The body of a BERT-family encoder, over packed rows. The layers are one scanned module."""

import dataclasses

import flax.linen as nn
import jax

from trainer.models.layers import Embed, LayerNorm, Linear, activation, dense_attention, stacked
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


class _Layer(nn.Module):
    shape: EncoderShape
    train: bool

    @nn.compact
    def __call__(self, x: jax.Array, allowed: jax.Array) -> tuple[jax.Array, None]:
        shape = self.shape

        def drop(values: jax.Array, rate: float) -> jax.Array:
            return nn.Dropout(rate, deterministic=not self.train)(values)

        query, key, value = (
            Linear(shape.width, name=name)(x).reshape(*x.shape[:2], shape.heads, -1)
            for name in ("query", "key", "value")
        )
        dropout = nn.Dropout(shape.attention_dropout, deterministic=not self.train)
        mixed = dense_attention(query, key, value, allowed, scale=query.shape[-1] ** -0.5, dropout=dropout)
        attended = Linear(shape.width, name="attention_output")(mixed.reshape(x.shape))
        x = LayerNorm(shape.epsilon, name="attention_norm")(x + drop(attended, shape.attention_output_dropout))
        inner = activation(shape.activation)(Linear(shape.mlp_width, name="up")(x))
        x += drop(Linear(shape.width, name="down")(inner), shape.dropout)
        return LayerNorm(shape.epsilon, name="output_norm")(x), None


class EncoderStack(nn.Module):
    """Turns `input_ids`, `positions`, `token_type_ids` and `segment_ids` into hidden states [R, W, D]."""

    shape: EncoderShape
    remat: bool = False

    @nn.compact
    def __call__(self, batch: TokenBatch, train: bool) -> jax.Array:
        shape, segments = self.shape, batch["segment_ids"]
        x = Embed(shape.vocab_size, shape.width, shape.padding_id, name="word_embeddings")(batch["input_ids"])
        x += Embed(shape.max_positions, shape.width, name="position_embeddings")(batch["positions"])
        if shape.token_types:
            x += Embed(shape.token_types, shape.width, name="token_type_embeddings")(batch["token_type_ids"])
        x = nn.Dropout(shape.dropout, deterministic=not train)(LayerNorm(shape.epsilon, name="embeddings_norm")(x))
        layers = stacked(_Layer, shape.depth, remat=self.remat)(shape, train, name="layer")
        return layers(x, segments[:, :, None] == segments[:, None])[0]
