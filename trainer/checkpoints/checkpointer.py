"""Which steps of a run are saved, which are kept, and which one a launch goes on from."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from etils import epath

from trainer.checkpoints import steps
from trainer.checkpoints.checksums import digest_of
from trainer.checkpoints.storage import DamagedCheckpoint, Storage, can_retry_saves
from trainer.core import trees
from trainer.core.trees import Tree
from trainer.errors import ConfigError, TrainingError, check_at_least_one
from trainer.system import console, files, hosts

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
        self._being_saved: epath.Path | None = None
        self._last_save_failed = False
        self._kept_for_others: set[int] = set()

    def save(self, step: int, state: Tree, note: Mapping[str, Any]) -> None:
        """Starts writing, and after a failure also waits. The state may be donated as soon as this returns."""
        frozen, changing = _split(state)
        if frozen and self._frozen_on_disk is None:
            hosts.on_first(self._set_aside_unused_frozen)
            self._storage.save(self.folder / "frozen", frozen, {})
            self._frozen_on_disk = digest_of(frozen)
        folder, note = self.folder / str(step), {**note, "frozen": self._frozen_on_disk}
        if not self._last_save_failed:
            with self._noting_failure(folder):
                self._storage.start_saving(folder, changing, note)
                self._being_saved = folder
        if self._last_save_failed:
            self._storage.save(folder, changing, note)
            self._last_save_failed = False

    def wait(self) -> bool:
        """Waits for the last save. If that failed and another may succeed, it says so and returns False."""
        folder, self._being_saved = self._being_saved, None
        if folder is not None:
            with self._noting_failure(folder):
                self._storage.wait()
            # The error may have come after the checkpoint was complete.
            self._last_save_failed = self._last_save_failed and not files.exists(folder)
        return not self._last_save_failed

    def restore(self, step: int, shapes: Tree, *, repair: bool = False) -> tuple[Tree, dict[str, Any]]:
        """The state at `step`, in the structure and shardings of `shapes`, and its note.

        Only the launch that holds the run may `repair`, which writes damaged frozen weights again.
        """
        frozen, changing = _split(shapes)
        with contextlib.nullcontext() if repair else steps.reading_step(self.folder, step):
            arrays = self._load(self.folder / str(step), changing)
            note = self._storage.manifest(self.folder / str(step))["note"]
        if frozen:
            arrays |= self._load_frozen(frozen, note["frozen"], repair)

        def fill(path: Any, shape: Any) -> jax.Array:
            return arrays[trees.path_name(path)] if shape.size else jnp.zeros_like(shape, device=shape.sharding)

        return jax.tree.map_with_path(fill, shapes), note

    def restore_newest(self, shapes: Tree) -> tuple[Tree, dict[str, Any]] | None:
        """The newest checkpoint that is whole. Only once that has loaded are the damaged ones after it set aside."""
        damage: list[DamagedCheckpoint] = []
        for step in reversed(steps.steps_in(self.folder)):
            try:
                restored = self.restore(step, shapes, repair=True)
            except DamagedCheckpoint as error:
                damage.append(error)
                continue
            for each in damage:
                hosts.on_first(functools.partial(_set_aside, each))
            return restored
        if damage:
            raise TrainingError(
                "no checkpoint of this run loads, and nothing was changed."
                + "".join(f"\n  {each}" for each in damage)
                + "\nPut back a copy of one, or pass --fresh to move the run aside and start again."
            )
        return None

    def prune(self, keep_last: int | None, also_keep: Collection[int | None]) -> None:
        """Deletes complete checkpoints beyond those to keep, and what a killed launch left half done."""
        self.wait()
        hosts.on_first(lambda: self._delete(keep_last, also_keep))

    @contextlib.contextmanager
    def _noting_failure(self, folder: epath.Path) -> Iterator[None]:
        with files.reporting_errors(f"save {folder}"):
            try:
                yield
            except OSError as error:
                if not can_retry_saves(folder):
                    raise
                self._last_save_failed = True
                console.say(f"Saving step {folder.name} failed: {files.reason_of(error)}. The run will save again.")

    def _delete(self, keep_last: int | None, also_keep: Collection[int | None]) -> None:
        for step in steps.steps_in(self.folder)[: -keep_last if keep_last else 0]:
            if step in also_keep or step in self._kept_for_others:
                continue
            if foreign := steps.foreign_files(self.folder / str(step)):
                console.say(f"Step {step} is not pruned, because its folder also holds {foreign[0]}.")
                self._kept_for_others.add(step)
            else:
                steps.delete_step(self.folder, step)
        steps.delete_leftovers(self.folder)

    def _set_aside_unused_frozen(self) -> None:
        """A launch that was killed before its first checkpoint may have left them, and for another model."""
        if files.exists(self.folder / "frozen"):
            files.set_aside(self.folder / "frozen", "unused")

    def _load_frozen(self, shapes: Mapping[str, Any], digest: str, repair: bool) -> dict[str, jax.Array]:
        folder = self.folder / "frozen"
        try:
            # Whether they are held in float32 or in the type of the computation depends on the device and the release.
            saved = {name: entry["dtype"] for name, entry in self._storage.manifest(folder)["arrays"].items()}
            stored = self._load(folder, {name: x.update(dtype=saved.get(name, x.dtype)) for name, x in shapes.items()})
            frozen = {name: stored.pop(name).astype(shape.dtype) for name, shape in shapes.items()}
        except DamagedCheckpoint as error:
            frozen = _split(self._initial_state())[0]
            if digest not in (digest_of(frozen), digest_of(frozen, as_float32=frozen)):
                raise TrainingError(f"{error}, and the model's source no longer has the same frozen weights.") from None
            if repair:
                hosts.on_first(functools.partial(_set_aside, error))
                self._storage.save(folder, frozen, {})
            console.say("The saved frozen weights were damaged, so they were loaded from their source again.")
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
    moved = f" It is now {files.set_aside(error.folder, 'damaged').name}." if files.exists(error.folder) else ""
    console.say(f"{error}.{moved}")


def _split(state: Tree) -> tuple[dict[str, Any], dict[str, Any]]:
    """The frozen arrays and the others. Empty arrays, which orbax refuses, are in neither."""
    arrays = {name: leaf for name, leaf in trees.named_leaves(state).items() if leaf.size}
    frozen = {name: leaf for name, leaf in arrays.items() if name.startswith(FROZEN_PREFIX)}
    return frozen, {name: leaf for name, leaf in arrays.items() if name not in frozen}
