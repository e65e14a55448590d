"""The SigLIP image encoder, the connectors to a decoder, and a loop that encodes only the tiles in use.

Shapes: R rows, T tile slots, S pixels a side, N patches, D width.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import DTypeLike

from trainer.errors import ModelError
from trainer.models.layers import Embed, LayerNorm, Linear, RMSNorm, activation, dense_attention, parameter, stacked
from trainer.models.pretrained import HfConfig

Leaves = dict[str, jax.Array]
_Saved = tuple[Leaves, Leaves, jax.Array, jax.Array]
Encode = Callable[[Leaves, jax.Array], jax.Array]

_MOST_PATCHES_KEPT = 1024  # At 4,096, the attention weights of Gemma 3's encoder take 1 GB in each of 27 layers.


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionArchitecture:
    width: int
    mlp_width: int
    depth: int
    heads: int
    patch_size: int
    positions_per_side: int
    scales_positions: bool
    """Whether the learned positions are spread over a tile of any size. Otherwise each patch has its own."""
    activation: str
    epsilon: float
    pixel_scale: tuple[float, ...]
    pixel_shift: tuple[float, ...]
    """A byte becomes `byte * pixel_scale - pixel_shift`, by channel."""

    @classmethod
    def read(cls, config: HfConfig, processor: Mapping[str, Any], *, scales_positions: bool) -> Self:
        """Reads transformers' vision config and the image processor's settings."""
        if config.num_channels != 3:
            raise ModelError(f"The model's config sets num_channels={config.num_channels}; only RGB is implemented.")
        activation(config.hidden_act)
        factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1.0
        mean, std = processor.get("image_mean", 0.5), processor.get("image_std", 0.5)
        if not processor.get("do_normalize", True):
            mean, std = 0.0, 1.0
        return cls(
            width=config.hidden_size,
            mlp_width=config.intermediate_size,
            depth=config.num_hidden_layers,
            heads=config.num_attention_heads,
            patch_size=config.patch_size,
            positions_per_side=config.image_size // config.patch_size,
            scales_positions=scales_positions,
            activation=config.hidden_act,
            epsilon=config.layer_norm_eps,
            pixel_scale=tuple((np.full(3, factor) / std).tolist()),
            pixel_shift=tuple((np.full(3, mean) / std).tolist()),
        )

    def normalize(self, pixels: jax.Array) -> jax.Array:
        """Converts bytes [..., 3] to the float32 values that the encoder was trained on."""
        return pixels.astype(jnp.float32) * jnp.asarray(self.pixel_scale) - jnp.asarray(self.pixel_shift)


def position_ids(patches_per_side: int, positions_per_side: int) -> np.ndarray:
    """Gives each patch of a tile of any size the learned position that its top left corner falls in."""
    # In float32, as in transformers: rounding decides where a corner that lies on a border goes.
    corners = np.arange(patches_per_side, dtype=np.float32) * np.float32(1 / patches_per_side)
    borders = (np.arange(1, positions_per_side) / positions_per_side).astype(np.float32)
    along_a_side = np.searchsorted(borders, corners, side="right")
    return np.add.outer(along_a_side * positions_per_side, along_a_side).ravel()


def _blocks(grid: jax.Array, size: int) -> jax.Array:
    """Cuts [B, H, H, C] into squares of `size` a side, in reading order: [B, squares, size, size, C]."""
    count = grid.shape[1] // size
    return (
        grid.reshape(len(grid), count, size, count, size, -1)
        .swapaxes(2, 3)
        .reshape(len(grid), count**2, size, size, -1)
    )


class _PatchEmbedding(nn.Module):
    """A convolution whose stride is its size, as one matrix product."""

    architecture: VisionArchitecture

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        width, size = self.architecture.width, self.architecture.patch_size
        weight = parameter(self, "weight", (width, 3, size, size)).astype(pixels.dtype)
        bias = parameter(self, "bias", (width,), nn.initializers.zeros).astype(pixels.dtype)
        return jnp.einsum("bnyxc,dcyx->bnd", _blocks(pixels, size), weight) + bias


class _Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        query, key, value = (
            Linear(x.shape[-1], name=name)(x).reshape(*x.shape[:2], self.heads, -1)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        output = dense_attention(query, key, value, scale=query.shape[-1] ** -0.5)
        return Linear(x.shape[-1], name="out_proj")(output.reshape(x.shape))


class _Layer(nn.Module):
    architecture: VisionArchitecture

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        arch = self.architecture
        normed = LayerNorm(arch.epsilon, name="layer_norm1")(x)
        x += _Attention(arch.heads, name="self_attn")(normed)

        normed = LayerNorm(arch.epsilon, name="layer_norm2")(x)
        inner = activation(arch.activation)(Linear(arch.mlp_width, name="fc1")(normed))
        return x + Linear(arch.width, name="fc2")(inner), None


class VisionEncoder(nn.Module):
    """Turns tiles of bytes [B, S, S, 3] into a vector for each patch, [B, N, D]. The layers are one scanned module."""

    architecture: VisionArchitecture
    dtype: DTypeLike = jnp.float32
    remat: bool | None = None
    """Whether the backward pass recomputes each layer. By default it does for large tiles."""

    @nn.compact
    def __call__(self, tiles: jax.Array) -> jax.Array:
        arch = self.architecture
        x = _PatchEmbedding(arch, name="patch_embedding")(arch.normalize(tiles).astype(self.dtype))
        side, learned = tiles.shape[1] // arch.patch_size, arch.positions_per_side
        if side != learned and not arch.scales_positions:
            raise ModelError(
                f"The image encoder takes {learned * arch.patch_size} pixels a side, not {tiles.shape[1]}."
            )
        positions = jnp.asarray(position_ids(side, learned) if arch.scales_positions else np.arange(side**2))
        x += Embed(arch.positions_per_side**2, arch.width, name="position_embedding")(positions).astype(self.dtype)
        remat = side**2 > _MOST_PATCHES_KEPT if self.remat is None else self.remat
        x, _ = stacked(_Layer, arch.depth, remat=remat)(arch, name="layers")(x)
        return LayerNorm(arch.epsilon, name="post_layernorm")(x)


def _squares(patches: jax.Array, size: int) -> jax.Array:
    """Groups the patches [R, T, N, D] of all tiles into squares of `size` a side: [R, squares, size², D]."""
    side, depth = math.isqrt(patches.shape[2]), patches.shape[3]
    return _blocks(patches.reshape(-1, side, side, depth), size).reshape(len(patches), -1, size**2, depth)


class Connector(nn.Module):
    """Joins each square of `scale_factor` patches a side into one token of the decoder's width."""

    scale_factor: int
    width: int

    @nn.compact
    def __call__(self, patches: jax.Array) -> jax.Array:
        """[R, T, N, D] becomes [R, T * N / scale_factor², width]."""
        squares = _squares(patches, self.scale_factor)
        return Linear(self.width, use_bias=False, name="proj")(squares.reshape(*squares.shape[:2], -1))


