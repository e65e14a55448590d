"""Moves a finished export into a folder where the user may keep files too. Only files that we wrote are touched."""

import json
import os
from collections.abc import Iterator

from etils import epath

from trainer import console, files, trees

_LISTING = ".trainer-files.json"
"""The files that the export consists of, with a hash of each that a user might edit."""
_EDITABLE = (".md", ".json", ".jinja", ".txt", "")
_NEVER_IN_UNLISTED_EXPORTS = ("README.md", "LICENSE*", "NOTICE*")


def draft_for(folder: epath.Path) -> epath.Path:
    """Where to write an export so that renaming brings it into `folder`, which may be a link or a mount point."""
    folder = _followed(folder)
    name = f".{folder.name}.trainer-draft"
    is_apart = os.path.ismount(folder) or (os.path.isdir(folder) and not os.access(folder.parent, os.W_OK))
    return folder / name if is_apart else folder.with_name(name)


def publish(draft: epath.Path, folder: epath.Path) -> None:
    """A new folder appears whole. In an existing one, a kill can leave a part of either export, but never a mixture.

    What is left of `draft` is the caller's to delete.
    """
    folder = _followed(folder)
    new = {name: _digest(draft / name) for name in _files_in(draft)}
    if not files.is_remote(folder) and not files.exists(folder):
        _write_listing(draft, new)
        files.move(draft, folder)
        return
    for name in sorted(_own_files(folder, list(new)), key=_config_last, reverse=True):
        files.retry((folder / name).unlink, f"delete {folder / name}")
    for name in [name for name in new if files.exists(folder / name) or os.path.islink(folder / name)]:
        console.say(f"{files.shown(folder / name)} is yours, so it stays in place of the export's own.")
        del new[name]
    _write_listing(folder, new)
    for name in sorted(new, key=_config_last):
        _move_file(draft / name, folder / name)


def _move_file(path: epath.Path, target: epath.Path) -> None:
    if files.is_remote(target):  # A bucket has no folders to rename into, and copies without a download.
        files.retry(lambda: path.copy(target, overwrite=True), f"write {target}")
    else:
        files.retry(lambda: target.parent.mkdir(parents=True, exist_ok=True), f"create {target.parent}")
        files.move(path, target)


def _own_files(folder: epath.Path, coming: list[str]) -> list[str]:
    """The files of the earlier export that are still as they were written."""
    try:
        listed = json.loads(files.read(folder / _LISTING))
    except (FileNotFoundError, ValueError):  # Release 0.1.0 kept no listing, and wrote the same names as we do.
        listed = {name: None for name in coming if not trees.matches(name, _NEVER_IN_UNLISTED_EXPORTS)}
    present = [name for name in listed if files.exists(folder / name)]
    return [name for name in present if listed[name] is None or listed[name] == _digest(folder / name)]


def _write_listing(folder: epath.Path, listing: dict[str, str | None]) -> None:
    files.write_atomically(folder / _LISTING, json.dumps(listing, indent=2).encode())


def _digest(file: epath.Path) -> str | None:
    return files.retry(lambda: files.file_digest(file), f"read {file}") if file.suffix in _EDITABLE else None


def _files_in(folder: epath.Path) -> Iterator[str]:
    for name in files.names_in(folder):
        if (folder / name).is_dir():
            yield from (f"{name}/{inner}" for inner in _files_in(folder / name))
        else:
            yield name


def _config_last(name: str) -> bool:
    """A folder doesn't load without its config, so one that does load is complete."""
    return name == "config.json"


def _followed(folder: epath.Path) -> epath.Path:
    return folder if files.is_remote(folder) else epath.Path(os.path.realpath(folder))
