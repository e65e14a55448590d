"""Keeps examples on disk, so that runs share them: their bytes, the store of one source, and the folder's size."""

import array
import contextlib
import dataclasses
import hashlib
import json
import math
import mmap
import os
import pathlib
import re
import shutil
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import filelock
import numpy as np
from etils import epath
from flax import serialization

from trainer.data.example import Example, Tally, group_number
from trainer.errors import ConfigError, DataError
from trainer.system import console, files, runtime

T = TypeVar("T")
Produce = Callable[[Tally], Iterable["Entry"]]

_LEAST_SPARSE_LENGTH = 256
_FILES = ("examples.msgpack", "index.npy", "report.json")
_BYTES_WRITTEN_AT_ONCE = 1 << 22
_DEFAULT_GIGABYTES = 20
_ENTRY = re.compile(r"(?P<key>[0-9a-f]{24})(\.partial-\w+|\.damaged-\d+)?")
_CLAIM = re.compile(r"[0-9a-f]{24}-[0-9a-f]{32}\.lock")
_LOCK_FAILURES = OSError, NotImplementedError


class Entry(NamedTuple):
    """What the cache needs of one example. Making it is much of the work, so it is done where the example is made."""

    plain: bytes
    """Runs know their data by the hash of these bytes, so they must never change."""
    stored: bytes
    columns: list[str]
    size: int
    group: str
    row: int
    origin: str


def entry_of(example: Example, tally: Tally) -> Entry:
    """Serializes an example of the row that `tally` is at."""
    whole, columns = _serialize(example, example.values), sorted([*example.tokens, *example.values])
    stored, plain = _serialize_sparsely(example) or whole, whole
    if "continues" in example.info:  # That follows from the rows, so it makes no difference to a run's data.
        info = {name: value for name, value in example.info.items() if name != "continues"}
        plain = _serialize(dataclasses.replace(example, info=info), example.values)
    return Entry(plain, stored, columns, example.size, example.group, tally.rows - 1, tally.origin)


def example_in(stored: bytes) -> Example:
    fields = serialization.msgpack_restore(stored)
    for name, sparse in fields.pop("sparse", {}).items():
        fields["values"][name] = np.zeros(sparse["length"], sparse["entries"].dtype)
        fields["values"][name][sparse["places"]] = sparse["entries"]
    return Example(**fields)


def _serialize(example: Example, values: Mapping[str, Any], **more: Any) -> bytes:
    # `asdict` is for any dataclasses in `info`. It would copy the arrays too, which takes longer than writing them.
    info = dataclasses.asdict(Example(tokens={}, info=example.info))["info"] if example.info else {}
    fields = {"tokens": dict(example.tokens), "values": dict(values), "info": info, "group": ""}
    return serialization.msgpack_serialize(fields | more)


def _serialize_sparsely(example: Example) -> bytes | None:
    """With only the nonzero entries of long values that have few, such as 3 labels of 10,000. None if there is none."""
    sparse = {}
    for name, value in example.values.items():
        is_long = isinstance(value, np.ndarray) and value.ndim == 1 and len(value) >= _LEAST_SPARSE_LENGTH
        if is_long and len(places := np.flatnonzero(value != 0)) < len(value) / 16:
            sparse[name] = {"length": len(value), "places": places, "entries": value[places]}
    if not sparse:
        return None
    dense = {name: value for name, value in example.values.items() if name not in sparse}
    return _serialize(example, dense, sparse=sparse)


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
    folder, limit, claim = _cache_folder() / key, _size_limit(), _Claim(key)
    try:
        store = _open_if_whole(folder)
        if store is None:
            _fill(folder, produce)
            store = _open(folder)
            _prune(("checksums", *_FILES), limit)
    except BaseException:
        claim.release()
        raise
    weakref.finalize(store, claim.release)
    return store


def temporary_store(produce: Produce) -> ExampleStore:
    """A store for examples that no key can stand for. It is deleted once it is no longer used."""
    key = files.digest(uuid.uuid4())
    store = open_store(key, produce)
    weakref.finalize(store, shutil.rmtree, _cache_folder() / key, ignore_errors=True)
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


def _cache_folder() -> pathlib.Path:
    return runtime.cache_folder() / "examples"


def _size_limit() -> float:
    """In bytes."""
    setting = os.environ.get("TRAINER_CACHE_GB") or str(_DEFAULT_GIGABYTES)
    with contextlib.suppress(ValueError):
        if not (math.isnan(gigabytes := float(setting)) or gigabytes < 0):
            return gigabytes * 1e9
    raise ConfigError(f"TRAINER_CACHE_GB must be a number of gigabytes such as 50, or inf, not {setting!r}.")


class _Claim:
    """Keeps the entries of one key from being pruned, until it is released or its process ends in any way."""

    def __init__(self, key: str) -> None:
        self._path = _cache_folder() / ".claims" / f"{key}-{uuid.uuid4().hex}.lock"
        self._lock = filelock.FileLock(self._path, thread_local=False)
        # Where nothing can be locked, as in a read-only cache, nothing is pruned either.
        with contextlib.suppress(*_LOCK_FAILURES), _pruning_lock():
            self._lock.acquire()
            os.utime(_cache_folder() / key)  # The time of its last use.

    def release(self) -> None:
        with contextlib.suppress(*_LOCK_FAILURES):
            self._lock.release()
            self._path.unlink(missing_ok=True)


def _prune(file_names: Collection[str], limit: float) -> None:
    """Deletes the entries used longest ago until the rest fit. One is ours if it holds nothing but `file_names`."""
    deleted = 0
    with contextlib.suppress(*_LOCK_FAILURES), _pruning_lock():
        entries = []
        for entry in _cache_folder().iterdir():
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
        console.say(f"Deleted {deleted / 1e6:,.1f} MB of unused tokens from {_cache_folder()}; see TRAINER_CACHE_GB.")


def _claimed_keys() -> set[str]:
    """Also clears away the claims of processes that were killed."""
    keys = set()
    for path in (_cache_folder() / ".claims").iterdir():
        if _CLAIM.fullmatch(path.name):
            try:
                with filelock.FileLock(path, timeout=0):
                    pass
                path.unlink(missing_ok=True)
            except filelock.Timeout:
                keys.add(path.name.partition("-")[0])
    return keys


def _pruning_lock() -> filelock.BaseFileLock:
    (_cache_folder() / ".claims").mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(_cache_folder() / ".claims" / "pruning.lock")
