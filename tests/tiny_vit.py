"""Tiny random ViT and DINOv2 checkpoints with no head, with the tensors and the processors of the published ones."""

import json
import pathlib

import numpy as np
import safetensors.numpy

WIDTH, DEPTH, PATCH = 16, 2, 4
_PROCESSORS = {
    "vit": {"size": 16, "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]},
    "dinov2": {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": 20},
        "crop_size": {"height": 17, "width": 17},  # A row and a column lie outside the patches.
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    },
}


def tiny_vit(folder, family="dinov2", **changes):
    """Writes the checkpoint into `folder`, with these changes to its config, and returns the folder as a string."""
    folder = pathlib.Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    side = 16 if family == "vit" else 28
    config = {"model_type": family, "hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 2}
    config |= {"image_size": side, "patch_size": PATCH, "intermediate_size": 2 * WIDTH, "mlp_ratio": 2}
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSORS[family]))
    random = np.random.default_rng(0)
    tensors = {
        name: random.normal(len(shape) == 1 and not name.endswith("bias"), 0.2, shape).astype(np.float32)
        for name, shape in sorted(_shapes(family, (side // PATCH) ** 2).items())
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def _shapes(family, patches):
    names = {
        "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
        "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
    }
    layer = dict(zip(names[family], [(WIDTH,), (WIDTH,), (2 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH)], strict=True))
    for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
        layer[f"attention.{name}"] = (WIDTH, WIDTH)
    modules = {f"encoder.layer.{n}.{name}": shape for n in range(DEPTH) for name, shape in layer.items()}
    modules |= {"embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH, PATCH), "layernorm": (WIDTH,)}
    shapes = {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.position_embeddings": (1, 1 + patches, WIDTH)}
    if family == "vit":
        modules["pooler.dense"] = (WIDTH, WIDTH)
    else:
        shapes["embeddings.mask_token"] = (1, WIDTH)
        shapes |= {f"encoder.layer.{n}.layer_scale{m}.lambda1": (WIDTH,) for n in range(DEPTH) for m in (1, 2)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes
