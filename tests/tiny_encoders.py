"""Tiny random RoBERTa, XLM-R and ModernBERT checkpoints with no head, each with its family's kind of tokenizer."""

import json
import pathlib
import string

import numpy as np
import safetensors.numpy
import tokenizers

from tests.tiny_bert import INNER, WIDTH, tiny_bert

FAMILIES = ("roberta", "xlm-roberta", "modernbert")
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_MERGES = [("Ġ", letter) for letter in string.ascii_letters]  # A word's first token includes the space before it.
_BYTES = [*_SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
_IDS = {piece: number for number, piece in enumerate(_BYTES)}
_DEPTH = 4


def tiny_encoder(folder, family, **changes):
    """Writes the checkpoint into `folder`, with these changes to its config, and returns the folder as a string."""
    folder = pathlib.Path(folder)
    config, shapes = _modernbert() if family == "modernbert" else _roberta(folder)
    _tokenizer(family).save_pretrained(folder)
    config |= {"model_type": family, "vocab_size": len(_BYTES), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config | changes))
    random = np.random.default_rng(0)
    tensors = {
        name: random.normal(len(shape) == 1 and name.endswith("weight"), 0.2, shape).astype(np.float32)
        for name, shape in sorted(shapes.items())
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def _roberta(folder):
    """BERT's tensors, but for the sizes of the tables."""
    tiny_bert(folder)
    config = json.loads((folder / "config.json").read_text())
    bert = safetensors.numpy.load_file(folder / "model.safetensors")
    shapes = {name.replace("bert.", "roberta."): tensor.shape for name, tensor in bert.items()}
    tables = {"word": len(_BYTES), "position": 514, "token_type": 1}
    shapes |= {f"roberta.embeddings.{name}_embeddings.weight": (count, WIDTH) for name, count in tables.items()}
    return config | {"max_position_embeddings": 514, "type_vocab_size": 1}, shapes


def _modernbert():
    config = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": _DEPTH, "num_attention_heads": 2}
    config |= {"local_attention": 6, "classifier_pooling": "mean", "cls_token_id": 0, "sep_token_id": 2}
    config |= {"global_rope_theta": 500.0, "local_rope_theta": 20.0}
    layer = {"attn.Wqkv": (3 * WIDTH, WIDTH), "attn.Wo": (WIDTH, WIDTH), "attn_norm": (WIDTH,)}
    layer |= {"mlp.Wi": (2 * INNER, WIDTH), "mlp.Wo": (WIDTH, INNER), "mlp_norm": (WIDTH,)}
    shapes = {f"layers.{n}.{name}": shape for n in range(_DEPTH) for name, shape in layer.items()}
    shapes |= {"embeddings.tok_embeddings": (len(_BYTES), WIDTH), "embeddings.norm": (WIDTH,), "final_norm": (WIDTH,)}
    del shapes["layers.0.attn_norm"]
    return config, {f"model.{name}.weight": shape for name, shape in shapes.items()}


def _tokenizer(family):
    import transformers

    if family == "roberta":
        return transformers.RobertaTokenizer(vocab=_IDS, merges=_MERGES)
    if family == "xlm-roberta":
        pieces = [*_SPECIAL, "▁", *string.printable.strip(), *(f"▁{letter}" for letter in string.ascii_lowercase)]
        return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(_IDS, _MERGES))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    roles = ("cls_token", "pad_token", "sep_token", "unk_token", "mask_token")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **dict(zip(roles, _SPECIAL, strict=True)))
