"""Writes a tokenizer into an export. The source's own files are copied, so they load wherever the source does."""

import json
import pathlib
import shutil
from typing import Any

from etils import epath

from trainer.hf import companions, hub

__all__ = ["add_prefix_space", "copy_tokenizer", "write_tokenizer"]

_CONFIG, _TEMPLATE, _PROCESSOR_TEMPLATE = "tokenizer_config.json", "chat_template.jinja", "chat_template.json"
_FILES = (
    *("tokenizer.json", "tokenizer.model*", _CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "tekken.json", _TEMPLATE, _PROCESSOR_TEMPLATE),
)


def copy_tokenizer(
    hf: Any, source: pathlib.Path, folder: pathlib.Path, new_template: str | None, *, beside_own_model: bool
) -> None:
    """Copies the files of `hf` byte for byte, except for private settings and a template that `new_template` replaces.

    If the files name no tokenizer class, transformers infers it from the model's type. So when the tokenizer is saved
    beside a different model, its class is written into its config. So it is if they name a class in the source's own
    code, which is never run.
    """
    patterns = [*_FILES, *hf.vocab_files_names.values(), *([hub.NAMED_TEMPLATES] if new_template is None else [])]
    for path in {path for pattern in patterns for path in source.glob(pattern) if path.is_file()}:
        (folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / path.relative_to(source))
    config = hub.read_json(folder / _CONFIG) if (folder / _CONFIG).exists() else {}
    if not config or "auto_map" in config or not (beside_own_model or "tokenizer_class" in config):
        name = type(hf).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")  # Its name before version 5.
        _update(folder / _CONFIG, tokenizer_class=name)
    companions.drop_private_settings(epath.Path(folder))
    if new_template is not None:
        (folder / _TEMPLATE).write_bytes(new_template.encode())
        for path in (folder / _CONFIG, folder / _PROCESSOR_TEMPLATE):
            if path.exists() and hub.read_json(path).get("chat_template", new_template) != new_template:
                _update(path, chat_template=new_template)


def write_tokenizer(hf: Any, folder: pathlib.Path) -> None:
    """Writes a tokenizer that has no files of its own."""
    hf.save_pretrained(folder)
    _update(folder / _CONFIG, extra_special_tokens={})  # Version 4 of transformers fails on the empty list of 5.


def add_prefix_space(folder: pathlib.Path) -> None:
    """Makes the saved tokenizer put a space before each text, and so before each word that it is given apart."""
    _update(folder / _CONFIG, add_prefix_space=True)
    # A tokenizer that has no class of its own in transformers 5 goes by this file alone.
    if (file := folder / "tokenizer.json").exists():
        splitter = hub.read_json(file).get("pre_tokenizer") or {}
        if splitter.get("type") == "ByteLevel":
            _update(file, pre_tokenizer=splitter | {"add_prefix_space": True})


def _update(path: pathlib.Path, **changes: Any) -> None:
    settings = hub.read_json(path) if path.exists() else {}
    path.write_text(json.dumps(settings | changes, indent=2) + "\n", encoding="utf-8")
