"""The image encoders of Qwen3.5, Qwen3-VL and Qwen2.5-VL, and their mergers. Shapes are as in `patches.py`."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.models.layers import Embed, LayerNorm, Linear, RMSNorm, activation, parameter, stacked
from trainer.models.layers.rope import Rope, rotate
from trainer.models.pretrained import HfConfig
from trainer.models.vlm.patches import Encoder, Grid, Patches, attend, mask_of_spans, take_in_rows
from trainer.tokens.mask import CausalMask

_EPSILON = 1e-6


def deep_layers(config: HfConfig) -> list[int]:
    """The layers of Qwen3-VL's encoder whose outputs are added after the decoder's first layers."""
    return list(config.deepstack_visual_indexes) if config.model_type.startswith("qwen3_vl") else []


class _PatchEmbedding(nn.Module):
    """A convolution over time and space, for an image that stays the same in each frame."""

    config: HfConfig
    use_bias: bool

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        width = self.config.hidden_size
        weight = parameter(self, "weight", (width, 3, self.config.temporal_patch_size, *pixels.shape[2:4]))
        x = jnp.einsum("rpyxc,dcyx->rpd", pixels, weight.sum(2, jnp.float32).astype(pixels.dtype))
        return x + parameter(self, "bias", (width,), nn.initializers.zeros).astype(x.dtype) if self.use_bias else x


def _rope_table(config: HfConfig, grid: Grid) -> jax.Array:
    """The first half of a head's pairs turn with the patch's row, and the others with its column."""
    half = Rope.from_settings({"rope_theta": config.rope_parameters["rope_theta"]}, _head_size(config) // 2).frequencies
    rope = Rope(half * 2, axes=(0,) * len(half) + (1,) * len(half))
    return rope.table(jnp.stack([grid.row, grid.column], -1))


def _head_size(config: HfConfig) -> int:
    return config.hidden_size // config.num_heads


class _Attention(nn.Module):
    config: HfConfig
    kernel: str | None

    @nn.compact
    def __call__(self, x: jax.Array, rope_table: jax.Array, mask: CausalMask) -> jax.Array:
        size = _head_size(self.config)
        query, key, value = jnp.unstack(
            Linear(3 * x.shape[-1], name="qkv")(x).reshape(*x.shape[:2], 3, -1, size), axis=2
        )
        query, key = rotate(query, rope_table) * size**-0.5, rotate(key, rope_table)
        output = attend(query, key, value, mask, self.kernel, windowed=hasattr(self.config, "window_size"))
        return Linear(x.shape[-1], name="proj")(output.reshape(x.shape))


class _Layer(nn.Module):
    config: HfConfig
    kernel: str | None

    @nn.compact
    def __call__(self, x: jax.Array, rope_table: jax.Array, mask: CausalMask) -> tuple[jax.Array, jax.Array]:
        config = self.config
        x += _Attention(config, self.kernel, name="attn")(LayerNorm(_EPSILON, name="norm1")(x), rope_table, mask)

        inner = Linear(config.intermediate_size, name="fc1")(LayerNorm(_EPSILON, name="norm2")(x))
        x += Linear(config.hidden_size, name="fc2")(activation(config.hidden_act)(inner))
        return x, x


class Qwen3Encoder(Encoder):
    """Gives each token the vectors of its patches after the last layer, and then after each of the `deep_layers`."""

    @nn.compact
    def __call__(self, squares: jax.Array, tokens: Grid) -> jax.Array:
        config, patches = self.config, Patches.of(squares, tokens, self.config.patch_size)
        x = _PatchEmbedding(config, use_bias=True, name="patch_embed")(patches.pixels)
        x += self._positions(patches.grid).astype(x.dtype)
        layers = stacked(_Layer, config.depth, remat=self.recomputes(patches))(config, self.attention, name="layers")
        x, each = layers(x, _rope_table(config, patches.grid), patches.mask)
        outputs = [x, *(each[layer] for layer in sorted(deep_layers(config)))]
        return jnp.concatenate([output.reshape(*squares.shape[:2], -1) for output in outputs], -1)

    @nn.nowrap
    def _positions(self, grid: Grid) -> jax.Array:
        """Stretches the square table over the image, corner to corner, and interpolates bilinearly."""
        side = math.isqrt(self.config.num_position_embeddings)
        table = Embed(self.config.num_position_embeddings, self.config.hidden_size, name="pos_embed")

        def neighbors(index: jax.Array, count: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
            gaps = jnp.maximum(count - 1, 1)
            before, rest = jnp.divmod(index * (side - 1), gaps)
            return [(before, 1 - rest / gaps), (jnp.minimum(before + 1, side - 1), rest / gaps)]

        corners = [
            table(row * side + column) * (row_weight * column_weight)[..., None]
            for row, row_weight in neighbors(grid.row, grid.rows)
            for column, column_weight in neighbors(grid.column, grid.columns)
        ]
        return sum(corners[1:], corners[0])


_Counted = tuple[jax.Array, jax.Array]
"""The hidden states, and the number of the next layer."""


class _WindowedLayer(nn.Module):
    config: HfConfig
    kernel: str | None

    @nn.compact
    def __call__(
        self, counted: _Counted, rope_table: jax.Array, whole: CausalMask, windows: CausalMask
    ) -> tuple[_Counted, None]:
        config, (x, number) = self.config, counted
        sees_all = jnp.isin(number, jnp.array(config.fullatt_block_indexes, int))
        mask = jax.tree.map(lambda *masks: jnp.where(sees_all, *masks), whole, windows)
        x += _Attention(config, self.kernel, name="attn")(RMSNorm(_EPSILON, name="norm1")(x), rope_table, mask)

        normed = RMSNorm(_EPSILON, name="norm2")(x)
        gate, up = (Linear(config.intermediate_size, name=name)(normed) for name in ("gate_proj", "up_proj"))
        x += Linear(config.hidden_size, name="down_proj")(activation(config.hidden_act)(gate) * up)
        return (x, number + 1), None


class WindowedEncoder(Encoder):
    """Qwen2.5-VL's, in which most layers see only a window. Gives each token the vectors of its patches."""

    @nn.compact
    def __call__(self, squares: jax.Array, tokens: Grid) -> jax.Array:
        config, (row, column, rows, columns) = self.config, tokens
        # The tokens are put in the order of their windows, so that each window is one span of the buffer.
        side = config.window_size // squares.shape[2]
        top, left = row - row % side, column - column % side
        height, width = jnp.minimum(side, rows - top), jnp.minimum(side, columns - left)
        starts = tokens.start + top * columns + left * height
        places = starts + (row - top) * width + column - left
        ordered = functools.partial(take_in_rows, places=jnp.argsort(places) + 1)

        whole = mask_of_spans(tokens.start, rows * columns, config.spatial_merge_size**2)
        patches = Patches.of(ordered(squares), Grid(*map(ordered, tokens)), config.patch_size)
        windows = mask_of_spans(ordered(starts), ordered(height * width), config.spatial_merge_size**2)
        x = _PatchEmbedding(config, use_bias=False, name="patch_embed")(patches.pixels)
        layers = stacked(_WindowedLayer, config.depth, remat=self.recomputes(patches))
        shared = _rope_table(config, patches.grid), whole, windows
        (x, _), _ = layers(config, self.attention, name="layers")((x, jnp.int32(0)), *shared)
        return take_in_rows(x.reshape(*squares.shape[:2], -1), places + 1)


class _Merger(nn.Module):
    """Normalizes a token's patches, each `norm_width` features apart, and maps them to the decoder's width."""

    config: HfConfig
    norm_width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = RMSNorm if self.config.model_type.startswith("qwen2") else LayerNorm
        normed = norm(_EPSILON, name="norm")(x.reshape(*x.shape[:2], -1, self.norm_width)).reshape(x.shape)
        inner = activation("gelu")(Linear(x.shape[-1], name="fc1")(normed))
        return Linear(self.config.out_hidden_size, name="fc2")(inner)


class Mergers(nn.Module):
    """The connector: one merger for the decoder's input, and one for each of the `deep_layers`."""

    config: HfConfig

    @nn.compact
    def __call__(self, encoded: jax.Array) -> list[jax.Array]:
        config, layers = self.config.vision_config, deep_layers(self.config.vision_config)
        last, *deep = jnp.split(encoded, 1 + len(layers), -1)
        return [
            _Merger(config, config.hidden_size, name="merger")(last),
            *(
                _Merger(config, x.shape[-1], name=f"deep_merger_{layers.index(layer)}")(x)
                for layer, x in zip(sorted(layers), deep, strict=True)
            ),
        ]
