from tests.families.base import LLAMA, STRETCHED, Case

_LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GROWING = STRETCHED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
_MINISTRAL3 = LLAMA | {"model_type": "ministral3", "head_dim": 16, "max_position_embeddings": 96}
_MINISTRAL3 |= {"rope_parameters": _GROWING | {"original_max_position_embeddings": 24}}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_PIXTRAL |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 2}
_SMOLLM3 = LLAMA | {"model_type": "smollm3", "no_rope_layer_interval": 2, "attention_bias": True, "mlp_bias": True}


# Of the checks' three examples, only the last is longer than 36 tokens, and so has the long factors.
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 2.0], "long_factor": [1.5, 4.0, 9.0]}
_LENGTHS = {"original_max_position_embeddings": 36, "max_position_embeddings": 144}
_PHI3 = LLAMA | {"model_type": "phi3", "rope_theta": 100.0, "partial_rotary_factor": 0.75, "sliding_window": 9}

# The config class copies the original length into `rope_parameters`.


_OLMO = LLAMA | {"attention_bias": True}
_OLMO_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_OLMO_YARN = {
    "max_position_embeddings": 128,
    "rope_scaling": STRETCHED | {"rope_type": "yarn", "attention_factor": 1.2},
}


_GRANITE = LLAMA | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6}
_GRANITE |= {"logits_scaling": 1.7, "attention_bias": True}
_GRANITE4 = _GRANITE | {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 40,
    "mamba_n_heads": 4,
}
_OF_REFUSED_LAYERS = ("mamba_*", "time_step_limit", "num_experts_per_tok", "router_aux_loss_coef")


LFM2 = LLAMA | {
    "model_type": "lfm2",
    "num_hidden_layers": 4,
    "full_attn_idxs": [2],
    "conv_bias": True,
    "norm_eps": 1e-3,
    "block_multiple_of": 16,
    "block_ffn_dim_multiplier": 1.2,
    "tie_word_embeddings": False,
}

# The config class turns the indices into `layer_types`.


CASES = {
    "llama": Case(
        LLAMA | {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3}, in_ci=("scores", "rewards")
    ),
    "idefics3": Case(
        {"model_type": "idefics3", "text_config": LLAMA, "vision_config": _SIGLIP, "pad_token_id": 2},
        in_ci=(),
        auto="AutoModelForImageTextToText",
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
    "phi3": Case(_PHI3 | _LENGTHS | {"rope_scaling": _LONGROPE}, harmless=("original_max_position_embeddings",)),
    "olmo2": Case(_OLMO | {"model_type": "olmo2"}),
    "olmo3": Case(_OLMO | _OLMO_WINDOWS | _OLMO_YARN | {"model_type": "olmo3"}),
    "granite": Case(_GRANITE | {"model_type": "granite", "mlp_bias": True}),
    "granitemoehybrid": Case(_GRANITE4 | {"position_embedding_type": "rope"}, harmless=_OF_REFUSED_LAYERS),
    "granitemoehybrid_without_positions": Case(_GRANITE4 | {"position_embedding_type": "nope"}, in_ci=()),
    "lfm2": Case(LFM2, harmless=("full_attn_idxs",)),
}
