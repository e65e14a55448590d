"""Gemma 4's text model. Local and global layers differ in shape, and the last layers may reuse keys and values."""

import dataclasses
from typing import Any

from trainer.errors import ModelError
from trainer.models.decoder.architecture import Architecture, Kind
from trainer.models.decoder.families.base import LLAMA_NAMES, TABLES, Family, biases, llama_like
from trainer.models.layers.rope import Rope

_NAMES = dataclasses.replace(LLAMA_NAMES, token_tables=(*TABLES, "model.embed_tokens_per_layer.embedding"))
_MAY_VARY = {"head_dim", "num_key_value_heads"}


def _gemma4(config: Any) -> Architecture:
    layers = {name: _layer_config(config, name) for name in config.layer_types}
    ropes = {name: Rope.from_settings(config.rope_parameters[name], own.head_dim) for name, own in layers.items()}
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
        layer_input_width=_layer_input_width(config),
        layer_scalar=True,
        **biases(config),
    )


def _kind(config: Any, number: int) -> Kind:
    """`config` is that of the layer with this number."""
    layer_type, first_shared = config.layer_types[number], config.num_hidden_layers - config.num_kv_shared_layers
    name = "global" if layer_type == "full_attention" else "local"
    heads = {"head_size": config.head_dim, "key_heads": config.num_key_value_heads}
    if number < first_shared:
        return Kind.of(name, values_from_keys=config.attention_k_eq_v and name == "global", **heads)
    if layer_type not in config.layer_types[: max(first_shared, 0)]:
        raise ModelError(
            f"num_kv_shared_layers={config.num_kv_shared_layers} leaves no {layer_type} layer with keys of its own."
        )
    mlp_width = config.intermediate_size * (2 if config.use_double_wide_mlp else 1)
    return Kind.of(f"{name}_shared", keys_from=name, mlp_width=mlp_width, **heads)


def _layer_config(config: Any, layer_type: str) -> Any:
    try:
        own = config.per_layer_config[layer_type]
    except ValueError:
        raise ModelError(f"per_layer_config differs among the {layer_type} layers, which is not implemented.") from None
    if others := sorted({*(config.per_layer_attributes or ()), *["skip"] * bool(getattr(own, "skip", ()))} - _MAY_VARY):
        raise ModelError(f"per_layer_config sets {others[0]}, which is not implemented.")
    return own


def _layer_input_width(config: Any) -> int:
    width = config.hidden_size_per_layer_input if config.model_type == "gemma4_text" else 0
    if width and config.vocab_size_per_layer_input != config.vocab_size:
        raise ModelError(
            f"vocab_size_per_layer_input={config.vocab_size_per_layer_input} is not implemented. It must equal "
            f"vocab_size={config.vocab_size}."
        )
    return width


_LATER = ("enable_moe_block", "final_logit_softcapping")
FAMILIES = {
    "gemma4_text": Family("Gemma4ForCausalLM", None, _gemma4, names=_NAMES, unimplemented=_LATER),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", None, _gemma4, unimplemented=_LATER),
}
