from tests.families.base import LLAMA, STRETCHED, Case

_WINDOWED = LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_YARN = {"max_position_embeddings": 128, "rope_parameters": STRETCHED | {"rope_type": "yarn"}}
QWEN3_MOE = LLAMA | {"model_type": "qwen3_moe", "head_dim": 16, "moe_intermediate_size": 24}
QWEN3_MOE |= {"num_experts": 8, "num_experts_per_tok": 3}
_SOME_DENSE = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}

CASES = {
    "qwen2": Case(_WINDOWED | _YARN | {"model_type": "qwen2"}),
    "qwen3": Case(_WINDOWED | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True}),
    "qwen3_moe": Case(QWEN3_MOE | {"use_sliding_window": True, "sliding_window": 9}),
    "qwen3_moe_some_dense": Case(QWEN3_MOE | _SOME_DENSE | {"norm_topk_prob": True}, in_ci=()),
}
