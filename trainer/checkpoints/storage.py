"""One orbax checkpoint: named arrays, a JSON note, and checksums of both."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from trainer import files
from trainer.checkpoints.checksums import checksums
from trainer.errors import TrainingError


class DamagedCheckpoint(TrainingError):
    """What is on disk is not what was saved."""

    def __init__(self, folder: epath.Path, reason: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {reason}")
        self.folder = folder


class Storage:
    """Writes in the background, one checkpoint at a time. A folder gets its name only once it is complete."""

    def __init__(self) -> None:
        # Orbax logs every failure at length before raising it, and we report what it raises.
        logging.getLogger("absl").setLevel(logging.CRITICAL)
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._writing: epath.Path | None = None

    def save(self, folder: epath.Path, arrays: Mapping[str, jax.Array], note: Mapping[str, Any]) -> None:
        self.wait()
        described = {
            name: {"shape": list(arrays[name].shape), "dtype": str(arrays[name].dtype), "checksum": checksum}
            for name, checksum in checksums(arrays).items()
        }
        contents = {"note": note, "arrays": described}
        manifest = ocp.args.JsonSave({**contents, "digest": _digest(contents)})
        self._writing = folder
        try:
            self._orbax.save(folder, args=ocp.args.Composite(state=ocp.args.StandardSave(arrays), manifest=manifest))
        except (OSError, ValueError) as error:
            raise _not_saved(folder, error) from error

    def wait(self) -> None:
        folder, self._writing = self._writing, None
        if folder is not None:
            try:
                self._orbax.wait_until_finished()
            except (OSError, ValueError) as error:
                raise _not_saved(folder, error) from error

    def manifest(self, folder: epath.Path) -> dict[str, Any]:
        """The `note`, and under `arrays` the shape, dtype and checksum of each."""
        contents = dict(self._restore(folder, manifest=ocp.args.JsonRestore())["manifest"])
        if contents.pop("digest", None) != _digest(contents):
            raise DamagedCheckpoint(folder, "its manifest does not match its checksum")
        return contents

    def load(self, folder: epath.Path, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        """Any of the saved arrays, given their saved shape and dtype and the sharding to load them into."""
        saved, wanted = self.manifest(folder)["arrays"], dict(shapes)
        restore_args = ocp.checkpoint_utils.construct_restore_args(wanted)
        request = ocp.args.PyTreeRestore(wanted, restore_args=restore_args, partial_restore=True)
        arrays = dict(self._restore(folder, state=request)["state"])
        found = checksums({name: array for name, array in arrays.items() if isinstance(array, jax.Array)})
        if wrong := [name for name in wanted if found.get(name) != saved[name]["checksum"]]:
            raise DamagedCheckpoint(folder, f"{wrong[0]} does not match its checksum")
        return arrays

    def _restore(self, folder: epath.Path, **items: Any) -> Any:
        reader = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
        try:
            return reader.restore(folder, args=ocp.args.Composite(**items))
        except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
            raise  # Not the checkpoint's fault.
        except Exception as error:  # Orbax and tensorstore raise all kinds, plain `Exception` too.
            raise DamagedCheckpoint(folder, _first_line(error)) from error


def steps_in(folder: epath.Path) -> list[int]:
    """The steps that have a checkpoint under `folder`, in order."""
    return sorted(int(child.name) for child in folder.iterdir() if child.name.isdecimal()) if folder.exists() else []


def _digest(contents: Mapping[str, Any]) -> str:
    return files.digest(json.dumps(contents, sort_keys=True))


def _not_saved(folder: epath.Path, error: Exception) -> TrainingError:
    reason = "the disk is full" if "No space left" in str(error) else _first_line(error)
    return TrainingError(f"could not save {folder}: {reason}. The checkpoints before it are intact.")


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:200]
