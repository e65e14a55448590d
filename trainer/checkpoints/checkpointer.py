"""Which steps of a run are saved, which are kept, and which one a launch goes on from."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from etils import epath

from trainer import console, files, hosts, trees
from trainer.checkpoints.checksums import digest_of
from trainer.checkpoints.storage import DamagedCheckpoint, Storage, steps_in
from trainer.errors import ConfigError, TrainingError, check_at_least_one
from trainer.trees import Tree

__all__ = ["Checkpointer"]

FROZEN_PREFIX = "collections.frozen."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpointer:
    """Saves every `save_interval_steps` updates, and whenever a launch ends.

    Attributes:
        keep_last: How many of the newest checkpoints to keep; `None` keeps all.
        best_metric: An evaluator's name and one of its values, as in `"eval/losses/total"`. Every step that it
            evaluates is then saved, and the best is kept too.
        best_mode: Whether the lowest or the highest value is the best.
    """

    save_interval_steps: int = 500
    keep_last: int | None = 2
    best_metric: str | None = None
    best_mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        check_at_least_one(self, "save_interval_steps", "keep_last")

    def best_step(self, values: Mapping[int, float]) -> int | None:
        """The earliest step with the best value."""
        return (min if self.best_mode == "min" else max)(sorted(values), key=values.__getitem__, default=None)


class Checkpoints:
    """The folder of a run's checkpoints: one for each step, and `frozen` for the weights that all of them share."""

    def __init__(self, folder: epath.Path, initial_state: Callable[[], Tree]) -> None:
        """`initial_state` gives the frozen weights again if those on disk are damaged."""
        self.folder = folder
        self._initial_state = initial_state
        self._storage = Storage()
        self._frozen_on_disk: str | None = None

    def save(self, step: int, state: Tree, note: Mapping[str, Any]) -> None:
        """Starts writing. The state may be donated as soon as this returns."""
        frozen, changing = _split(state)
        if frozen and self._frozen_on_disk is None:
            hosts.on_first(self._set_aside_unused_frozen)
            self._storage.save(self.folder / "frozen", frozen, {})
            self._frozen_on_disk = digest_of(frozen)
        self._storage.save(self.folder / str(step), changing, {**note, "frozen": self._frozen_on_disk})

    def wait(self) -> None:
        self._storage.wait()

    def restore(self, step: int, shapes: Tree) -> tuple[Tree, dict[str, Any]]:
        """The state at `step`, in the structure and shardings of `shapes`, and its note."""
        frozen, changing = _split(shapes)
        arrays = self._load(self.folder / str(step), changing)
        note = self._storage.manifest(self.folder / str(step))["note"]
        if frozen:
            arrays |= self._load_frozen(frozen, note["frozen"])

        def fill(path: Any, shape: Any) -> jax.Array:
            return arrays[trees.path_name(path)] if shape.size else jnp.zeros_like(shape, device=shape.sharding)

        return jax.tree.map_with_path(fill, shapes), note

    def restore_newest(self, shapes: Tree) -> tuple[Tree, dict[str, Any]] | None:
        """The newest checkpoint that is whole. Damaged ones are set aside."""
        while steps := steps_in(self.folder):
            try:
                return self.restore(steps[-1], shapes)
            except DamagedCheckpoint as error:
                hosts.on_first(functools.partial(_set_aside, error))
        return None

    def prune(self, keep_last: int | None, also_keep: Collection[int | None]) -> None:
        """Deletes complete checkpoints beyond those to keep, and what a killed launch left half done."""
        self.wait()
        hosts.on_first(lambda: self._delete(keep_last, also_keep))

    def _delete(self, keep_last: int | None, also_keep: Collection[int | None]) -> None:
        for step in steps_in(self.folder)[: -keep_last if keep_last else 0]:
            if step not in also_keep:
                files.delete_folder(self.folder / str(step))
        for pattern in ("*.deleted-*", "*.orbax-checkpoint-tmp*"):
            for leftover in list(self.folder.glob(pattern)):
                leftover.rmtree()

    def _set_aside_unused_frozen(self) -> None:
        """A launch that was killed before its first checkpoint may have left them, and for another model."""
        if (self.folder / "frozen").exists():
            files.set_aside(self.folder / "frozen", "unused")

    def _load_frozen(self, shapes: Mapping[str, Any], digest: str) -> dict[str, jax.Array]:
        folder = self.folder / "frozen"
        try:
            frozen = self._load(folder, shapes)
        except DamagedCheckpoint as error:
            frozen = _split(self._initial_state())[0]
            if digest_of(frozen) != digest:
                raise TrainingError(f"{error}, and the model's source no longer has the same frozen weights.") from None
            hosts.on_first(functools.partial(_set_aside, error))
            console.say("The frozen weights were loaded from their source again.")
            self._storage.save(folder, frozen, {})
            self.wait()
        self._frozen_on_disk = digest
        return frozen

    def _load(self, folder: epath.Path, shapes: Mapping[str, Any]) -> dict[str, jax.Array]:
        saved = self._storage.manifest(folder)["arrays"]
        there = {name: f"{entry['dtype']}{entry['shape']}" for name, entry in saved.items()}
        here = {name: f"{shape.dtype}{list(shape.shape)}" for name, shape in shapes.items()}
        if odd := sorted(name for name in there.keys() | here.keys() if there.get(name) != here.get(name)):
            raise ConfigError(
                f"{folder} holds another model or optimizer: {odd[0]} is {there.get(odd[0], 'absent')} there and "
                f"{here.get(odd[0], 'absent')} here. Choose another workdir, or pass --fresh to start again."
            )
        return self._storage.load(folder, shapes)


def _set_aside(error: DamagedCheckpoint) -> None:
    moved = f" It is now {files.set_aside(error.folder, 'damaged').name}." if error.folder.exists() else ""
    console.say(f"{error}.{moved}")


def _split(state: Tree) -> tuple[dict[str, Any], dict[str, Any]]:
    """The frozen arrays and the others. Empty arrays, which orbax refuses, are in neither."""
    arrays = {name: leaf for name, leaf in trees.named_leaves(state).items() if leaf.size}
    frozen = {name: leaf for name, leaf in arrays.items() if name.startswith(FROZEN_PREFIX)}
    return frozen, {name: leaf for name, leaf in arrays.items() if name not in frozen}
