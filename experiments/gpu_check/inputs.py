"""A Llama with random weights and preference pairs of random text, so that nothing has to be downloaded."""

import json

import ml_dtypes
import numpy as np
import safetensors.numpy

from trainer.data.chat.tokenizer import Tokenizer


def write_model(folder, *, width, inner, depth, heads, key_heads, vocabulary):
    """Its tokenizer is the built-in one, whose tokens are bytes."""
    tokenizer = Tokenizer.load(None).hf
    tokenizer.save_pretrained(folder)
    config = {
        **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"},
        **{"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "vocab_size": vocabulary},
        **{"num_attention_heads": heads, "num_key_value_heads": key_heads, "tie_word_embeddings": True},
        **{"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id},
    }
    (folder / "config.json").write_text(json.dumps(config))
    keys = width // heads * key_heads
    layer = {
        **{"input_layernorm": (width,), "post_attention_layernorm": (width,)},
        **{
            f"self_attn.{name}_proj": (rows, width)
            for name, rows in zip("qkvo", (width, keys, keys, width), strict=True)
        },
        **{"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)},
    }
    shapes = {"embed_tokens": (vocabulary, width), "norm": (width,)}
    shapes |= {f"layers.{number}.{name}": shape for number in range(depth) for name, shape in layer.items()}
    # Drawing a billion numbers would take longer than training on them, so a prime number of them repeats.
    drawn = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    tensors = {
        f"model.{name}.weight": np.resize(np.roll(drawn, 7919 * n), shape) if shape[1:] else np.ones(shape, drawn.dtype)
        for n, (name, shape) in enumerate(shapes.items())
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_pairs(path, count, max_length):
    """Lengths vary widely, as in UltraFeedback. Each prompt and completion together stay under `max_length` bytes."""
    random = np.random.default_rng(0)

    def text(share):
        size = int(np.clip(random.lognormal(np.log(share * max_length), 0.7), 2, max_length // 2 - 2))
        return " " + "".join(random.choice(list("abcdefghijklmnop"), size))

    rows = ({"prompt": text(0.15), "chosen": text(0.25), "rejected": text(0.22)} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
