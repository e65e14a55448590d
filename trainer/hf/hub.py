"""Finds a pretrained model's files: in a folder, a bucket, the Hugging Face cache or the hub. Reads its settings."""

import fnmatch
import functools
import glob
import json
import os
import pathlib
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import filelock
import fsspec
from etils import epath

from trainer.errors import ModelError, suggest
from trainer.system import console, files, runtime

__all__ = ["adapter_folder", "head_labels", "image_processor_config", "model_folder", "read_json", "tokenizer_folder"]

# Without this, importing transformers says that "PyTorch was not found", which reads like a fault and is none.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

ORIGIN = "origin.json"
"""In a folder that stands in for a model and has only its small files: the name of that model and of its tensors."""
CARRIED = "carried"
"""In such a folder: how the names of the files begin that hold the tensors which an export copies."""
GENERATION = "generation_config.json"
PIPELINE = "pipeline_config.json"
"""In an export of ours: the fields of the pipeline that decide how a row becomes tokens."""
PROCESSOR_TEMPLATE = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
LICENSE_FILES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
MODULES = "modules.json"
POOLING = "*Pooling/config.json"
SENTENCE_FILES = (MODULES, POOLING, "sentence_*_config.json", "config_sentence_transformers.json")
"""The files in which sentence-transformers says how a model's hidden states become one vector."""

_CARD = "README.md"
_SMALL_FILES = (
    *("generation_config.json", "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model"),
    *("chat_template.jinja", PROCESSOR_TEMPLATE, NAMED_TEMPLATES, _CARD, *LICENSE_FILES, *SENTENCE_FILES),
    PIPELINE,
)
_INDEX = "model.safetensors.index.json"
_CONFIG_FILES = ("config.json", "adapter_config.json")
# Without any other file a model fails to load. Without these it would load, and behave differently.
_QUIETLY_MISSED = ("tokenizer_config.json", "chat_template.jinja", "generation_config.json")
_IN_A_BUCKET = (*_CONFIG_FILES, *_SMALL_FILES, ORIGIN, "*.model", "*.safetensors", "*.safetensors.index.json")
_LICENSE_FIELDS = ("license", "license_name", "license_link")
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?")


def model_folder(name_or_folder: str | os.PathLike[str], *, weights: bool = False) -> pathlib.Path:
    """The folder with a model's config and tokenizer, and with `weights=True` its safetensors files.

    For a peft adapter, that is its base model's. A hub name may end in `@REVISION`. A model that is in the cache is
    used without asking the hub. One in a bucket is copied to the cache.
    """
    if (adapter := adapter_folder(name_or_folder)) is None:
        return _folder(name_or_folder, weights)
    base = base_of(adapter)
    if not base or pathlib.Path(base).resolve() == adapter.resolve():
        raise ModelError(
            f"{adapter / 'adapter_config.json'} doesn't name the model that it adapts. "
            "Set its base_model_name_or_path to that model's hub name or folder."
        )
    try:
        return _folder(base, weights)
    except ModelError as error:
        raise ModelError(f"The base model of the adapter {name_or_folder} is not available. {error}") from None


def has_weights(name_or_folder: str | os.PathLike[str]) -> bool:
    """Whether the weights of `model_folder` are on this machine, so that reading them downloads nothing."""
    return not _missing_weights(model_folder(name_or_folder))


def adapter_folder(name_or_folder: str | os.PathLike[str], *, weights: bool = False) -> pathlib.Path | None:
    """The folder of a peft adapter, or None if the name is that of a whole model."""
    folder = _folder(name_or_folder, weights=False)
    if (folder / "config.json").exists() or not (folder / "adapter_config.json").exists():
        return None
    return _folder(name_or_folder, weights)


def base_of(adapter: pathlib.Path) -> str:
    """The name of an adapter's base model, with its revision if the adapter pins one.

    An exported adapter doesn't name a local folder. While it lies in `RUN/export/adapter`, the run's record does.
    """
    config = read_json(adapter / "adapter_config.json")
    base, revision = config.get("base_model_name_or_path") or "", config.get("revision")
    origin = pathlib.Path(os.path.abspath(adapter / "../../assets/base_model")) / ORIGIN
    if not base and origin.exists():
        return read_json(origin)["name"]
    return f"{base}@{revision}" if revision and is_hub_name(base) else base


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not os.path.exists(name)


def commit_of(name: str) -> str:
    """The commit that a hub name stands for here."""
    return _snapshot(name, weights=False).name


def tokenizer_folder(name_or_folder: str | os.PathLike[str]) -> pathlib.Path:
    """Like `model_folder`, except that an adapter's own tokenizer comes before its base model's."""
    adapter = adapter_folder(name_or_folder)
    return adapter if adapter and (adapter / "tokenizer_config.json").exists() else model_folder(name_or_folder)


