"""Tokenized examples on disk, memory-mapped, so that they are made once and take no memory."""

import array
import hashlib
import json
import mmap
import pathlib
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from etils import epath

from trainer.data.cache import token_cache
from trainer.data.cache.entries import Entry, example_in
from trainer.data.example import Example, Tally, group_number
from trainer.errors import DataError
from trainer.system import console, files

T = TypeVar("T")
Produce = Callable[[Tally], Iterable[Entry]]

_FILES = ("examples.msgpack", "index.npy", "report.json")
_BYTES_WRITTEN_AT_ONCE = 1 << 22


class ExampleStore(Sequence[Example]):
    """A folder with the examples end to end, an index of (end offset, size, group, row), a report and checksums."""

    def __init__(self, folder: pathlib.Path) -> None:
        if (folder / "checksums").read_text(encoding="utf-8") != _checksums(folder):
            raise ValueError("the checksums differ")
        self._map(folder)

    def __getstate__(self) -> pathlib.Path:
        """A worker process maps the files again."""
        return self._folder

    def __setstate__(self, folder: pathlib.Path) -> None:
        self._map(folder)

    def _map(self, folder: pathlib.Path) -> None:
        self._folder = folder
        with (folder / "examples.msgpack").open("rb") as file:
            self._blob = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._ends, self.sizes, self.groups, self.row_numbers = np.load(folder / "index.npy", mmap_mode="r").T
        report = json.loads((folder / "report.json").read_text(encoding="utf-8"))
        self.rows: int = report["rows"]
        self.notes: list[str] = report["notes"]
        self.column_names: list[str] = report["columns"]
        self.fingerprint: str = report["fingerprint"]

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, number: Any) -> Any:
        start = self._ends[number - 1] if number else 0
        return example_in(self._blob[start : self._ends[number]])


def open_store(key: str, produce: Produce) -> ExampleStore:
    """The store named `key`, filled from `produce` if it isn't in the cache whole."""
    folder, limit, claim = token_cache.folder() / key, token_cache.size_limit(), token_cache.Claim(key)
    try:
        store = _open_if_whole(folder)
        if store is None:
            _fill(folder, produce)
            store = _open(folder)
            token_cache.prune(("checksums", *_FILES), limit)
    except BaseException:
        claim.release()
        raise
    weakref.finalize(store, claim.release)
    return store


def temporary_store(produce: Produce) -> ExampleStore:
    """A store for examples that no key can stand for. It is deleted once it is no longer used."""
    key = files.digest(uuid.uuid4())
    store = open_store(key, produce)
    weakref.finalize(store, shutil.rmtree, token_cache.folder() / key, ignore_errors=True)
    return store


def _open(folder: pathlib.Path) -> ExampleStore:
    return files.retry(lambda: ExampleStore(folder), f"read the token cache {folder}")


def _open_if_whole(folder: pathlib.Path) -> ExampleStore | None:
    if not files.retry(folder.exists, f"read the token cache {folder}"):
        return None
    try:
        return _open(folder)
    except (FileNotFoundError, ValueError) as error:
        moved = _writing(folder, lambda: files.set_aside(epath.Path(folder), "damaged"))
        console.say(f"The token cache is damaged ({error}). It is now {moved} and will be rebuilt.")
        return None


def _fill(folder: pathlib.Path, produce: Produce) -> None:
    draft = folder.with_name(f"{folder.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        _writing(folder, lambda: draft.mkdir(0o700, parents=True, exist_ok=True))
        _write(draft, produce)
        _writing(folder, lambda: folder.exists() or draft.rename(folder))  # Another process may have written the same.
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _writing(folder: pathlib.Path, action: Callable[[], T]) -> T:
    return files.retry(action, f"write to the token cache {folder.parent}, which TRAINER_CACHE can move")


def _write(folder: pathlib.Path, produce: Produce) -> None:
    tally, index, columns = Tally(), array.array("q"), None
    pending, end, digest = bytearray(), 0, hashlib.sha256()

    def flush() -> None:
        (folder / "examples.msgpack").touch()
        with (folder / "examples.msgpack").open("r+b") as file:
            file.seek(end - len(pending))  # A retry writes over what the failed attempt left.
            file.write(pending)
        pending.clear()

    for entry in produce(tally):
        if entry.columns != (columns := columns or entry.columns):
            odd = ", ".join(sorted(set(entry.columns) ^ set(columns)))
            raise DataError(f"{entry.origin}: {odd} must be given for every row or for none.")
        digest.update(entry.plain)
        pending += entry.stored
        end += len(entry.stored)
        group = entry.group or str(len(index) // 4 * 3)  # The held-out draw depends on this name, so it must stay.
        index.extend([end, entry.size, group_number(group), entry.row])
        if len(pending) > _BYTES_WRITTEN_AT_ONCE:
            _writing(folder, flush)
    if not index:
        raise DataError("\n  ".join(["no example is left to use.", *tally.lines()]))
    report = {"rows": tally.rows, "notes": tally.lines(), "columns": columns, "fingerprint": digest.hexdigest()}

    def finish() -> None:
        flush()
        np.save(folder / "index.npy", np.asarray(index).reshape(-1, 4))
        (folder / "report.json").write_text(json.dumps(report), encoding="utf-8")
        (folder / "checksums").write_text(_checksums(folder), encoding="utf-8")

    _writing(folder, finish)


def _checksums(folder: pathlib.Path) -> str:
    return "".join(f"{files.file_digest(epath.Path(folder / name))}  {name}\n" for name in _FILES)
