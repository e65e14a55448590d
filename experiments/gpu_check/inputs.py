"""Models with random weights and rows of random text, so that nothing has to be downloaded."""

import json
import zlib

import filelock
import jax
import ml_dtypes
import numpy as np
import safetensors.numpy
import tokenizers
import transformers

import trainer
from trainer.core import trees


def model(stage, name):
    """The folder of one of the sizes' models, which the first stage to ask for it writes. Its tokens are bytes."""
    folder = stage.path(f"{name} model")
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "model.safetensors.index.json").exists():
            _write_model(folder, stage.sizes.models[name], stage.sizes.max_length)
    return str(folder)


def _write_model(folder, settings, max_length):
    tokenizer = _byte_tokenizer()
    tokenizer.save_pretrained(folder)
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    (folder / "config.json").write_text(json.dumps(settings | ids | {"dtype": "bfloat16"}))
    decoder, tokens = trainer.models.Decoder(pretrained=str(folder)), np.zeros((1, 8), np.int32)
    variables = jax.eval_shape(lambda: decoder.init(jax.random.key(0), tokens, method="logits"))
    names, files = decoder.weight_names(), {}
    # Drawing a billion numbers would take longer than training on them, so a prime number of them repeats.
    drawn = np.random.default_rng(0).normal(size=1_000_003).astype(np.float32)
    for path, leaf in trees.flatten(variables["params"]).items():
        shape = leaf.shape[names.stacked_axes(path) :]
        mean, scale = _distribution(path, shape, settings["model_type"], max_length)
        values, tensors = (mean + scale * drawn).astype(ml_dtypes.bfloat16), {}
        for name in names.tensors(path, leaf.shape).values():
            tensors[name] = np.resize(np.roll(values, zlib.crc32(name.encode())), shape)
        safetensors.numpy.save_file(tensors, folder / f"{path}.safetensors", metadata={"format": "pt"})
        files |= dict.fromkeys(tensors, f"{path}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _byte_tokenizer():
    """Our built-in one ends every text with a token of its own, so TRL would read other tokens than we do."""
    tokens = ["<pad>", "<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: number for number, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")


def _distribution(path, shape, model_type, max_length):
    """A weight's mean and deviation. They make scores and logits about 1, so that a wrong mask changes the results."""
    if len(shape) > 1:
        return 0.0, shape[-1] ** -0.5
    if "sinks" in path:  # It weighs as much as all of a long example's keys.
        return np.log(max_length) + 0.5, 0.5
    is_factor = "norm" in path and model_type != "gemma2"  # Gemma adds the 1 itself.
    return float(is_factor), 0.1


def rows(stage, kind, batch, updates, max_length):
    """Writes `pairs`, `answers` or `prompts`, in which no sequence has more than `max_length` tokens.

    Lengths vary widely within an update, as in UltraFeedback. Every update has the same lengths, so any of them can be
    timed. Chosen and rejected answers have different letters, which a model can learn. The other kinds share a prefix.
    """
    random = np.random.default_rng(0)
    lengths = random.lognormal(0, 0.7, (batch, 3))

    def text(size, most, letters="abcdefghijklmnop"):
        return "".join(random.choice(list(letters), int(np.clip(size * max_length, 2, most * max_length - 2))))

    prefix = text(0.7, 1)

    def row(prompt, first, second):
        if kind == "pairs":
            return {
                "prompt": text(0.15 * prompt, 0.5) + ":",
                "chosen": text(0.25 * first, 0.5, "abcdefgh"),
                "rejected": text(0.22 * second, 0.5, "ijklmnop"),
            }
        question = {"prompt": prefix + text(0.05 * prompt, 0.15) + ":"}
        return question if kind == "prompts" else question | {"completion": text(0.05 * first, 0.15)}

    file = stage.path(f"{stage.name} {kind}.jsonl")
    with filelock.FileLock(f"{file}.lock"):
        if not file.exists():
            file.write_text("".join(json.dumps(row(*each)) + "\n" for _ in range(updates) for each in lengths))
    return file
