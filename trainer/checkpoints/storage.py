"""One orbax checkpoint: named arrays, a JSON note, and checksums of both."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from trainer import files, hosts
from trainer.checkpoints.checksums import checksums
from trainer.errors import ConfigError, TrainingError

_NOT_THE_CHECKPOINTS_FAULT = re.compile(
    r"\b(Permission|Timeout|Connection\w*|Http)Error|Too many open files"
    r"|UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED"
)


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
        contents = dict(self._restore(folder, "manifest", ocp.args.JsonRestore()))
        if contents.pop("digest", None) != _digest(contents):
            raise DamagedCheckpoint(folder, "its manifest does not match its checksum")
        return contents

    def load(self, folder: epath.Path, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        """Any of the saved arrays, given their saved shape and dtype and the sharding to load them into."""
        saved, wanted = self.manifest(folder)["arrays"], dict(shapes)
        restore_args = ocp.checkpoint_utils.construct_restore_args(wanted)
        request = ocp.args.PyTreeRestore(wanted, restore_args=restore_args, partial_restore=True)
        arrays = dict(self._restore(folder, "state", request))
        found = checksums({name: array for name, array in arrays.items() if isinstance(array, jax.Array)})
        if wrong := [name for name in wanted if found.get(name) != saved[name]["checksum"]]:
            raise DamagedCheckpoint(folder, f"{wrong[0]} does not match its checksum")
        return arrays

    def _restore(self, folder: epath.Path, item: str, args: Any) -> Any:
        # Each process reads by itself. One that met damage would leave the others waiting at orbax's barriers.
        own = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(
            primary_host=own, active_processes={own}, barrier_sync_key_prefix=f"read{own}"
        )
        handlers = {
            "state": ocp.PyTreeCheckpointHandler(multiprocessing_options=alone),
            "manifest": ocp.JsonCheckpointHandler(multiprocessing_options=alone),
        }
        restored, damage = None, None
        try:
            restored = ocp.Checkpointer(handlers[item], multiprocessing_options=alone).restore(folder / item, args=args)
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and tensorstore raise all kinds, plain `Exception` too.
            if _NOT_THE_CHECKPOINTS_FAULT.search(f"{error!r} {error.__cause__!r}"):
                raise TrainingError(f"could not read {folder}: {_first_line(error)}. Launch again to retry.") from error
            damage = _first_line(error)
        if int(hosts.highest(damage is not None)):
            raise DamagedCheckpoint(folder, damage or "another process can't read its part")
        return restored


def steps_in(folder: epath.Path) -> list[int]:
    """The steps that have a checkpoint under `folder`, in order."""
    return sorted(int(child.name) for child in folder.iterdir() if child.name.isdecimal()) if folder.exists() else []


def choose_step(folder: epath.Path, step: int | None) -> int:
    """`step` if it has a checkpoint under `folder`, and for None the newest."""
    steps = steps_in(folder)
    if not steps or step not in (None, *steps):
        lacking = f"no checkpoint of step {step}, only {steps}" if steps else "no checkpoint"
        raise ConfigError(f"{files.shown(folder.parent)} has {lacking}.")
    return steps[-1] if step is None else step


def _digest(contents: Mapping[str, Any]) -> str:
    return files.digest(json.dumps(contents, sort_keys=True))


def _not_saved(folder: epath.Path, error: Exception) -> TrainingError:
    reason = "the disk is full" if "No space left" in str(error) else _first_line(error)
    return TrainingError(f"could not save {folder}: {reason}. The checkpoints before it are intact.")


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:200]
