"""Reads a folder of images as records: images beside their captions, or a subfolder for each class."""

import os
from collections.abc import Callable, Iterator, Sequence

from etils import epath

from trainer.data.readers import Record
from trainer.data.readers.data_file import PassedOver
from trainer.errors import DataError
from trainer.system import files

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff")
_SUFFIXES = (*IMAGE_SUFFIXES, ".ppm", ".pgm", ".avif", ".jfif")
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".arrow")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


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


def class_records(path: str | os.PathLike[str]) -> list[Record | PassedOver] | None:
    """Makes a record of each image in a folder, or of one image file. Returns None if `path` means files of rows.

    An image's label is the name of the subfolder of `path` that it is in, at any depth.
    """
    if str(path).startswith(("hf://", "http://", "https://")) or not str(path):
        return None
    root = files.absolute(path)
    if not root.is_dir():
        return [Record({"image": str(root)}, origin=files.shown(root))] if root.suffix.lower() in _SUFFIXES else None
    found = {file: file.parts[len(root.parts) : -1] for file in sorted(walk_files(root))}
    labels = {
        file: folders[0] if folders else None for file, folders in found.items() if file.suffix.lower() in _SUFFIXES
    }
    classes = {label for label in labels.values() if label}
    tables = [file for file, folders in found.items() if not folders and file.suffix.lower() in _TABLE_SUFFIXES]
    if not labels or (tables and (len(classes) < 2 or any(table.stem == "metadata" for table in tables))):
        return None
    if classes and {label.lower() for label in classes} <= _SPLITS:
        example = os.path.join(path, "train" if "train" in classes else min(classes))
        raise DataError(f"The folder {path} holds the splits {sorted(classes)}. Give one, such as {example}")
    return [
        Record({"image": str(file), "label": labels[file]}, origin=files.shown(file))
        if file in labels
        else PassedOver(files.shown(file), "files passed over as not images")
        for file in found
    ]


def records_in_folders(
    path: str | Sequence[str], read: Callable[[str], Sequence[Record | PassedOver] | None]
) -> list[Record | PassedOver]:
    """What `read` finds in a folder or in each of several. It is empty unless all of them are folders of its kind."""
    folders = [read(folder) for folder in ([path] if isinstance(path, str | os.PathLike) else path)]
    return [record for records in folders for record in records or ()] if all(folders) else []
