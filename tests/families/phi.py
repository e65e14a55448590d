from tests.families.base import LLAMA, Case

# Of the checks' three examples, only the last is longer than 36 tokens, and so has the long factors.
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 2.0], "long_factor": [1.5, 4.0, 9.0]}
_LENGTHS = {"original_max_position_embeddings": 36, "max_position_embeddings": 144}
_PHI3 = LLAMA | {"model_type": "phi3", "rope_theta": 100.0, "partial_rotary_factor": 0.75, "sliding_window": 9}

# The config class copies the original length into `rope_parameters`.
CASES = {"phi3": Case(_PHI3 | _LENGTHS | {"rope_scaling": _LONGROPE}, harmless=("original_max_position_embeddings",))}
