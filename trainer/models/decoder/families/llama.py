"""Llama and its relatives: Mistral, Mixtral, SmolLM3, Phi, OLMo, Granite and LFM2."""

import dataclasses
import math
from typing import Any

from trainer.hf.checkpoint import Fused
from trainer.models.decoder.architecture import Architecture, Mixture, ShortConv
from trainer.models.decoder.families.base import LLAMA_NAMES, Family, biases, hybrid_kinds, llama_like
from trainer.models.pretrained import HfConfig

_MIXTRAL_NAMES = dataclasses.replace(
    LLAMA_NAMES,
    stacked=["layers", "experts"],
    renames={r"\.(gate|w[123])$": r".\1.weight"},
    old_names={r"\.mlp\.": ".block_sparse_moe."},  # A checkpoint with fused experts has the first.
    adapter_renames={r"\.block_sparse_moe\.": ".mlp."},
    fused=[Fused("gate_up_proj", ("w1.weight", "w3.weight")), Fused("down_proj", ("w2.weight",))],
    keeps_spelling=True,
)


def _mixtral(config: HfConfig) -> Architecture:
    experts = Mixture(
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        width=config.intermediate_size,
        name="block_sparse_moe",
        balancing=config.router_aux_loss_coef,
    )
    return llama_like(config, windowed=True, experts=experts, mlp_width=0)


def _ministral3(config: HfConfig) -> Architecture:
    rope = config.rope_parameters
    strength = rope.get("llama_4_scaling_beta")
    growth = (strength, rope["original_max_position_embeddings"]) if strength else None
    return llama_like(config, windowed=True, query_growth=growth)


def _smollm3(config: HfConfig) -> Architecture:
    plain = llama_like(config, windowed=True, mlp_bias=config.mlp_bias, **biases(config))
    # Despite its name, `no_rope_layers` has 1 for each layer that rotates.
    ropes = (rope if config.no_rope_layers[layer] else rope.stopped() for layer, rope in enumerate(plain.ropes))
    return dataclasses.replace(plain, ropes=tuple(ropes))


# OLMo's norms follow attention and the MLP.
_OLMO_NORMS = {"norm_inputs": False, "norm_outputs": True, "norm_across_heads": True}


_GRANITE4_NAMES = dataclasses.replace(
    LLAMA_NAMES,
    renames={r"mlp\.gate_up_proj": "shared_mlp.input_linear", r"mlp\.down_proj": "shared_mlp.output_linear"},
)


def _granite(config: HfConfig, **differences: Any) -> Architecture:
    """A Llama with four constant scales."""
    return llama_like(
        config,
        embedding_scale=config.embedding_multiplier,
        query_scale=config.attention_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
        **biases(config),
        **differences,
    )


def _granite4(config: HfConfig) -> Architecture:
    """Only the dense models whose layers all attend. `layer_types` is read so that Mamba layers are refused."""
    arch = _granite(config, windowed=True, mlp_width=config.shared_intermediate_size, fused_gate=True)
    return arch if config.position_embedding_type == "rope" else dataclasses.replace(arch, ropes=())


_LFM2_NAMES = dataclasses.replace(
    LLAMA_NAMES,
    renames={
        r"^model\.norm": "model.embedding_norm",
        "input_layernorm": "operator_norm",
        "post_attention_layernorm": "ffn_norm",
        r"\.([qk])_norm": r".\1_layernorm",
        r"\.o_proj": ".out_proj",
        r"mlp\.gate_proj": "feed_forward.w1",
        r"mlp\.down_proj": "feed_forward.w2",
        r"mlp\.up_proj": "feed_forward.w3",
    },
)


def _lfm2_mlp_width(config: HfConfig) -> int:
    if not config.block_auto_adjust_ff_dim:
        return config.intermediate_size
    width = 2 * config.intermediate_size // 3
    if config.block_ffn_dim_multiplier is None:
        return width
    return math.ceil(int(config.block_ffn_dim_multiplier * width) / config.block_multiple_of) * config.block_multiple_of


def _lfm2(config: HfConfig) -> Architecture:
    """Most layers have a short gated convolution in place of attention."""
    convolution = ShortConv(channels=config.hidden_size, taps=config.conv_L_cache, bias=config.conv_bias)
    return llama_like(
        config,
        kinds=hybrid_kinds(config, "conv", convolution),
        mlp_width=_lfm2_mlp_width(config),
        activation="silu",
        epsilon=config.norm_eps,
        norm_heads=True,
    )


FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        "LlamaForSequenceClassification",
        lambda config: llama_like(config, mlp_bias=config.mlp_bias, **biases(config)),
        unimplemented=("rope_interleaved",),
    ),
    "mistral": Family(
        "MistralForCausalLM",
        "MistralForSequenceClassification",
        lambda config: llama_like(config, windowed=True),
        unimplemented=("layer_types",),
    ),
    "ministral3": Family(
        "Ministral3ForCausalLM", "Ministral3ForSequenceClassification", _ministral3, unimplemented=("layer_types",)
    ),
    "smollm3": Family("SmolLM3ForCausalLM", "SmolLM3ForSequenceClassification", _smollm3),
    "mixtral": Family(
        "MixtralForCausalLM",
        "MixtralForSequenceClassification",
        _mixtral,
        names=_MIXTRAL_NAMES,
        unimplemented=("layer_types", "router_jitter_noise"),
    ),
    "phi3": Family(  # Phi-4 has this type too.
        "Phi3ForCausalLM",
        "Phi3ForSequenceClassification",
        lambda config: llama_like(config, windowed=True, partial_rope=True, fused_qkv=True, fused_gate=True),
        unimplemented=("layer_types",),
    ),
    "olmo2": Family(
        "Olmo2ForCausalLM",
        "Olmo2ForSequenceClassification",
        lambda config: llama_like(config, **_OLMO_NORMS, **biases(config)),
    ),
    "olmo3": Family(
        "Olmo3ForCausalLM",
        "Olmo3ForSequenceClassification",
        lambda config: llama_like(config, windowed=True, **_OLMO_NORMS, **biases(config)),
    ),
    "granite": Family("GraniteForCausalLM", None, lambda config: _granite(config, mlp_bias=config.mlp_bias)),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM", None, _granite4, names=_GRANITE4_NAMES, unimplemented=("num_local_experts",)
    ),
    "lfm2": Family("Lfm2ForCausalLM", None, _lfm2, names=_LFM2_NAMES),
}
