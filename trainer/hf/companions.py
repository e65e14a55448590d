"""Writes the small files that go with exported weights. A file that needs no change is copied byte for byte."""

import json
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from trainer.hf import end_tokens, hub
from trainer.system import files

TOKENIZER_FILES = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    hub.NAMED_TEMPLATES,
)
GENERATION = "generation_config.json"

_OTHER_FILES = ("*processor_config.json", *hub.LICENSE_FILES)
_DTYPE_KEYS = ("dtype", "torch_dtype")
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# Some versions of transformers save how a model was opened: from which paths, and with which access token.
_LOCAL_KEYS = (
    *("_name_or_path", "name_or_path", "cache_dir", "token", "use_auth_token"),
    *("tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file", "added_tokens_file"),
)
# These name code that came with the source. What was trained is transformers' own class, which loads without them.
_CODE_KEYS = ("auto_map", "custom_pipelines")


def write(source: str | None, config: Mapping[str, Any], dtype: str, folder: epath.Path) -> None:
    """Completes an export of a model trained from `source`. Files that the pipeline put into `folder` are kept."""
    trained = json.loads(files.read(folder / GENERATION)) if (folder / GENERATION).exists() else {}
    _write_generation_config(source, config, trained, folder)
    config = _with_dtype(_with_new_ends(source, config, end_ids(trained), folder), dtype)
    original = hub.model_folder(source) / "config.json" if source else None
    if original and config == hub.read_json(original) and hub.setting(config, *_DTYPE_KEYS):
        _copy(original, folder / "config.json")
    else:
        write_json(folder / "config.json", config | {"dtype": dtype})
    if source:
        copy_files(hub.model_folder(source), _OTHER_FILES, folder)
    drop_private_settings(folder)


def drop_private_settings(folder: epath.Path) -> None:
    """Rewrites each config in `folder` that names a local path, an access token, or code that is not exported."""

    def public(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: public(value) if key.endswith(("_config", "_processor")) and isinstance(value, dict) else value
            for key, value in settings.items()
            if key not in (*_LOCAL_KEYS, *_CODE_KEYS)
        }

    for path in folder.glob("*config.json"):
        settings = json.loads(files.read(path))
        if public(settings) != settings:
            write_json(path, public(settings))


def copy_tokenizer_if_absent(source: str | None, folder: epath.Path) -> None:
    """Copies the source's tokenizer, unless the pipeline has put its own into `folder`."""
    if source and not any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES):
        copy_files(hub.tokenizer_folder(source), TOKENIZER_FILES, folder)


def keep(source: str, folder: epath.Path) -> None:
    """Copies all that an export reads, so that `folder` can stand in for `source`."""
    copy_files(hub.model_folder(source), ("config.json", GENERATION, *_OTHER_FILES, *TOKENIZER_FILES), folder)


def generation_file(source: str | None) -> pathlib.Path | None:
    """Finds a model's generation config, if it has one. An adapter's own is preferred to its base model's."""
    folders = [hub.adapter_folder(source), hub.model_folder(source)] if source else []
    return next((folder / GENERATION for folder in folders if folder and (folder / GENERATION).exists()), None)


def generation_settings(source: str | None, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a model's generation config. Only if it has none does transformers read the token ids in `config`."""
    if file := generation_file(source):
        return hub.read_json(file)
    return {key: ids for key in _TOKEN_KEYS if (ids := hub.setting(config, key)) is not None}


def end_ids(settings: Mapping[str, Any]) -> list[int]:
    ends = settings.get("eos_token_id")
    return [] if ends is None else ends if isinstance(ends, list) else [ends]


def write_json(path: epath.Path, content: Mapping[str, Any]) -> None:
    files.write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())


def copy_files(source: epath.PathLike, patterns: Iterable[str], folder: epath.Path) -> None:
    """Copies the files that `folder` lacks."""
    for pattern in patterns:
        for path in epath.Path(source).glob(pattern):
            target = folder / path.relative_to(source)
            if not path.is_dir() and not target.exists():
                _copy(path, target)


def _copy(source: epath.PathLike, target: epath.Path) -> None:
    files.write_atomically(target, files.retry(epath.Path(source).read_bytes, f"read {source}"))


def _with_new_ends(
    source: str | None, config: Mapping[str, Any], trained: Sequence[int], folder: epath.Path
) -> Mapping[str, Any]:
    """Names the trained end tokens that the base model lacks, in the tokenizer's files and in the returned config.

    The first of `trained` ends an answer. Any other ends a tool call or plain text, so it doesn't become the EOS.
    """
    known = end_ids(generation_settings(source and str(hub.model_folder(source)), config))
    if not (new := [end for end in trained if end not in known]):
        return config
    eos = trained[0] if trained[0] in new else None
    end_tokens.mark(new, eos, folder)
    return config if eos is None else hub.with_setting(config, eos_token_id=eos)


def _write_generation_config(
    source: str | None, config: Mapping[str, Any], trained: Mapping[str, Any], folder: epath.Path
) -> None:
    """Writes the source's generation config, with the end tokens that the pipeline trained added to it."""
    file, target = generation_file(source), folder / GENERATION
    theirs = generation_settings(source, config)
    merged = theirs | {key: value for key, value in trained.items() if key != "eos_token_id"}
    if added := [end for end in end_ids(trained) if end not in end_ids(theirs)]:
        merged["eos_token_id"] = end_ids(theirs) + added
    if merged != theirs:
        merged.pop("_from_model_config", None)  # It would let transformers 4 derive the file from config.json again.
        write_json(target, merged)
    elif file:
        _copy(file, target)
    else:
        target.unlink(missing_ok=True)


def _with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """transformers loads each part of a model in the dtype that the part's config names."""
    return {
        key: dtype if key in _DTYPE_KEYS else _with_dtype(value, dtype) if type(value) is dict else value
        for key, value in config.items()
    }
