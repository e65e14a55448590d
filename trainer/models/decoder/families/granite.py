"""The Granite models, which are Llamas with four constant scales."""

import dataclasses
from typing import Any

from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.families.base import LLAMA_NAMES, Family, biases, llama_like
from trainer.models.pretrained import HfConfig

_GRANITE4_NAMES = dataclasses.replace(
    LLAMA_NAMES,
    renames={r"mlp\.gate_up_proj": "shared_mlp.input_linear", r"mlp\.down_proj": "shared_mlp.output_linear"},
)


def _granite(config: HfConfig, **differences: Any) -> Architecture:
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


FAMILIES = {
    "granite": Family("GraniteForCausalLM", None, lambda config: _granite(config, mlp_bias=config.mlp_bias)),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM", None, _granite4, names=_GRANITE4_NAMES, unimplemented=("num_local_experts",)
    ),
}
