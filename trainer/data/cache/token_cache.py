"""The folder in which runs share their tokens, and what keeps it within a size."""

import contextlib
import math
import os
import pathlib
import re
import uuid
from collections.abc import Collection

import filelock

from trainer.errors import ConfigError
from trainer.system import console, runtime

_DEFAULT_GIGABYTES = 20
_ENTRY = re.compile(r"(?P<key>[0-9a-f]{24})(\.partial-\w+|\.damaged-\d+)?")
_CLAIM = re.compile(r"[0-9a-f]{24}-[0-9a-f]{32}\.lock")
_LOCK_FAILURES = OSError, NotImplementedError


def folder() -> pathlib.Path:
    return runtime.cache_folder() / "examples"


def size_limit() -> float:
    """In bytes."""
    setting = os.environ.get("TRAINER_CACHE_GB") or str(_DEFAULT_GIGABYTES)
    with contextlib.suppress(ValueError):
        if not (math.isnan(gigabytes := float(setting)) or gigabytes < 0):
            return gigabytes * 1e9
    raise ConfigError(f"TRAINER_CACHE_GB must be a number of gigabytes such as 50, or inf, not {setting!r}.")


class Claim:
    """Keeps the entries of one key from being pruned, until it is released or its process ends in any way."""

    def __init__(self, key: str) -> None:
        self._path = folder() / ".claims" / f"{key}-{uuid.uuid4().hex}.lock"
        self._lock = filelock.FileLock(self._path, thread_local=False)
        # Where nothing can be locked, as in a read-only cache, nothing is pruned either.
        with contextlib.suppress(*_LOCK_FAILURES), _pruning_lock():
            self._lock.acquire()
            os.utime(folder() / key)  # The time of its last use.

    def release(self) -> None:
        with contextlib.suppress(*_LOCK_FAILURES):
            self._lock.release()
            self._path.unlink(missing_ok=True)


def prune(file_names: Collection[str], limit: float) -> None:
    """Deletes the entries used longest ago until the rest fit. One is ours if it holds nothing but `file_names`."""
    deleted = 0
    with contextlib.suppress(*_LOCK_FAILURES), _pruning_lock():
        entries = []
        for entry in folder().iterdir():
            with contextlib.suppress(FileNotFoundError):  # A draft may be renamed meanwhile.
                if (name := _ENTRY.fullmatch(entry.name)) and entry.is_dir() and not entry.is_symlink():
                    sizes = {file.name: file.lstat().st_size for file in entry.iterdir()}
                    if all(file in file_names for file in sizes):
                        entries.append((entry.stat().st_mtime, sum(sizes.values()), name["key"], entry))
        excess, claimed = sum(size for _, size, _, _ in entries) - limit, _claimed_keys()
        for _, size, key, entry in sorted(entries):
            if deleted < excess and key not in claimed:
                for file in file_names:
                    (entry / file).unlink(missing_ok=True)
                entry.rmdir()
                deleted += size
    if deleted:
        console.say(f"Deleted {deleted / 1e6:,.1f} MB of unused tokens from {folder()}; see TRAINER_CACHE_GB.")


def _claimed_keys() -> set[str]:
    """Also clears away the claims of processes that were killed."""
    keys = set()
    for path in (folder() / ".claims").iterdir():
        if _CLAIM.fullmatch(path.name):
            try:
                with filelock.FileLock(path, timeout=0):
                    pass
                path.unlink(missing_ok=True)
            except filelock.Timeout:
                keys.add(path.name.partition("-")[0])
    return keys


def _pruning_lock() -> filelock.BaseFileLock:
    (folder() / ".claims").mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(folder() / ".claims" / "pruning.lock")
