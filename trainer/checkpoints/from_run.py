"""Starts from weights that another run trained."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from trainer.checkpoints import steps
from trainer.checkpoints.init_transform import InitTransform, Variables
from trainer.checkpoints.reading import FROZEN_PREFIX, Checkpoint
from trainer.core import trees
from trainer.errors import ConfigError, suggest
from trainer.system import console, files

__all__ = ["FromRun"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromRun(InitTransform):
    """Loads all or part of a checkpoint's variables. It takes the trained weights, not their moving average.

    Attributes:
        workdir: The other run's directory.
        step: The step to load. By default it is the newest checkpoint.
        paths: Where each part goes, as `{here: there}`: `{"params.student": "params.encoder"}`. A path starts with
            `params` or a collection's name. By default every variable is loaded under its own name.

    Example:
        >>> init_transform = trainer.checkpoints.FromRun(workdir="runs/first", paths={"params.body": "params.encoder"})
    """

    workdir: str
    step: int | None = None
    paths: Mapping[str, str] | None = None

    def overwrites(self, variables: Variables) -> set[str]:
        return set(self._old_names(variables))

    def transform(self, variables: Variables) -> Variables:
        folder = steps.folder_in(files.absolute(self.workdir))
        with steps.reading_step(folder, self.step) as step:
            return self._load(variables, Checkpoint(folder, step))

    def _load(self, variables: Variables, checkpoint: Checkpoint) -> Variables:
        leaves, old_names, arrays = trees.named_leaves(variables), self._old_names(variables), checkpoint.arrays
        # A checkpoint names an array by its path in the train state, and not by its path among the variables.
        stored_as = {
            name.replace(FROZEN_PREFIX, "params.").removeprefix("collections."): name
            for name in arrays
            if name.startswith(("params.", "collections."))
        }
        for name, old in old_names.items():
            if old not in stored_as:
                raise ConfigError(f"init_transform: {self.workdir} has no {old}. {suggest(old, stored_as)}")
            if (shape := list(leaves[name].shape)) != (saved := arrays[stored_as[old]]["shape"]):
                raise ConfigError(f"init_transform: {name} is {shape}, and the saved {old} {saved}.")
        sources = ["params"] if self.paths is None else self.paths.values()
        if unused := sorted(name for name in stored_as.keys() - old_names.values() if trees.matches(name, sources)):
            console.say(f"init_transform: the model has no place for {len(unused)} saved arrays, such as {unused[0]}.")
        wanted = {stored_as[old]: leaves[name] for name, old in old_names.items()}
        loaded = checkpoint.load(
            {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in wanted.items()}
        )

        def replace(path: Any, leaf: Any) -> Any:
            old = old_names.get(trees.path_name(path))
            # One saved array may go to several places, and each needs a buffer of its own.
            return leaf if old is None else jax.device_put(loaded[stored_as[old]], leaf.sharding, may_alias=False)

        return jax.tree.map_with_path(replace, variables)

    def _old_names(self, variables: Variables) -> dict[str, str]:
        """Maps the path of each variable to load to its path in the other run."""
        names = list(trees.named_leaves(variables))
        old_names: dict[str, str] = {}
        for here, there in (self.paths or {name: name for name in variables if variables[name]}).items():
            if not (inside := [name for name in names if f"{name}.".startswith(f"{here}.")]):
                raise ConfigError(f"init_transform: the model has no {here}. {suggest(here, trees.subtrees(names))}")
            old_names |= {name: there + name.removeprefix(here) for name in inside}
        return old_names
