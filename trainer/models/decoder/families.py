"""The decoder families: each translates its transformers config into the settings of one shared decoder."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from trainer.errors import ModelError
from trainer.hf.weight_names import WeightNames
from trainer.models.layers.basic import activation
from trainer.models.layers.rope import Rope
from trainer.tokens.mask import NO_WINDOW

__all__ = ["FAMILIES", "Architecture", "architecture_of"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything that decides what a decoder computes. The defaults are Llama's."""

    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    windows: tuple[int, ...]
    """For each layer, the number of positions that a token sees, its own included."""
    ropes: tuple[Rope, ...] = ()
    """One for each layer, or none if positions are learned."""
    max_positions: int | None = None
    """The size of the table of learned positions."""
    activation: str
    epsilon: float
    tied_embeddings: bool
    padding_id: int | None = None
    embedding_scale: float = 1.0
    query_scale: float
    layer_norm: bool = False
    norm_offset: float = 0.0
    norm_outputs: bool = False
    """Whether attention and the MLP have a norm after them as well as before."""
    norm_heads: bool = False
    fused_qkv: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    gated_mlp: bool = True
    experts: int = 0
    top_k: int = 0

    @property
    def depth(self) -> int:
        return len(self.windows)


def _llama_like(config: Any, *, windowed: bool = False, **differences: Any) -> Architecture:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = ["full_attention"] * config.num_hidden_layers
    if windowed:
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(kinds)
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ModelError(f"layer_types has {unknown.pop()!r}, which is not implemented.")
    rope = config.rope_parameters
    ropes = {kind: Rope.from_settings(rope.get(kind, rope), head_size) for kind in set(kinds)}
    shared = {
        "vocab_size": config.vocab_size,
        "width": config.hidden_size,
        "mlp_width": config.intermediate_size,
        "heads": config.num_attention_heads,
        "key_heads": config.num_key_value_heads,
        "head_size": head_size,
        "windows": tuple((kind == "sliding_attention" and config.sliding_window) or NO_WINDOW for kind in kinds),
        "ropes": tuple(ropes[kind] for kind in kinds),
        "activation": getattr(config, "hidden_act", None),
        "epsilon": config.rms_norm_eps,
        "tied_embeddings": config.tie_word_embeddings,
        "padding_id": config.pad_token_id,
        "query_scale": head_size**-0.5,
    }
    return Architecture(**(shared | differences))


def _biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _gemma3(config: Any) -> Architecture:
    return _llama_like(
        config,
        windowed=True,
        activation=config.hidden_activation,
        embedding_scale=config.hidden_size**0.5,
        query_scale=config.query_pre_attn_scalar**-0.5,
        norm_offset=1.0,
        norm_outputs=True,
        norm_heads=True,
        **_biases(config),
    )


def _gpt2(config: Any) -> Architecture:
    head_size = config.n_embd // config.n_head
    return Architecture(
        vocab_size=config.vocab_size,
        width=config.n_embd,
        mlp_width=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        key_heads=config.n_head,
        head_size=head_size,
        windows=(NO_WINDOW,) * config.n_layer,
        max_positions=config.n_positions,
        activation=config.activation_function,
        epsilon=config.layer_norm_epsilon,
        tied_embeddings=config.tie_word_embeddings,
        query_scale=head_size**-0.5 if config.scale_attn_weights else 1.0,
        layer_norm=True,
        fused_qkv=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        gated_mlp=False,
    )


_TABLES = ("model.embed_tokens.embedding", "lm_head.embedding")
_LLAMA_NAMES = WeightNames(base_prefix="model.", unused=["*.rotary_emb.inv_freq"], token_tables=_TABLES)
_MIXTRAL_NAMES = dataclasses.replace(
    _LLAMA_NAMES, stacked=["layers", "experts"], renames={r"\.(gate|w[123])$": r".\1.weight"}
)
_GPT2_NAMES = WeightNames(
    base_prefix="transformer.",
    renames={
        r"^model\.layers": "transformer.h",
        r"^model\.embed_tokens": "transformer.wte",
        r"^model\.embed_positions": "transformer.wpe",
        r"^model\.norm": "transformer.ln_f",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        r"self_attn\.qkv_proj": "attn.c_attn",
        r"self_attn\.o_proj": "attn.c_proj",
        "up_proj": "c_fc",
        "down_proj": "c_proj",
    },
    transposed=["*_proj"],
    unused=["*.attn.bias", "*.attn.masked_bias"],
    token_tables=_TABLES,
)


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type`: how to read its config, and what transformers calls its classes and tensors."""

    language_model: str
    """The transformers class with the language-model head."""
    classifier: str
    """The transformers class with a head for whole sequences."""
    read: Callable[[Any], Architecture]
    names: WeightNames = _LLAMA_NAMES
    unimplemented: tuple[str, ...] = ()
    """Settings that would change the result if they were on."""


FAMILIES: Mapping[str, Family] = {
    "llama": Family(
        "LlamaForCausalLM",
        "LlamaForSequenceClassification",
        lambda config: _llama_like(config, mlp_bias=config.mlp_bias, **_biases(config)),
        unimplemented=("rope_interleaved",),
    ),
    "mistral": Family(
        "MistralForCausalLM",
        "MistralForSequenceClassification",
        lambda config: _llama_like(config, windowed=True),
        unimplemented=("layer_types",),
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        "MixtralForSequenceClassification",
        lambda config: _llama_like(
            config, windowed=True, experts=config.num_local_experts, top_k=config.num_experts_per_tok
        ),
        names=_MIXTRAL_NAMES,
        unimplemented=("layer_types", "router_jitter_noise"),
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        "Qwen2ForSequenceClassification",
        lambda config: _llama_like(config, windowed=True, qkv_bias=True),
        unimplemented=("dual_chunk_attention_config",),
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        "Qwen3ForSequenceClassification",
        lambda config: _llama_like(config, windowed=True, norm_heads=True, **_biases(config)),
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        "Gemma3TextForSequenceClassification",
        _gemma3,
        unimplemented=("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        "GPT2ForSequenceClassification",
        _gpt2,
        names=_GPT2_NAMES,
        unimplemented=("add_cross_attention", "scale_attn_by_inverse_layer_idx"),
    ),
}


def architecture_of(config: Any) -> Architecture:
    """Reads a transformers config, and refuses one that describes anything we would compute differently."""
    if (family := FAMILIES.get(config.model_type)) is None:
        raise ModelError(
            f"Decoders of type {config.model_type!r} are not implemented. These are: {', '.join(FAMILIES)}."
        )
    for setting in family.unimplemented:
        if value := getattr(config, setting, None):
            raise ModelError(f"The model's config sets {setting}={value!r}, which is not implemented.")
    if not getattr(config, "is_causal", True):
        raise ModelError("The model's config sets is_causal=False, which is not implemented.")
    architecture = family.read(config)
    activation(architecture.activation)
    return architecture
