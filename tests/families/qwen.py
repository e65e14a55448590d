from tests.families.base import LLAMA, STRETCHED, Case

_WINDOWED = LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_YARN = {"max_position_embeddings": 128, "rope_parameters": STRETCHED | {"rope_type": "yarn"}}
QWEN3_MOE = LLAMA | {"model_type": "qwen3_moe", "head_dim": 16, "moe_intermediate_size": 24}
QWEN3_MOE |= {"num_experts": 8, "num_experts_per_tok": 3}
_SOME_DENSE = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}


_ROPE = {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN3_5 = LLAMA | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 16,
    "attention_bias": True,
    "rope_parameters": _ROPE | {"rope_type": "default"},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}

_SPARSE = QWEN3_5 | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_SPARSE |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SPARSE |= {"shared_expert_intermediate_size": 24}
_MOE = _SPARSE | {"model_type": "qwen3_5_moe_text"}
_NEXT_YARN = STRETCHED | {"rope_type": "yarn", "partial_rotary_factor": 0.5}
NEXT = _SPARSE | {"model_type": "qwen3_next", "norm_topk_prob": False, "linear_conv_kernel_dim": 2}
NEXT |= {"rope_parameters": _NEXT_YARN, "max_position_embeddings": 128}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
_SLOW_DECAY = {"A_log": -6.0}  # As transformers starts them, most heads forget a token within a step.


def _multimodal(model_type, text, vision=_VISION, **fields):
    config = {"model_type": model_type, "text_config": text, "vision_config": vision}
    return Case(config, auto="AutoModelForImageTextToText", shifts=_SLOW_DECAY, **fields)


def _vl(model_type, text, sections, **vision):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    text = text | {"model_type": f"{model_type}_text", "rope_parameters": rope}
    return _multimodal(model_type, text, _VISION | vision, in_ci=())


CASES = {
    "qwen2": Case(_WINDOWED | _YARN | {"model_type": "qwen2"}),
    "qwen3": Case(_WINDOWED | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True}),
    "qwen3_moe": Case(QWEN3_MOE | {"use_sliding_window": True, "sliding_window": 9}),
    "qwen3_moe_some_dense": Case(QWEN3_MOE | _SOME_DENSE | {"norm_topk_prob": True}, in_ci=()),
    "qwen3_5_text": Case(QWEN3_5, shifts=_SLOW_DECAY),
    "qwen3_5": _multimodal("qwen3_5", QWEN3_5, in_ci=()),
    "qwen3_5_moe_text": Case(_MOE, shifts=_SLOW_DECAY),
    "qwen3_5_moe": _multimodal("qwen3_5_moe", _MOE, in_ci=()),
    "qwen2_5_vl": _vl("qwen2_5_vl", _WINDOWED, [1, 2, 1]),
    "qwen3_vl": _vl("qwen3_vl", LLAMA | {"head_dim": 16}, [4, 2, 2], deepstack_visual_indexes=[0]),
    "qwen3_vl_moe": _vl("qwen3_vl_moe", QWEN3_MOE, [4, 2, 2], deepstack_visual_indexes=[0]),
    "qwen3_next": Case(NEXT, shifts=_SLOW_DECAY),
}
