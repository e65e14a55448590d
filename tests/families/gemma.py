from tests.families.base import LLAMA, Case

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

CASES = {
    "gemma2": Case(GEMMA2),
    "gemma3": Case(
        {"model_type": "gemma3", "text_config": GEMMA3 | _UNTIED, "vision_config": _SIGLIP, "mm_tokens_per_image": 4}
        | _UNTIED,
        in_ci=(),
    ),
    "gemma3_text": Case(GEMMA3 | _UNTIED, in_ci=("scores", "sampling")),
}
