"""The steps in a run's `checkpoints/`: which there are, which are being read, and deleting the others."""

import contextlib
import re
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from trainer.errors import ConfigError
from trainer.system import files

_COMMIT_FILE = "commit_success.txt"
_WRITTEN_BY_ORBAX = {"state", "manifest", "_CHECKPOINT_METADATA", _COMMIT_FILE}
_LEFTOVER = re.compile(r"(\d+|frozen)(\.deleted-\d+|\.partial-[0-9a-f]{8}|\.orbax-checkpoint-tmp[-\d]*)+")
_READERS = ".readers"


def steps_in(folder: epath.Path) -> list[int]:
    """The steps that have a checkpoint under `folder`, in order."""
    return sorted(int(name) for name in files.names_in(folder) if name.isdecimal() and _is_checkpoint(folder / name))


def choose_step(folder: epath.Path, step: int | None) -> int:
    """`step` if it has a checkpoint under `folder`, and for None the newest."""
    steps = steps_in(folder)
    if not steps or step not in (None, *steps):
        lacking = f"no checkpoint of step {step}, only {steps}" if steps else "no checkpoint"
        raise ConfigError(f"{files.shown(folder.parent)} has {lacking}.")
    return steps[-1] if step is None else step


@contextlib.contextmanager
def reading_step(folder: epath.Path, step: int | None) -> Iterator[int]:
    """Like `choose_step`, and a live run does not prune that step until the block ends."""
    step = choose_step(folder, step)
    with contextlib.ExitStack() as stack:
        if not files.is_remote(folder):  # A bucket has no locks, and a read-only folder takes none.
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(folder.parent / _READERS / f"{step}-{uuid.uuid4().hex}"))
        yield step


def foreign_files(checkpoint: epath.Path) -> list[str]:
    """What somebody else has put into a checkpoint's folder."""
    return [name for name in files.names_in(checkpoint) if name not in _WRITTEN_BY_ORBAX]


def delete_step(folder: epath.Path, step: int) -> None:
    """Takes the step out of `steps_in` at one stroke, unless it is being read. `delete_leftovers` does the rest."""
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
    """The system drops a lock with its process, so a reader that was killed holds nothing back."""
    steps, readers = set(), folder.parent / _READERS
    for name in files.names_in(readers):
        try:
            with filelock.FileLock(readers / name, timeout=0):
                pass
            files.delete(readers / name)
        except filelock.Timeout:
            steps.add(int(name.partition("-")[0]))
    return steps
