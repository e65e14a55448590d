"""Decides whether a launch may use a directory: it must be empty, or hold the same experiment."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from trainer.checkpoints.steps import steps_in
from trainer.errors import ConfigError
from trainer.runs.directory import DamagedRecord, RunDirectory
from trainer.runs.history import set_split_aside
from trainer.runs.record import changed, differences, warning_without_config, with_todays_hashes
from trainer.system import console, files

_MOST_DIFFERENCES_SHOWN = 8


@contextlib.contextmanager
def claim(directory: RunDirectory, record: Mapping[str, Any], *, fresh: bool, allow_changes: bool) -> Iterator[None]:
    """Locks the directory, and makes sure that it holds the experiment in `record` or none."""
    with directory.locked(f"workdir: another launch is training in {directory} right now."):
        if not directory.has_record():
            directory.check_unused()
        elif fresh:
            with contextlib.suppress(DamagedRecord):
                directory.read_record()  # This raises if the folder is not a run, and such a folder is never moved.
            console.say(f"The old run is now {directory.move_aside()}.")
        else:
            with contextlib.suppress(DamagedRecord) if allow_changes else contextlib.nullcontext():
                _compare(directory, record, allow_changes)
        yield


def take_over(directory: RunDirectory, record: Mapping[str, Any], *, resuming: bool) -> None:
    """Writes the launch's record, once nothing can refuse the launch. Results on other evaluation data are renamed."""
    file = directory.record_file
    try:
        old = _earlier_record(directory, record) if files.exists(file) else {}
    except DamagedRecord:
        old, copy = {}, files.free_name(file, "damaged")
        files.write_atomically(copy, files.read(file))
        console.say(f"The damaged {file.name} is now {copy.name}. This launch could not be compared with it.")
    if old and resuming and (warning := warning_without_config(old, record)):
        console.say(warning)
    before = old.get("evaluation_data", {})
    for name in changed(before, record["evaluation_data"]):
        if new_name := set_split_aside(directory, name):
            console.say(f"The data of {name} has changed, so its earlier results are now called {new_name}.")
    directory.write_record({**record, "evaluation_data": before | record["evaluation_data"]})


def _earlier_record(directory: RunDirectory, record: Mapping[str, Any]) -> dict[str, Any]:
    return with_todays_hashes(directory.read_record(), record["former_hashes"])


def _compare(directory: RunDirectory, record: Mapping[str, Any], allow_changes: bool) -> None:
    old = _earlier_record(directory, record)
    if not steps_in(directory.checkpoints):
        if old.get("finished"):
            raise ConfigError(f"{directory} holds a finished run without its checkpoints. --fresh moves it aside.")
    elif changes := differences(old, record):
        shown = changes[:_MOST_DIFFERENCES_SHOWN] + ["..."] * (len(changes) > _MOST_DIFFERENCES_SHOWN)
        listing = "".join(f"\n  {line}" for line in shown)
        if not allow_changes:
            raise ConfigError(
                f"{directory} holds a different experiment:{listing}\n"
                "Choose another workdir, pass --fresh to move it aside, or --allow_changes to go on from it anyway."
            )
        console.say(f"Going on with these changes:{listing}")
