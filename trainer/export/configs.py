"""Writes the configs that go with exported weights. A file that needs no change is copied byte for byte."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from trainer.hf import hub
from trainer.system import files

COPIED_FILES = ("*processor_config.json", *hub.LICENSE_FILES)
"""The source's files that an export takes over, besides its tokenizer."""

_DTYPE_KEYS = ("dtype", "torch_dtype")
# Some versions of transformers save how a model was opened: from which paths, and with which access token.
_LOCAL_KEYS = (
    *("_name_or_path", "name_or_path", "cache_dir", "token", "use_auth_token"),
    *("tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file", "added_tokens_file"),
)
# These name code that came with the source. What was trained is transformers' own class, which loads without them.
_CODE_KEYS = ("auto_map", "custom_pipelines")


def write_model_config(source: str | None, config: Mapping[str, Any], dtype: str, folder: epath.Path) -> None:
    """Writes the `config.json` of a model that was trained from `source`, and whose weights are in `dtype`."""
    config = _with_dtype(config, dtype)
    original = hub.model_folder(source) / "config.json" if source else None
    if original and config == hub.read_json(original) and hub.setting(config, *_DTYPE_KEYS):
        _copy(original, folder / "config.json")
    else:
        write_json(folder / "config.json", config | {"dtype": dtype})


def write_generation_config(source: str | None, config: Mapping[str, Any], folder: epath.Path) -> list[int]:
    """Joins the source's generation config with any that the pipeline put into `folder`. Returns the latter's ends."""
    target = folder / hub.GENERATION
    trained = read_json(target)
    original = hub.generation_settings(source, config)
    merged = original | {key: value for key, value in trained.items() if key != "eos_token_id"}
    if added := [end for end in hub.end_ids(trained) if end not in hub.end_ids(original)]:
        merged["eos_token_id"] = hub.end_ids(original) + added
    if merged != original:
        merged.pop("_from_model_config", None)  # It would let transformers 4 derive the file from config.json again.
        write_json(target, merged)
    elif file := hub.generation_file(source):
        _copy(file, target)
    else:
        target.unlink(missing_ok=True)
    return hub.end_ids(trained)


def drop_private_settings(folder: epath.Path) -> None:
    """Rewrites each config in `folder` that names a local path, an access token, or code that is not exported."""

    def public(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: public(value) if key.endswith(("_config", "_processor")) and isinstance(value, dict) else value
            for key, value in settings.items()
            if key not in (*_LOCAL_KEYS, *_CODE_KEYS)
        }

    for path in folder.glob("*config.json"):
        settings = read_json(path)
        if public(settings) != settings:
            write_json(path, public(settings))


def read_json(path: epath.Path) -> dict[str, Any]:
    """Reads one of an export's files, which may be in a bucket. A file that is absent has no settings."""
    return json.loads(files.read(path)) if files.exists(path) else {}


def write_json(path: epath.Path, content: Mapping[str, Any] | list[Any]) -> None:
    files.write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())


def copy_files(source: epath.PathLike, patterns: Iterable[str], folder: epath.Path) -> None:
    """Copies the files that `folder` lacks."""
    for pattern in patterns:
        for path in epath.Path(source).glob(pattern):
            target = folder / path.relative_to(source)
            if not path.is_dir() and not target.exists():
                _copy(path, target)


def _copy(source: epath.PathLike, target: epath.Path) -> None:
    files.write_atomically(target, files.read(epath.Path(source)))


def _with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """transformers loads each part of a model in the dtype that the part's config names."""
    changed = dict(config)
    for key, value in config.items():
        if key in _DTYPE_KEYS:
            changed[key] = dtype
        elif isinstance(value, dict):
            changed[key] = _with_dtype(value, dtype)
    return changed
