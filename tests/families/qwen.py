from tests.families.base import LLAMA, STRETCHED, Case

_WINDOWED = LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_YARN = {"max_position_embeddings": 128, "rope_parameters": STRETCHED | {"rope_type": "yarn"}}

CASES = {
    "qwen2": Case(_WINDOWED | _YARN | {"model_type": "qwen2"}),
    "qwen3": Case(_WINDOWED | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True}),
}
