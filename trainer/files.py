"""Writing so that a kill at any moment leaves the old contents or the new, and setting damaged files aside."""

import contextlib
import errno
import hashlib
import itertools
import os
import time
import uuid
from collections.abc import Callable, Iterator
from typing import TypeVar

from etils import epath

from trainer.errors import StorageError

T = TypeVar("T")

SECONDS_BEFORE_RETRIES = (0.2, 1.0, 3.0)

_READ_SIZE = 1 << 22


def retry(action: Callable[[], T], purpose: str) -> T:
    """Calls `action` until it meets no I/O error, and in the end raises a `StorageError`: "could not PURPOSE: ...".

    A `FileNotFoundError` is an answer and not a failure, so it is passed on at once.
    """
    pauses = iter(SECONDS_BEFORE_RETRIES)
    while True:
        try:
            return action()
        except FileNotFoundError:
            raise
        except OSError as error:
            if (pause := next(pauses, None)) is None:
                raise StorageError(f"could not {purpose}: {reason_of(error)}. Launch again to retry.") from error
            time.sleep(pause)


def reason_of(error: OSError) -> str:
    return "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror or str(error)


def absolute(path: epath.PathLike) -> epath.Path:
    return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))


def shown(path: epath.PathLike) -> str:
    """The path as a user would type it here."""
    return str(path).removeprefix(os.getcwd() + os.sep)


def is_remote(path: epath.PathLike) -> bool:
    return "://" in str(path)


def write_atomically(path: epath.Path, contents: bytes) -> None:
    if is_remote(path):  # An object in a bucket appears whole.
        path.write_bytes(contents)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.partial-{uuid.uuid4().hex[:8]}")  # The points of a sweep share a folder.
    draft.write_bytes(contents)
    draft.replace(path)


def append(path: epath.Path, text: str) -> None:
    if is_remote(path):  # An object in a bucket can only be written whole.
        path.write_text((path.read_text() if path.exists() else "") + text)
    else:
        with open(path, "a") as file:
            file.write(text)


@contextlib.contextmanager
def replacing_folder(folder: epath.Path) -> Iterator[epath.Path]:
    """Gives an empty folder that takes the place of `folder` if the block succeeds."""
    if is_remote(folder):  # A bucket can't rename a folder at once, so there it is written in place.
        folder.rmtree(missing_ok=True)
        yield folder
        return
    draft, old = (folder.with_name(f".{folder.name}.trainer-{role}") for role in ("draft", "replaced"))
    draft.rmtree(missing_ok=True)
    draft.mkdir(parents=True)
    yield draft
    if folder.exists():
        old.rmtree(missing_ok=True)
        folder.rename(old)
    draft.rename(folder)
    old.rmtree(missing_ok=True)


def copy_folder(source: epath.Path, target: epath.Path) -> None:
    for child in source.iterdir() if source.exists() else ():
        if child.is_dir():
            copy_folder(child, target / child.name)
        else:
            write_atomically(target / child.name, child.read_bytes())


def delete_folder(folder: epath.Path) -> None:
    """A kill leaves it whole, or under a name that ends in `.deleted-N`. In a bucket it may leave a part."""
    (folder if is_remote(folder) else set_aside(folder, "deleted")).rmtree()


def set_aside(path: epath.Path, label: str) -> epath.Path:
    """Renames `path` to `NAME.LABEL-N`, with the first N that is free."""
    names = (path.with_name(f"{path.name}.{label}-{n}") for n in itertools.count(1))
    target = next(name for name in names if not name.exists())
    path.rename(target)
    return target


def file_digest(path: epath.Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_READ_SIZE):
            digest.update(block)
    return digest.hexdigest()


def sampled_digest(path: epath.Path, blocks: int = 256) -> str:
    """A hash of evenly spaced blocks, which tells two files of trained weights apart without reading them whole."""
    size, digest = path.stat().length, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(4096, size // blocks)):
            file.seek(start)
            digest.update(file.read(4096))
    return digest.hexdigest()


def stamp(path: epath.PathLike) -> tuple[int, int] | None:
    """Size and time of last change, which notice an edit without reading the file. None if there is no such file."""
    try:
        if is_remote(path):
            remote = epath.Path(path).stat()
            return remote.length, remote.mtime
        local = os.stat(path)
    except (OSError, ValueError):
        return None
    return local.st_size, local.st_ctime_ns  # Copying can keep a file's mtime, but not its ctime.


def digest(*parts: object) -> str:
    """A short hash of values whose `repr` is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
