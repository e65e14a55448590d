"""The encoder or the decoder of a T5. Its layers are one scanned module.

Shapes: R rows, W width, H heads, D hidden size.
"""

import dataclasses
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from trainer.models.layers import Embed, Linear, RMSNorm, activation, dense_attention, stacked

__all__ = ["T5Shape", "T5Stack", "Visible"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Shape:
    """The sizes and settings that decide what one stack of a T5 computes."""

    depth: int
    heads: int
    head_size: int
    mlp_width: int
    gated: bool
    activation: str
    epsilon: float
    buckets: int
    max_distance: int


class Visible(NamedTuple):
    """The encoder's output [R, W, D], and a mask [R, W, W] of the places in it that each decoder token may see."""

    states: jax.Array
    allowed: jax.Array


class Attention(nn.Module):
    shape: T5Shape

    @nn.compact
    def __call__(self, x: jax.Array, source: jax.Array, allowed: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        heads, size = self.shape.heads, self.shape.head_size
        query, key, value = (
            Linear(heads * size, use_bias=False, name=name)(y).reshape(*y.shape[:2], heads, size)
            for name, y in (("q", x), ("k", source), ("v", source))
        )
        output = dense_attention(query, key, value, allowed, bias=bias).reshape(*x.shape[:2], -1)  # T5 has no scale.
        # A token that may see nothing would otherwise get the mean of all the row's examples.
        return Linear(x.shape[-1], use_bias=False, name="o")(jnp.where(allowed.any(-1, keepdims=True), output, 0))


class Mlp(nn.Module):
    shape: T5Shape

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def expand(name: str) -> jax.Array:
            inner = Linear(self.shape.mlp_width, use_bias=False, name=name)(x)
            return inner.astype(jnp.float32) if x.dtype == jnp.float16 else inner  # What follows overflows float16.

        activate = activation(self.shape.activation)
        inner = activate(expand("wi_0")) * expand("wi_1") if self.shape.gated else activate(expand("wi"))
        return Linear(x.shape[-1], use_bias=False, name="wo")(inner)


class Block(nn.Module):
    shape: T5Shape
    dtype: jnp.dtype

    @nn.compact
    def __call__(
        self, x: jax.Array, allowed: jax.Array, bias: jax.Array, encoded: Visible | None
    ) -> tuple[jax.Array, None]:
        def norm(x: jax.Array, name: str) -> jax.Array:
            return RMSNorm(self.shape.epsilon, name=name)(x).astype(self.dtype)

        y = norm(x, "self_norm")
        x += Attention(self.shape, name="self_attention")(y, y, allowed, bias)
        if encoded is not None:
            x += Attention(self.shape, name="cross_attention")(norm(x, "cross_norm"), *encoded)
        return x + Mlp(self.shape, name="mlp")(norm(x, "mlp_norm")), None


class T5Stack(nn.Module):
    """Turns embeddings into hidden states. Given `encoded` it is a decoder."""

    shape: T5Shape
    remat: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, allowed: jax.Array, encoded: Visible | None = None) -> jax.Array:
        """`allowed` [R, W, W] may join only tokens of one sequence, and a sequence must be contiguous."""
        # The policy keeps the layers' projections but no attention weights, which are quadratic in the width.
        policy = None if self.remat else jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        blocks = stacked(Block, self.shape.depth, remat=True, policy=policy)
        bias = self._position_bias(x.shape[1], two_sided=encoded is None)
        # The residual stream outgrows float16 in trained models, so it stays in float32.
        hidden, _ = blocks(self.shape, x.dtype, name="block")(x.astype(jnp.float32), allowed, bias, encoded)
        return RMSNorm(self.shape.epsilon, name="final_layer_norm")(hidden).astype(x.dtype)

    def _position_bias(self, width: int, *, two_sided: bool) -> jax.Array:
        """Returns one bias [H, W, W] for all rows. That is enough because each sequence is contiguous in its row."""
        shape = self.shape
        table = Embed(shape.buckets, shape.heads, name="position_bias").weight.astype(jnp.float32)
        buckets = bucket_of(np.arange(1 - width, width + 1), shape.buckets, shape.max_distance, two_sided=two_sided)
        # No gathers here: their gradient is a scatter-add, which is not repeatable on accelerators.
        by_offset = jnp.where(buckets == np.arange(shape.buckets)[:, None, None], table[..., None], 0).sum(0)
        # Cutting copies of this line into rows that are one shorter shifts each row by one more.
        skewed = jnp.tile(by_offset, width)[:, :-width].reshape(shape.heads, width, -1)
        return skewed[..., width - 1 :]


def bucket_of(offsets: np.ndarray, buckets: int, max_distance: int, *, two_sided: bool) -> np.ndarray:
    """Maps offsets from query to key to buckets: one for each short distance, then logarithmically wider ones."""
    per_side = buckets // 2 if two_sided else buckets
    exact = per_side // 2
    distances = np.abs(offsets) if two_sided else np.maximum(-offsets, 0)
    # In float32, as the checkpoints were trained: rounding decides the distances on a border.
    growth = np.log(np.maximum(distances / exact, 1)).astype(np.float32) / np.float32(math.log(max_distance / exact))
    far = np.minimum(exact + (growth * np.float32(per_side - exact)).astype(int), per_side - 1)
    on_a_side = np.where(distances < exact, distances, far)
    return np.where(offsets > 0, on_a_side + per_side, on_a_side) if two_sided else on_a_side