def image_processor_config(name_or_folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings of a model's image processor, from either of the files that transformers keeps them in."""
    folder = model_folder(name_or_folder)
    whole = folder / "processor_config.json"
    nested = read_json(whole).get("image_processor") if whole.exists() else None
    return nested or read_json(folder / "preprocessor_config.json")


def generation_file(source: str | None) -> pathlib.Path | None:
    """Finds a model's generation config, if it has one. An adapter's own is preferred to its base model's."""
    if source is None:
        return None
    for folder in (adapter_folder(source), model_folder(source)):
        if folder and (folder / GENERATION).exists():
            return folder / GENERATION
    return None


def generation_settings(source: str | None, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a model's generation config. Only if it has none does transformers read the token ids in `config`."""
    if file := generation_file(source):
        return read_json(file)
    return {key: ids for key in _TOKEN_KEYS if (ids := setting(config, key)) is not None}


def end_ids(generation: Mapping[str, Any]) -> list[int]:
    """The tokens at which a generation config stops. It may name none, one or a list."""
    ends = generation.get("eos_token_id")
    if ends is None:
        return []
    return ends if isinstance(ends, list) else [ends]


def license_of(name_or_folder: str | os.PathLike[str]) -> dict[str, str]:
    """The fields of a model's card that name its licence. Most models have no other statement of it."""
    import huggingface_hub

    try:
        header = huggingface_hub.metadata_load(model_folder(name_or_folder) / _CARD) or {}
    except Exception:  # There is no card, or its header is not valid, which the YAML parser has its own errors for.
        return {}
    return {field: header[field] for field in _LICENSE_FIELDS if isinstance(header.get(field), str)}


def setting(config: Mapping[str, Any], *keys: str) -> Any:
    """The first of these keys that is set in a `config.json` or else, in a multimodal one, for its text model."""
    values = (part.get(key) for part in (config, config.get("text_config") or {}) for key in keys)
    return next((value for value in values if value is not None), None)


def with_setting(config: Mapping[str, Any], **settings: Any) -> dict[str, Any]:
    """Changes a `config.json`. A multimodal one gets the settings for its text model too."""
    text = {"text_config": config["text_config"] | settings} if "text_config" in config else {}
    return {**config, **settings, **text}


def dtype_of(config: Mapping[str, Any]) -> str | None:
    """The dtype that a `config.json` names for its weights. gpt-oss names none, and MXFP4 is read as bfloat16."""
    return setting(config, "dtype", "torch_dtype") or ("bfloat16" if has_mxfp4(config) else None)


def has_mxfp4(config: Mapping[str, Any]) -> bool:
    """Whether a `config.json` says that its experts are stored in MXFP4."""
    return (config.get("quantization_config") or {}).get("quant_method") == "mxfp4"


def head_labels(config: Mapping[str, Any], task: str) -> tuple[str, ...] | None:
    """The labels of a checkpoint whose class ends in `task`, such as "ForTokenClassification", and otherwise None."""
    if not any(name.endswith(task) for name in config.get("architectures") or ()):
        return None
    names = config.get("id2label") or {number: f"LABEL_{number}" for number in range(config.get("num_labels", 2))}
    labels: dict[str, None] = {}
    for number in sorted(names, key=int):
        name = str(names[number])
        labels[f"{name} ({number})" if name in labels else name] = None  # ImageNet has two classes named "crane".
    return tuple(labels)


def read_json(path: pathlib.Path) -> dict[str, Any]:
    """One of a model's JSON files."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ModelError(f"{path.parent} has no {path.name}.") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} can't be read: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object.")
    return content


def _folder(name_or_folder: str | os.PathLike[str], weights: bool) -> pathlib.Path:
    name = os.fspath(name_or_folder)
    if files.is_remote(name):
        return _copy_from_bucket(name, weights)
    path = pathlib.Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.is_file():
        raise ModelError(f"{name} is a file. Give the folder that holds the model's config.json.")
    if not _HUB_NAME.fullmatch(name):
        raise ModelError(f"There is no model folder {name!r}.{_nearest_folder(path)}")
    return _snapshot(name, weights=weights)


def _nearest_folder(path: pathlib.Path) -> str:
    while not path.parent.is_dir():
        path = path.parent
    folders = sorted(child.name for child in path.parent.glob("[!.]*") if child.is_dir())
    return f" {path.parent} has no {path.name!r}. {suggest(path.name, folders)}"


@functools.cache
def _copy_from_bucket(address: str, weights: bool) -> pathlib.Path:
    stamps = _list_bucket(address)
    folder = runtime.cache_folder() / "models" / files.digest(address.rstrip("/"), stamps)
    wanted = [name for name in stamps if weights or not name.endswith(".safetensors")]
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"):  # The processes of one machine share the copy.
        drafts = {name: folder / f"{name}.partial" for name in wanted if not (folder / name).exists()}
        try:
            bucket, root = fsspec.url_to_fs(address)
            bucket.get([f"{root.rstrip('/')}/{name}" for name in drafts], list(map(str, drafts.values())))
        except Exception as error:  # Each kind of storage has its own exceptions.
            raise ModelError(f"{address} can't be copied to {folder}: {_first_line(error)}") from None
        for name, draft in drafts.items():
            draft.replace(folder / name)
    return folder


@functools.cache
def _list_bucket(address: str) -> dict[str, tuple[int, int]]:
    """The size and time of each of the model's files."""
    try:
        root = epath.Path(address)
        paths = [*root.iterdir(), *root.glob(NAMED_TEMPLATES), *root.glob(POOLING)]
        names = sorted(str(path.relative_to(root)) for path in paths)
        stats = {name: (root / name).stat() for name in _matching(names, _IN_A_BUCKET)}
    except (FileNotFoundError, NotADirectoryError):
        stats = {}
    except Exception as error:  # Each kind of storage has its own exceptions.
        raise ModelError(f"{address} can't be read: {_first_line(error)}") from None
    if not stats:
        raise ModelError(f"There is no model in {address}. Give the folder that holds the model's config.json.")
    return {name: (stat.length, stat.mtime) for name, stat in stats.items()}


def _matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


@functools.cache
def _snapshot(name: str, weights: bool) -> pathlib.Path:
    repository, _, revision = name.partition("@")
    folder = _snapshot(name, weights=False) if weights else None
    try:
        return _fetch_weights(repository, folder) if folder else _fetch_small_files(repository, revision or None)
    except Exception as error:  # The client lets its HTTP library's own exceptions through.
        raise ModelError(_explain(name, error)) from None


def _fetch_small_files(repository: str, revision: str | None) -> pathlib.Path:
    import huggingface_hub

    for config in _CONFIG_FILES:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, config, revision=revision), str):
            return _complete(repository, pathlib.Path(cached).parent)
    # The config comes last, so that a download that fails doesn't look like a cached model the next time.
    folder = _download(repository, revision, _SMALL_FILES)
    _download(repository, folder.name, _CONFIG_FILES)
    if not any((folder / config).exists() for config in _CONFIG_FILES):
        raise FileNotFoundError(repository)
    return folder


