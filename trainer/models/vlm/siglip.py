"""The SigLIP image encoder, and the connectors that SmolVLM and Gemma 3 put after it. Shapes are as in `patches.py`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from trainer.models.layers import Embed, LayerNorm, Linear, RMSNorm, activation, parameter, stacked
from trainer.models.layers.basic import PatchEmbedding
from trainer.models.pretrained import HfConfig
from trainer.models.vlm.patches import Encoder, Grid, Patches, attend
from trainer.tokens.mask import CausalMask

_MOST_PATCHES_ON_A_SIDE = 4096


def _learned_positions(index: jax.Array, count: jax.Array, learned: int) -> jax.Array:
    """Along one side of a tile of `count` patches, the learned position that each patch's corner falls in."""
    # In float32, as in transformers: rounding decides where a corner on a border goes. A GPU's division is not exact.
    steps = jnp.asarray(1 / np.arange(1, _MOST_PATCHES_ON_A_SIDE + 1), jnp.float32)
    borders = (np.arange(1, learned) / learned).astype(np.float32)
    return ((index * steps[count - 1])[..., None] >= borders).sum(-1)


class _Attention(nn.Module):
    heads: int
    kernel: str | None

    @nn.compact
    def __call__(self, x: jax.Array, mask: CausalMask) -> jax.Array:
        query, key, value = (
            Linear(x.shape[-1], name=name)(x).reshape(*x.shape[:2], self.heads, -1)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        output = attend(query * query.shape[-1] ** -0.5, key, value, mask, self.kernel)
        return Linear(x.shape[-1], name="out_proj")(output.reshape(x.shape))


class _Layer(nn.Module):
    config: HfConfig
    kernel: str | None

    @nn.compact
    def __call__(self, x: jax.Array, mask: CausalMask) -> tuple[jax.Array, None]:
        config = self.config
        normed = LayerNorm(config.layer_norm_eps, name="layer_norm1")(x)
        x += _Attention(config.num_attention_heads, self.kernel, name="self_attn")(normed, mask)

        normed = LayerNorm(config.layer_norm_eps, name="layer_norm2")(x)
        inner = activation(config.hidden_act)(Linear(config.intermediate_size, name="fc1")(normed))
        return x + Linear(config.hidden_size, name="fc2")(inner), None


class Siglip(Encoder):
    """Gives each token the vectors of its patches, side by side. They are averaged if it `pools`.

    Attributes:
        pools: Also whether each patch has a position of its own. Otherwise those are spread over a tile of any size.
    """

    pools: bool = False

    @nn.compact
    def __call__(self, squares: jax.Array, tokens: Grid) -> jax.Array:
        config, patches = self.config, Patches.of(squares, tokens, self.config.patch_size)
        row, column, rows, columns = patches.grid
        learned = config.image_size // config.patch_size
        if not self.pools:
            row, column = _learned_positions(row, rows, learned), _learned_positions(column, columns, learned)
        x = PatchEmbedding(config.hidden_size, name="patch_embedding")(patches.pixels)
        x += Embed(learned**2, config.hidden_size, name="position_embedding")(row * learned + column).astype(x.dtype)
        layers = stacked(_Layer, config.num_hidden_layers, remat=self.recomputes(patches))
        x, _ = layers(config, self.attention, name="layers")(x, patches.mask)
        x = LayerNorm(config.layer_norm_eps, name="post_layernorm")(x).reshape(*squares.shape[:2], -1, x.shape[-1])
        return x.mean(2) if self.pools else jax.lax.collapse(x, 2)


class Idefics3Connector(nn.Module):
    """Projects a token's patches to the decoder's width."""

    config: HfConfig

    @nn.compact
    def __call__(self, encoded: jax.Array) -> list[jax.Array]:
        return [Linear(self.config.text_config.hidden_size, use_bias=False, name="proj")(encoded)]


class Gemma3Connector(nn.Module):
    """Normalizes the mean of a token's patches, and projects it to the decoder's width."""

    config: HfConfig

    @nn.compact
    def __call__(self, encoded: jax.Array) -> list[jax.Array]:
        normed = RMSNorm(self.config.vision_config.layer_norm_eps, 1.0, name="mm_soft_emb_norm")(encoded)
        # In transformers this matrix is not in a linear layer, so peft could not load an adapter for it.
        matrix = parameter(self, "mm_input_projection_weight", (normed.shape[-1], self.config.text_config.hidden_size))
        return [normed @ matrix.astype(normed.dtype)]
