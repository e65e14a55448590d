"""What makes two launches the same experiment, and the `config.json` that records it."""

import importlib.metadata
import json
import os
import pathlib
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from etils import epath

from trainer import config, files, trees
from trainer.model_hooks import hooks_of
from trainer.train.datasets import Datasets

FORMAT_VERSION = 1

# These change how long a run is, how fast it goes or what it reports, and not what it learns.
_MAY_CHANGE_ON_RESUME = (
    *("workdir", "num_train_steps", "num_epochs", "stop_after_steps", "early_stopping_patience"),
    *("log_metrics_every", "log_summaries_every", "writers*", "train_metrics", "train_summaries", "evals"),
    *("checkpointer", "checkify_error_categories", "break_on_nan", "max_nonfinite_updates", "jit", "profile_steps"),
    *("callbacks*", "peak_flops", "shared_cache", "deterministic"),
    *("sharding", "train_ds.microbatch_tokens", "train_ds.microbatch_size"),
    *("model.remat", "model.unroll", "model.attention"),
)
_SHAPES_HELD_OUT_SPLIT = ("eval_ds.share", "eval_ds.max_examples")
_LIBRARIES = ("trainer", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "transformers", "numpy")


def describe(cfg: config.Node | None, model: Any, datasets: Datasets, total_steps: int) -> dict[str, Any]:
    """The contents of `config.json`. A run that was made without a config is known by its data alone."""
    modules = {} if cfg is None else config.user_modules(cfg)
    return {
        "format_version": FORMAT_VERSION,
        "config": None if cfg is None else config.to_json(cfg),
        "launched_in": os.getcwd(),
        "total_steps": total_steps,
        "data": datasets.fingerprint,
        "evaluation_data": {name: dataset.selection for name, dataset in datasets.evals.items()},
        "model": dict(hooks_of(model).fingerprints()),
        "datasets": datasets.counts,
        "modules": {name: files.file_digest(epath.Path(file)) for name, file in modules.items()},
        "module_files": modules,
        "versions": {"python": sys.version.split()[0], **{name: _version(name) for name in _LIBRARIES}},
        "git_commit": _git_commit(),
    }


def defining_fields(saved_config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a config that a resumed run must share with it, by path."""
    fields = config.flatten(saved_config)
    splits = all(fields.get(f"eval_ds.{name}", True) is None for name in ("path", "source"))
    return {
        path: value
        for path, value in fields.items()
        if not trees.matches(path, (*_MAY_CHANGE_ON_RESUME, "eval_ds")) or (splits and path in _SHAPES_HELD_OUT_SPLIT)
    }


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """How the experiment in `new` departs from that in `old`, a line for each."""
    lines: list[str] = []
    if old["config"] and new["config"]:
        before, after = defining_fields(old["config"]), defining_fields(new["config"])
        for path in {**before, **after}:
            replaced_above = any(line.startswith(f"{parent}: ") for parent in trees.subtrees([path]) for line in lines)
            if before.get(path) != after.get(path) and not replaced_above:
                lines.append(f"{path}: {json.dumps(before.get(path))} -> {json.dumps(after.get(path))}")
        lines += [f"{new['module_files'][name]} was edited" for name in changed(old["modules"], new["modules"])]
    lines += [f"the {name} of the model have changed" for name in changed(old["model"], new["model"])]
    if old["data"] != new["data"]:
        lines.append("the training examples or their order differ")
    return lines


def changed(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The names that have a hash in both, and not the same."""
    return [name for name, digest in new.items() if old.get(name, digest) != digest]


def default_workdir(name: str, cfg: config.Node) -> str:
    """The directory under `runs/` that holds this experiment, or a new name made from it."""
    fields = defining_fields(config.to_json(cfg))
    # Looking, and not just hashing, finds a run again after a release has added a field.
    for record in sorted(pathlib.Path("runs").glob(f"{name}-{'[0-9a-f]' * 8}/config.json")):
        try:
            if defining_fields(json.loads(record.read_text())["config"]) == fields:
                return str(record.parent)
        except (ValueError, KeyError, TypeError):
            continue
    return f"runs/{name}-{files.digest(sorted(fields.items()))[:8]}"


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def _git_commit() -> str | None:
    try:
        result = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()
