from tests.families.base import LLAMA, STRETCHED, Case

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

CASES = {"gpt_oss": Case(GPT_OSS, in_ci=("scores", "sampling"))}