def _complete(repository: str, folder: pathlib.Path) -> pathlib.Path:
    """Adds the small files that another program left out when it cached the model, if the hub can be asked."""
    import huggingface_hub

    try:
        _download(repository, folder.name, _SMALL_FILES)
    except Exception as error:
        is_unreachable = isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError) and not _status(error)
        if not (is_unreachable or _status(error) in (401, 403)):
            raise
    lacking = [
        file
        for file in _matching(_listing(repository, folder) or _QUIETLY_MISSED, (*_QUIETLY_MISSED, *SENTENCE_FILES))
        if huggingface_hub.try_to_load_from_cache(repository, file, revision=folder.name) is None
    ]
    if lacking and not huggingface_hub.is_offline_mode():
        console.say(f"The hub can't be asked, so {repository} is used as it is cached, without {' or '.join(lacking)}.")
    return folder


def _fetch_weights(repository: str, folder: pathlib.Path) -> pathlib.Path:
    """A repository may hold its weights in several forms, so only the files that will be read are asked for."""
    if missing := _missing_weights(folder):
        _download(repository, folder.name, [*map(glob.escape, missing), _INDEX], show_progress=True)
    if (folder / _INDEX).exists() and (shards := _missing_weights(folder)):
        _download(repository, folder.name, [*map(glob.escape, shards)], show_progress=True)
    if _missing_weights(folder) and not _listing(repository, folder):
        raise ConnectionError("the hub can't be asked for its weights.")
    return folder


def _missing_weights(folder: pathlib.Path) -> list[str]:
    if not (folder / "config.json").exists():
        needed = ["adapter_model.safetensors"]
    elif (folder / _INDEX).exists() and not (folder / "model.safetensors").exists():
        needed = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    else:
        needed = ["model.safetensors"]
    return [name for name in needed if not (folder / name).exists()]


def _download(
    repository: str, revision: str | None, patterns: Sequence[str], *, show_progress: bool = False
) -> pathlib.Path:
    """Returns the folder of a commit. If the hub can't list its files, that is whatever the cache has of it."""
    import huggingface_hub
    from huggingface_hub import utils

    shows_bars = show_progress and sys.stderr.isatty()
    with console.doing(f"Downloading {repository}"), console.paused() if shows_bars else utils.disable_progress_bars():
        folder = huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=list(patterns))
    return pathlib.Path(folder)


def _listing(repository: str, folder: pathlib.Path) -> list[str]:
    """The files that the hub has at the commit in `folder`. It is empty if the hub has never listed them."""
    import huggingface_hub

    try:
        return [file.path for file in huggingface_hub.get_cached_repo_tree(repository, revision=folder.name)]
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:
        return []


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of the client, if the hub answered at all."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)


def _explain(name: str, error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    repository, _, revision = name.partition("@")
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision!r}."
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at https://huggingface.co/{repository}, then run `hf auth login`."
    if _status(error) in (401, 403, 404) or type(error) in (FileNotFoundError, errors.HFValidationError):
        path = pathlib.Path(name)
        local = _nearest_folder(path) if "/" in name and path.parent.is_dir() else ""
        return (
            f"{name!r} is neither a local folder nor a model that the hub will give you. "
            f"Check the spelling; for a private model, run `hf auth login`.{local}"
        )
    reason = _first_line(error)
    return f"{name!r} is not a local folder, is wholly or partly not in the cache, and can't be fetched: {reason}"


def _first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
