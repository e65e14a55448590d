"""Names a new end of turn in the files of an exported tokenizer.

transformers and vLLM stop at each token in `generation_config.json`. llama.cpp's converter doesn't read that file: it
takes the tokenizer's `eos_token`, and otherwise a single `eos_token_id` in `config.json`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from trainer.system import files

_TOKENS, _CONFIG, _NAMES = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
_PROCESSOR_TEMPLATE = "chat_template.json"


def mark(ends: Sequence[int], eos: int | None, folder: epath.Path) -> None:
    """Makes the added tokens among `ends` special, so that a reply doesn't show them, and `eos` the `eos_token`."""
    names = [name for name in (_TOKENS, _CONFIG, _NAMES, _PROCESSOR_TEMPLATE) if (folder / name).exists()]
    stored = {name: files.read(folder / name) for name in names}
    contents = {name: json.loads(stored[name]) for name in names}
    config = contents.get(_CONFIG, {})

    added = [(token["id"], token) for token in contents.get(_TOKENS, {}).get("added_tokens", ())]
    added += [(int(number), token) for number, token in config.get("added_tokens_decoder", {}).items()]
    for number, token in added:
        if number in ends:
            token["special"] = True

    old = _eos_in(config) or _eos_in(contents.get(_NAMES, {}))
    new = next((token["content"] for number, token in added if number == eos), old)
    if new != old:
        for name in contents.keys() & {_CONFIG, _NAMES}:
            contents[name]["eos_token"] = new
        if old:
            _keep_in_templates(old, [config, contents.get(_PROCESSOR_TEMPLATE, {})], folder)

    for name, content in contents.items():
        if content != json.loads(stored[name]):
            files.write_atomically(folder / name, (json.dumps(content, indent=2) + "\n").encode())


def _eos_in(settings: Mapping[str, Any]) -> str | None:
    token = settings.get("eos_token")
    return token["content"] if isinstance(token, dict) else token


def _keep_in_templates(eos: str, settings: Sequence[dict[str, Any]], folder: epath.Path) -> None:
    """Makes each template that reads `eos_token` go on writing the one that it wrote in training."""

    def pinned(template: str) -> str:
        line = f"{{% set eos_token = {json.dumps(eos, ensure_ascii=False)} %}}\n"  # Renderers trim this newline.
        return line + template if "eos_token" in template else template

    for path in [*folder.glob("*.jinja"), *folder.glob("additional_chat_templates/*.jinja")]:
        files.write_atomically(path, pinned(files.read(path).decode()).encode())
    for each in settings:
        if isinstance(templates := each.get("chat_template"), str):
            each["chat_template"] = pinned(templates)
        elif templates:
            each["chat_template"] = [named | {"template": pinned(named["template"])} for named in templates]
