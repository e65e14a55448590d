"""Takes possession of a run's directory for one launch."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import filelock
from etils import epath

from trainer import console, files
from trainer.checkpoints.storage import steps_in
from trainer.errors import ConfigError
from trainer.train import experiment
from trainer.writers import history

_RESULTS = ("assets", "checkpoints", "export", history.FILE_NAME, history.TEXTS_FILE_NAME)
_MOST_DIFFERENCES_SHOWN = 8


@contextlib.contextmanager
def claim(folder: epath.Path, record: Mapping[str, Any], *, fresh: bool, allow_changes: bool) -> Iterator[None]:
    """Locks the directory, and makes sure that it holds this experiment or none."""
    if fresh and (folder / "config.json").exists():
        with _locked(folder):
            read_record(folder)  # Only a run is ever moved.
            console.say(f"The old run is now {files.set_aside(folder, 'old')}.")
    with _locked(folder):
        if (folder / "config.json").exists():
            old, has_checkpoints = read_record(folder), bool(steps_in(folder / "checkpoints"))
            if old.get("finished") and not has_checkpoints:
                raise ConfigError(f"{folder} holds a finished run without its checkpoints. --fresh moves it aside.")
            if has_checkpoints and (changes := experiment.differences(old, record)):
                _report(folder, changes, allow_changes)
        elif taken := [name for name in _RESULTS if (folder / name).exists()]:
            raise ConfigError(f"workdir: {folder} has {taken[0]} but no config.json, so it is no run of ours.")
        yield


def take_over(folder: epath.Path, record: Mapping[str, Any]) -> None:
    """Writes `config.json`, once nothing can refuse the launch. What was evaluated on other data gets another name."""
    before = read_record(folder)["evaluation_data"] if (folder / "config.json").exists() else {}
    for name in experiment.changed(before, record["evaluation_data"]):
        if new_name := history.set_split_aside(folder, name):
            console.say(f"The data of {name} has changed, so its earlier results are now called {new_name}.")
    _write_record(folder, {**record, "evaluation_data": before | record["evaluation_data"]})


def mark_finished(folder: epath.Path) -> None:
    _write_record(folder, read_record(folder) | {"finished": True})


def _write_record(folder: epath.Path, record: Mapping[str, Any]) -> None:
    files.write_atomically(folder / "config.json", json.dumps(record, indent=2).encode())


def read_record(folder: epath.Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / "config.json").read_text())
        version = record["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(f"{folder} is not a run's directory: it has no config.json that a run wrote.") from None
    if version > experiment.FORMAT_VERSION:
        raise ConfigError(f"{folder} was written by a newer release (format {version}). Upgrade trainer to open it.")
    return record


def _report(folder: epath.Path, changes: list[str], allowed: bool) -> None:
    shown = changes[:_MOST_DIFFERENCES_SHOWN] + ["..."] * (len(changes) > _MOST_DIFFERENCES_SHOWN)
    listing = "".join(f"\n  {line}" for line in shown)
    if not allowed:
        raise ConfigError(
            f"{folder} holds a different experiment:{listing}\n"
            "Choose another workdir, pass --fresh to move it aside, or --allow_changes to go on from it anyway."
        )
    console.say(f"Going on with these changes:{listing}")


@contextlib.contextmanager
def _locked(folder: epath.Path) -> Iterator[None]:
    """The system drops the lock with its process, so a killed run leaves none. Remote storage has no locks."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"workdir: can't create {folder}: {error.strerror or error}.") from None
    if files.is_remote(folder):
        yield
        return
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ConfigError(f"workdir: another launch is training in {folder} right now.") from None
    try:
        yield
    finally:
        lock.release()
