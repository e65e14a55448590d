"""Turns a pipeline's `path` into a list of files."""

import fnmatch
import glob
import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence

from etils import epath

from trainer.data.readers.data_file import HIDDEN, unpacked_name
from trainer.data.readers.formats import kind_by_extension
from trainer.data.readers.hub_datasets import HubName, commit_of, config_of
from trainer.data.readers.hub_files import IMAGE_FILE, HubAddress
from trainer.errors import DataError, suggest

_WILDCARD = re.compile(r"[*?[]")
_NOT_DATA = re.compile(
    r"(^|/)(readme([-_]\w\w)?|licen[cs]e|notice|citation|changelog)(\.(md|txt|rst|cff))?$"
    rf"|(^|/)(_success|thumbs\.db|desktop\.ini)$|{IMAGE_FILE.pattern}",
    re.IGNORECASE,
)
_SIDE_FILE = re.compile(r"(labels?|classes|categories|vocab|config|state|schema|metadata|dataset_(infos?|dict))\.")
_SPLITS = {"train": "train(ing)?", "validation": "dev|val|valid|validation|eval", "test": "test(ing|[ab])?"}
_MOST_FILES_LISTED = 12


def find_files(path: str | os.PathLike[str] | Sequence[str]) -> list[epath.Path]:
    """Lists the data files that a path refers to.

    Args:
        path: A file name, a glob, a folder or an `hf://datasets/...` address, or a list of these.

    Returns:
        The files. Those of a glob or a folder are sorted by name, and a list keeps its order.

    Raises:
        DataError: If nothing matches, or if a folder mixes splits or formats.

    Example:
        >>> for name in ("part-2.jsonl", "part-1.jsonl", "README.md"):
        ...     open(name, "wb").close()
        >>> [file.name for file in trainer.data.readers.find_files(".")]
        ['part-1.jsonl', 'part-2.jsonl']
    """
    paths = [os.fspath(path)] if isinstance(path, str | os.PathLike) else list(map(os.fspath, path))
    if not paths or not all(paths):
        raise DataError("The data's path is empty. Give a file, a glob or a folder.")
    found = []
    for address in paths:
        found += _find_on_hub(address) if address.startswith("hf://") else _find(address)
    return found


def _find(path: str) -> list[epath.Path]:
    if path.startswith(("http://", "https://")):
        raise DataError(f"{path} is a web address. Download the file, or give the hub's OWNER/NAME.")
    place = epath.Path(os.path.expanduser(path))
    try:
        if place.is_dir():
            return [place / name for name in _saved_data_set(place) or _choose_in_folder(path, list(_walk(place)))]
        if place.exists():
            return [place]
        folder = next(parent for parent in place.parents if not _WILDCARD.search(parent.name) and parent.is_dir())
        pattern = place.parts[len(folder.parts) :]
        if _WILDCARD.search(path):
            names = [name for name in _walk(folder, pattern) if not _NOT_DATA.search(name)]
            if names:
                return [folder / name for name in sorted(names)]
        nearest = suggest(pattern[0], sorted(entry.name for entry in folder.iterdir() if not HIDDEN.search(entry.name)))
        if os.path.isdir(os.path.dirname(path)) and HubName.parse(on_hub := f"{path}@main") and not place.suffix:
            nearest += f" For the hub's data set of that name, give {on_hub}"
        raise DataError(f"No data file matches {path}: there is no {'/'.join(pattern)!r} in {folder}. {nearest}")
    except StopIteration:
        raise DataError(f"{path} doesn't exist.") from None
    except (OSError, ImportError) as error:  # Remote storage needs its own package.
        raise DataError(f"{path} can't be opened: {error}") from error


