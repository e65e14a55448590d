"""Starts from weights that another run trained."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from trainer.checkpoints.checkpointer import FROZEN_PREFIX
from trainer.checkpoints.init_transform import InitTransform, Variables
from trainer.checkpoints.steps import reading_step
from trainer.checkpoints.storage import Storage
from trainer.core import trees
from trainer.errors import ConfigError, suggest
from trainer.system import console, files

__all__ = ["FromRun"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromRun(InitTransform):
    """Loads all or part of a checkpoint's variables: the trained ones, not their moving average.

    Attributes:
        workdir: The other run's directory.
        step: Which of its checkpoints; by default the newest.
        paths: Where each part goes, as `{here: there}`: `{"params.student": "params.encoder"}`. A path starts with
            `params` or a collection's name. By default every variable is loaded under its own name.
    """

    workdir: str
    step: int | None = None
    paths: Mapping[str, str] | None = None

    def overwrites(self, variables: Variables) -> set[str]:
        return set(self._old_names(variables))

    def transform(self, variables: Variables) -> Variables:
        root = files.absolute(self.workdir) / "checkpoints"
        with reading_step(root, self.step) as step:
            return self._load(variables, [root / str(step), root / "frozen"])

    def _load(self, variables: Variables, folders: list[epath.Path]) -> Variables:
        storage, leaves, old_names = Storage(), trees.named_leaves(variables), self._old_names(variables)
        saved = self._saved(storage, folders)
        requests: dict[epath.Path, dict[str, Any]] = {}
        for name, old in old_names.items():
            if old not in saved:
                raise ConfigError(f"init_transform: {self.workdir} has no {old}. {suggest(old, saved)}")
            folder, stored_as, entry = saved[old]
            leaf = leaves[name]
            if tuple(entry["shape"]) != leaf.shape:
                raise ConfigError(
                    f"init_transform: {name} is {list(leaf.shape)}, and the saved {old} {entry['shape']}."
                )
            shape = jax.ShapeDtypeStruct(leaf.shape, entry["dtype"], sharding=leaf.sharding)
            requests.setdefault(folder, {})[stored_as] = shape
        sources = ["params"] if self.paths is None else self.paths.values()
        if unused := sorted(name for name in saved.keys() - old_names.values() if trees.matches(name, sources)):
            console.say(f"init_transform: the model has no place for {len(unused)} saved arrays, such as {unused[0]}.")
        loaded = {name: x for folder, shapes in requests.items() for name, x in storage.load(folder, shapes).items()}

        def replace(path: Any, leaf: Any) -> Any:
            old = old_names.get(trees.path_name(path))
            # One saved array may go to several places, and each needs a buffer of its own.
            return leaf if old is None else jax.device_put(loaded[saved[old][1]], leaf.sharding, may_alias=False)

        return jax.tree.map_with_path(replace, variables)

    def _old_names(self, variables: Variables) -> dict[str, str]:
        names = list(trees.named_leaves(variables))
        old_names: dict[str, str] = {}
        for here, there in (self.paths or {name: name for name in variables if variables[name]}).items():
            if not (inside := [name for name in names if f"{name}.".startswith(f"{here}.")]):
                raise ConfigError(f"init_transform: the model has no {here}. {suggest(here, trees.subtrees(names))}")
            old_names |= {name: there + name.removeprefix(here) for name in inside}
        return old_names

    def _saved(self, storage: Storage, folders: list[epath.Path]) -> dict[str, tuple[epath.Path, str, Any]]:
        """For each variable's path: the folder that holds it, its name there, and its shape and dtype."""
        return {
            name.replace(FROZEN_PREFIX, "params.").removeprefix("collections."): (folder, name, entry)
            for folder in folders
            if files.exists(folder)
            for name, entry in storage.manifest(folder)["arrays"].items()
            if name.startswith(("params.", "collections."))
        }
