"""Tiny random checkpoints of the families whose images have any number of tokens."""

import contextlib
import copy
import json
import pathlib
from unittest import mock

import jax
import numpy as np
import safetensors.numpy

from tests.families import CASES
from tests.tiny import tiny_tokenizer
from trainer.core import trees
from trainer.models import VisionLanguageModel
from trainer.models.vlm import patches
from trainer.tokens.layout import sequence_layout

_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_VOCAB = 320
_QWEN_TOKENS = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>", "vision_end": "<|vision_end|>"}
_GEMMA_TOKENS = {"boi": "<|image>", "image": "<|image|>", "eoi": "<image|>"}
_OTHER_MEDIA = {"video": "<|video|>", "audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}

# A token has 8 pixels a side. The limits enlarge some of the tests' images and shrink others.
_QWEN_PROCESSOR = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, **_COLOURS}
_QWEN_PROCESSOR |= {"size": {"shortest_edge": 6 * 64, "longest_edge": 18 * 64}}
_QWEN_TOWER = {"depth": 3, "hidden_size": 24, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 4}
_WITH_TABLE = _QWEN_TOWER | {"num_position_embeddings": 25}
_DEEP = _WITH_TABLE | {"deepstack_visual_indexes": [0, 1]}
_WINDOWS = _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}
_GEMMA_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA_TOWER |= {"num_key_value_heads": 1, "head_dim": 16, "patch_size": 2, "position_embedding_size": 256}
# Six of Gemma 4's layers amplify rounding on these longer rows, until transformers misses its own logits in float64.
_FEWER_LAYERS = {"num_hidden_layers": 3, "num_kv_shared_layers": 1}
_FEWER_LAYERS |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}


def _text(case, **changes):
    return (
        CASES[case].config.get("text_config", CASES[case].config) | {"vocab_size": _VOCAB, "pad_token_id": 0} | changes
    )


def _qwen(kind, case, tower, sections, **changes):
    text = _text(case, model_type=f"{kind}_text", **changes)
    rope = {"rope_type": "default", "rope_theta": 100.0} | (text["rope_parameters"] if "3_5" in kind else {})
    unused = ("use_sliding_window", "sliding_window", "max_window_layers", "tie_word_embeddings")
    text = {key: value for key, value in text.items() if key not in unused}
    text |= {"rope_parameters": rope | {"mrope_section": sections}}
    return {"model_type": kind, "text_config": text, "vision_config": tower, "tie_word_embeddings": False}


CONFIGS = {
    # Normalizing shorter keys amplifies rounding, until transformers' own logits miss those in float64 by 2e-5.
    "qwen3_5": _qwen("qwen3_5", "qwen3_5", _WITH_TABLE, [2, 1, 1], linear_key_head_dim=32),
    "qwen3_5_moe": _qwen("qwen3_5_moe", "qwen3_5_moe", _WITH_TABLE, [2, 1, 1], linear_key_head_dim=32),
    "qwen3_vl": _qwen("qwen3_vl", "qwen3", _DEEP, [4, 2, 2], num_hidden_layers=3),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", "qwen3_moe", _DEEP, [4, 2, 2], num_hidden_layers=3, mlp_only_layers=[1]),
    "qwen2_5_vl": _qwen("qwen2_5_vl", "qwen2", _WINDOWS, [1, 2, 1]),
    "gemma4": CASES["gemma4"].config
    | {
        "text_config": _text("gemma4", vocab_size_per_layer_input=_VOCAB, **_FEWER_LAYERS),
        "vision_config": _GEMMA_TOWER | {"use_clipped_linears": True},
    },
    "gemma4_experts": {
        "model_type": "gemma4",
        "text_config": _text("gemma4_experts", tie_word_embeddings=False),
        "vision_config": _GEMMA_TOWER | {"standardize": True},
        "tie_word_embeddings": False,
    },
}


def write_settings(name, folder):
    """Writes all but the weights, and returns the config."""
    is_qwen, tokenizer = name.startswith("qwen"), tiny_tokenizer()
    tokens = (_QWEN_TOKENS if is_qwen else _GEMMA_TOKENS) | _OTHER_MEDIA
    tokenizer.add_special_tokens({"additional_special_tokens": list(tokens.values())})
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", "".join(_QWEN_TOKENS.values()) if is_qwen else "<|image|>")
    tokenizer.save_pretrained(folder)
    ids = {f"{kind}_token_id": tokenizer.convert_tokens_to_ids(token) for kind, token in tokens.items()}
    config = copy.deepcopy(CONFIGS[name]) | ids | {"dtype": "float32"}
    gemma = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70}
    named = {"extra_special_tokens": {f"{kind}_token": token for kind, token in tokens.items()}}
    settings = {
        "config.json": config,
        "tokenizer_config.json": json.loads((folder / "tokenizer_config.json").read_text()) | named,
        # Published checkpoints have each of these two forms.
        **(
            {"preprocessor_config.json": _QWEN_PROCESSOR}
            if is_qwen
            else {"processor_config.json": {"image_processor": gemma}}
        ),
    }
    for file, content in settings.items():
        (folder / file).write_text(json.dumps(content))
    return config


def tiny_vision(name, folder, seed=0):
    """Writes a checkpoint without torch, with the tensors that our model asks for. Returns the folder as a string."""
    write_settings(name, folder := pathlib.Path(folder))
    model, random = VisionLanguageModel(pretrained=str(folder)), np.random.default_rng(seed)
    batch = {key: column[None] for key, column in (sequence_layout([0, 0]) | {"segment_ids": np.ones(2, int)}).items()}
    tensors = {}
    for path, leaf in trees.flatten(jax.eval_shape(model.init, jax.random.key(0), batch)["params"]).items():
        mean = {"min": -2, "max": 2}.get(path[-3:], "norm" in path or path.endswith(("scalar", "scale")))
        for index, tensor in model.weight_names().tensors(path, leaf.shape).items():
            tensors[tensor] = np.asarray(random.normal(mean, 0.15, leaf.shape[len(index) :]), np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


@contextlib.contextmanager
def encoded_tokens():
    """Counts the tokens of images that the programs which are traced inside encode."""
    counts, encode = [], patches._encode_each

    def counting(function, params, images):
        # As part of the result, the count is dropped from a program together with an encoder that nothing reads.
        zero = jax.pure_callback(
            lambda n: counts.append(int(n)) or np.float32(0), np.float32(0), (images.buffers > 0).sum()
        )
        return encode(function, params, images) + zero

    with mock.patch.object(patches, "_encode_each", counting):
        yield counts