def _saved_data_set(folder: epath.Path) -> list[str]:
    """Lists the current shards in a folder that `datasets` saved, which may also hold caches and older shards."""
    try:
        if (folder / "dataset_dict.json").exists():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            if len(splits) != 1:
                raise DataError(
                    f"The folder {folder} holds the splits {splits}. Give one, such as {folder / splits[0]}"
                )
            return [f"{splits[0]}/{name}" for name in _saved_data_set(folder / splits[0])]
        if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
            return [file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (json.JSONDecodeError, UnicodeError, LookupError, TypeError) as error:
        raise DataError(f"The description of the saved data set in {folder} is damaged: {error!r}") from None
    return []


def _find_on_hub(path: str) -> list[epath.Path]:
    address = HubAddress.parse(path)
    names, cached = address.list_files()
    if not address.path:
        names = _of_one_config(address, names, cached=cached)
    prefix = posixpath.join(address.path, "")
    if address.path in names:
        chosen = needed = [address.path]
    elif needed := [name for name in names if name.startswith(prefix)]:  # This includes the images that rows name.
        chosen = [prefix + name for name in _choose_in_folder(path, [name.removeprefix(prefix) for name in needed])]
    else:
        matching = (name for name in names if _matches(name.split("/"), address.path.split("/")))
        chosen = needed = sorted(filter(_is_data, matching))
    if not chosen:
        raise DataError(f"No data file matches {path}. {suggest(address.path, names)}")
    folder = address.download(needed, cached=cached)
    return [folder / name for name in chosen]


def _of_one_config(address: HubAddress, names: list[str], *, cached: bool) -> list[str]:
    """Leaves out of a whole repository the data that is not its default config's. Configs often hold the same rows."""
    if "README.md" not in names or not address.lists_configs(cached=cached):
        address.refuse_folders_like_configs(list(filter(_is_data, names)))
        return names
    splits = config_of(HubName(address.repo, commit_of(HubName(address.repo, address.revision)))).splits
    if len(splits) > 1:
        raise DataError(f"{address.repo} has different splits: {', '.join(splits)}. Give it without hf://datasets/.")
    wanted = {name for files in splits.values() for name in files}
    return [name for name in names if name in wanted or not _is_data(name)]


def _walk(folder: epath.Path, pattern: Sequence[str] = ("**",), above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the relative names of the visible files that match. epath's own glob has no `**`."""
    of_folders = pattern if pattern[-1] == "**" else pattern[:-1]
    for entry in folder.iterdir():
        parts = (*above, entry.name)
        if HIDDEN.search(f"{entry.name}/"):
            continue
        if not entry.is_dir():
            if _matches(parts, pattern):
                yield "/".join(parts)
        elif any(_matches(parts, of_folders[:length]) for length in range(1, len(of_folders) + 1)):
            yield from _walk(entry, pattern, parts)


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if pattern and pattern[0] == "**":
        return any(_matches(parts[n:], pattern[1:]) for n in range(len(parts) + 1))
    if not parts or not pattern:
        return not parts and not pattern
    return (parts[0] == pattern[0] or fnmatch.fnmatchcase(parts[0], pattern[0])) and _matches(parts[1:], pattern[1:])


def _choose_in_folder(folder: str, names: list[str]) -> list[str]:
    """Returns a folder's data files, or raises an error if they don't look like parts of one data set."""
    names = sorted(filter(_is_data, names))
    if not names:
        raise DataError(f"The folder {folder} has no data files.")
    if mixture := _mixture(names):
        more = len(names) - _MOST_FILES_LISTED
        listed = ", ".join(names[:_MOST_FILES_LISTED]) + (f" and {more} more" if more > 0 else "")
        example = next((name for name in names if "train" in _splits(name)), names[0])
        example = re.sub(r"\d+-of-\d+[^.]*", "*", glob.escape(example))
        raise DataError(
            f"The folder {folder} holds {mixture}: {listed}. "
            f"Give the file or glob that you mean, such as {posixpath.join(folder, example)}"
        )
    return names


def _is_data(name: str) -> bool:
    return not HIDDEN.search(name) and not _NOT_DATA.search(name)


def _mixture(names: list[str]) -> str | None:
    splits = set(map(_splits, names))
    if len(splits - {()}) > 1:
        return "files of different splits"
    side_files = {bool(_SIDE_FILE.match(posixpath.basename(name).lower())) for name in names}
    if len(splits) > 1 or len(side_files) > 1 or len(set(map(kind_by_extension, names))) > 1:
        return "files that may not all be data of one kind"
    if len({unpacked_name(name) for name in names}) < len(names):
        return "a file both compressed and not"
    return None


def _splits(name: str) -> tuple[str, ...]:
    return tuple(
        split for split, words in _SPLITS.items() if re.search(f"(?<![a-z])({words})(set|data)?(?![a-z])", name.lower())
    )
