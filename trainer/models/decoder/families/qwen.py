"""The Qwen models."""

import dataclasses
from typing import Any

from trainer.errors import ModelError
from trainer.models.decoder.architecture import Architecture, DeltaNet, Kind, Mixture
from trainer.models.decoder.families.base import LLAMA_NAMES, Family, biases, hybrid_kinds, llama_like, with_experts
from trainer.models.pretrained import HfConfig


def _qwen3_moe(config: HfConfig) -> Architecture:
    experts = Mixture(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        balancing=config.router_aux_loss_coef,
        shares_sum_to_one=config.norm_topk_prob,
    )

    def kind(layer: int) -> Kind:
        is_dense = layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step or not experts.count
        return Kind.of("dense") if is_dense else Kind.of("sparse", experts=experts, mlp_width=0)

    kinds = tuple(map(kind, range(config.num_hidden_layers)))
    return llama_like(config, windowed=True, norm_heads=True, kinds=kinds, **biases(config))


def _hybrid(config: HfConfig, *, fused: bool = False, **differences: Any) -> Architecture:
    """Qwen3.5 and Qwen3-Next, in which most layers have a gated DeltaNet in place of attention."""
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    if heads % key_heads:
        raise ModelError(f"linear_num_value_heads={heads} must be a multiple of linear_num_key_heads={key_heads}.")
    delta_net = DeltaNet(
        heads=heads,
        key_heads=key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        fused=fused,
    )
    return llama_like(
        config,
        partial_rope=True,
        kinds=hybrid_kinds(config, "linear_attention", delta_net),
        norm_offset=1.0,
        norm_heads=True,
        gated_attention=True,
        **biases(config),
        **differences,
    )


def _with_experts(config: HfConfig, *, shares_sum_to_one: bool = True, fused: bool = False) -> Architecture:
    experts = Mixture(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        balancing=config.router_aux_loss_coef,
        shares_sum_to_one=shares_sum_to_one,
    )
    return _hybrid(config, fused=fused, experts=experts, mlp_width=config.shared_expert_intermediate_size)


def _qwen3_next(config: HfConfig) -> Architecture:
    if config.decoder_sparse_step != 1 or not config.num_experts:
        raise ModelError(
            f"With decoder_sparse_step={config.decoder_sparse_step} and num_experts={config.num_experts}, some layers "
            "have no experts, which is not implemented."
        )
    return _with_experts(config, shares_sum_to_one=config.norm_topk_prob, fused=True)


_HYBRID_NAMES = dataclasses.replace(
    LLAMA_NAMES,
    # This module predicts several tokens at once, for servers that decode speculatively.
    carried=["mtp"],
    wide=["*.linear_attn.A_log", "*.linear_attn.dt_bias", "*.linear_attn.norm"],
    # transformers saves the text model of a multimodal checkpoint with the names that it had there.
    old_names={r"^model\.language_model\.": "model."},
)


FAMILIES = {
    "qwen2": Family(
        "Qwen2ForCausalLM",
        "Qwen2ForSequenceClassification",
        lambda config: llama_like(config, windowed=True, qkv_bias=True),
        unimplemented=("dual_chunk_attention_config",),
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        "Qwen3ForSequenceClassification",
        lambda config: llama_like(config, windowed=True, norm_heads=True, **biases(config)),
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        "Qwen3MoeForSequenceClassification",
        _qwen3_moe,
        names=with_experts(LLAMA_NAMES),
        unimplemented=("layer_types",),
    ),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", "Qwen3_5TextForSequenceClassification", _hybrid, names=_HYBRID_NAMES),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", None, _with_experts, names=with_experts(_HYBRID_NAMES)),
    "qwen3_next": Family(
        "Qwen3NextForCausalLM",
        "Qwen3NextForSequenceClassification",
        _qwen3_next,
        names=with_experts(_HYBRID_NAMES),
        unimplemented=("mlp_only_layers",),
    ),
}
