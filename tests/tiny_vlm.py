"""A tiny random Idefics3 checkpoint, made without torch or a download, and rows with images for it."""

import io
import json
import pathlib

import numpy as np
import safetensors.numpy
from PIL import Image

from tests.tiny import tiny_llama, tiny_tokenizer

TILE, TOKENS_PER_TILE = 32, 16
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_SPECIAL = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_WIDTH, _INNER, _PATCH = 16, 24, 4


def tiny_vlm(folder):
    """Writes the checkpoint into `folder` and returns the folder as a string. It splits into at most 2 by 2 tiles."""
    folder, tokenizer = pathlib.Path(folder), tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": _SPECIAL})
    tiny_llama(folder, vocab_size=len(tokenizer) + -len(tokenizer) % 32, tie_word_embeddings=False)
    tokenizer.save_pretrained(folder)
    text_config = json.loads((folder / "config.json").read_text())
    vision_config = {"hidden_size": _WIDTH, "intermediate_size": _INNER, "num_hidden_layers": 2}
    vision_config |= {"num_attention_heads": 2, "image_size": TILE, "patch_size": _PATCH}
    settings = {
        "config.json": {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
            "pad_token_id": 0,
            "scale_factor": 2,
            "tie_word_embeddings": False,
            "text_config": text_config,
            "vision_config": vision_config,
        },
        "preprocessor_config.json": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 2 * TILE},
            "max_image_size": {"longest_edge": TILE},
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.3, 0.5, 0.4],
        },
        "processor_config.json": {"image_seq_len": TOKENS_PER_TILE, "processor_class": "Idefics3Processor"},
        "chat_template.json": {"chat_template": CHAT_TEMPLATE},
    }
    for name, content in settings.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").unlink()

    decoder = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {name.replace("model.", "model.text_model."): tensor for name, tensor in decoder.items()}
    random = np.random.default_rng(1)
    shapes = {f"model.vision_model.{name}": shape for name, shape in siglip_shapes().items()}
    shapes["model.connector.modality_projection.proj.weight"] = (text_config["hidden_size"], 4 * _WIDTH)
    for name, shape in shapes.items():
        tensors[name] = random.normal("norm" in name and name.endswith("weight"), 0.2, shape).astype(np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def noise(seed, size=(40, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def file_of(image, kind="PNG", **options):
    contents = io.BytesIO()
    image.save(contents, kind, **options)
    return contents.getvalue()


def mixed_rows():
    """Rows for SFT and DPO alike: one image, none, two, and the first one again."""
    a, b, c = (file_of(noise(seed, size)) for seed, size in enumerate([(40, 30), (20, 50), (32, 32)]))
    rows = [
        ({"image": a}, "it is", " blue", " black and blue"),
        ({}, "you and the", " black", " it"),
        ({"images": [b, c]}, "<image> to<image>", " in it", " blue"),
        ({"image": a}, "of the", " blue and black", " is"),
    ]
    return [
        {**images, "prompt": prompt, "completion": good, "chosen": good, "rejected": bad}
        for images, prompt, good, bad in rows
    ]


def siglip_shapes():
    layer = {"layer_norm1": (_WIDTH,), "layer_norm2": (_WIDTH,), "mlp.fc1": (_INNER, _WIDTH)}
    layer |= {"mlp.fc2": (_WIDTH, _INNER)} | {f"self_attn.{x}_proj": (_WIDTH, _WIDTH) for x in ("q", "k", "v", "out")}
    modules = {"embeddings.patch_embedding": (_WIDTH, 3, _PATCH, _PATCH), "post_layernorm": (_WIDTH,)}
    modules |= {f"encoder.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    return {
        **{f"{name}.weight": shape for name, shape in modules.items()},
        **{f"{name}.bias": shape[:1] for name, shape in modules.items()},
        "embeddings.position_embedding.weight": ((TILE // _PATCH) ** 2, _WIDTH),
    }
