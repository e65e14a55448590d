"""Opens a file that may be compressed, or may be the only file in a zip archive."""

import contextlib
import io
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import xopen
from etils import epath

from trainer.errors import DataError

HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX/|__pycache__/)")
_PACKED_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst|zstd|zip)$", re.IGNORECASE)


def unpacked_name(name: str) -> str:
    return _PACKED_SUFFIX.sub("", name)


@contextlib.contextmanager
def unpacked(path: epath.Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Yields the name of the file inside and a stream of its decompressed bytes."""
    with contextlib.ExitStack() as stack:
        name, stream = path.name, stack.enter_context(path.open("rb"))
        if path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(stream))
            name = _only_file(path, archive)
            stream = stack.enter_context(archive.open(name))
        yield name, stack.enter_context(xopen.xopen(io.BufferedReader(_Nameless(stream)), "rb", threads=0))


def _only_file(path: epath.Path, archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and not HIDDEN.search(name)]
    if len(names) != 1:
        raise DataError(f"{path} should hold one file, but holds {len(names)}: {names[:5]}. Unpack it.")
    return names[0]


class _Nameless(io.RawIOBase):
    """Hides the name, so that xopen judges by the contents. A browser may unpack a download and keep its `.gz`."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
