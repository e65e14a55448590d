"""A tiny random BERT or DistilBERT with no head and no dropout, made without torch or a download."""

import json
import pathlib
import string

import numpy as np
import safetensors.numpy

WIDTH, INNER, POSITIONS = 16, 24, 512
_CHARACTERS = string.ascii_lowercase + string.digits
_VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "is", "in", *_CHARACTERS, *string.punctuation]
_VOCABULARY += [f"##{character}" for character in _CHARACTERS]
_CONFIGS = {
    "bert": {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 2, "num_attention_heads": 2}
    | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "distilbert": {"dim": WIDTH, "hidden_dim": INNER, "n_layers": 2, "n_heads": 2}
    | dict.fromkeys(["dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"], 0.0),
}
_LAYERS = {
    "bert": "encoder attention.self.query attention.self.key attention.self.value attention.output.dense "
    "intermediate.dense output.dense attention.output.LayerNorm output.LayerNorm",
    "distilbert": "transformer attention.q_lin attention.k_lin attention.v_lin attention.out_lin "
    "ffn.lin1 ffn.lin2 sa_layer_norm output_layer_norm",
}


def tiny_bert(folder, family="bert"):
    """Writes the checkpoint into `folder` and returns the folder as a string. Most letters are a token each."""
    import transformers

    folder = pathlib.Path(folder)
    transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(_VOCABULARY)}).save_pretrained(folder)
    config = {"model_type": family, "vocab_size": len(_VOCABULARY), **_CONFIGS[family]}
    (folder / "config.json").write_text(json.dumps(config))
    stack, *modules = _LAYERS[family].split()
    sizes = [*[(WIDTH, WIDTH)] * 4, (INNER, WIDTH), (WIDTH, INNER), (WIDTH,), (WIDTH,)]
    biased = {f"{stack}.layer.{n}.{name}": size for n in (0, 1) for name, size in zip(modules, sizes, strict=True)}
    biased["embeddings.LayerNorm"] = (WIDTH,)
    tables = {"word": len(_VOCABULARY), "position": POSITIONS} | ({"token_type": 2} if family == "bert" else {})
    shapes = {f"embeddings.{name}_embeddings.weight": (count, WIDTH) for name, count in tables.items()}
    for name, size in biased.items():
        shapes |= {f"{name}.weight": size, f"{name}.bias": size[:1]}
    random = np.random.default_rng(0)
    tensors = {
        f"{family}.{name}": random.normal(len(shape) == 1 and name.endswith("weight"), 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)
