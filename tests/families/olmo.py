from tests.families.base import LLAMA, STRETCHED, Case

_OLMO = LLAMA | {"attention_bias": True}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"max_position_embeddings": 128, "rope_scaling": STRETCHED | {"rope_type": "yarn", "attention_factor": 1.2}}

CASES = {
    "olmo2": Case(_OLMO | {"model_type": "olmo2"}),
    "olmo3": Case(_OLMO | _WINDOWS | _YARN | {"model_type": "olmo3"}),
}
