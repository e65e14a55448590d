"""The Qwen models."""

from trainer.models.decoder.families.base import Family, biases, llama_like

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
}
