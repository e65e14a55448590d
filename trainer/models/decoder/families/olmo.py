"""The OLMo models, whose norms follow attention and the MLP."""

from trainer.models.decoder.families.base import Family, biases, llama_like

_NORMS = {"norm_inputs": False, "norm_outputs": True, "norm_across_heads": True}

FAMILIES = {
    "olmo2": Family(
        "Olmo2ForCausalLM",
        "Olmo2ForSequenceClassification",
        lambda config: llama_like(config, **_NORMS, **biases(config)),
    ),
    "olmo3": Family(
        "Olmo3ForCausalLM",
        "Olmo3ForSequenceClassification",
        lambda config: llama_like(config, windowed=True, **_NORMS, **biases(config)),
    ),
}
