"""A tiny random Llama checkpoint with a tokenizer of its own, made without torch or a download."""

import json
import pathlib

import numpy as np
import safetensors.numpy

from trainer.hf import hub

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_WORDS = "user assistant system Ġthe Ġand Ġis Ġof Ġto Ġin Ġit Ġyou Ġblue Ġblack".split()  # noqa: SIM905


def tiny_tokenizer():
    """Byte-level BPE that knows a few words. Id 0 pads, 1 starts a turn, and 2 ends one and is the EOS."""
    import tokenizers
    import transformers

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in _WORDS for end in range(1, len(word))))
    pieces = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=special[0], eos_token=special[2], chat_template=CHAT_TEMPLATE
    )


def tiny_llama(folder, tokenizer_source=None, *, seed=0, **config_changes):
    """Writes a two-layer Llama into `folder` and returns the folder as a string.

    `tokenizer_source` names a model whose tokenizer to use in place of the tiny one.
    """
    import transformers

    folder = pathlib.Path(folder)
    if tokenizer_source is None:
        tokenizer = tiny_tokenizer()
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(hub.tokenizer_folder(tokenizer_source))
    tokenizer.save_pretrained(folder)
    special_ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(tokenizer) + -len(tokenizer) % 32,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": True,
        "dtype": "float32",
        **special_ids,
        **config_changes,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(special_ids))
    random = np.random.default_rng(seed)
    tensors = {
        name: random.normal(1 if len(shape) == 1 else 0, 0.1, shape).astype(np.float32)
        for name, shape in _shapes(config).items()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def name_base(adapter, base):
    """Names a local base model in an exported adapter, as its user must outside the run. Returns the adapter."""
    file = pathlib.Path(adapter) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(base)}))
    return str(adapter)


def _shapes(config):
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    key_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (key_width, width),
        "self_attn.v_proj": (key_width, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens": (vocab, width), "model.norm": (width,)}
    shapes |= {f"model.layers.{i}.{name}": layer[name] for i in range(config["num_hidden_layers"]) for name in layer}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (vocab, width)
    return {f"{name}.weight": shape for name, shape in shapes.items()}