class PoolingConnector(nn.Module):
    """Averages each square of `scale_factor` patches a side, normalizes it, and projects it to the decoder's width."""

    scale_factor: int
    width: int
    epsilon: float

    @nn.compact
    def __call__(self, patches: jax.Array) -> jax.Array:
        """[R, T, N, D] becomes [R, T * N / scale_factor², width]."""
        pooled = RMSNorm(self.epsilon, 1.0, name="mm_soft_emb_norm")(_squares(patches, self.scale_factor).mean(2))
        # In transformers this matrix is not in a linear layer, so peft could not load an adapter for it.
        matrix = parameter(self, "mm_input_projection_weight", (pooled.shape[-1], self.width))
        return pooled @ matrix.astype(pooled.dtype)


# The loop has a run-time trip count, which JAX can't differentiate in reverse.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def map_tiles(encode: Encode, params: Leaves, tiles: jax.Array, count: jax.Array) -> jax.Array:
    """Returns [R, T, ...] with `encode(params, tiles[:, slot])` in the first `count` slots, and zeros in the rest.

    The backward pass encodes each slot again, so it holds the activations of one tile a row.
    """
    return _encode_slots(encode, params, tiles, count)


def _encode_slots(encode: Encode, params: Leaves, tiles: jax.Array, count: jax.Array) -> jax.Array:
    one = jax.eval_shape(encode, params, tiles[:, 0])
    blank = jnp.zeros((*tiles.shape[:2], *one.shape[1:]), one.dtype)
    return jax.lax.fori_loop(0, count, lambda slot, done: done.at[:, slot].set(encode(params, tiles[:, slot])), blank)


def _forward(
    encode: Encode, params: Mapping[str, CustomVJPPrimal], tiles: CustomVJPPrimal, count: CustomVJPPrimal
) -> tuple[jax.Array, _Saved]:
    trained = {path: leaf.value for path, leaf in params.items() if leaf.perturbed}
    frozen = {path: leaf.value for path, leaf in params.items() if not leaf.perturbed}
    encoded = _encode_slots(encode, frozen | trained, tiles.value, count.value)
    return encoded, (trained, frozen, tiles.value, count.value)


def _backward(
    encode: Encode, saved: _Saved, cotangent: jax.Array | SymbolicZero
) -> tuple[Mapping[str, jax.Array | None] | None, None, None]:
    trained, frozen, tiles, count = saved
    if isinstance(cotangent, SymbolicZero):
        return None, None, None

    def add_slot(slot: jax.Array, total: Leaves) -> Leaves:
        _, pull_back = jax.vjp(lambda weights: encode(frozen | weights, tiles[:, slot]), trained)
        return jax.tree.map(jnp.add, total, pull_back(cotangent[:, slot])[0])

    zeros = {path: jnp.zeros(leaf.shape, jnp.float32) for path, leaf in trained.items()}
    total = jax.lax.fori_loop(0, count, add_slot, zeros)
    return dict.fromkeys(frozen) | {path: total[path].astype(leaf.dtype) for path, leaf in trained.items()}, None, None


map_tiles.defvjp(_forward, _backward, symbolic_zeros=True)
