"""Writes and reads one orbax checkpoint: named arrays, a JSON note, and checksums of both."""

import contextlib
import errno
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypedDict

import jax
import orbax.checkpoint as ocp
from etils import epath

from trainer.checkpoints.checksums import checksums
from trainer.errors import ConfigError, StorageError, TrainingError
from trainer.system import files, hosts

# Tensorstore raises a ValueError for everything, and tells the system's or the server's error only in its text.
_SYSTEM_ERROR = re.compile(r"os_error_code='(\d+)'")
_SERVER_ERROR = re.compile(
    r"\b(Connection\w*|Http)Error|\b(UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED)\b"
)
_READ, _DAMAGED, _UNREADABLE = range(3)


class DamagedCheckpoint(TrainingError):
    """What is on disk is not what was saved."""

    def __init__(self, folder: epath.Path, reason: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {reason}")
        self.folder = folder


class MissingCheckpoint(ConfigError):
    """The step that was asked for is not there, or was deleted while it was being read."""


class SavedArray(TypedDict):
    """What a checkpoint's manifest says about one array."""

    shape: list[int]
    dtype: str
    checksum: int


class Saver:
    """Writes one checkpoint at a time."""

    def __init__(self) -> None:
        _silence_orbax()
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        # Compressing weights saves 8% of the bytes, and takes three times as long and a copy of them on the host.
        handlers.add("state", ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(use_compression=False))
        handlers.add("manifest", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(handler_registry=handlers))

    def start_saving(self, folder: epath.Path, arrays: Mapping[str, jax.Array], note: Mapping[str, Any]) -> None:
        """Writes in the background. This and `wait` raise an `OSError` if writing fails."""
        described = {
            name: {"shape": list(arrays[name].shape), "dtype": str(arrays[name].dtype), "checksum": checksum}
            for name, checksum in checksums(arrays).items()
        }
        contents = {"note": note, "arrays": described}
        manifest = ocp.args.JsonSave({**contents, "digest": _digest(contents)})
        with _raising_os_errors():
            self._orbax.save(folder, args=ocp.args.Composite(state=ocp.args.PyTreeSave(arrays), manifest=manifest))

    def wait(self) -> None:
        with _raising_os_errors():
            self._orbax.wait_until_finished()

    def save(self, folder: epath.Path, arrays: Mapping[str, jax.Array], note: Mapping[str, Any]) -> None:
        """Writes and waits. It tries again after an error where that is safe."""

        def attempt() -> None:
            # Parts of a failed attempt may still be at work, so the next one writes somewhere else.
            self.start_saving(draft := files.draft_of(folder), arrays, note)
            self.wait()
            draft.rename(folder)

        if can_retry_saves(folder):
            files.retry(attempt, f"save {folder}")
        else:
            with files.reporting_errors(f"save {folder}"):
                self.start_saving(folder, arrays, note)
                self.wait()


def read_manifest(folder: epath.Path) -> dict[str, Any]:
    """Returns the checkpoint's `note`, and under `arrays` a `SavedArray` for each name."""
    contents = dict(_restore(folder, "manifest", ocp.args.JsonRestore()))
    if contents.pop("digest", None) != _digest(contents):
        raise DamagedCheckpoint(folder, "its manifest does not match its checksum")
    return contents


def read_arrays(
    folder: epath.Path, shapes: dict[str, jax.ShapeDtypeStruct], saved: Mapping[str, SavedArray]
) -> dict[str, jax.Array]:
    """Reads the arrays in `shapes` into their shardings, and compares them with the checksums in `saved`."""
    restore_args = ocp.checkpoint_utils.construct_restore_args(shapes)
    request = ocp.args.PyTreeRestore(shapes, restore_args=restore_args, partial_restore=True)
    arrays = dict(_restore(folder, "state", request))
    if wrong := [name for name, found in checksums(arrays).items() if found != saved[name]["checksum"]]:
        raise DamagedCheckpoint(folder, f"{wrong[0]} does not match its checksum")
    return arrays


def can_retry_saves(folder: epath.Path) -> bool:
    """One of several processes can't restart a save by itself, and a bucket's client has already retried."""
    return jax.process_count() == 1 and not files.is_remote(folder)


def _restore(folder: epath.Path, item: str, args: Any) -> Any:
    """Every process gets the item, or every process raises the same kind of error."""
    _silence_orbax()
    # Each process reads by itself. One that failed would leave the others waiting at orbax's barriers.
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=own, active_processes={own}, barrier_sync_key_prefix=f"read{own}"
    )
    handler = ocp.PyTreeCheckpointHandler if item == "state" else ocp.JsonCheckpointHandler

    def read() -> Any:
        reader = ocp.Checkpointer(handler(multiprocessing_options=alone), multiprocessing_options=alone)
        restored = reader.restore(folder / item, args=args)
        if missing := [name for name, value in restored.items() if isinstance(value, jax.ShapeDtypeStruct)]:
            raise ValueError(f"{missing[0]} is missing")
        return restored

    restored, outcome = None, _READ
    failure: TrainingError = DamagedCheckpoint(folder, "another process found damage in its part")
    try:
        restored = files.retry(lambda: _read_or_find_damage(folder, read), f"read {folder}")
    except (DamagedCheckpoint, StorageError) as error:
        failure, outcome = error, _UNREADABLE if isinstance(error, StorageError) else _DAMAGED
    worst = int(hosts.highest(outcome))
    if worst == _READ:
        return restored
    if worst == _UNREADABLE != outcome:
        raise StorageError(f"another process could not read {folder}. Launch again to retry.")
    if worst == _DAMAGED and folder.name.isdecimal() and not files.exists(folder):
        raise MissingCheckpoint(f"step {folder.name} was pruned while it was being read. Try a newer step.")
    raise failure


