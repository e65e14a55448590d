"""Writes an export's `README.md` from a run's record and the numbers that it logged.

A card gets published, so it shows only the fields that are listed here, and of those only numbers and names of code.
Anything that a user chose, such as a metric's name, goes in a code block, so that it can't act as markup.
"""

import fnmatch
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from trainer import config
from trainer.system import console

_FIELDS = (
    *("model", "model.lora_rank", "model.lora_alpha", "init_transform", "trainstep", "ema_decay", "seed"),
    *("train_ds", "train_ds.batch_size", "train_ds.max_length", "train_ds.rewards.*"),
    *("train_ds.num_generations", "train_ds.max_new_tokens", "train_ds.temperature"),
    *("train_losses.*", "optimizer*", "schedules.*"),
)
_TEXT_FIELDS = ("model.lora_targets", "model.quantize", "precision", "train_losses.*.loss_type", "schedules.*.decay")
_LIBRARIES = ("trainer.", "optax.")
_CODE = re.compile(r"[\w.]+\(\.\.\.\)|(trainer|optax)\.[\w.]+")
_HUB_DATASET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+).*")
_WIDEST_VALUE = 200


def model_card(
    record: Mapping[str, Any],
    logged: Iterable[Mapping[str, Any]],
    step: int,
    *,
    initial_weights: str,
    license_fields: Mapping[str, str],
) -> str:
    """Describes the weights after `step` updates, which need not be the run's last.

    Args:
        record: The run's `config.json`.
        logged: The rows of its `metrics.jsonl`.
        step: The number of updates.
        initial_weights: The fingerprint of the weights that the run started from.
        license_fields: The fields of the base model's card that name its licence.
    """
    base = _base_on_the_hub(record, initial_weights)
    header = {"base_model": base["name"]} if base else {}
    header |= license_fields
    sections = {
        "Base model": base,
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
        elif path == "train_ds.path" and (dataset := _HUB_DATASET.fullmatch(str(value))):
            shown["data set"] = dataset[1]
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
