"""An export's `README.md`, from the run's `config.json` and `metrics.jsonl`.

Whatever a user chose, such as a path or the name of a metric, stands in an indented code block, where it is only text.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from trainer.system import console
from trainer.core import trees
from trainer.models.hooks import INITIAL_WEIGHTS
from trainer.runs import record as experiment
from trainer.runs.directory import read_record
from trainer.runs import history

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(@.*)?")
_ROWS_IN_A_CONFIG = ("train_ds.source*", "train_ds.data", "train_ds.data[[]*")
_METHOD = ("model", "model.lora_rank", "trainstep", "init_transform", "ema_decay")
_WIDEST_VALUE = 200


def model_card(workdir: epath.Path, step: int) -> str:
    record = read_record(workdir)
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
        "Final metrics": _final_metrics(workdir, step),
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
        *(f"## {title}\n\n{_block(values)}" for title, values in sections.items() if values),
    ]
    return "\n\n".join(parts) + "\n"


def _settings(saved_config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's defaults are left out: its own config has its size, and for a pretrained one they don't apply."""
    given = [f"model.{name}*" for name in saved_config.get("model", ())]
    return {
        path: value
        for path, value in experiment.defining_fields(saved_config).items()
        if value is not None and not trees.matches(path, _ROWS_IN_A_CONFIG)
        if not path.startswith("model.") or trees.matches(path, given)
    }


def _is_a_file(path: str) -> bool:
    return path.startswith("train_ds.path")


def _is_a_loss(path: str) -> bool:
    return path.startswith("train_losses") and path.count(".") <= 1


def _final_metrics(workdir: epath.Path, step: int) -> dict[str, Any]:
    """The last values of each split up to `step`, without timings, which would make equal runs differ."""
    last = {row["split"]: row for row in history.read_rows(workdir / history.FILE_NAME) if row["step"] <= step}
    return {
        f"{split} {name}": float(f"{value:.6g}") if isinstance(value, float) else value
        for split, row in sorted(last.items())
        for name, value in row.items()
        if name != "split" and not name.startswith("perf/")
    }


def _block(values: Mapping[str, Any]) -> str:
    def line(name: str, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text = f"{name}: {text if len(text) <= _WIDEST_VALUE else text[:_WIDEST_VALUE] + '...'}"
        return "    " + "\\n".join(console.printable(text).splitlines())

    return "\n".join(line(name, value) for name, value in values.items() if value is not None)
