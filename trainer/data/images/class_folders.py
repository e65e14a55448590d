"""A folder in which `cat/1.png` is an image with the label `cat`."""

import os

from trainer.data.images.caption_folder import IMAGE_SUFFIXES, walk_files
from trainer.data.readers import Record
from trainer.data.readers.data_file import PassedOver
from trainer.errors import DataError
from trainer.system import files

_SUFFIXES = (*IMAGE_SUFFIXES, ".ppm", ".pgm", ".avif", ".jfif")
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".arrow")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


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
