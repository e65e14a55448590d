"""Opens a file that may be compressed, or may be the only file in a zip archive."""

import contextlib
import re
import zipfile
from collections.abc import Iterator
from typing import IO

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
        yield name, stack.enter_context(xopen.xopen(stream, "rb", threads=0))


def is_packed(path: epath.Path) -> bool:
    """Whether the file is compressed, so that going to a place in it means reading all that comes before."""
    with path.open("rb") as raw:
        return path.suffix.lower() == ".zip" or xopen.xopen(raw, "rb", threads=0) is not raw


def _only_file(path: epath.Path, archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and not HIDDEN.search(name)]
    if len(names) != 1:
        raise DataError(f"{path} should hold one file, but holds {len(names)}: {names[:5]}. Unpack it.")
    return names[0]
