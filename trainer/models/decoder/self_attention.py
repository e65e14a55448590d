"""A decoder layer's attention. Shapes: R rows of W tokens, and D features."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from trainer.models.decoder import remat
from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.cache import Cache, CacheView, attend_to_cache
from trainer.models.kernels import Heads, PreparedMask, Sinks, choice
from trainer.models.layers.attention import attend
from trainer.models.layers.basic import Hidden, Linear, RMSNorm, parameter
from trainer.models.layers.rope import rotate
from trainer.system import placement
from trainer.system.placement import Axes


class View(NamedTuple):
    """What attention needs to know of the tokens. Layers with the same window and rotary embedding share one view."""

    mask: PreparedMask
    rope_table: jax.Array | None
    """[2, R, W, 1, pairs]"""
    window: jax.Array
    positions: jax.Array
    """[R, W]"""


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
        self, x: Hidden, view: View, cached: CacheView[Cache] | None, reused: Cache | None = None
    ) -> tuple[Hidden, Cache | None]:
        """Returns the output, and the layer's keys and values. With `keys_from`, it is given another's instead."""
        arch = self.architecture
        is_decoding = cached is not None and cached.is_decoding
        # Splitting into heads can transpose the weight, which is not worth it for one token in each row.
        projected = self._project(x, None if is_decoding else arch.head_size)

        query = projected["q_proj"]
        if arch.gated_attention:
            query, gate = jnp.unstack(query.reshape(*x.shape[:2], arch.heads, 2, -1), axis=3)
        query = _scaled(arch, _rotated(_normed(arch, "q_norm", query), view), view.positions)
        if reused is None:
            key = _rotated(_normed(arch, "k_norm", projected["k_proj"]), view)
            value = projected["k_proj" if arch.values_from_keys else "v_proj"]
            if arch.norm_values:
                value = RMSNorm(arch.epsilon, use_weight=False)(value)
        else:
            key, value = reused.keys.swapaxes(1, 2), reused.values.swapaxes(1, 2)
        new = Cache(key.swapaxes(1, 2), value.swapaxes(1, 2))

        if cached is not None and is_decoding:
            attended = attend_to_cache(cached, view.window, query, new, self._sinks(), arch.attention_cap)
        else:
            # Each device keeps its own queries, and gathers the keys and values of the whole row for this layer.
            key = placement.whole_rows(key, self.sequence_axes)
            value = placement.whole_rows(value, self.sequence_axes)
            attended = attend(self.kernel, query, key, value, view.mask, self._sinks(), arch.attention_cap)
        if arch.gated_attention:
            attended *= jax.nn.sigmoid(gate)

        mixed = Linear(arch.width, arch.output_bias, name="o_proj")(attended.reshape(*x.shape[:2], -1))
        return checkpoint_name(mixed, remat.MIXED), new if reused is None else None

    @nn.nowrap
    def _project(self, x: Hidden, head_size: int | None) -> dict[str, Heads]:
        """Returns the result of each of the architecture's `projected_heads`."""
        arch = self.architecture
        widths = {name: heads * arch.head_size for name, heads in arch.projected_heads.items()}
        if arch.fused_qkv:
            fused = Linear(arch.projected_width, arch.qkv_bias, name="qkv_proj")(x)
            parts = jax.lax.split(fused, list(widths.values()), axis=2)
        else:
            parts = [Linear(width, arch.qkv_bias, name=name)(x, head_size) for name, width in widths.items()]
        return {
            name: checkpoint_name(part.reshape(*x.shape[:2], -1, arch.head_size), remat.HEADS)
            for name, part in zip(widths, parts, strict=True)
        }

    @nn.nowrap
    def _sinks(self) -> Sinks | None:
        if not self.architecture.attention_sinks:
            return None
        return parameter(self, "sinks", (self.architecture.heads,), nn.initializers.zeros).astype(jnp.float32)


def _normed(arch: Architecture, name: str, heads: Heads) -> Heads:
    if arch.norm_across_heads:
        return arch.norm(name)(heads.reshape(*heads.shape[:2], -1)).reshape(heads.shape)
    return arch.norm(name)(heads) if arch.norm_heads else heads


def _rotated(heads: Heads, view: View) -> Heads:
    return heads if view.rope_table is None else rotate(heads, view.rope_table)


def _scaled(arch: Architecture, query: Heads, positions: jax.Array) -> Heads:
    if arch.query_growth is None:
        return query * arch.query_scale
    strength, span = arch.query_growth
    scales = arch.query_scale * (1 + strength * jnp.log1p(positions // span))
    return (query * scales[..., None, None]).astype(query.dtype)
