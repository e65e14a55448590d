"""The body of a decoder: embeddings, layers and the final norm. The layers are one scanned module."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from trainer.models import rope
from trainer.models.attention import COSTLY, CausalMask, attend_to_cache
from trainer.models.experts import MixtureOfExperts
from trainer.models.families import Architecture
from trainer.models.fused_attention import attend_fastest
from trainer.models.layers import Embed, LayerNorm, Linear, RMSNorm, activation

__all__ = ["SHARDING_RULES", "Cache", "DecoderStack", "StackOutput"]

_INTO_HEADS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj")
SHARDING_RULES = (
    *((f"*.{name}.weight", PartitionSpec("tp", "fsdp")) for name in _INTO_HEADS),
    *((f"*.{name}.weight", PartitionSpec("fsdp", "tp")) for name in ("o_proj", "down_proj")),
    ("*.experts.w[13]", PartitionSpec("tp", "fsdp")),
    ("*.experts.w2", PartitionSpec("fsdp", "tp")),
    ("*.embed_tokens.embedding", PartitionSpec(("tp", "fsdp"), None)),
    ("lm_head.embedding", PartitionSpec(("tp", "fsdp"), None)),
)

_MOST_ACTIVATION_BYTES = 2 * 2**30
# Redoing norms and activations in the backward pass is cheaper than storing them.
_KEEP_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable, jax.checkpoint_policies.save_only_these_names(COSTLY)
)


class Cache(NamedTuple):
    """Every layer's keys and values, [layers, R, slots, K, D], with each row's tokens in consecutive slots."""

    keys: jax.Array
    values: jax.Array


class StackOutput(NamedTuple):
    hidden: jax.Array
    router_logits: jax.Array | None
    cache: Cache | None


class _Shared(NamedTuple):
    """What all layers know of the tokens."""

    mask: CausalMask
    positions: jax.Array
    rope_tables: jax.Array | None
    slot: jax.Array | int


class _PerLayer(NamedTuple):
    window: jax.Array
    rope_table: jax.Array | None
    cache: Cache | None


def _norm(architecture: Architecture, name: str) -> nn.Module:
    if architecture.layer_norm:
        return LayerNorm(architecture.epsilon, name=name)
    return RMSNorm(architecture.epsilon, architecture.norm_offset, name=name)


def _split_like_batch(x: jax.Array) -> jax.Array:
    """Left alone, the compiler may split activations as the weights are split, and move them in every layer."""
    sizes = jax.sharding.get_abstract_mesh().shape
    if not {"dp", "fsdp", "sp"} <= set(sizes) or len(x) % (sizes["dp"] * sizes["fsdp"]) or x.shape[1] % sizes["sp"]:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(("dp", "fsdp"), "sp"))


class SelfAttention(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array, layer: _PerLayer, shared: _Shared) -> tuple[jax.Array, Cache | None]:
        arch = self.architecture
        if arch.fused_qkv:
            projected = jnp.split(Linear(3 * arch.width, arch.qkv_bias, name="qkv_proj")(x), 3, axis=-1)
        else:
            heads = {"q_proj": arch.heads, "k_proj": arch.key_heads, "v_proj": arch.key_heads}
            projected = [Linear(count * arch.head_size, arch.qkv_bias, name=name)(x) for name, count in heads.items()]
        query, key, value = (y.reshape(*x.shape[:2], -1, arch.head_size) for y in projected)
        if arch.norm_heads:
            query, key = _norm(arch, "q_norm")(query), _norm(arch, "k_norm")(key)
        if shared.rope_tables is not None:
            table = shared.rope_tables[layer.rope_table]
            query, key = rope.rotate(query, table), rope.rotate(key, table)
        query *= arch.query_scale

        cache = layer.cache
        if cache is not None:
            cache = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, shared.slot, 1), cache, Cache(key, value)
            )
        if cache is not None and x.shape[1] == 1:
            back = shared.slot - jnp.arange(cache.keys.shape[1])
            allowed = (back >= 0) & (back <= shared.positions) & (back < layer.window)
            output = attend_to_cache(query, cache.keys, cache.values, allowed)
        else:
            output = attend_fastest(query, key, value, shared.mask, layer.window)
        return Linear(arch.width, arch.output_bias, name="o_proj")(output.reshape(*x.shape[:2], -1)), cache


class Mlp(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        arch, activate = self.architecture, activation(self.architecture.activation)
        inner = Linear(arch.mlp_width, arch.mlp_bias, name="up_proj")(x)
        if arch.gated_mlp:
            inner *= activate(Linear(arch.mlp_width, arch.mlp_bias, name="gate_proj")(x))
        else:
            inner = activate(inner)
        return Linear(arch.width, arch.mlp_bias, name="down_proj")(inner)


class Layer(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array, layer: _PerLayer, shared: _Shared) -> tuple[jax.Array, Any]:
        arch, x = self.architecture, _split_like_batch(x)
        y, cache = SelfAttention(arch, name="self_attn")(_norm(arch, "input_layernorm")(x), layer, shared)
        x += _norm(arch, "post_attention_layernorm")(y) if arch.norm_outputs else y

        y = _norm(arch, "pre_feedforward_layernorm" if arch.norm_outputs else "post_attention_layernorm")(x)
        if arch.experts:
            y, router_logits = MixtureOfExperts(arch, name="block_sparse_moe")(y)
        else:
            y, router_logits = Mlp(arch, name="mlp")(y), None
        x += _norm(arch, "post_feedforward_layernorm")(y) if arch.norm_outputs else y
        return _split_like_batch(x), (router_logits, cache)


class DecoderStack(nn.Module):
    """Turns a batch in the causal layout into hidden states [R, W, D]."""

    architecture: Architecture
    remat: bool | None = None
    unroll: int = 1

    def setup(self) -> None:
        arch = self.architecture
        self.embed_tokens = Embed(arch.vocab_size, arch.width, arch.padding_id)

    def embed(self, input_ids: jax.Array) -> jax.Array:
        return self.embed_tokens(input_ids) * self.architecture.embedding_scale

    @nn.compact
    def __call__(
        self,
        batch: Mapping[str, jax.Array],
        embeddings: jax.Array | None = None,
        cache: Cache | None = None,
        slot: jax.Array | int = 0,
    ) -> StackOutput:
        """Reads `segment_ids`, `branch_ids`, `positions`, and `input_ids` unless `embeddings` stand in for them.

        With a cache, the batch is either the prompts, which fill it from slot 0, or the one token a row at `slot`.
        """
        arch, positions = self.architecture, jnp.asarray(batch["positions"])
        x = self.embed(batch["input_ids"]) if embeddings is None else embeddings
        if arch.max_positions:
            x += Embed(arch.max_positions, arch.width, name="embed_positions")(positions)
        ropes = list(dict.fromkeys(arch.ropes))
        shared = _Shared(
            mask=CausalMask.create(batch["segment_ids"], batch["branch_ids"], positions),
            positions=positions,
            rope_tables=jnp.stack([kind.table(positions) for kind in ropes]) if ropes else None,
            slot=slot,
        )
        per_layer = _PerLayer(
            window=jnp.asarray(arch.windows),
            rope_table=jnp.asarray([ropes.index(kind) for kind in arch.ropes]) if ropes else None,
            cache=cache,
        )
        remat = self._activation_bytes(x) > _MOST_ACTIVATION_BYTES if self.remat is None else self.remat
        layers = nn.scan(
            nn.remat(Layer, policy=None if remat else _KEEP_PRODUCTS, prevent_cse=remat and self.unroll > 1),
            variable_axes={"params": 0, "intermediates": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            unroll=min(self.unroll, arch.depth),
            check_constancy_invariants=False,  # The check would trace the layer twice.
        )
        x, (router_logits, cache) = layers(arch, name="layers")(x, per_layer, shared)
        return StackOutput(_norm(arch, "norm")(x), router_logits, cache)

    def _activation_bytes(self, x: jax.Array) -> int:
        """About what one device keeps for the backward pass without rematerialization."""
        arch = self.architecture
        tokens = x.shape[1] * max(1, len(x) // jax.device_count())
        attention = 2 * (arch.heads + arch.key_heads) * arch.head_size
        mlp = 3 * arch.top_k * arch.mlp_width if arch.experts else 2 * arch.mlp_width
        return arch.depth * tokens * (2 * arch.width + attention + mlp) * x.dtype.itemsize