def _read_or_find_damage(folder: epath.Path, read: Callable[[], Any]) -> Any:
    """Calls a checkpoint damaged only if reading fails twice with no I/O error, and every file can be listed.

    One failure is not enough, because orbax reports a file as missing whenever it fails to look the file up.
    """
    for _ in range(2):
        try:
            return read()
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and tensorstore raise all kinds, plain `Exception` too.
            if io_error := _io_error_behind(error):
                raise io_error from None
            reason = _reason(error)
        _list_all(folder)
    raise DamagedCheckpoint(folder, reason)


def _list_all(folder: epath.Path) -> None:
    for name in files.names_in(folder):
        if files.exists(folder / name):
            _list_all(folder / name)


@contextlib.contextmanager
def _raising_os_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise _io_error_behind(error) or OSError(_reason(error)) from None


def _io_error_behind(error: BaseException) -> OSError | None:
    for cause in _causes(error):
        if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
            return OSError(cause.errno, cause.strerror or str(cause))
        if (code := _SYSTEM_ERROR.search(str(cause))) and (number := int(code[1])) != errno.ENOENT:
            return OSError(number, os.strerror(number))
        if _SERVER_ERROR.search(repr(cause)):
            return OSError(_reason(cause))
    return None


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *(_causes(error.__cause__) if error.__cause__ else ())]


def _reason(error: BaseException) -> str:
    """The first line of the innermost error, without the settings that tensorstore appends."""
    cause = _causes(error)[-1]
    return re.split(r"\n| \[(?:tensorstore_spec|source)", str(cause))[0][:400] or type(cause).__name__


def _silence_orbax() -> None:
    """Orbax logs every failure at length before raising it, and we report what it raises."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(_is_not_about_orbax)


def _is_not_about_orbax(record: logging.LogRecord) -> bool:
    """When several of orbax's tasks fail, it raises one error and asyncio logs the others."""
    return "orbax" not in logging.Formatter().format(record)  # For a write in a thread, only the traceback names it.


def _digest(contents: Mapping[str, Any]) -> str:
    return files.digest(json.dumps(contents, sort_keys=True))
