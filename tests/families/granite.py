from tests.families.base import LLAMA, Case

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

CASES = {
    "granite": Case(_GRANITE | {"model_type": "granite", "mlp_bias": True}),
    "granitemoehybrid": Case(_GRANITE4 | {"position_embedding_type": "rope"}, harmless=_OF_REFUSED_LAYERS),
    "granitemoehybrid_without_positions": Case(_GRANITE4 | {"position_embedding_type": "nope"}, in_ci=()),
}
