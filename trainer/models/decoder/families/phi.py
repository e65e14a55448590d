"""Phi-3 and Phi-4, which have the same type."""

from trainer.models.decoder.families.base import Family, llama_like

FAMILIES = {
    "phi3": Family(
        "Phi3ForCausalLM",
        "Phi3ForSequenceClassification",
        lambda config: llama_like(config, windowed=True, partial_rope=True, fused_qkv=True, fused_gate=True),
        unimplemented=("layer_types",),
    ),
}
