"""What makes two launches the same experiment, and the `config.json` that records it."""

import contextlib
import copy
import dataclasses
import functools
import importlib.metadata
import itertools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from trainer import config
from trainer.config.listing import marked_paths
from trainer.core import secrets, trees
from trainer.core.marks import Location, MayChange
from trainer.data.readers.hub_datasets import HubName
from trainer.models.binding import BoundModel
from trainer.models.hooks import INITIAL_WEIGHTS
from trainer.runs.directory import RunDirectory
from trainer.runs.migrations import with_kept_defaults
from trainer.runs.settings import Settings
from trainer.system import files

# The evaluation data may change, except for what decides which examples are taken out of the training data.
_SHAPES_HELD_OUT_SPLIT = ("eval_ds.share", "eval_ds.max_examples")
_LIBRARIES = ("trainer", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "transformers", "numpy")


def describe(
    cfg: config.Node | None, settings: Settings, model: BoundModel, data: Mapping[str, Any], total_steps: int
) -> dict[str, Any]:
    """The contents of `config.json`."""
    modules = settings.module_files if cfg is None else config.user_modules(cfg)
    pins = [] if cfg is None else _pins(cfg, data["hub_data"])
    return {
        "config": None if cfg is None else config.to_json(with_kept_defaults(cfg, pins)),
        "settings": settings.values,
        "launched_in": os.getcwd(),
        "total_steps": total_steps,
        **data,
        "datasets": secrets.hide(data["datasets"]),
        "model": dict(model.weights.fingerprints()),
        "modules": {name: files.file_digest(epath.Path(file)) for name, file in modules.items()},
        "module_files": modules,
        "versions": {"python": sys.version.split()[0], **{name: _version(name) for name in _LIBRARIES}},
        "git_commit": _git_commit(),
        "kept_defaults": pins,
        "earlier": [],
    }


def _pins(cfg: config.Node, hub_data: Sequence[Mapping[str, str]]) -> list[dict[str, Any]]:
    """Kept defaults that hold a run to the commits that it read, whatever is pushed to its data sets later."""
    commits = {each["asked"]: each["commit"] for each in hub_data}

    def pinned(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(pinned, path))
        if isinstance(path, dict) and "$tuple" in path:
            return {"$tuple": pinned(path["$tuple"])}
        name = HubName.parse(path)
        return str(dataclasses.replace(name, revision=commits[str(name)])) if name and str(name) in commits else path

    saved = config.to_json(cfg)
    paths = {f"{ds}.path": saved[ds].get("path") for ds in ("train_ds", "eval_ds") if isinstance(saved.get(ds), dict)}
    return [
        {"path": field, "today": path, "kept": pinned(path), "is_pin": True}
        for field, path in paths.items()
        if pinned(path) != path
    ]


