"""A folder in which `cat.txt` holds the caption of `cat.png`."""

import os
from collections.abc import Iterator

from etils import epath

from trainer.data.readers import Record
from trainer.errors import DataError
from trainer.system import files

__all__ = ["caption_records", "read_caption"]

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff")


def caption_records(path: str | os.PathLike[str]) -> list[Record] | None:
    """A record for each image at any depth, with `image` and `caption_file`; None if `path` is no such folder."""
    if str(path).startswith(("hf://", "http://", "https://")) or not str(path):
        return None
    folder = files.absolute(path)
    found = set(walk_files(folder)) if folder.is_dir() else set()
    captions = {file: file.with_suffix(".txt") for file in sorted(found) if file.suffix.lower() in IMAGE_SUFFIXES}
    if not captions or (found.isdisjoint(captions.values()) and len(captions) < len(found)):
        return None
    return [
        Record({"image": str(image), "caption_file": str(caption)}, origin=files.shown(image))
        for image, caption in captions.items()
    ]


def read_caption(path: str) -> str:
    try:
        return epath.Path(path).read_bytes().decode("utf-8-sig").strip()
    except FileNotFoundError:
        raise DataError(f"its caption file {files.shown(path)} doesn't exist.") from None
    except (OSError, UnicodeError) as error:
        raise DataError(f"{files.shown(path)} can't be read as UTF-8 text: {error}") from None


def walk_files(folder: epath.Path) -> Iterator[epath.Path]:
    """The files at any depth of a folder, except hidden ones."""
    for entry in folder.iterdir():
        if not entry.name.startswith((".", "__MACOSX")):
            yield from walk_files(entry) if entry.is_dir() else [entry]
