"""File operations that retry I/O errors. If the process is killed, a file has either its old or its new contents."""

import contextlib
import errno
import hashlib
import itertools
import os
import time
import uuid
from collections.abc import Callable, Iterator
from typing import TypeVar

import fsspec.config
from etils import epath

from trainer.errors import StorageError

T = TypeVar("T")

SECONDS_BEFORE_RETRIES = (0.2, 1.0, 3.0)
STORAGE_ERRORS = (errno.EIO, errno.ESTALE, errno.ENOSPC, errno.EDQUOT)

_READ_SIZE = 1 << 22

# By default a bucket's listings are kept for good, and so would never show what another process has written since.
for _protocol in ("gcs", "s3", "az"):
    fsspec.config.conf.setdefault(_protocol, {})["use_listings_cache"] = False


def retry(action: Callable[[], T], purpose: str) -> T:
    """Calls `action`, and retries it after an I/O error. The last failure is a `StorageError`: "could not PURPOSE".

    A `FileNotFoundError` is raised at once, because a missing file is not a passing fault.
    """
    for pause in SECONDS_BEFORE_RETRIES:
        try:
            return action()
        except FileNotFoundError:
            raise
        except OSError:
            time.sleep(pause)
    with reporting_errors(purpose):
        return action()


@contextlib.contextmanager
def reporting_errors(purpose: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        raise StorageError(
            f"could not {purpose}: {reason_of(error)}. What was saved before is intact. Launch again to retry."
        ) from error


def reason_of(error: OSError) -> str:
    return "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror or str(error)


def absolute(path: epath.PathLike) -> epath.Path:
    return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))


def shown(path: epath.PathLike) -> str:
    """Returns the path relative to the working directory, if it is inside it."""
    return str(path).removeprefix(os.getcwd() + os.sep)


def is_remote(path: epath.PathLike) -> bool:
    return "://" in str(path)


def exists(path: epath.Path) -> bool:
    """Returns whether a path exists. Unlike `path.exists()`, it raises an error if the storage fails."""

    def look() -> bool:
        try:
            return path.exists() if is_remote(path) else bool(os.stat(path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    return retry(look, f"read {path}")


def names_in(folder: epath.Path) -> list[str]:
    """Returns the sorted names in a folder, or an empty list if the folder does not exist."""

    def look() -> list[str]:
        try:
            return sorted(child.name for child in folder.iterdir() if child != folder)
        except (FileNotFoundError, NotADirectoryError):
            return []

    return retry(look, f"read {folder}")


def read(path: epath.Path) -> bytes:
    return retry(path.read_bytes, f"read {path}")


def draft_of(path: epath.Path) -> epath.Path:
    """Returns a temporary name beside `path` that no other attempt or process uses."""
    return path.with_name(f"{path.name}.partial-{uuid.uuid4().hex[:8]}")


def write_atomically(path: epath.Path, contents: bytes) -> None:
    def write() -> None:
        if is_remote(path):  # Writing an object to a bucket is already atomic.
            path.write_bytes(contents)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft := draft_of(path), "wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())  # Without this, a power cut can leave the new name with no contents.
            draft.replace(path)
        finally:
            with contextlib.suppress(OSError):
                os.remove(draft)

    retry(write, f"write {path}")


def append(path: epath.Path, contents: bytes) -> None:
    if is_remote(path):  # An object in a bucket can only be written whole.
        write_atomically(path, (read(path) if exists(path) else b"") + contents)
        return
    if not exists(path):
        write_atomically(path, contents)
        return
    end = retry(lambda: os.path.getsize(path), f"read {path}")

    def write() -> None:
        with open(path, "r+b") as file:
            file.seek(end)  # A failed attempt may have written a part.
            file.write(contents)

    retry(write, f"write {path}")


@contextlib.contextmanager
def replacing_folder(folder: epath.Path) -> Iterator[epath.Path]:
    """Yields an empty folder that replaces `folder` if the block succeeds."""
    if is_remote(folder):  # A bucket can't rename a folder atomically, so the folder is written in place.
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
    for name in names_in(source):
        if (source / name).is_dir():
            copy_folder(source / name, target / name)
        else:
            write_atomically(target / name, read(source / name))


def delete(path: epath.Path) -> None:
    """Deletes a file, or a folder and everything in it."""
    retry(lambda: path.rmtree(missing_ok=True), f"delete {path}")


def move(path: epath.Path, target: epath.Path) -> None:
    retry(lambda: path.rename(target), f"move {path} to {target}")


def free_name(path: epath.Path, label: str) -> epath.Path:
    """Returns the path `NAME.LABEL-N` beside `path`, with the first N that is not in use."""
    names = (path.with_name(f"{path.name}.{label}-{n}") for n in itertools.count(1))
    return next(name for name in names if not exists(name))


def set_aside(path: epath.Path, label: str) -> epath.Path:
    move(path, target := free_name(path, label))
    return target


def file_digest(path: epath.Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_READ_SIZE):
            digest.update(block)
    return digest.hexdigest()


def sampled_digest(path: epath.Path, blocks: int = 256) -> str:
    """Hashes evenly spaced blocks. That tells two files of trained weights apart without reading all of them."""
    size, digest = path.stat().length, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(4096, size // blocks)):
            file.seek(start)
            digest.update(file.read(4096))
    return digest.hexdigest()


def stamp(path: epath.PathLike) -> tuple[int, ...] | None:
    """Returns a file's size and times, which reveal an edit without reading it, or `None` if it does not exist."""
    try:
        if is_remote(path):
            remote = epath.Path(path).stat()
            return remote.length, remote.mtime
        local = os.stat(path)
    except (OSError, ValueError):
        return None
    # Copying can preserve a file's mtime but not its ctime. On Windows, ctime is only the time of creation.
    return local.st_size, local.st_ctime_ns, local.st_mtime_ns


def digest(*parts: object) -> str:
    """Returns a short hash of values whose `repr` is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