def defining_fields(saved_config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a config that a resumed run must share with it, by path."""
    fields = config.flatten(secrets.without_origins(dict(saved_config)))
    splits = all(fields.get(f"eval_ds.{name}", True) is None for name in ("path", "source"))
    free = marked_paths(saved_config, MayChange) - set(_SHAPES_HELD_OUT_SPLIT if splits else ())
    return {path: value for path, value in fields.items() if path not in free}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """How the experiment in `new` departs from that in `old`, a line for each."""
    lines: list[str] = []
    if old["config"] and new["config"]:
        before, after = defining_fields(old["config"]), defining_fields(new["config"])
        for path in _without_moves({**before, **after}, old, new):
            replaced_above = any(line.startswith(f"{parent}: ") for parent in trees.subtrees([path]) for line in lines)
            if before.get(path) != after.get(path) and not replaced_above:
                lines.append(f"{path}: {json.dumps(before.get(path))} -> {json.dumps(after.get(path))}")
    else:
        lines += _changed_settings(old, new)
    lines += [f"{new['module_files'][name]} was edited" for name in changed(old["modules"], new["modules"])]
    lines += [
        f"the {name} of the model have changed{_details(old['model'][name], new['model'][name])}"
        for name in changed(old["model"], new["model"])
    ]
    if old["data"] != new["data"]:
        why = f" ({old['why_data_may_differ']})" if "why_data_may_differ" in old else ""
        lines.append(f"the training examples or their order differ{why}")
        read = [
            [each["read"] for each in record.get("hub_data", ()) if each["for"] == "train"] for record in (old, new)
        ]
        lines += [f"the run began on {name}" for name in read[0] if name not in read[1]]
    return lines


def _changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, after = old.get("settings", {}), new.get("settings", {})
    lines = [f"{path}: {before[path]} -> {after[path]}" for path in changed(before, after)]
    if lines and (upgrades := changed(old["versions"], new["versions"])):
        lines.append(f"a new version of {', '.join(upgrades)} may be all that changed a hash")
    return lines


def _details(old: str, new: str) -> str:
    """The entries that differ, if a fingerprint is a JSON object and not a hash."""
    if not (old.startswith("{") and new.startswith("{")):
        return ""
    before, after = json.loads(old), json.loads(new)
    odd = [key for key in before | after if before.get(key) != after.get(key)]
    return "".join(f"\n    {key}: {json.dumps(before.get(key))} -> {json.dumps(after.get(key))}" for key in odd)


def changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The names that have a hash in both, and not the same."""
    return [name for name, digest in new.items() if old.get(name, digest) != digest]


def default_workdir(
    name: str, cfg: config.Node, *, points: Mapping[str, config.Node] | None = None, follow_moves: bool = False
) -> str:
    """The directory under `runs/` that holds this experiment, or a new name made from it.

    A sweep's directory is known by any of its `points`: their configs, by the name of their folder inside it.
    `follow_moves` also finds a run whose data or model had another path. That loads the data, which can start JAX.
    """
    own = f"{name}-{files.digest(sorted(defining_fields(config.to_json(cfg)).items()))[:8]}"
    # Looking, and not just hashing, finds a run again after a release has added a field or its data has moved.
    names = [each for each in files.names_in(epath.Path("runs")) if re.fullmatch(rf"{re.escape(name)}-\w{{8}}", each)]
    if own not in names:
        wanted = [_Wanted(inner, each) for inner, each in (points or {"": cfg}).items()]
        for is_same in (_Wanted.has_the_same_fields, *[_Wanted.has_only_moved] * follow_moves):
            for other, run in itertools.product(names, wanted):
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    if is_same(run, RunDirectory(epath.Path("runs", other, run.inner)).read_record()):
                        return f"runs/{other}"
    return f"runs/{own}"


class _Wanted:
    """A config whose run is being looked for."""

    def __init__(self, inner: str, cfg: config.Node) -> None:
        self.inner, self._cfg = inner, cfg

    def has_the_same_fields(self, record: Mapping[str, Any]) -> bool:
        return defining_fields(record["config"]) == self._fields_to_resume(record)

    def has_only_moved(self, record: Mapping[str, Any]) -> bool:
        fields, own = defining_fields(record["config"]), self._fields_to_resume(record)
        odd = [path for path in {**fields, **own} if fields.get(path) != own.get(path)]
        only_locations = _locations(record["config"], "train_ds", "model").issuperset(odd)
        return only_locations and not _without_moves(odd, record, self._hashes)

    def _fields_to_resume(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return defining_fields(config.to_json(with_kept_defaults(self._cfg, record.get("kept_defaults", ()))))

    @functools.cached_property
    def _hashes(self) -> dict[str, Any]:
        trainer = config.build(config.override(copy.deepcopy(self._cfg), ["workdir=runs"]))  # Nothing is written.
        return {
            "data": trainer.datasets.fingerprint,
            "model": dict(trainer.trainstep.bound_model.weights.fingerprints()),
        }


def _without_moves(paths: Iterable[str], old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The paths of fields, without those that locate something whose contents are the same in both records."""
    same_data = old["data"] == new["data"]
    same_model = INITIAL_WEIGHTS in old["model"].keys() & new["model"].keys() and not changed(
        old["model"], new["model"]
    )
    moved = _locations(old["config"], *["train_ds"] * same_data, *["model"] * same_model)
    return [path for path in paths if path not in moved]


def _locations(saved_config: Mapping[str, Any], *owners: str) -> set[str]:
    """The owners' own `Location` fields. Their fingerprints may not cover a deeper one, such as a reference model's."""
    return {path for path in marked_paths(saved_config, Location) if path.rpartition(".")[0] in owners}


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def _git_commit() -> str | None:
    try:
        result = subprocess.run(
            ["git", "rev-parse", "HEAD"], capture_output=True, encoding="utf-8", timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()
