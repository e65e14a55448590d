from tests.families.base import LLAMA, SIZE, STRETCHED, Case

# Another model's head, the precision of attention, and a token that the embedding doesn't treat specially.
_GPT2_HARMLESS = ("summary_*", "reorder_and_upcast_attn", "pad_token_id")


GPT_OSS = LLAMA | {
    "model_type": "gpt_oss",
    "head_dim": 16,
    "intermediate_size": 64,
    "sliding_window": 5,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_alpha": 1.4,
    "swiglu_limit": 1.0,
    "max_position_embeddings": 128,
    "rope_parameters": STRETCHED | {"rope_type": "yarn", "truncate": False},
}


CASES = {
    "gpt2": Case(
        SIZE | {"model_type": "gpt2", "n_positions": 128}, in_ci=("scores", "sampling", "lora"), harmless=_GPT2_HARMLESS
    ),
    "gpt_oss": Case(GPT_OSS, in_ci=("scores", "sampling")),
}
