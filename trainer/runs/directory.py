"""Takes possession of a run's directory for one launch."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import filelock
from etils import epath

from trainer.system import console, files
from trainer.checkpoints.steps import steps_in
from trainer.errors import ConfigError
from trainer.runs import record as experiment, export_folder
from trainer.runs import history

_RECORD = "config.json"
_EXPORT = "export"
_RESULTS = (
    *("assets", "export.step", "reference", "tensorboard", "wandb.id"),
    *(history.TEXTS_FILE_NAME, history.FILE_NAME, "checkpoints"),
)
_MOST_DIFFERENCES_SHOWN = 8


class DamagedRecord(ConfigError):
    """A run's `config.json` is no longer JSON."""


@contextlib.contextmanager
def claim(folder: epath.Path, record: Mapping[str, Any], *, fresh: bool, allow_changes: bool) -> Iterator[None]:
    """Locks the directory, and makes sure that it holds this experiment or none."""
    with _locked(folder):
        names = files.names_in(folder)
        if _RECORD not in names:
            taken = [name for name in (*_RESULTS, _EXPORT) if name in names]
            if taken and not (taken == [_EXPORT] and export_folder.is_vacated(folder / _EXPORT)):
                raise ConfigError(f"workdir: {folder} has {taken[0]} but no config.json, so it is no run of ours.")
        elif fresh:
            with contextlib.suppress(DamagedRecord):
                read_record(folder)  # Only a run is ever moved.
            console.say(f"The old run is now {_move_run_aside(folder)}.")
        else:
            with contextlib.suppress(DamagedRecord) if allow_changes else contextlib.nullcontext():
                _compare(folder, _earlier_record(folder, record), record, allow_changes)
        yield


def take_over(folder: epath.Path, record: Mapping[str, Any], *, resuming: bool) -> None:
    """Writes `config.json`, once nothing can refuse the launch. What was evaluated on other data gets another name."""
    try:
        old = _earlier_record(folder, record) if files.exists(folder / _RECORD) else {}
    except DamagedRecord:
        old, copy = {}, files.free_name(folder / _RECORD, "damaged")
        files.write_atomically(copy, files.read(folder / _RECORD))
        console.say(f"The damaged config.json is now {copy.name}. This launch could not be compared with it.")
    if old and resuming and (warning := experiment.warning_without_config(old, record)):
        console.say(warning)
    before = old.get("evaluation_data", {})
    for name in experiment.changed(before, record["evaluation_data"]):
        if new_name := history.set_split_aside(folder, name):
            console.say(f"The data of {name} has changed, so its earlier results are now called {new_name}.")
    _write_record(folder, {**record, "evaluation_data": before | record["evaluation_data"]})


def _earlier_record(folder: epath.Path, record: Mapping[str, Any]) -> dict[str, Any]:
    return experiment.with_todays_hashes(read_record(folder), record["former_hashes"])


def mark_finished(folder: epath.Path) -> None:
    _write_record(folder, read_record(folder) | {"finished": True})


def _write_record(folder: epath.Path, record: Mapping[str, Any]) -> None:
    files.write_atomically(folder / _RECORD, json.dumps(record, indent=2).encode())


def read_record(folder: epath.Path) -> dict[str, Any]:
    file = folder / _RECORD
    try:
        record = json.loads(files.read(file)) if files.exists(file) else None
    except ValueError as error:
        record = None
        if {"checkpoints", history.FILE_NAME, "assets"} & set(files.names_in(folder)) and _may_be_ours(file):
            raise DamagedRecord(
                f"{file} is damaged: {error}. Launch the run's training command with --allow_changes to write it again "
                "and go on from the checkpoints, or with --fresh to move the run aside."
            ) from None
    if not isinstance(record, dict) or "format_version" not in record:
        raise ConfigError(f"{folder} is not a run's directory: it has no config.json that a run wrote.")
    if (version := record["format_version"]) > experiment.FORMAT_VERSION:
        raise ConfigError(f"{folder} was written by a newer release (format {version}). Upgrade trainer to open it.")
    return record


def _may_be_ours(file: epath.Path) -> bool:
    """Whether what is left of the file starts as every record does. A crash can leave zeros in a file's place."""
    start = b'{\n  "format_version"'
    return start.startswith(files.read(file)[: len(start)].rstrip(b"\0"))


def _compare(folder: epath.Path, old: Mapping[str, Any], new: Mapping[str, Any], allow_changes: bool) -> None:
    if not steps_in(folder / "checkpoints"):
        if old.get("finished"):
            raise ConfigError(f"{folder} holds a finished run without its checkpoints. --fresh moves it aside.")
    elif changes := experiment.differences(old, new):
        shown = changes[:_MOST_DIFFERENCES_SHOWN] + ["..."] * (len(changes) > _MOST_DIFFERENCES_SHOWN)
        listing = "".join(f"\n  {line}" for line in shown)
        if not allow_changes:
            raise ConfigError(
                f"{folder} holds a different experiment:{listing}\n"
                "Choose another workdir, pass --fresh to move it aside, or --allow_changes to go on from it anyway."
            )
        console.say(f"Going on with these changes:{listing}")


def _move_run_aside(folder: epath.Path) -> epath.Path:
    """Moves what a run writes, and nothing else. The record goes last, so that after a kill the rest is still a run."""
    target, names = files.free_name(folder, "old"), files.names_in(folder)
    files.retry(target.mkdir, f"create {target}")
    if _EXPORT in names:
        export_folder.move_aside(folder / _EXPORT, target / _EXPORT, assets=folder / "assets")
    for name in (*_RESULTS, _RECORD):
        if name in names:
            files.move(folder / name, target / name)
    return target


@contextlib.contextmanager
def _locked(folder: epath.Path) -> Iterator[None]:
    """The system drops the lock with its process, so a killed run leaves none. Remote storage has no locks."""

    def create() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            # If the storage fails to say what is there, `mkdir` takes it for a file.
            if error.errno in files.STORAGE_ERRORS or files.names_in(folder):
                raise
            raise ConfigError(f"workdir: can't create {folder}: {error.strerror or error}.") from None

    files.retry(create, f"create {folder}")
    if files.is_remote(folder):
        yield
        return
    lock = filelock.FileLock(folder / ".lock")

    def acquire() -> None:
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ConfigError(f"workdir: another launch is training in {folder} right now.") from None

    files.retry(acquire, f"lock {folder}")
    try:
        yield
    finally:
        lock.release()
