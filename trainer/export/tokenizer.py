"""Writes a tokenizer into an export. The source's own files are copied, so they load wherever the source does."""

import json
import pathlib
import shutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from etils import epath

from trainer.export.configs import drop_private_settings, read_json, write_json
from trainer.hf import hub
from trainer.system import files

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", hub.NAMED_TEMPLATES),
)
"""Patterns for the files of any tokenizer, for when it is copied without being loaded."""

_TOKENS = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_FILES_OF_A_LOADED_ONE = (
    *(_TOKENS, _CONFIG, _SPECIAL_TOKENS, _ADDED_TOKENS, _TEMPLATE, hub.PROCESSOR_TEMPLATE),
    *("tokenizer.model*", "vocab.json", "vocab.txt", "merges.txt", "*.model", "tekken.json"),
)
_TOKEN_SETTINGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def is_in(folder: epath.Path) -> bool:
    """Whether the folder has a tokenizer."""
    return any(any(folder.glob(pattern)) for pattern in FILES)


def copy_tokenizer(
    tokenizer: "PreTrainedTokenizerBase",
    source: pathlib.Path,
    folder: pathlib.Path,
    new_template: str | None,
    *,
    beside_own_model: bool,
) -> None:
    """Copies a tokenizer's files byte for byte, except for private settings and the template, if there is a new one.

    If the files name no tokenizer class, transformers infers it from the model's type. So when the tokenizer is saved
    beside a different model, its class is written into its config. So it is if they name a class in the source's own
    code, which is never run.
    """
    patterns = [*_FILES_OF_A_LOADED_ONE, *tokenizer.vocab_files_names.values()]
    if new_template is None:
        patterns.append(hub.NAMED_TEMPLATES)
    for path in {path for pattern in patterns for path in source.glob(pattern) if path.is_file()}:
        target = folder / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    config = read_json(epath.Path(folder / _CONFIG))
    if not config or "auto_map" in config or not (beside_own_model or "tokenizer_class" in config):
        name = type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")  # As in version 4.
        _update(folder / _CONFIG, {"tokenizer_class": name})
    drop_private_settings(epath.Path(folder))
    if new_template is not None:
        (folder / _TEMPLATE).write_bytes(new_template.encode())
        for path in (folder / _CONFIG, folder / hub.PROCESSOR_TEMPLATE):
            if read_json(epath.Path(path)).get("chat_template", new_template) != new_template:
                _update(path, {"chat_template": new_template})


def write_tokenizer(tokenizer: "PreTrainedTokenizerBase", folder: pathlib.Path) -> None:
    """Writes a tokenizer that has no files of its own."""
    tokenizer.save_pretrained(folder)
    _update(folder / _CONFIG, {"extra_special_tokens": {}})  # Version 4 of transformers fails on the empty list of 5.


def add_prefix_space(folder: epath.PathLike) -> None:
    """Makes the saved tokenizer put a space before each text, and so before each word that it is given apart."""
    folder = epath.Path(folder)
    _update(folder / _CONFIG, {"add_prefix_space": True})
    # A tokenizer that has no class of its own in transformers 5 goes by this file alone.
    splitter = read_json(folder / _TOKENS).get("pre_tokenizer") or {}
    if splitter.get("type") == "ByteLevel":
        _update(folder / _TOKENS, {"pre_tokenizer": splitter | {"add_prefix_space": True}})


def write_added_tokens(tokenizer: "PreTrainedTokenizerBase", folder: epath.Path) -> None:
    """Writes the tokenizer's added tokens into a copy of the files that it was loaded from."""
    added = {
        number: {setting: getattr(token, setting) for setting in _TOKEN_SETTINGS}
        for number, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    _update(folder / _CONFIG, {"added_tokens_decoder": added})
    if (folder / _TOKENS).exists():
        _update(folder / _TOKENS, {"added_tokens": [{"id": number, **token} for number, token in added.items()]})
    if (folder / _ADDED_TOKENS).exists():
        _update(folder / _ADDED_TOKENS, {token["content"]: number for number, token in added.items()})


def mark_ends(ends: Sequence[int], eos: int | None, folder: epath.Path) -> None:
    """Makes the added tokens among `ends` special, so that a reply doesn't show them, and `eos` the `eos_token`.

    transformers and vLLM stop at each token in `generation_config.json`. llama.cpp's converter doesn't read that file:
    it takes the tokenizer's `eos_token`, and otherwise a single `eos_token_id` in `config.json`.
    """
    names = [name for name in (_TOKENS, _CONFIG, _SPECIAL_TOKENS, hub.PROCESSOR_TEMPLATE) if (folder / name).exists()]
    contents = {name: read_json(folder / name) for name in names}
    config = contents.get(_CONFIG, {})

    added = [(token["id"], token) for token in contents.get(_TOKENS, {}).get("added_tokens", ())]
    added += [(int(number), token) for number, token in config.get("added_tokens_decoder", {}).items()]
    for number, token in added:
        if number in ends:
            token["special"] = True

    old = _eos_in(config) or _eos_in(contents.get(_SPECIAL_TOKENS, {}))
    new = next((token["content"] for number, token in added if number == eos), old)
    if new != old:
        for name in contents.keys() & {_CONFIG, _SPECIAL_TOKENS}:
            contents[name]["eos_token"] = new
        if old:
            _keep_in_templates(old, [config, contents.get(hub.PROCESSOR_TEMPLATE, {})], folder)

    for name, content in contents.items():
        if content != read_json(folder / name):
            write_json(folder / name, content)


def say_if_no_bos(folder: epath.Path) -> None:
    """If the tokenizer adds no token to a text, makes its config say so. transformers 5 leaves that setting out.

    Without it, Ollama starts the prompts of some families with a BOS, or with token 0 if there is none.
    """
    if "add_bos_token" in read_json(folder / _CONFIG) or not (folder / _TOKENS).exists():
        return
    if "SpecialToken" not in json.dumps(read_json(folder / _TOKENS).get("post_processor")):
        _update(folder / _CONFIG, {"add_bos_token": False})


def _eos_in(settings: Mapping[str, Any]) -> str | None:
    token = settings.get("eos_token")
    return token["content"] if isinstance(token, dict) else token


def _keep_in_templates(eos: str, configs: Sequence[dict[str, Any]], folder: epath.Path) -> None:
    """Makes each template that reads `eos_token` go on writing the one that it wrote in training."""

    def pinned(template: str) -> str:
        line = f"{{% set eos_token = {json.dumps(eos, ensure_ascii=False)} %}}\n"  # Renderers trim this newline.
        return line + template if "eos_token" in template else template

    for path in [*folder.glob("*.jinja"), *folder.glob(hub.NAMED_TEMPLATES)]:
        files.write_atomically(path, pinned(files.read(path).decode()).encode())
    for config in configs:
        if isinstance(templates := config.get("chat_template"), str):
            config["chat_template"] = pinned(templates)
        elif templates:
            config["chat_template"] = [named | {"template": pinned(named["template"])} for named in templates]


def _update(path: epath.PathLike, changes: Mapping[str, Any]) -> None:
    path = epath.Path(path)
    write_json(path, {**read_json(path), **changes})
