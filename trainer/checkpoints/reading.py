"""Reads one saved step of a run. Resuming, evaluating, exporting and `FromRun` all load their arrays through here."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from trainer.checkpoints import storage
from trainer.checkpoints.storage import SavedArray
from trainer.core import trees
from trainer.core.trees import Tree

FROZEN_FOLDER = "frozen"
FROZEN_PREFIX = "collections.frozen."


class Checkpoint:
    """The arrays of one step, by their dotted paths in the train state.

    The frozen weights are stored once for all steps, in a folder of their own. They are read like any other array.
    """

    def __init__(self, checkpoints: epath.Path, step: int) -> None:
        self.step = step
        self.folder = checkpoints / str(step)
        self.frozen_folder = checkpoints / FROZEN_FOLDER
        self._manifest = functools.cache(storage.read_manifest)

    @property
    def note(self) -> dict[str, Any]:
        """The JSON that was saved beside the arrays."""
        return self._manifest(self.folder)["note"]

    @property
    def arrays(self) -> dict[str, SavedArray]:
        """Describes every saved array, frozen or not."""
        return self.arrays_in(self.folder) | (self.arrays_in(self.frozen_folder) if self.note["frozen"] else {})

    def arrays_in(self, folder: epath.Path) -> dict[str, SavedArray]:
        """Describes the arrays in one of the two folders, even if the other is damaged."""
        return self._manifest(folder)["arrays"]

    def load(self, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        """Loads the named arrays, each with the dtype and the sharding that `shapes` gives it."""
        frozen, changing = split_frozen(shapes)
        return self._load_from(self.folder, changing) | self._load_from(self.frozen_folder, frozen)

    def _load_from(self, folder: epath.Path, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        if not shapes:
            return {}
        saved = self.arrays_in(folder)
        # The checksums are of the saved dtype, so an array is cast only after it has been read.
        to_cast = {name: shape for name, shape in shapes.items() if saved[name]["dtype"] != str(shape.dtype)}
        as_saved = {name: shape.update(dtype=saved[name]["dtype"]) for name, shape in to_cast.items()}
        arrays = storage.read_arrays(folder, {**shapes, **as_saved}, saved)
        for name, shape in to_cast.items():
            arrays[name] = arrays[name].astype(shape.dtype)
        return arrays


def split_frozen(state: Tree) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the frozen arrays and the others, by path. Empty arrays are in neither, because orbax refuses them."""
    arrays = {name: leaf for name, leaf in trees.named_leaves(state).items() if leaf.size}
    frozen = {name: leaf for name, leaf in arrays.items() if name.startswith((FROZEN_PREFIX, "frozen_models."))}
    return frozen, {name: leaf for name, leaf in arrays.items() if name not in frozen}
