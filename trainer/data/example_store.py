"""Tokenized examples on disk, memory-mapped, so that they are made once and take no memory."""

import array
import dataclasses
import hashlib
import json
import mmap
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from etils import epath
from flax import serialization

from trainer import console, files, runtime
from trainer.data.example import Example, Tally
from trainer.errors import DataError

_FILES = ("examples.msgpack", "index.npy", "report.json")


class ExampleStore(Sequence[Example]):
    """A folder with the examples end to end, an index of (end offset, size, group), a report and their checksums."""

    def __init__(self, folder: pathlib.Path) -> None:
        checksums = _checksums(folder)
        if (folder / "checksums").read_text() != checksums:
            raise ValueError("the checksums differ")
        with (folder / "examples.msgpack").open("rb") as file:
            self._blob = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._ends, self.sizes, self.groups = np.load(folder / "index.npy", mmap_mode="r").T
        report = json.loads((folder / "report.json").read_text())
        self.rows: int = report["rows"]
        self.notes: list[str] = report["notes"]
        self.column_names: list[str] = report["columns"]
        self.fingerprint = checksums.split()[0]

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, number: Any) -> Any:
        start = self._ends[number - 1] if number else 0
        return Example(**serialization.msgpack_restore(self._blob[start : self._ends[number]]))


def open_store(key: str, produce: Callable[[Tally], Iterable[Example]]) -> ExampleStore:
    """The store named `key`, filled from `produce` if it isn't in the cache whole."""
    folder = runtime.cache_folder() / "examples" / key
    if folder.exists():
        try:
            return ExampleStore(folder)
        except (OSError, ValueError) as error:
            moved = files.set_aside(epath.Path(folder), "damaged")
            console.say(f"The token cache is damaged ({error}). It is now {moved} and will be rebuilt.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = pathlib.Path(tempfile.mkdtemp(prefix=f"{key}.partial-", dir=folder.parent))
    try:
        _write(draft, produce)
        draft.rename(folder)
    except OSError:
        if not folder.exists():  # If it does, another process has just written the same.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return ExampleStore(folder)


def _write(folder: pathlib.Path, produce: Callable[[Tally], Iterable[Example]]) -> None:
    tally, index, columns = Tally(), array.array("q"), None
    with (folder / "examples.msgpack").open("wb") as file:
        for example in produce(tally):
            names = sorted([*example.tokens, *example.values])
            if names != (columns := columns or names):
                odd = ", ".join(sorted(set(names) ^ set(columns)))
                raise DataError(f"{tally.origin}: {odd} must be given for every row or for none.")
            file.write(serialization.msgpack_serialize(dataclasses.asdict(dataclasses.replace(example, group=""))))
            index.extend([file.tell(), example.size, _group_number(example.group or str(len(index)))])
    if not index:
        raise DataError("\n  ".join(["no example is left to use.", *tally.lines()]))
    np.save(folder / "index.npy", np.asarray(index).reshape(-1, 3))
    (folder / "report.json").write_text(json.dumps({"rows": tally.rows, "notes": tally.lines(), "columns": columns}))
    (folder / "checksums").write_text(_checksums(folder))


def _group_number(group: str) -> int:
    return int.from_bytes(hashlib.sha256(group.encode(errors="replace")).digest()[:8], "little", signed=True)


def _checksums(folder: pathlib.Path) -> str:
    return "".join(f"{files.file_digest(epath.Path(folder / name))}  {name}\n" for name in _FILES)
