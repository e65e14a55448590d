"""The Qwen models."""

import dataclasses
from typing import Any

from trainer.errors import ModelError
from trainer.models.decoder.architecture import Architecture, DeltaNet, Kind, Mixture
from trainer.models.decoder.families.base import LLAMA_NAMES, Family, biases, hybrid_kinds, llama_like, with_experts
from trainer.models.pretrained import HfConfig


def _qwen2(config: HfConfig) -> Architecture:
    return llama_like(config, windowed=True, qkv_bias=True)


def _qwen3_moe(config: HfConfig, *, of_images: bool = False) -> Architecture:
    experts = Mixture(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        balancing=config.router_aux_loss_coef,
        shares_sum_to_one=of_images or config.norm_topk_prob,
    )

    def kind(layer: int) -> Kind:
        is_dense = layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step or not experts.count
        return Kind.of("dense") if is_dense else Kind.of("sparse", experts=experts, mlp_width=0)

    kinds = tuple(map(kind, range(config.num_hidden_layers)))
    return llama_like(config, windowed=True, norm_heads=True, kinds=kinds, **biases(config))


def _with_axes(arch: Architecture, config: HfConfig, usual: tuple[int, int, int], *, in_turns: bool) -> Architecture:
    """Gives each rotary frequency to the time, the row or the column of a token. For text, those are all equal."""
    sections, pairs = config.rope_parameters.get("mrope_section", usual), len(arch.ropes[0].frequencies)
    if in_turns:
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
    else:
        axes = [number % 3 for number, size in enumerate(sections) for _ in range(size)]
    if len(axes) != pairs:
        raise ModelError(f"mrope_section={sections} must add up to the {pairs} pairs of features that a head rotates.")
    return dataclasses.replace(arch, ropes=tuple(dataclasses.replace(rope, axes=tuple(axes)) for rope in arch.ropes))


def _qwen2_5_vl(config: HfConfig) -> Architecture:
    return _with_axes(_qwen2(config), config, (16, 24, 24), in_turns=False)


def _qwen3_vl(config: HfConfig) -> Architecture:
    return _with_axes(llama_like(config, norm_heads=True, **biases(config)), config, (24, 20, 20), in_turns=True)


def _qwen3_vl_moe(config: HfConfig) -> Architecture:
    return _with_axes(_qwen3_moe(config, of_images=True), config, (24, 20, 20), in_turns=True)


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
    architecture = llama_like(
        config,
        partial_rope=True,
        kinds=hybrid_kinds(config, "linear_attention", delta_net),
        norm_offset=1.0,
        norm_heads=True,
        gated_attention=True,
        **biases(config),
        **differences,
    )
    return _with_axes(architecture, config, (11, 11, 10), in_turns=True)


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
        _qwen2,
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
        overflows_float16=True,
    ),
    "qwen3_5_text": Family(
        "Qwen3_5ForCausalLM",
        "Qwen3_5TextForSequenceClassification",
        _hybrid,
        names=_HYBRID_NAMES,
        overflows_float16=True,
    ),
    "qwen3_5_moe_text": Family(
        "Qwen3_5MoeForCausalLM", None, _with_experts, names=with_experts(_HYBRID_NAMES), overflows_float16=True
    ),
    "qwen3_next": Family(
        "Qwen3NextForCausalLM",
        "Qwen3NextForSequenceClassification",
        _qwen3_next,
        names=with_experts(_HYBRID_NAMES),
        unimplemented=("mlp_only_layers",),
        overflows_float16=True,
    ),
}

# transformers has no class for these text models alone.
TEXT_OF_MULTIMODAL = {
    "qwen2_5_vl_text": Family("", None, _qwen2_5_vl),
    "qwen3_vl_text": Family("", None, _qwen3_vl),
    "qwen3_vl_moe_text": Family(
        "", None, _qwen3_vl_moe, names=with_experts(LLAMA_NAMES), turns_experts=True, overflows_float16=True
    ),
}
