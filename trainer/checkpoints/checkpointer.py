"""Decides which steps of a run are saved, which are kept, and which one a launch resumes from."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from trainer.checkpoints import steps
from trainer.checkpoints.checksums import digest_of
from trainer.checkpoints.reading import FROZEN_FOLDER, Checkpoint, split_frozen
from trainer.checkpoints.storage import DamagedCheckpoint, Saver, can_retry_saves
from trainer.core import trees
from trainer.core.direction import Mode, mode_of
from trainer.core.trees import Tree
from trainer.errors import ConfigError, TrainingError, check_at_least_one
from trainer.system import console, files, hosts

__all__ = ["Checkpointer"]

_ONLY_FOR_TRAINING = ("opt_state", "frozen_models")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpointer:
    """Says when a run saves its state, and which checkpoints it keeps. A run also saves whenever a launch ends.

    Attributes:
        save_interval_steps: The number of updates between two checkpoints.
        keep_last: How many of the newest checkpoints to keep. `None` keeps all.
        best_metric: An evaluator's name and one of its values, as in `"eval/losses/total"`. Every step that the
            evaluator runs at is then saved. The best of them is kept too, and is the one that is exported.
        best_mode: Whether the lowest or the highest value is the best. By default the metric's name decides, and a name
            that does not tell is an error.

    Example:
        >>> checkpointer = trainer.checkpoints.Checkpointer(best_metric="eval/metrics/accuracy")
        >>> checkpointer.best_step({100: 0.7, 200: 0.9, 300: 0.8})
        200
    """

    save_interval_steps: int = 500
    keep_last: int | None = 2
    best_metric: str | None = None
    best_mode: Mode | None = None

    def __post_init__(self) -> None:
        check_at_least_one(self, "save_interval_steps", "keep_last")
        _ = self._mode  # A name that does not tell is reported before training.

    @property
    def _mode(self) -> Mode | None:
        return self.best_mode or (mode_of(self.best_metric, "best_mode") if self.best_metric else None)

    def best_step(self, values: Mapping[int, float]) -> int | None:
        """Finds the earliest step with the best value.

        Args:
            values: The value of `best_metric` at each step that was evaluated.

        Returns:
            The step, or `None` if there are no values.
        """
        return (max if self._mode == "max" else min)(sorted(values), key=values.__getitem__, default=None)

    def best_saved_step(self, values: Mapping[int, float], folder: epath.Path) -> int | None:
        """Finds the best of the steps that have a checkpoint. The model before training has none.

        Args:
            values: The value of `best_metric` at each step that was evaluated.
            folder: The run's checkpoints.

        Returns:
            The step, or `None` if no saved step has a value.
        """
        return self.best_step({step: values[step] for step in steps.steps_in(folder) if step in values})


class Checkpoints:
    """The folder of a run's checkpoints: one for each step, and `frozen` for the weights that all of them share."""

    def __init__(self, folder: epath.Path, initial_state: Callable[[], Tree]) -> None:
        """`initial_state` gives the frozen weights again if those on disk are damaged."""
        self.folder = folder
        self._initial_state = initial_state
        self._saver = Saver()
        self._frozen_on_disk: str | None = None
        self._being_saved: epath.Path | None = None
        self._last_save_failed = False
        self._kept_for_others: set[int] = set()

    def save(self, step: int, state: Tree, note: Mapping[str, Any]) -> None:
        """Saves in the background, unless the last save failed. The state may be donated once this returns."""
        frozen, changing = split_frozen(state)
        if frozen and self._frozen_on_disk is None:
            hosts.on_first(self._set_aside_unused_frozen)
            self._saver.save(self.folder / FROZEN_FOLDER, frozen, {})
            self._frozen_on_disk = digest_of(frozen)
        folder, note = self.folder / str(step), {**note, "frozen": self._frozen_on_disk}
        if not self._last_save_failed:
            with self._noting_failure(folder):
                self._saver.start_saving(folder, changing, note)
                self._being_saved = folder
        if self._last_save_failed:
            self._saver.save(folder, changing, note)
            self._last_save_failed = False

    def wait(self) -> bool:
        """Waits for the last save. Returns False if it failed in a way that another attempt may mend."""
        folder, self._being_saved = self._being_saved, None
        if folder is not None:
            with self._noting_failure(folder):
                self._saver.wait()
            # The error may have come after the checkpoint was complete.
            self._last_save_failed = self._last_save_failed and not files.exists(folder)
        return not self._last_save_failed

    def restore(self, step: int, shapes: Tree, *, repair: bool = False) -> tuple[Tree, dict[str, Any]]:
        """Returns the state at `step`, in the structure and the shardings of `shapes`, and its note.

        The optimizer's state and the frozen models are not read if they are `None` in `shapes`. With `repair`, damaged
        frozen weights are written again, so only the launch that has locked the run may ask for it.
        """
        frozen, changing = split_frozen(shapes)
        checkpoint = Checkpoint(self.folder, step)
        unread = [] if repair else [name for name in _ONLY_FOR_TRAINING if getattr(shapes, name) is None]
        with contextlib.nullcontext() if repair else steps.reading_step(self.folder, step):
            _check_shapes(checkpoint, checkpoint.folder, changing, unread)
            arrays = checkpoint.load(changing)
        if frozen:
            arrays |= self._load_frozen(checkpoint, frozen, unread, repair)

        def fill(path: Any, shape: Any) -> jax.Array:
            return arrays[trees.path_name(path)] if shape.size else jnp.zeros_like(shape, device=shape.sharding)

        return jax.tree.map_with_path(fill, shapes), checkpoint.note

    def restore_newest(self, shapes: Tree) -> tuple[Tree, dict[str, Any]] | None:
        """Restores the newest undamaged checkpoint. Newer, damaged ones are set aside only after it has loaded."""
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
        """Deletes the checkpoints that are not to be kept, and any that a killed launch left half written."""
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
        """A launch that was killed before its first checkpoint may have left another model's frozen weights."""
        if files.exists(self.folder / FROZEN_FOLDER):
            files.set_aside(self.folder / FROZEN_FOLDER, "unused")

    def _load_frozen(
        self, checkpoint: Checkpoint, shapes: Mapping[str, Any], unread: Collection[str], repair: bool
    ) -> dict[str, jax.Array]:
        digest = checkpoint.note["frozen"]
        try:
            _check_shapes(checkpoint, checkpoint.frozen_folder, shapes, unread)
            frozen = checkpoint.load(shapes)
        except DamagedCheckpoint as error:
            frozen = split_frozen(self._initial_state())[0]
            if digest not in (digest_of(frozen), digest_of(frozen, as_float32=frozen)):
                raise TrainingError(f"{error}, and the model's source no longer has the same frozen weights.") from None
            if repair:
                hosts.on_first(functools.partial(_set_aside, error))
                self._saver.save(checkpoint.frozen_folder, frozen, {})
            console.say("The saved frozen weights were damaged, so they were loaded from their source again.")
        self._frozen_on_disk = digest
        return frozen


