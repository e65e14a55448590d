from tests.families.base import LLAMA, STRETCHED, Case

_LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

CASES = {
    "llama": Case(
        LLAMA | {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3}, in_ci=("scores", "rewards")
    ),
    "mistral": Case(LLAMA | {"model_type": "mistral", "sliding_window": 5, "head_dim": 16}),
    "mixtral": Case(
        LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 9},
        in_ci=("scores", "sampling", "lora"),
    ),
}
