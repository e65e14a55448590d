"""Writes an export's `README.md` from the run's `config.json` and `metrics.jsonl`.

Anything that a user chose, such as a path or a metric's name, goes in a code block, so that it can't act as markup.
"""

import json
import os
import re
import textwrap
from collections.abc import Mapping
from typing import Any

from trainer.core import trees
from trainer.models.hooks import INITIAL_WEIGHTS
from trainer.runs.directory import RunDirectory
from trainer.runs.history import read_rows
from trainer.runs.record import defining_fields
from trainer.system import console

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(@.*)?")
_ROWS_IN_A_CONFIG = ("train_ds.source*", "train_ds.data", "train_ds.data[[]*")
_METHOD = ("model", "model.lora_rank", "model.quantize", "trainstep", "init_transform", "ema_decay")
_WIDEST_VALUE = 200


def model_card(directory: RunDirectory, step: int, quantization: str = "") -> str:
    record = directory.read_record()
    settings = _settings(record["config"]) if record["config"] else {}
    base = settings.get("model.pretrained")
    method = {path: value for path, value in settings.items() if path in _METHOD or _is_a_loss(path)}
    counts = {
        f"{split} {unit}": counted[unit]
        for split, counted in record["datasets"].items()
        for unit in ("examples", "tokens")
        if counted.get(unit)
    }
    sections = {
        "Base model": {"name": base, "weights": record["model"].get(INITIAL_WEIGHTS)} if base else {},
        "Method": method,
        "Data": {path: value for path, value in settings.items() if path == "train_ds" or _is_a_file(path)} | counts,
        "Final metrics": _final_metrics(directory, step),
        "Settings": settings,
        "Versions": record["versions"],
    }
    on_the_hub = _HUB_NAME.fullmatch(str(base))
    is_local = os.path.exists(os.path.join(record["launched_in"], str(base)))
    header = f"base_model: {json.dumps(on_the_hub[1])}\n" if on_the_hub and not is_local else ""
    parts = [
        f"---\n{header}tags:\n- generated_from_trainer\n---",
        "# Model card",
        f"This model was trained with `trainer` for {step:,} of {record['total_steps']:,} updates.",
        *(["## Quantization", _indented(quantization)] if quantization else []),
        *(f"## {title}\n\n{_block(values)}" for title, values in sections.items() if values),
    ]
    return "\n\n".join(parts) + "\n"


def _settings(saved_config: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the model's defaults. Its exported config has its size, and a pretrained model ignores them."""
    given = [f"model.{name}*" for name in saved_config.get("model", ())]
    return {
        path: value
        for path, value in defining_fields(saved_config).items()
        if value is not None and not trees.matches(path, _ROWS_IN_A_CONFIG)
        if not path.startswith("model.") or trees.matches(path, given)
    }


def _is_a_file(path: str) -> bool:
    return path.startswith("train_ds.path")


def _is_a_loss(path: str) -> bool:
    return path.startswith("train_losses") and path.count(".") <= 1


def _final_metrics(directory: RunDirectory, step: int) -> dict[str, Any]:
    """The last values of each split up to `step`, without timings, which would make equal runs differ."""
    last = {row["split"]: row for row in read_rows(directory.metrics_file) if row["step"] <= step}
    return {
        f"{split} {name}": float(f"{value:.6g}") if isinstance(value, float) else value
        for split, row in sorted(last.items())
        for name, value in row.items()
        if name != "split" and not name.startswith("perf/")
    }


def _indented(paragraph: str) -> str:
    return textwrap.indent(textwrap.fill(console.printable(paragraph), 100), "    ")


def _block(values: Mapping[str, Any]) -> str:
    def line(name: str, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text = f"{name}: {text if len(text) <= _WIDEST_VALUE else text[:_WIDEST_VALUE] + '...'}"
        return "    " + "\\n".join(console.printable(text).splitlines())

    return "\n".join(line(name, value) for name, value in values.items() if value is not None)
