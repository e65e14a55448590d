"""Decides whether a launch may use a directory: it must be empty, or hold the same experiment."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainer import config
from trainer.checkpoints.steps import steps_in
from trainer.errors import ConfigError
from trainer.runs.directory import DamagedRecord, RunDirectory
from trainer.runs.history import set_split_aside
from trainer.runs.migrations import with_kept_defaults
from trainer.runs.record import changed, differences
from trainer.system import console, files

_MOST_DIFFERENCES_SHOWN = 8
_IDENTITY = (
    *("config", "settings", "total_steps", "data", "hub_data"),
    *("model", "modules", "module_files", "versions", "mended"),
)


@contextlib.contextmanager
def claim(
    directory: RunDirectory,
    record: Mapping[str, Any],
    *,
    fresh: bool,
    allow_changes: bool,
    with_todays_hashes: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> Iterator[None]:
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
                stored = directory.read_record()
                old = with_todays_hashes(stored)
                _compare(directory, old, record, allow_changes)
                if old != stored:
                    directory.write_record(old)
        yield


def as_begun(cfg: config.Node, directory: RunDirectory) -> config.Node:
    """Returns `cfg` with the defaults that the run in the directory began with, or `cfg` itself if they are today's."""
    try:
        kept = directory.read_record().get("kept_defaults", []) if steps_in(directory.checkpoints) else []
    except ConfigError:  # There is no run yet, or claiming the directory will say what is wrong with it.
        return cfg
    begun = with_kept_defaults(cfg, [each for each in kept if "is_pin" not in each])
    if begun is not cfg:
        before, after = (config.flatten(config.to_json(each)) for each in (cfg, begun))
        changed = [path for path in {**before, **after} if before.get(path) != after.get(path)]
        fields = ", ".join(path for path in changed if path.rpartition(".")[0] not in changed)
        console.say(f"This run keeps the defaults that it began with, for {fields}.")
    pinned = with_kept_defaults(begun, [each for each in kept if "is_pin" in each])
    if pinned is not begun:
        console.say("This run keeps the revision of the hub's data that it began with. --fresh starts on the newest.")
    return pinned


def take_over(directory: RunDirectory, record: Mapping[str, Any], *, step: int, finished: bool) -> None:
    """Writes the record of a launch that goes on from `step`. Results on other evaluation data are renamed."""
    file = directory.record_file
    try:
        old = directory.read_record() if files.exists(file) else {}
    except DamagedRecord:
        old, copy = {}, files.free_name(file, "damaged")
        files.write_atomically(copy, files.read(file))
        console.say(f"The damaged {file.name} is now {copy.name}. This launch could not be compared with it.")
    if old and step:
        record = _continuing(old, record, step, finished)
    before = old.get("evaluation_data", {})
    for name in changed(before, record["evaluation_data"]):
        if new_name := set_split_aside(directory, name):
            console.say(f"The data of {name} has changed, so its earlier results are now called {new_name}.")
    directory.write_record({**record, "evaluation_data": before | record["evaluation_data"]})


def _continuing(old: Mapping[str, Any], new: Mapping[str, Any], step: int, finished: bool) -> dict[str, Any]:
    """The record of a launch that resumes. Under `earlier`, it says which other settings made which steps."""
    changes = differences(old, new)
    if finished and changes:
        raise ConfigError(
            f"this run has finished, so these changes would train nothing:{_listing(changes)}\n"
            "Raise num_epochs or num_train_steps to train on with them, or pass --fresh to start again."
        )
    kept = {each["path"]: each for record in (old, new) for each in record.get("kept_defaults", [])}
    record = {**new, "kept_defaults": list(kept.values())}
    if finished:
        record["mended"] = old.get("mended", [])
    elif changes := changes + old.get("mended", []):
        console.say(f"Going on with these changes:{_listing(changes)}")
    if old["config"] and not new["config"] and not changes:  # The commands that open the run still need the config.
        record |= {name: old[name] for name in ("config", "modules", "module_files")}
    if "settings" not in old and not (old["config"] and new["config"]):
        console.say("The release that began this run recorded too little to compare its optimizer and losses.")

    # A launch may have changed the settings and then saved no step, or its steps may have been lost.
    stretches = old.get("earlier", [])
    record["earlier"] = [stretch for stretch in stretches if stretch["until_step"] < step]
    maker = next((stretch for stretch in stretches if stretch["until_step"] >= step), old)
    if differences(maker, new) or maker["total_steps"] != new["total_steps"] or (maker.get("mended") and not finished):
        record["earlier"].append({"until_step": step, **{name: maker[name] for name in _IDENTITY if name in maker}})
    return record


def _compare(directory: RunDirectory, old: Mapping[str, Any], new: Mapping[str, Any], allow_changes: bool) -> None:
    steps = steps_in(directory.checkpoints)
    if not steps:
        if old.get("finished"):
            raise ConfigError(f"{directory} holds a finished run without its checkpoints. --fresh moves it aside.")
        return
    changes = differences(old, new)
    if steps[-1] < new["total_steps"]:
        changes += old.get("mended", [])
    if changes and not allow_changes:
        raise ConfigError(
            f"{directory} holds a different experiment:{_listing(changes)}\n"
            "Choose another workdir, pass --fresh to move it aside, or --allow_changes to go on from it anyway."
        )


def _listing(changes: list[str]) -> str:
    shown = changes[:_MOST_DIFFERENCES_SHOWN]
    if len(changes) > len(shown):
        shown.append("...")
    return "".join(f"\n  {line}" for line in shown)
