"""GPT-2 and gpt-oss."""

import dataclasses

from trainer.hf.checkpoint import Fused
from trainer.hf.weight_names import WeightNames
from trainer.models.decoder.architecture import Architecture, Mixture
from trainer.models.decoder.families.base import LLAMA_NAMES, TABLES, Family, biases, llama_like
from trainer.models.pretrained import HfConfig
from trainer.tokens.mask import NO_WINDOW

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
    token_tables=TABLES,
)


def _gpt2(config: HfConfig) -> Architecture:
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


_GPT_OSS_NAMES = dataclasses.replace(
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
        # Older versions of transformers have these defaults in the model's code, and not in its config.
        clamped_swiglu=(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)),
    )
    return llama_like(config, windowed=True, experts=experts, mlp_width=0, attention_sinks=True, **biases(config))


FAMILIES = {
    "gpt2": Family(
        "GPT2LMHeadModel",
        "GPT2ForSequenceClassification",
        _gpt2,
        names=_GPT2_NAMES,
        unimplemented=("add_cross_attention", "scale_attn_by_inverse_layer_idx"),
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM", "GptOssForSequenceClassification", _gpt_oss, names=_GPT_OSS_NAMES, overflows_float16=True
    ),
}
