"""The Gemma models."""

import dataclasses
from typing import Any

from trainer.errors import ModelError
from trainer.models.decoder.architecture import Architecture, Kind, Mixture
from trainer.models.decoder.families.base import (
    LLAMA_NAMES,
    TABLES,
    Family,
    biases,
    llama_like,
    unimplemented,
    with_experts,
)
from trainer.models.layers.rope import Rope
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


_GEMMA4_NAMES = dataclasses.replace(LLAMA_NAMES, token_tables=(*TABLES, "model.embed_tokens_per_layer.embedding"))
_MAY_VARY = ("head_dim", "num_key_value_heads")


def _unified(config: HfConfig) -> Architecture:
    """What all sizes of Gemma 4 have in common. The 12B has nothing else.

    Local and global layers differ in shape, and the last layers may reuse keys and values.
    """
    if config.use_bidirectional_attention == "all":  # "vision" changes nothing for text.
        raise unimplemented(config, "use_bidirectional_attention")
    layers = {name: _config_of(config, name) for name in config.layer_types}
    ropes = {name: Rope.from_settings(config.rope_parameters[name], layer.head_dim) for name, layer in layers.items()}
    return llama_like(
        layers[config.layer_types[0]],
        windowed=True,
        ropes=tuple(ropes[name] for name in config.layer_types),
        kinds=tuple(_kind(layers[name], number) for number, name in enumerate(config.layer_types)),
        activation=config.hidden_activation,
        embedding_scale=config.hidden_size**0.5,
        query_scale=1.0,
        norm_outputs=True,
        norm_heads=True,
        norm_values=True,
        layer_scalar=True,
        logit_cap=config.final_logit_softcapping,
        **biases(config),
    )


def _gemma4(config: HfConfig) -> Architecture:
    """E2B and E4B add per-layer embeddings, and 26B-A4B adds experts."""
    common, input_width = _unified(config), config.hidden_size_per_layer_input
    if input_width and config.vocab_size_per_layer_input != config.vocab_size:
        raise ModelError(
            f"vocab_size_per_layer_input={config.vocab_size_per_layer_input} is not implemented. It must equal "
            f"vocab_size={config.vocab_size}."
        )
    experts = None
    if config.enable_moe_block:
        count, top_k, width = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        if not (count and top_k and width):
            raise ModelError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size.")
        experts = Mixture(count=count, top_k=top_k, width=width, beside_mlp=True)
    return dataclasses.replace(common, layer_input_width=input_width, experts=experts)


def _config_of(config: HfConfig, layer_type: str) -> HfConfig:
    """Returns the config of the layers of one type. transformers turns `global_head_dim` into `per_layer_config`."""
    try:
        return config.per_layer_config[layer_type]
    except ValueError:
        raise ModelError(f"per_layer_config differs among the {layer_type} layers, which is not implemented.") from None


def _kind(config: HfConfig, number: int) -> Kind:
    """`config` is that of the layer with this number."""
    layer_type, first_shared = config.layer_types[number], config.num_hidden_layers - config.num_kv_shared_layers
    name = "global" if layer_type == "full_attention" else "local"
    heads = {"head_size": config.head_dim, "key_heads": config.num_key_value_heads}
    if number < first_shared:
        return Kind.of(name, values_from_keys=config.attention_k_eq_v and name == "global", **heads)
    if config.layer_types.index(layer_type) >= first_shared:
        raise ModelError(
            f"num_kv_shared_layers={config.num_kv_shared_layers} leaves no {layer_type} layer with keys of its own."
        )
    mlp_width = config.intermediate_size * (2 if config.use_double_wide_mlp else 1)
    return Kind.of(f"{name}_shared", keys_from=name, mlp_width=mlp_width, **heads)


FAMILIES = {
    "gemma2": Family(
        "Gemma2ForCausalLM",
        "Gemma2ForSequenceClassification",
        _gemma2,
        unimplemented=("use_bidirectional_attention",),
        overflows_float16=True,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        "Gemma3TextForSequenceClassification",
        _gemma3,
        unimplemented=("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
        overflows_float16=True,
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        None,
        _gemma4,
        names=with_experts(_GEMMA4_NAMES),
        may_vary=_MAY_VARY,
        overflows_float16=True,
    ),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM", None, _unified, may_vary=_MAY_VARY, overflows_float16=True
    ),
}
