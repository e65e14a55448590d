"""LFM2, in which most layers have a short gated convolution in place of attention."""

import dataclasses
import math

from trainer.models.decoder.architecture import Architecture, ShortConv
from trainer.models.decoder.families.base import LLAMA_NAMES, Family, hybrid_kinds, llama_like
from trainer.models.pretrained import HfConfig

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


def _mlp_width(config: HfConfig) -> int:
    if not config.block_auto_adjust_ff_dim:
        return config.intermediate_size
    width = 2 * config.intermediate_size // 3
    if config.block_ffn_dim_multiplier is None:
        return width
    return math.ceil(int(config.block_ffn_dim_multiplier * width) / config.block_multiple_of) * config.block_multiple_of


def _lfm2(config: HfConfig) -> Architecture:
    convolution = ShortConv(channels=config.hidden_size, taps=config.conv_L_cache, bias=config.conv_bias)
    return llama_like(
        config,
        kinds=hybrid_kinds(config, "conv", convolution),
        mlp_width=_mlp_width(config),
        activation="silu",
        epsilon=config.norm_eps,
        norm_heads=True,
    )


FAMILIES = {"lfm2": Family("Lfm2ForCausalLM", None, _lfm2, names=_LFM2_NAMES)}
