"""Lists the steps in a run's `checkpoints/`, protects those that are being read, and deletes others."""

import contextlib
import re
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from trainer.checkpoints.storage import MissingCheckpoint
from trainer.system import files

_COMMIT_FILE = "commit_success.txt"
_WRITTEN_BY_ORBAX = {"state", "manifest", "_CHECKPOINT_METADATA", _COMMIT_FILE}
_LEFTOVER = re.compile(r"(\d+|frozen)(\.deleted-\d+|\.partial-[0-9a-f]{8}|\.orbax-checkpoint-tmp[-\d]*)+")
_READERS = ".readers"


def folder_in(workdir: epath.Path) -> epath.Path:
    """The folder in a run's directory that this package looks after."""
    return workdir / "checkpoints"


def steps_in(folder: epath.Path) -> list[int]:
    """The steps that have a checkpoint under `folder`, in order."""
    return sorted(int(name) for name in files.names_in(folder) if name.isdecimal() and _is_checkpoint(folder / name))


def choose_step(folder: epath.Path, step: int | None) -> int:
    """Returns `step`, or the newest step for `None`. Raises if it has no checkpoint under `folder`."""
    steps = steps_in(folder)
    if not steps or step not in (None, *steps):
        lacking = f"no checkpoint of step {step}, only {steps}" if steps else "no checkpoint"
        raise MissingCheckpoint(f"{files.shown(folder.parent)} has {lacking}.")
    return steps[-1] if step is None else step


@contextlib.contextmanager
def reading_step(folder: epath.Path, step: int | None) -> Iterator[int]:
    """Chooses a step as `choose_step` does, and keeps a live run from pruning it until the block ends."""
    step = choose_step(folder, step)
    with contextlib.ExitStack() as stack:
        if not files.is_remote(folder):  # A bucket has no locks, and a read-only folder takes none.
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(folder.parent / _READERS / f"{step}-{uuid.uuid4().hex}"))
        yield step


def foreign_files(checkpoint: epath.Path) -> list[str]:
    """The names in a checkpoint's folder that orbax did not write."""
    return [name for name in files.names_in(checkpoint) if name not in _WRITTEN_BY_ORBAX]


def delete_step(folder: epath.Path, step: int) -> None:
    """Atomically removes a step from `steps_in`, unless it is being read. `delete_leftovers` deletes its files."""
    checkpoint = folder / str(step)
    if files.is_remote(folder):
        files.delete(checkpoint / _COMMIT_FILE)
    elif step not in _steps_being_read(folder):
        files.set_aside(checkpoint, "deleted")


def delete_leftovers(folder: epath.Path) -> None:
    """Deletes checkpoints that are half written or half deleted."""
    for name in files.names_in(folder):
        uncommitted = name.isdecimal() and files.is_remote(folder) and not _is_checkpoint(folder / name)
        if _LEFTOVER.fullmatch(name) or (uncommitted and not foreign_files(folder / name)):
            files.delete(folder / name)


def _is_checkpoint(folder: epath.Path) -> bool:
    """On a disk, orbax names a folder once it is complete. In a bucket it writes in place, and the commit file last."""
    names = files.names_in(folder)
    if files.is_remote(folder):
        return _COMMIT_FILE in names
    return not names or not _WRITTEN_BY_ORBAX.isdisjoint(names)  # An empty one has lost its files.


def _steps_being_read(folder: epath.Path) -> set[int]:
    """The system releases a lock when its process ends, so a reader that was killed protects no step."""
    steps, readers = set(), folder.parent / _READERS
    for name in files.names_in(readers):
        try:
            with filelock.FileLock(readers / name, timeout=0):
                pass
            files.delete(readers / name)
        except filelock.Timeout:
            steps.add(int(name.partition("-")[0]))
    return steps
