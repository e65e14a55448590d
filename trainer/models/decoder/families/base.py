"""What a family is, and the parts of a config that most families read as Llama does."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from trainer.errors import ModelError
from trainer.hf.checkpoint import Fused
from trainer.hf.weight_names import WeightNames
from trainer.models.decoder.architecture import Architecture, Kind, Mixer
from trainer.models.layers.basic import activation
from trainer.models.layers.rope import Rope
from trainer.models.pretrained import HfConfig
from trainer.tokens.mask import NO_WINDOW

TABLES = ("model.embed_tokens.embedding", "lm_head.embedding")
LLAMA_NAMES = WeightNames(base_prefix="model.", unused=["*.rotary_emb.inv_freq"], token_tables=TABLES)


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type`: how to read its config, and what transformers calls its classes and tensors."""

    language_model: str
    """The transformers class with the language-model head."""
    classifier: str | None
    """The transformers class with a head for whole sequences, if it has one."""
    read: Callable[[HfConfig], Architecture]
    names: WeightNames = LLAMA_NAMES
    unimplemented: tuple[str, ...] = ()
    """Settings that would change the result if they were on."""
    may_vary: tuple[str, ...] = ()
    """The settings that `read` takes from `per_layer_config`."""
    turns_experts: bool = False
    """Whether a checkpoint may hold its fused experts transposed, as the published ones do."""
    overflows_float16: bool = False
    """Whether its published models are reported to give NaNs in float16, so that it must not be advised."""

    def architecture(self, config: HfConfig) -> Architecture:
        """Reads a config, and refuses by its name any setting that changes the arithmetic and isn't implemented."""
        if config.is_heterogeneous:
            skips = {"skip"} if any(layer.skip for layer in config.per_layer_config) else set()
            if varying := sorted((config.per_layer_attributes | skips) - {*self.may_vary}):
                raise ModelError(f"per_layer_config sets {varying[0]}, which is not implemented.")
        for setting in self.unimplemented:
            if getattr(config, setting, None):
                raise unimplemented(config, setting)
        architecture = self.read(config)
        # A config class may derive this from another setting, which `read` has then refused by its own name.
        if not getattr(config, "is_causal", True):
            raise unimplemented(config, "is_causal")
        activation(architecture.activation)
        return architecture


def unimplemented(config: HfConfig, setting: str) -> ModelError:
    return ModelError(f"The model's config sets {setting}={getattr(config, setting)!r}, which is not implemented.")


def llama_like(
    config: HfConfig, *, windowed: bool = False, partial_rope: bool = False, **differences: Any
) -> Architecture:
    """Reads the settings that have Llama's names. `differences` are fields of `Architecture`."""
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    layer_types = ["full_attention"] * config.num_hidden_layers
    if windowed:
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    _check_layer_types(layer_types, "sliding_attention")
    windows, ropes = {}, {}
    for name in set(layer_types):
        windows[name] = (config.sliding_window or NO_WINDOW) if name == "sliding_attention" else NO_WINDOW
        settings = config.rope_parameters.get(name, config.rope_parameters)
        longest = {"max_position_embeddings": config.max_position_embeddings}
        ropes[name] = Rope.from_settings(settings | longest, head_size, partial=partial_rope)
    shared = {
        "vocab_size": config.vocab_size,
        "width": config.hidden_size,
        "mlp_width": getattr(config, "intermediate_size", None),
        "heads": config.num_attention_heads,
        "key_heads": config.num_key_value_heads,
        "head_size": head_size,
        "windows": tuple(windows[name] for name in layer_types),
        "ropes": tuple(ropes[name] for name in layer_types),
        "activation": getattr(config, "hidden_act", None),
        "epsilon": getattr(config, "rms_norm_eps", None),
        "tied_embeddings": getattr(config, "tie_word_embeddings", False),
        "padding_id": config.pad_token_id,
        "query_scale": head_size**-0.5,
    }
    return Architecture(**(shared | differences))


def with_experts(names: WeightNames) -> WeightNames:
    """Adds the usual names of routers and experts. A checkpoint may hold each expert alone, or a layer's together."""
    renames = {
        r"\.(gate|shared_expert_gate|router\.proj)$": r".\1.weight",
        r"\.w1$": ".gate_proj.weight",
        r"\.w3$": ".up_proj.weight",
        r"\.w2$": ".down_proj.weight",
    }
    return dataclasses.replace(
        names,
        stacked=[*names.stacked, "experts"],
        renames={**names.renames, **renames},
        fused=[
            Fused("gate_up_proj", ("gate_proj.weight", "up_proj.weight")),
            Fused("down_proj", ("down_proj.weight",)),
        ],
        keeps_spelling=True,
    )


def hybrid_kinds(config: HfConfig, layer_type: str, mixer: Mixer) -> tuple[Kind, ...]:
    """The kinds of a model whose layers of this type have a mixer, and whose other layers have attention."""
    _check_layer_types(config.layer_types, layer_type)
    return tuple(Kind.of(name, mixer=mixer if name == layer_type else None) for name in config.layer_types)


def _check_layer_types(layer_types: Sequence[str], implemented: str) -> None:
    if unknown := set(layer_types) - {"full_attention", implemented}:
        raise ModelError(f"layer_types has {unknown.pop()!r}, which is not implemented.")


def biases(config: HfConfig) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}
