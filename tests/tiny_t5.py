"""A tiny random T5 checkpoint whose tokens are bytes, made without torch or a download."""

import json
import pathlib

import numpy as np
import safetensors.numpy

HEADS, BUCKETS, VOCAB = 2, 8, 288
DEPTHS = {"encoder": 3, "decoder": 2}  # The `generate` of transformers fails if the decoder is the deeper one.


def tiny_t5(folder, *, flan=True, width=32, inner=24):
    """Writes a Flan-T5, with a gated MLP and a head of its own, or else an original T5. Returns the folder's name."""
    folder = pathlib.Path(folder)
    _tokenizer().save_pretrained(folder)
    config = {
        "architectures": ["T5ForConditionalGeneration"],
        "model_type": "t5",
        "vocab_size": VOCAB,
        "d_model": width,
        "d_kv": inner // HEADS,
        "d_ff": 2 * inner,
        "num_heads": HEADS,
        "num_layers": DEPTHS["encoder"],
        "num_decoder_layers": DEPTHS["decoder"],
        "relative_attention_num_buckets": BUCKETS,
        "relative_attention_max_distance": 20,
        "feed_forward_proj": "gated-gelu" if flan else "relu",
        "tie_word_embeddings": not flan,
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    random = np.random.default_rng(0)

    def draw(name, shape):
        if len(shape) == 1:
            return random.normal(1, 0.1, shape)
        # A large bias makes the positions matter, and a small embedding keeps a tied model from repeating its input.
        return random.normal(0, 1 if "bias" in name else 0.7 * shape[1] ** -0.5, shape)

    shapes = _shapes(flan, width, inner)
    tensors = {f"{name}.weight": draw(name, shape).astype(np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def _tokenizer():
    """Like T5's, it has no chat template, and ends every text with `</s>`."""
    import tokenizers
    import transformers

    pieces = ["<pad>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    backend.add_special_tokens(pieces[:2])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")


def _shapes(flan, width, inner):
    attention = {**dict.fromkeys("qkv", (inner, width)), "o": (width, inner)}
    mlp = {**dict.fromkeys(["wi_0", "wi_1"] if flan else ["wi"], (2 * inner, width)), "wo": (width, 2 * inner)}
    shapes = dict.fromkeys(["shared", "lm_head"] if flan else ["shared"], (VOCAB, width))
    for stack, depth in DEPTHS.items():
        cross = [("EncDecAttention", attention)] if stack == "decoder" else []
        parts = [("SelfAttention", attention), *cross, ("DenseReluDense", mlp)]
        shapes[f"{stack}.final_layer_norm"] = (width,)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"] = (BUCKETS, HEADS)
        for block in range(depth):
            for number, (part, matrices) in enumerate(parts):
                prefix = f"{stack}.block.{block}.layer.{number}"
                shapes[f"{prefix}.layer_norm"] = (width,)
                shapes |= {f"{prefix}.{part}.{name}": shape for name, shape in matrices.items()}
    return shapes
