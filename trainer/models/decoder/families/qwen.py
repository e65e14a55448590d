"""The Qwen models."""

from trainer.models.decoder.architecture import Architecture, Kind, Mixture
from trainer.models.decoder.families.base import LLAMA_NAMES, Family, biases, llama_like, with_experts
from trainer.models.pretrained import HfConfig


def _qwen3_moe(config: HfConfig) -> Architecture:
    experts = Mixture(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        balancing=config.router_aux_loss_coef,
        shares_sum_to_one=config.norm_topk_prob,
    )

    def kind(layer: int) -> Kind:
        is_dense = layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step or not experts.count
        return Kind.of("dense") if is_dense else Kind.of("sparse", experts=experts, mlp_width=0)

    kinds = tuple(map(kind, range(config.num_hidden_layers)))
    return llama_like(config, windowed=True, norm_heads=True, kinds=kinds, **biases(config))


FAMILIES = {
    "qwen2": Family(
        "Qwen2ForCausalLM",
        "Qwen2ForSequenceClassification",
        lambda config: llama_like(config, windowed=True, qkv_bias=True),
        unimplemented=("dual_chunk_attention_config",),
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        "Qwen3ForSequenceClassification",
        lambda config: llama_like(config, windowed=True, norm_heads=True, **biases(config)),
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        "Qwen3MoeForSequenceClassification",
        _qwen3_moe,
        names=with_experts(LLAMA_NAMES),
        unimplemented=("layer_types",),
    ),
}
