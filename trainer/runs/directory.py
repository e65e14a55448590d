"""A run's directory: the names in it, its record and its lock."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, Self

import filelock
from etils import epath

from trainer.checkpoints import steps
from trainer.errors import ConfigError
from trainer.export import folders
from trainer.runs import lease
from trainer.runs.log_file import LogFile
from trainer.runs.migrations import FORMAT_VERSION, upgraded, written_in_unlisted_export
from trainer.system import files

_SECONDS_TO_GET_THE_LOCK = 0.5  # `is_locked` holds the lock for a moment, which must not turn a launch away.


class DamagedRecord(ConfigError):
    """A run's `config.json` is no longer JSON."""


class RunDirectory:
    """Knows where a run keeps each thing. Making one reads and writes nothing."""

    def __init__(self, path: epath.PathLike) -> None:
        self.path = files.absolute(path)
        self.record_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.texts_file = self.path / "texts.jsonl"
        self.rollouts_file = self.path / "rollouts.jsonl"
        self.checkpoints = steps.folder_in(self.path)
        self.model_columns = self.path / "reference"
        self.assets = self.path / "assets"
        self.base_model = self.assets / "base_model"
        self.export = self.path / "export"
        self.exported_step_file = self.path / "export.step"
        self.tensorboard = self.path / "tensorboard"
        self.profile = self.tensorboard / "profile"
        self.wandb_id_file = self.path / "wandb.id"
        self._evaluations = self.path / "evaluations"
        self._lock_file = self.path / ".lock"

    def __str__(self) -> str:
        return str(self.path)

    def follower(self, name: str) -> Self:
        """Where one `eval --follow` keeps its results. It has a record, logs and a lock, as a run does."""
        return type(self)(self._evaluations / name)

    def followers(self) -> list[Self]:
        return [self.follower(name) for name in files.names_in(self._evaluations)]

    def has_record(self) -> bool:
        return self.record_file.name in files.names_in(self.path)

    def read_record(self) -> dict[str, Any]:
        """Returns `config.json` in today's format, or raises a `ConfigError` that says why this is not a usable run."""
        file = self.record_file
        try:
            record = json.loads(files.read(file)) if files.exists(file) else None
        except ValueError as error:
            record = None
            if self._present(self.checkpoints, self.metrics_file, self.assets) and _starts_like_a_record(file):
                raise DamagedRecord(
                    f"{file} is damaged: {error}. Launch the run's training command with --allow_changes to write it "
                    "again and go on from the checkpoints, or with --fresh to move the run aside."
                ) from None
        if not isinstance(record, dict) or "format_version" not in record:
            raise ConfigError(f"{self} is not a run's directory: it has no config.json that a run wrote.")
        if (version := record["format_version"]) > FORMAT_VERSION:
            raise ConfigError(f"{self} was written by a newer release (format {version}). Upgrade trainer to open it.")
        return upgraded(record)

    def write_record(self, record: Mapping[str, Any]) -> None:
        contents = {"format_version": FORMAT_VERSION, **record}
        files.write_atomically(self.record_file, json.dumps(contents, indent=2).encode())

    def is_finished(self) -> bool:
        return bool(self.read_record().get("finished"))

    def mark_finished(self, best_step: int | None = None) -> None:
        """`best_step` is the run's result, if `checkpointer.best_metric` has chosen one."""
        self.write_record(self.read_record() | {"finished": True, "best_step": best_step})

    def check_unused(self) -> None:
        """Raises if the folder has something under a name that a new run would write to."""
        taken = self._present(*self._results, self.export)
        if taken and not (taken == [self.export] and folders.is_vacated(self.export)):
            raise ConfigError(f"workdir: {self} has {taken[0].name} but no config.json, so it is no run of ours.")

    def move_aside(self) -> epath.Path:
        """Moves what a run writes to a new folder beside this one, and leaves the user's own files in place."""
        target = files.free_name(self.path, "old")
        files.retry(target.mkdir, f"create {target}")
        if self._present(self.export):
            unlisted = written_in_unlisted_export(folders.files_in(self.export), folders.files_in(self.assets))
            folders.move_aside(self.export, target / self.export.name, unlisted=unlisted)
        # The record goes last, so that what is left after a kill is still recognized as a run.
        for path in self._present(*self._results, self.record_file):
            files.move(path, target / path.name)
        return target

    @contextlib.contextmanager
    def locked(self, refusal: str) -> Iterator[None]:
        """Creates and locks the directory. If another process has the lock, raises a `ConfigError` with `refusal`.

        The system releases a lock when its process ends, so a killed run leaves none. In a bucket it is a lease.
        """
        files.retry(self._create, f"create {self}")
        if files.is_remote(self.path):
            with lease.holding(self._lock_file, refusal):
                yield
            return
        lock = filelock.FileLock(self._lock_file)

        def acquire() -> None:
            try:
                lock.acquire(timeout=_SECONDS_TO_GET_THE_LOCK)
            except filelock.Timeout:
                raise ConfigError(refusal) from None

        files.retry(acquire, f"lock {self}")
        try:
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
        """Whether a launch is training here right now."""
        if files.is_remote(self.path):
            return lease.is_held(self._lock_file)

        def probe() -> bool:
            try:
                with filelock.FileLock(self._lock_file, timeout=0):
                    return False
            except filelock.Timeout:
                return True

        return files.exists(self._lock_file) and files.retry(probe, f"read {self._lock_file}")

    @property
    def _results(self) -> tuple[epath.Path, ...]:
        """All that a run writes besides its record and its export."""
        logs = (self.rollouts_file, self.texts_file, self.metrics_file)
        parts = [part for log in logs for part in LogFile(log).parts()]
        others = (self.assets, self.exported_step_file, self.model_columns, self._evaluations, self.tensorboard)
        return (*others, self.wandb_id_file, *parts, self.checkpoints)

    def _present(self, *paths: epath.Path) -> list[epath.Path]:
        names = files.names_in(self.path)
        return [path for path in paths if path.name in names]

    def _create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            # When the storage fails to say what is at the path, `mkdir` reports that a file is in the way.
            if error.errno in files.STORAGE_ERRORS or files.names_in(self.path):
                raise
            raise ConfigError(f"workdir: can't create {self}: {error.strerror or error}.") from None


def _starts_like_a_record(file: epath.Path) -> bool:
    """A crash can cut the file short, or leave zeros in its place."""
    start = b'{\n  "format_version"'
    return start.startswith(files.read(file)[: len(start)].rstrip(b"\0"))
