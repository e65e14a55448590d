"""A decoder layer's attention. Shapes: R rows of W tokens, and D features."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from trainer.core.trees import Tree
from trainer.models.decoder import remat
from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.cache import Cache, CacheView, attend_to_cache
from trainer.models.decoder.norms import norm
from trainer.models.layers import Linear
from trainer.models.layers.attention import attend
from trainer.models.layers.rope import rotate
from trainer.system import placement
from trainer.system.placement import Axes


class View(NamedTuple):
    """What a layer needs to know of the tokens. Layers with the same window and rotary embedding share one view."""

    mask: Tree
    """The attention mask, in the form that the kernel prepared."""
    rope_table: jax.Array | None
    window: jax.Array


class SelfAttention(nn.Module):
    architecture: Architecture
    kernel: str
    sequence_axes: Axes

    @nn.compact
    def __call__(self, x: jax.Array, view: View, cached: CacheView | None) -> tuple[jax.Array, Cache]:
        arch, is_decoding = self.architecture, cached is not None and cached.is_decoding
        if arch.fused_qkv:
            projected = jnp.split(Linear(3 * arch.width, arch.qkv_bias, name="qkv_proj")(x), 3, axis=-1)
        else:
            heads = {"q_proj": arch.heads, "k_proj": arch.key_heads, "v_proj": arch.key_heads}
            # Splitting into heads can transpose the weight, which is not worth it for one token in each row.
            head_size = None if is_decoding else arch.head_size
            projected = [
                Linear(count * arch.head_size, arch.qkv_bias, name=name)(x, head_size) for name, count in heads.items()
            ]
        query, key, value = (
            checkpoint_name(y.reshape(*x.shape[:2], -1, arch.head_size), remat.HEADS) for y in projected
        )
        if arch.norm_heads:
            query, key = norm(arch, "q_norm")(query), norm(arch, "k_norm")(key)
        if view.rope_table is not None:
            query, key = rotate(query, view.rope_table), rotate(key, view.rope_table)
        query *= arch.query_scale

        new = Cache(key.swapaxes(1, 2), value.swapaxes(1, 2))
        if cached is not None and is_decoding:
            output = attend_to_cache(cached, view.window, query, new)
        else:
            # Each device keeps its own queries, and gathers the keys and values of the whole row for this layer.
            key, value = (placement.whole_rows(own, self.sequence_axes) for own in (key, value))
            output = attend(self.kernel, query, key, value, view.mask)
        mixed = Linear(arch.width, arch.output_bias, name="o_proj")(output.reshape(*x.shape[:2], -1))
        return checkpoint_name(mixed, remat.MIXED), new
