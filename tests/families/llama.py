from tests.families.base import LLAMA, STRETCHED, Case

_LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GROWING = STRETCHED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
_MINISTRAL3 = LLAMA | {"model_type": "ministral3", "head_dim": 16, "max_position_embeddings": 96}
_MINISTRAL3 |= {"rope_parameters": _GROWING | {"original_max_position_embeddings": 24}}
_PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_PIXTRAL |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 2}
_SMOLLM3 = LLAMA | {"model_type": "smollm3", "no_rope_layer_interval": 2, "attention_bias": True, "mlp_bias": True}

CASES = {
    "llama": Case(
        LLAMA | {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3}, in_ci=("scores", "rewards")
    ),
    "mistral": Case(LLAMA | {"model_type": "mistral", "sliding_window": 5, "head_dim": 16}),
    "ministral3": Case(_MINISTRAL3 | {"sliding_window": 9}),
    "mistral3": Case(
        {"model_type": "mistral3", "text_config": _MINISTRAL3, "vision_config": _PIXTRAL, "image_token_index": 60},
        in_ci=(),
        auto="AutoModelForImageTextToText",
    ),
    # The config class turns the interval into `no_rope_layers`.
    "smollm3": Case(_SMOLLM3 | {"use_sliding_window": True, "sliding_window": 5}, harmless=("no_rope_layer_interval",)),
    "mixtral": Case(
        LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 9},
        in_ci=("scores", "sampling", "lora"),
    ),
}
