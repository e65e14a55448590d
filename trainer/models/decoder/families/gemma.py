"""The Gemma models."""

from typing import Any

from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.families.base import Family, biases, llama_like
from trainer.models.pretrained import HfConfig


def _gemma(config: HfConfig, **differences: Any) -> Architecture:
    return llama_like(
        config,
        windowed=True,
        activation=config.hidden_activation,
        embedding_scale=config.hidden_size**0.5,
        query_scale=config.query_pre_attn_scalar**-0.5,
        norm_offset=1.0,
        norm_outputs=True,
        **biases(config),
        **differences,
    )


def _gemma2(config: HfConfig) -> Architecture:
    return _gemma(config, attention_cap=config.attn_logit_softcapping, logit_cap=config.final_logit_softcapping)


def _gemma3(config: HfConfig) -> Architecture:
    return _gemma(config, norm_heads=True)


FAMILIES = {
    "gemma2": Family(
        "Gemma2ForCausalLM", "Gemma2ForSequenceClassification", _gemma2, unimplemented=("use_bidirectional_attention",)
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        "Gemma3TextForSequenceClassification",
        _gemma3,
        unimplemented=("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
    ),
}
