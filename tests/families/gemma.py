from tests.families.base import LLAMA, VOCAB, Case

GEMMA2 = LLAMA | {
    "model_type": "gemma2",
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "sliding_window": 5,
    "attn_logit_softcapping": 0.7,
    "final_logit_softcapping": 2.0,
}
GEMMA3 = LLAMA | {
    "model_type": "gemma3_text",
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "sliding_window": 5,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 8, "patch_size": 2}

# With its scaled embeddings as its head too, a random Gemma would only repeat the last token.
_UNTIED = {"tie_word_embeddings": False}


_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_TEXT = LLAMA | {
    "head_dim": 4,
    "global_head_dim": 8,
    "sliding_window": 5,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        _LOCAL: {"rope_type": "default", "rope_theta": 100.0},
        _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1000.0},
    },
}
# Like E2B. Two layers use the keys of a kind's second layer, so neither the first's nor one use's gradient will do.
SMALL = _TEXT | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": [_LOCAL, _LOCAL, _GLOBAL] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCAB,
    # With smaller embeddings, six layers amplify rounding until transformers' own gradients miss those in float64.
    "initializer_range": 0.5,
    "tie_word_embeddings": False,
}
_LARGE = _TEXT | {"layer_types": [_LOCAL, _GLOBAL], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_UNIFIED = _LARGE | {"model_type": "gemma4_unified_text", "attention_bias": True}
_SHARING = {"num_hidden_layers": 3, "layer_types": [_LOCAL, _GLOBAL, _GLOBAL], "num_kv_shared_layers": 1}
_SHARING |= {"use_double_wide_mlp": True}
# Like 26B-A4B, and without the experts like 31B.
_EXPERTS = _LARGE | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "enable_moe_block": True}
_EXPERTS |= {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24, "use_bidirectional_attention": "vision"}
_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _TOWER | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
_AUDIO = _TOWER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 16}
_PATCHES = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}
_MULTIMODAL = {"model_type": "gemma4", "vision_config": _VISION}


CASES = {
    "gemma2": Case(GEMMA2),
    "gemma3": Case(
        {"model_type": "gemma3", "text_config": GEMMA3 | _UNTIED, "vision_config": _SIGLIP, "mm_tokens_per_image": 4}
        | _UNTIED,
        in_ci=(),
    ),
    "gemma3_text": Case(GEMMA3 | _UNTIED, in_ci=("scores", "sampling")),
    "gemma4_text": Case(SMALL, in_ci=("scores", "sampling")),
    "gemma4": Case(
        _MULTIMODAL | {"text_config": SMALL, "audio_config": _AUDIO, "tie_word_embeddings": False}, in_ci=()
    ),
    "gemma4_experts": Case(_MULTIMODAL | {"text_config": _EXPERTS}),
    "gemma4_unified_text": Case(_UNIFIED),
    "gemma4_unified_sharing": Case(_UNIFIED | _SHARING, in_ci=()),
    "gemma4_unified": Case(
        {"model_type": "gemma4_unified", "text_config": _UNIFIED, "vision_config": _PATCHES, "audio_config": {}},
        in_ci=(),
    ),
}
