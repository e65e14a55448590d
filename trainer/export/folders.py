"""Moves a finished export into a folder where the user may keep files too. Only files that we wrote are touched."""

import json
import os
import shutil
from collections.abc import Collection, Iterator

from etils import epath

from trainer.system import console, files

LISTING = ".trainer-files.json"
"""The files that the export consists of, with a hash of each that a user might edit."""
_EDITABLE = (".md", ".json", ".jinja", ".txt", "")


def draft_for(folder: epath.Path) -> epath.Path:
    """A place from which an export can be renamed into `folder`, even if that is a link or a mount point."""
    folder = _followed(folder)
    name = f".{folder.name}.trainer-draft"
    is_apart = os.path.ismount(folder) or (os.path.isdir(folder) and not os.access(folder.parent, os.W_OK))
    return folder / name if is_apart else folder.with_name(name)


def publish(draft: epath.Path, folder: epath.Path, *, unlisted: Collection[str] = ()) -> None:
    """Moves the export in `draft` into `folder`. The caller deletes what is left of `draft`.

    A new folder appears whole. In an existing one, a kill can leave a part of either export, but never a mixture.
    If `folder` has no listing, the files named in `unlisted` count as an earlier export's.
    """
    folder = _followed(folder)
    new = {name: _digest(draft / name) for name in files_in(draft)}
    if not files.is_remote(folder) and not files.exists(folder):
        _write_listing(draft, new)
        files.move(draft, folder)
        return
    for name in sorted(_unedited_files(folder, unlisted), key=_config_last, reverse=True):
        files.retry((folder / name).unlink, f"delete {folder / name}")
    for name in [name for name in new if files.exists(folder / name) or os.path.islink(folder / name)]:
        console.say(f"{files.shown(folder / name)} is yours, so it stays in place of the export's own.")
        del new[name]
    _write_listing(folder, new)
    for name in sorted(new, key=_config_last):
        _move_file(draft / name, folder / name)


def move_aside(folder: epath.Path, target: epath.Path, *, unlisted: Collection[str] = ()) -> None:
    """Moves the export's files, edited or not, to `target`. Other files stay, and so does a link to the folder.

    If `folder` has no listing, the files named in `unlisted` count as the export's.
    """
    present = list(files_in(folder))
    if (listed := _read_listing(folder)) is None:
        listed = dict.fromkeys(unlisted)
    ours = [name for name in present if name in listed or name == LISTING]
    if ours == present and not os.path.islink(folder) and not os.path.ismount(folder):
        files.move(folder, target)
        return
    move = files.move if files.is_remote(folder) else _move_across_disks
    for name in sorted(ours, key=_config_last, reverse=True):
        move(folder / name, target / name)
    _write_listing(folder, {})


def is_vacated(folder: epath.Path) -> bool:
    """Whether `move_aside` has left the user's files in this folder, and none of ours."""
    return folder.is_dir() and _read_listing(folder) == {}


def listed_in(folder: epath.Path) -> list[str]:
    """The files of the export in this folder, without any that the user has added."""
    return list(_read_listing(folder) or ())


def files_in(folder: epath.Path) -> Iterator[str]:
    """Yields the path of every file in the folder or below it, relative to the folder."""
    for name in files.names_in(folder):
        if (folder / name).is_dir():
            yield from (f"{name}/{inner}" for inner in files_in(folder / name))
        else:
            yield name


def _move_file(path: epath.Path, target: epath.Path) -> None:
    if files.is_remote(target):  # A bucket has no folders to rename into, and copies without a download.
        files.retry(lambda: path.copy(target, overwrite=True), f"write {target}")
    else:
        files.retry(lambda: target.parent.mkdir(parents=True, exist_ok=True), f"create {target.parent}")
        files.move(path, target)


def _move_across_disks(path: epath.Path, target: epath.Path) -> None:
    files.retry(lambda: target.parent.mkdir(parents=True, exist_ok=True), f"create {target.parent}")
    files.retry(lambda: shutil.move(path, target), f"move {path} to {target}")


def _unedited_files(folder: epath.Path, unlisted: Collection[str]) -> list[str]:
    """The files of the earlier export that are still as they were written."""
    if (listed := _read_listing(folder)) is None:
        listed = dict.fromkeys(unlisted)
    present = [name for name in listed if files.exists(folder / name)]
    return [name for name in present if listed[name] is None or listed[name] == _digest(folder / name)]


def _read_listing(folder: epath.Path) -> dict[str, str | None] | None:
    try:
        return json.loads(files.read(folder / LISTING))
    except (FileNotFoundError, ValueError):
        return None


def _write_listing(folder: epath.Path, listing: dict[str, str | None]) -> None:
    files.write_atomically(folder / LISTING, json.dumps(listing, indent=2).encode())


def _digest(file: epath.Path) -> str | None:
    return files.retry(lambda: files.file_digest(file), f"read {file}") if file.suffix in _EDITABLE else None


def _config_last(name: str) -> bool:
    """A folder doesn't load without its config, so one that does load is complete."""
    return name == "config.json"


def _followed(folder: epath.Path) -> epath.Path:
    return folder if files.is_remote(folder) else epath.Path(os.path.realpath(folder))
