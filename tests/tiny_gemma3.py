"""A tiny random multimodal Gemma 3 checkpoint, laid out as the published ones are, and made without torch."""

import json
import pathlib
import re

import numpy as np
import safetensors.numpy

from tests.tiny import tiny_llama, tiny_tokenizer
from tests.tiny_vlm import TILE, siglip_shapes

TOKENS_PER_IMAGE = 16
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
    "{% if message.content is string %}{{ message.content | trim }}{% else %}"
    "{% for part in message.content %}{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_SPECIAL = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_NEW_NAMES = {
    r"^language_model\.model": "model.language_model",
    r"^language_model\.": "",
    "^(?=vision|multi)": "model.",
}


def tiny_gemma3(folder, *, new_names=False, tied=True):
    """Writes the checkpoint into `folder` and returns the folder as a string. Its window is shorter than an image."""
    folder, tokenizer = pathlib.Path(folder), tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(_SPECIAL.values())})
    tokenizer.add_tokens(["\n\n", "\n\n\n"])  # As in Gemma, the text before an image can merge with its line breaks.
    tokenizer.chat_template = CHAT_TEMPLATE
    tiny_llama(folder, vocab_size=len(tokenizer), tie_word_embeddings=tied)
    tokenizer.save_pretrained(folder)
    text = json.loads((folder / "config.json").read_text())
    text = {key: value for key, value in text.items() if key.startswith(("num_", "vocab", "pad")) or "size" in key}
    text |= {"model_type": "gemma3_text", "head_dim": 8, "query_pre_attn_scalar": 12, "sliding_window": 6}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    vision = {"model_type": "siglip_vision_model", "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": TILE, "patch_size": 4, "vision_use_head": False}
    settings = {
        "config.json": {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in _SPECIAL.items()},
            **({} if tied else {"tie_word_embeddings": False}),
            "eos_token_id": [2],
            "mm_tokens_per_image": TOKENS_PER_IMAGE,
            "text_config": text,
            "vision_config": vision,
            "torch_dtype": "float32",
        },
        "preprocessor_config.json": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": TILE, "width": TILE},
            "resample": 2,
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.3, 0.5, 0.4],
            "do_pan_and_scan": None,
        },
        "processor_config.json": {"image_seq_length": TOKENS_PER_IMAGE, "processor_class": "Gemma3Processor"},
        "tokenizer_config.json": json.loads((folder / "tokenizer_config.json").read_text())
        | {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": _SPECIAL},
    }
    for name, content in settings.items():
        (folder / name).write_text(json.dumps(content))

    norms = {"self_attn.q_norm": 8, "self_attn.k_norm": 8, "pre_feedforward_layernorm": 32}
    norms |= {"post_feedforward_layernorm": 32}
    shapes = {f"language_model.model.layers.{i}.{name}.weight": (norms[name],) for i in range(2) for name in norms}
    shapes |= {f"vision_tower.vision_model.{name}": shape for name, shape in siglip_shapes().items()}
    shapes |= {"multi_modal_projector.mm_soft_emb_norm.weight": (16,)}
    shapes |= {"multi_modal_projector.mm_input_projection_weight": (16, 32)}
    random, decoder = np.random.default_rng(1), safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {f"language_model.{name}": tensor for name, tensor in decoder.items()}
    for name, shape in shapes.items():
        tensors[name] = random.normal("layer_norm" in name and name.endswith("weight"), 0.2, shape).astype(np.float32)
    for pattern, new in _NEW_NAMES.items() if new_names else ():
        tensors = {re.sub(pattern, new, name): tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)
