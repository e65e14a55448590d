"""A decoder layer's attention. Shapes: R rows of W tokens, and D features."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from trainer.core.trees import Tree
from trainer.models.decoder import remat
from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.cache import Cache, CacheView, attend_to_cache
from trainer.models.decoder.norms import norm
from trainer.models.kernels import choice
from trainer.models.layers import Linear, RMSNorm, parameter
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
    positions: jax.Array


def _normed(arch: Architecture, name: str, heads: jax.Array) -> jax.Array:
    if arch.norm_across_heads:
        return norm(arch, name)(heads.reshape(*heads.shape[:2], -1)).reshape(heads.shape)
    return norm(arch, name)(heads) if arch.norm_heads else heads


def _scaled(arch: Architecture, query: jax.Array, positions: jax.Array) -> jax.Array:
    if arch.query_growth is None:
        return query * arch.query_scale
    strength, span = arch.query_growth
    scales = arch.query_scale * (1 + strength * jnp.log1p(positions // span))
    return (query * scales[..., None, None]).astype(query.dtype)


def attention_kernel(arch: Architecture, wanted: str | None, dtype: DTypeLike) -> str:
    """Chooses the kernel for one kind of layer."""
    group, is_capped = arch.heads // arch.key_heads, arch.attention_cap is not None
    return choice.attention(wanted, dtype, arch.head_size, group, arch.attention_sinks, is_capped)


class SelfAttention(nn.Module):
    architecture: Architecture
    kernel: str
    sequence_axes: Axes

    @nn.compact
    def __call__(
        self, x: jax.Array, view: View, cached: CacheView | None, reused: Cache | None = None
    ) -> tuple[jax.Array, Cache | None]:
        """Returns the output, and the layer's own keys and values. With `keys_from`, it is given another's instead."""
        arch, is_decoding = self.architecture, cached is not None and cached.is_decoding
        # Splitting into heads can transpose the weight, which is not worth it for one token in each row.
        query, *own = self._project(x, None if is_decoding else arch.head_size)
        if arch.gated_attention:
            query, gate = jnp.unstack(query.reshape(*x.shape[:2], arch.heads, 2, -1), axis=3)
        query = _scaled(arch, self._rotated(query, "q_norm", view), view.positions)
        if reused is None:
            key, value = self._rotated(own[0], "k_norm", view), own[-1]
            value = RMSNorm(arch.epsilon, use_weight=False)(value) if arch.norm_values else value
        else:
            key, value = reused.keys.swapaxes(1, 2), reused.values.swapaxes(1, 2)

        new = Cache(key.swapaxes(1, 2), value.swapaxes(1, 2))
        if cached is not None and is_decoding:
            output = attend_to_cache(cached, view.window, query, new, self._sinks(), arch.attention_cap)
        else:
            # Each device keeps its own queries, and gathers the keys and values of the whole row for this layer.
            key, value = (placement.whole_rows(own, self.sequence_axes) for own in (key, value))
            output = attend(self.kernel, query, key, value, view.mask, self._sinks(), arch.attention_cap)
        if arch.gated_attention:
            output *= jax.nn.sigmoid(gate)
        mixed = Linear(arch.width, arch.output_bias, name="o_proj")(output.reshape(*x.shape[:2], -1))
        return checkpoint_name(mixed, remat.MIXED), new if reused is None else None

    @nn.nowrap
    def _project(self, x: jax.Array, head_size: int | None) -> list[jax.Array]:
        """Returns the result of each of the `projected_heads`, [R, W, heads, head size]."""
        arch = self.architecture
        if arch.fused_qkv:
            queries, keys = arch.heads * arch.head_size, arch.key_heads * arch.head_size
            fused = Linear(queries + 2 * keys, arch.qkv_bias, name="qkv_proj")(x)
            projected = jnp.split(fused, [queries, queries + keys], axis=-1)
        else:
            projected = [
                Linear(count * arch.head_size, arch.qkv_bias, name=name)(x, head_size)
                for name, count in arch.projected_heads.items()
            ]
        return [checkpoint_name(y.reshape(*x.shape[:2], -1, arch.head_size), remat.HEADS) for y in projected]

    @nn.nowrap
    def _sinks(self) -> jax.Array | None:
        if not self.architecture.attention_sinks:
            return None
        return parameter(self, "sinks", (self.architecture.heads,), nn.initializers.zeros).astype(jnp.float32)

    @nn.nowrap
    def _rotated(self, heads: jax.Array, norm_name: str, view: View) -> jax.Array:
        heads = _normed(self.architecture, norm_name, heads)
        return heads if view.rope_table is None else rotate(heads, view.rope_table)
