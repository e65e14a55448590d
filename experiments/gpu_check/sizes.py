"""The sizes of the check: for a large card, for a small one, and for a CPU. Models are given by their `config.json`."""

import dataclasses


def decoder(model_type, *, width, inner, depth, heads, key_heads, head_size, vocabulary=512, tied=False, **others):
    return {
        "model_type": model_type,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        **others,
    }


def small_models(width, head_size, window):
    """Models of two layers, which between them have every kind of layer that needs a kernel's help."""
    shared = {"width": width, "inner": 2 * width, "depth": 2, "heads": 4, "key_heads": 2}
    experts = {"num_local_experts": 8, "num_experts_per_tok": 4}
    # Scores are about 1, so a cap of Gemma's own size would change nothing.
    caps = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 2 * head_size}
    return {
        "dense": decoder("qwen3", **shared, head_size=head_size),
        "experts": decoder("gpt_oss", **shared, head_size=head_size // 2, sliding_window=window, **experts),
        "caps": decoder("gemma2", **shared, head_size=2 * head_size, sliding_window=window, **caps),
    }


_QWEN3 = {"key_heads": 8, "head_size": 128, "vocabulary": 151_936, "tied": True}
QWEN3_06B = decoder("qwen3", width=1024, inner=3072, depth=28, heads=16, **_QWEN3)
QWEN3_4B = decoder("qwen3", width=2560, inner=9728, depth=36, heads=32, **_QWEN3)
LLAMA_1B = decoder(
    "llama", width=2048, inner=8192, depth=16, heads=32, key_heads=8, head_size=64, vocabulary=128_256, tied=True
)
SMOLLM2_360M = decoder(
    "llama", width=960, inner=2560, depth=32, heads=15, key_heads=5, head_size=64, vocabulary=49_152, tied=True
)
_TINY = decoder("llama", width=32, inner=64, depth=1, heads=2, key_heads=1, head_size=16, tied=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    models: dict
    """By name. `timed` is for the runs beside TRL, and `prime-sft` and `prime-rl` are for prime-rl's shapes."""
    head_sizes: tuple
    """For the trials of the attention kernel."""
    matrices: tuple
    """The inputs and outputs of an expert's matrix, for the trials of the grouped product."""
    max_length: int
    """Of an example. A shared prefix takes most of it."""
    batch: int
    """The pairs, examples or completions of a timed update."""
    updates: int
    new_tokens: int
    """Of a timed completion."""
    trl_microbatches: dict
    """For each task, the likeliest to be best first, since time may run out."""
    long_row: int
    """The tokens in a row of prime-rl's SFT. Its RL has twice as many."""


LARGE = Sizes(
    models=small_models(512, 128, 300) | {"timed": LLAMA_1B, "prime-sft": QWEN3_06B, "prime-rl": QWEN3_4B},
    head_sizes=(64, 128, 256, 512),
    matrices=((2048, 768), (2880, 2880)),
    max_length=1024,
    batch=64,
    updates=6,
    new_tokens=128,
    trl_microbatches={"dpo": (4, 8, 2), "sft": (16, 8), "grpo": (32, 16)},
    long_row=8192,
)
SMALL = dataclasses.replace(
    LARGE,
    models=small_models(512, 128, 300) | {"timed": SMOLLM2_360M},
    batch=16,
    new_tokens=64,
    trl_microbatches={"dpo": (2, 1), "sft": (2, 4), "grpo": (8, 4)},
)
TINY = Sizes(
    models=small_models(32, 16, 20) | dict.fromkeys(("timed", "prime-sft", "prime-rl"), _TINY),
    head_sizes=(16,),
    matrices=((64, 128),),
    max_length=64,
    batch=16,
    updates=6,
    new_tokens=8,
    trl_microbatches={"dpo": (8,), "sft": (8,), "grpo": (8,)},
    long_row=64,
)
SIZES = {"large": LARGE, "small": SMALL, "tiny": TINY}
GROUP = 8
"""The completions of a prompt."""
