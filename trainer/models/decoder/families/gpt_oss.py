"""gpt-oss."""

import dataclasses

from trainer.hf.checkpoint import Fused
from trainer.models.decoder.architecture import Architecture, Mixture
from trainer.models.decoder.families.base import LLAMA_NAMES, Family, biases, llama_like
from trainer.models.pretrained import HfConfig

_NAMES = dataclasses.replace(
    LLAMA_NAMES,
    stacked=["layers", "experts"],
    renames={r"\.gate$": ".router.weight", r"\.gate_bias$": ".router.bias"},
    fused=[
        Fused("gate_up_proj", ("w1", "w3"), interleaved=True, transposed=True),
        Fused("gate_up_proj_bias", ("b1", "b3"), interleaved=True),
        Fused("down_proj", ("w2",), transposed=True),
        Fused("down_proj_bias", ("b2",)),
    ],
    keeps_spelling=True,
)


def _gpt_oss(config: HfConfig) -> Architecture:
    experts = Mixture(
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        width=config.intermediate_size,
        balancing=config.router_aux_loss_coef,
        biased=True,
        clamped_swiglu=(config.swiglu_alpha, config.swiglu_limit),
    )
    return llama_like(config, windowed=True, experts=experts, mlp_width=0, attention_sinks=True, **biases(config))


FAMILIES = {"gpt_oss": Family("GptOssForCausalLM", "GptOssForSequenceClassification", _gpt_oss, names=_NAMES)}
