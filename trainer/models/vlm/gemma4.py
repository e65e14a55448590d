"""Gemma 4's image encoder and its connector. Shapes are as in `patches.py`."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.models.kernels import Heads
from trainer.models.layers import Linear, RMSNorm, activation, parameter, stacked
from trainer.models.layers.rope import Rope, rotate
from trainer.models.pretrained import HfConfig
from trainer.models.vlm.patches import Encoder, Grid, Patches, attend
from trainer.tokens.mask import CausalMask

BUFFERS = ("input_min", "input_max", "output_min", "output_max", "std_bias", "std_scale")
"""The stored numbers that are never trained."""


class _Clipped(nn.Module):
    """A linear layer. In some models, its input and its output are kept within stored bounds."""

    config: HfConfig
    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return self._clip("output", Linear(self.features, use_bias=False, name="linear")(self._clip("input", x)))

    @nn.nowrap
    def _clip(self, name: str, x: jax.Array) -> jax.Array:
        if not self.config.use_clipped_linears:
            return x
        least = parameter(self, f"{name}_min", (), nn.initializers.constant(-jnp.inf))
        most = parameter(self, f"{name}_max", (), nn.initializers.constant(jnp.inf))
        return jnp.clip(x, least.astype(x.dtype), most.astype(x.dtype))


def _rotated(heads: Heads, table: jax.Array) -> Heads:
    """Each half of a head turns as a head of its own: the first with the column, and the second with the row."""
    return rotate(heads.reshape(*heads.shape[:3], 2, -1), table).reshape(heads.shape)


class _Attention(nn.Module):
    config: HfConfig
    kernel: str | None

    @nn.compact
    def __call__(self, x: jax.Array, rope_table: jax.Array, mask: CausalMask) -> jax.Array:
        config = self.config

        def heads(name: str, count: int) -> Heads:
            projected = _Clipped(config, count * config.head_dim, name=f"{name}_proj")(x)
            norm = RMSNorm(config.rms_norm_eps, use_weight=name != "v", name=f"{name}_norm")
            return norm(projected.reshape(*x.shape[:2], count, -1))

        query = _rotated(heads("q", config.num_attention_heads), rope_table)
        key = _rotated(heads("k", config.num_key_value_heads), rope_table)
        output = attend(query, key, heads("v", config.num_key_value_heads), mask, self.kernel)
        return _Clipped(config, config.hidden_size, name="o_proj")(jax.lax.collapse(output, 2))


class _Layer(nn.Module):
    config: HfConfig
    kernel: str | None

    @nn.compact
    def __call__(self, x: jax.Array, rope_table: jax.Array, mask: CausalMask) -> tuple[jax.Array, None]:
        config = self.config

        def norm(name: str, x: jax.Array) -> jax.Array:
            return RMSNorm(config.rms_norm_eps, name=f"{name}_layernorm")(x)

        x += norm(
            "post_attention", _Attention(config, self.kernel, name="self_attn")(norm("input", x), rope_table, mask)
        )

        normed = norm("pre_feedforward", x)
        gate, up = (_Clipped(config, config.intermediate_size, name=name)(normed) for name in ("gate_proj", "up_proj"))
        down = _Clipped(config, config.hidden_size, name="down_proj")(activation(config.hidden_activation)(gate) * up)
        return x + norm("post_feedforward", down), None


class Gemma4Encoder(Encoder):
    """Gives each token the mean of its patches' vectors."""

    @nn.compact
    def __call__(self, squares: jax.Array, tokens: Grid) -> jax.Array:
        config, patches = self.config, Patches.of(2 * squares - 1, tokens, self.config.patch_size)
        width, grid = config.hidden_size, patches.grid
        x = Linear(width, use_bias=False, name="input_proj")(jax.lax.collapse(patches.pixels, 2))
        tables = parameter(self, "position_embedding_table", (2, config.position_embedding_size, width))
        x += tables[0][grid.column].astype(x.dtype) + tables[1][grid.row].astype(x.dtype)

        rope = Rope.from_settings({"rope_theta": config.rope_parameters["rope_theta"]}, config.head_dim // 2)
        rope_table = jnp.stack([rope.table(grid.column), rope.table(grid.row)], -2)
        layers = stacked(_Layer, config.num_hidden_layers, remat=self.recomputes(patches))
        x, _ = layers(config, self.attention, name="layers")(x, rope_table, patches.mask)

        pooled = x.reshape(*squares.shape[:2], -1, width).mean(2, jnp.float32) * width**0.5
        if config.standardize:
            pooled = (pooled - parameter(self, "std_bias", (width,))) * parameter(self, "std_scale", (width,))
        return pooled.astype(x.dtype)


class Gemma4Connector(nn.Module):
    """Normalizes a token's vector, and projects it to the decoder's width."""

    config: HfConfig

    @nn.compact
    def __call__(self, encoded: jax.Array) -> list[jax.Array]:
        normed = RMSNorm(self.config.vision_config.rms_norm_eps, use_weight=False)(encoded)
        return [Linear(self.config.text_config.hidden_size, use_bias=False, name="embedding_projection")(normed)]
