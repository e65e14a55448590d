"""Writes an export's `README.md` from a run's record and the numbers that it logged.

A card gets published, so it shows only the fields that are listed here, and of those only numbers and names of code.
Anything that a user chose, such as a metric's name, goes in a code block, so that it can't act as markup.
"""

import fnmatch
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from trainer import config
from trainer.export import configs
from trainer.hf import hub
from trainer.system import console, files

_FIELDS = (
    *("model", "model.lora_rank", "model.lora_alpha", "init_transform", "trainstep", "ema_decay", "seed"),
    *("train_ds", "train_ds.batch_size", "train_ds.max_length", "train_ds.rewards.*"),
    *("train_ds.num_generations", "train_ds.max_new_tokens", "train_ds.temperature"),
    *("train_losses.*", "optimizer*", "schedules.*"),
)
_TEXT_FIELDS = ("model.lora_targets", "model.quantize", "precision", "train_losses.*.loss_type", "schedules.*.decay")
_LIBRARIES = ("trainer.", "optax.")
_CODE = re.compile(r"[\w.]+\(\.\.\.\)|(trainer|optax)\.[\w.]+")
_HUB_FILES = re.compile(r'"hf://datasets/([\w.-]+/[\w.-]+)')
_WIDEST_VALUE = 200
_PIPELINE_TAGS = {  # By the end of the name of transformers' class. The hub has no tag for a model such as T5.
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
}


def model_card(
    record: Mapping[str, Any],
    logged: Iterable[Mapping[str, Any]],
    step: int,
    *,
    export: epath.Path,
    initial_weights: str,
    license_fields: Mapping[str, str],
) -> str:
    """Describes the weights after `step` updates, which need not be the run's last.

    Args:
        record: The run's `config.json`.
        logged: The rows of its `metrics.jsonl`.
        step: The number of updates.
        export: The folder with the exported model.
        initial_weights: The fingerprint of the weights that the run started from.
        license_fields: The fields of the base model's card that name its licence.
    """
    base = _base_on_the_hub(record, initial_weights)
    header: dict[str, str | list[str]] = {"base_model": base["name"]} if base else {}
    header |= license_fields
    header |= _library_and_task(export)
    if datasets := _datasets_on_the_hub(record, step):
        header["datasets"] = datasets
    sections = {
        "Base model": base,
        "Data": _splits_on_the_hub(record),
        **_settings_by_steps(record, step),
        "Metrics": _metrics(logged, step),
        "Versions": record["versions"],
    }
    fields = "".join(f"{name}: {json.dumps(value)}\n" for name, value in header.items())
    parts = [
        f"---\n{fields}tags:\n- generated_from_trainer\n---",
        "# Model card",
        f"This model was trained with `trainer` for {step:,} of {record['total_steps']:,} updates.",
        *(f"## {title}\n\n{_block(values)}" for title, values in sections.items() if values),
    ]
    return "\n\n".join(parts) + "\n"


def _base_on_the_hub(record: Mapping[str, Any], weights: str) -> dict[str, str]:
    """The base model's name and revision. A folder has no revision, and its name means nothing to a reader."""
    name = (record["config"] or {}).get("model", {}).get("pretrained")
    if isinstance(name, str) and weights.startswith("revision "):
        return {"name": name.partition("@")[0], "weights": weights}
    return {}


def _library_and_task(export: epath.Path) -> dict[str, str]:
    """What the hub needs to show how the model is loaded. A model in a format of its own has neither."""
    if files.exists(export / hub.MODULES):
        return {"library_name": "sentence-transformers", "pipeline_tag": "sentence-similarity"}
    settings = configs.read_json(export / "config.json")
    if not settings.get("architectures"):
        return {}
    name = settings["architectures"][0]
    tag = next((tag for ending, tag in _PIPELINE_TAGS.items() if name.endswith(ending)), None)
    if name.endswith("ForConditionalGeneration") and "vision_config" in settings:
        tag = "image-text-to-text"
    return {"library_name": "transformers"} | ({"pipeline_tag": tag} if tag else {})


def _datasets_on_the_hub(record: Mapping[str, Any], step: int) -> list[str]:
    """The data sets that the first `step` updates were trained on. A local path may look like one, and is left out."""
    names, done = [], 0
    for launch in [*(record.get("earlier") or ()), record]:
        if done >= step:
            break
        done = launch.get("until_step", step)
        names += [each["read"].partition("@")[0] for each in launch.get("hub_data", ()) if each["for"] == "train"]
        train_ds = (launch["config"] or {}).get("train_ds")
        names += _HUB_FILES.findall(json.dumps(train_ds.get("path"))) if isinstance(train_ds, dict) else []
    return list(dict.fromkeys(names))


def _splits_on_the_hub(record: Mapping[str, Any]) -> dict[str, str]:
    """What training and each evaluator last read from the hub, as paths that give the same rows again."""
    read: dict[str, list[str]] = {}
    for each in record.get("hub_data", ()):
        read.setdefault(each["for"], []).append(each["read"])
    return {split: ", ".join(names) for split, names in read.items()}


def _settings_by_steps(record: Mapping[str, Any], step: int) -> dict[str, dict[str, Any]]:
    """The settings that made the first `step` updates, under a title for each stretch of steps that shared them."""
    counts = {  # The record has them for its latest settings only.
        f"{split} {unit}": counted[unit]
        for split, counted in record["datasets"].items()
        for unit in ("examples", "tokens")
        if counted.get(unit)
    }
    stretches = [(launch["until_step"], _settings(launch["config"])) for launch in record.get("earlier") or ()]
    stretches.append((step, _settings(record["config"]) | counts))
    if stretches[0][0] >= step:
        return {"Settings": stretches[0][1]}
    sections, done = {}, 0
    for until, settings in stretches:
        if (last := min(until, step)) > done:
            sections[f"Settings of updates {done + 1:,} to {last:,}"] = settings
            done = last
    return sections


def _settings(saved_config: Mapping[str, Any] | None) -> dict[str, Any]:
    fields = config.flatten(saved_config) if saved_config else {}
    # What a user's own function takes could be anything, so it is shown by its name alone.
    theirs = [path for path, value in fields.items() if _is_code(value) and not value.startswith(_LIBRARIES)]
    inside_theirs = tuple(f"{path}{separator}" for path in theirs for separator in ".[")
    shown = {}
    for path, value in fields.items():
        if value is None or path.startswith(inside_theirs):
            continue
        is_plain = isinstance(value, int | float) or _is_code(value)
        if _is_among(path, _TEXT_FIELDS) or (is_plain and _is_among(path, _FIELDS)):
            shown[path] = value
    return shown


def _is_among(path: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)


def _is_code(value: object) -> bool:
    return isinstance(value, str) and bool(_CODE.fullmatch(value))


def _metrics(logged: Iterable[Mapping[str, Any]], step: int) -> dict[str, float]:
    """The last values of each split up to `step`, without timings, which would make equal runs differ."""
    last = {row["split"]: row for row in logged if row["step"] <= step}
    return {
        f"{split} {name}": float(f"{value:.6g}") if isinstance(value, float) else value
        for split, row in sorted(last.items())
        for name, value in row.items()
        if isinstance(value, int | float) and not name.startswith("perf/")
    }


def _block(values: Mapping[str, Any]) -> str:
    def line(name: str, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text = f"{name}: {text if len(text) <= _WIDEST_VALUE else text[:_WIDEST_VALUE] + '...'}"
        return "    " + "\\n".join(console.printable(text).splitlines())

    return "\n".join(line(name, value) for name, value in values.items() if value is not None)
