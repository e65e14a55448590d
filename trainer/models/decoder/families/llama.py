"""Llama and its close relatives."""

import dataclasses

from trainer.hf.checkpoint import Fused
from trainer.models.decoder.architecture import Architecture, Mixture
from trainer.models.decoder.families.base import LLAMA_NAMES, Family, biases, llama_like
from trainer.models.pretrained import HfConfig

_MIXTRAL_NAMES = dataclasses.replace(
    LLAMA_NAMES,
    stacked=["layers", "experts"],
    renames={r"\.(gate|w[123])$": r".\1.weight"},
    old_names={r"\.mlp\.": ".block_sparse_moe."},  # A checkpoint with fused experts has the first.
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
}
