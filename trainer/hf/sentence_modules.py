"""sentence-transformers' format: how a checkpoint reads a text, and how it pools the hidden states into one vector."""

import dataclasses
import json
import pathlib
from collections.abc import Mapping
from typing import Any, Literal, cast, get_args

from trainer.errors import ModelError
from trainer.hf import hub

Pooling = Literal["mean", "cls", "max"]

READING, SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING_FLAGS = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token", "max": "pooling_mode_max_tokens"}
"""How all but the newest versions name a pooling mode. The newest read these too."""

_STEPS = ["Transformer", "Pooling", "Normalize"]
_UNIMPLEMENTED_READING = (
    *("model_args", "tokenizer_args", "config_args", "model_kwargs", "processor_kwargs", "config_kwargs"),
    *("processing_kwargs", "query_length", "document_length", "query_expansion"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SentenceModules:
    """What a checkpoint's files say. The defaults are what sentence-transformers makes of a plain encoder."""

    pooling: Pooling = "mean"
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    default_prompt_name: str | None = None
    similarity: str = "cosine"

    def prompt(self, *names: str) -> str:
        """The first of these prompts that the checkpoint has, or else its default one."""
        found = (self.prompts.get(name) for name in (*names, self.default_prompt_name or ""))
        return next(filter(None, found), "")


def read_modules(source: str | None) -> SentenceModules:
    """Reads a model's or an adapter's files, and raises a `ModelError` for whatever is not implemented."""
    folders = (hub.adapter_folder(source), hub.model_folder(source)) if source else ()
    folder = next((folder for folder in folders if folder and (folder / hub.MODULES).exists()), None)
    if folder is None:
        return SentenceModules()
    modules = _list_modules(folder / hub.MODULES)
    pooling = _read(folder / modules[1]["path"] / "config.json", include_prompt=True)
    reading_file = next(iter(sorted(folder.glob("sentence_*_config.json"))), None)
    unset = dict.fromkeys(_UNIMPLEMENTED_READING)
    reading = _read(reading_file, transformer_task="feature-extraction", **unset) if reading_file else {}
    has_settings = (folder / SETTINGS).exists()
    settings = _read(folder / SETTINGS, model_type="SentenceTransformer", truncate_dim=None) if has_settings else {}
    return SentenceModules(
        pooling=_pooling_mode(pooling, source),
        normalize=len(modules) == len(_STEPS),
        max_length=reading.get("max_seq_length"),
        lower_case=bool(reading.get("do_lower_case")),
        prompts=settings.get("prompts") or {},
        default_prompt_name=settings.get("default_prompt_name"),
        similarity=settings.get("similarity_fn_name") or "cosine",
    )


def _list_modules(path: pathlib.Path) -> list[dict[str, str]]:
    try:
        modules = json.loads(path.read_bytes())
        kinds, folders = [module["type"] for module in modules], [module["path"] for module in modules]
        # The classes have moved within the library from version to version.
        steps = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind in kinds]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} should list modules, each with a type and a path: {error!r}.") from None
    if steps not in (_STEPS[:2], _STEPS) or folders[0]:
        raise ModelError(
            f"{path} lists {', '.join(steps) or 'nothing'}, which is not implemented. "
            "It must be a Transformer in the same folder, a Pooling, and perhaps a Normalize."
        )
    return modules


def _read(path: pathlib.Path, **implemented: object) -> dict[str, Any]:
    settings = hub.read_json(path)
    for name, value in implemented.items():
        if settings.get(name) not in (None, {}, value):
            raise ModelError(f"{path} sets {name}={settings[name]!r}, which is not implemented.")
    return settings


def _pooling_mode(settings: Mapping[str, Any], source: str | None) -> Pooling:
    by_flag = {flag: mode for mode, flag in POOLING_FLAGS.items()}
    flagged = [
        by_flag.get(name, name) for name, is_on in settings.items() if name.startswith("pooling_mode_") and is_on
    ]
    named = settings.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else named
    if len(modes) > 1 or modes[0] not in get_args(Pooling):
        raise ModelError(f"{source} pools by {' and '.join(modes)}, and only one of mean, cls or max is implemented.")
    return cast(Pooling, modes[0])