def _check_shapes(
    checkpoint: Checkpoint, folder: epath.Path, shapes: Mapping[str, Any], unread: Collection[str]
) -> None:
    """Raises unless one of the checkpoint's folders holds exactly these arrays, apart from the `unread` subtrees."""
    saved = {name: array for name, array in checkpoint.arrays_in(folder).items() if not trees.matches(name, unread)}
    # Frozen weights are held in float32 or in a 16-bit type, depending on the device and the release.
    dtypes = {name: array["dtype"] for name, array in saved.items() if folder == checkpoint.frozen_folder}
    there = {name: f"{array['dtype']}{array['shape']}" for name, array in saved.items()}
    here = {name: f"{dtypes.get(name, shape.dtype)}{list(shape.shape)}" for name, shape in shapes.items()}
    if odd := sorted(name for name in there.keys() | here.keys() if there.get(name) != here.get(name)):
        raise ConfigError(
            f"{folder} holds another model or optimizer: {odd[0]} is {there.get(odd[0], 'absent')} there and "
            f"{here.get(odd[0], 'absent')} here. Choose another workdir, or pass --fresh to start again."
        )


def _set_aside(error: DamagedCheckpoint) -> None:
    moved = f" It is now {files.set_aside(error.folder, 'damaged').name}." if files.exists(error.folder) else ""
    console.say(f"{error}.{moved}")
