"""The files that `eval` and `predict` read and write."""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence

from etils import epath

from trainer import config
from trainer.cli.baseline import Baseline
from trainer.data.readers import find_files
from trainer.data.readers.hub_datasets import HubName, absolute_unless_hub_name
from trainer.errors import ConfigError, DataError
from trainer.system import files
from trainer.train.saved_run import Opened, SavedRun

_PART_OF_A_NAME = re.compile(r"(?:train|eval)_ds\.(config|split)=(.*)")


def named_inputs(paths: Sequence[str], overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Moves the overrides of `config` and `split` into the hub names among the paths. Returns both lists."""
    inputs = [str(absolute_unless_hub_name(path)) for path in paths]
    names = [HubName.parse(path) for path in inputs]
    if not any(names):
        return inputs, list(overrides)
    parts = {match[1]: match[2].strip("'\"") for match in map(_PART_OF_A_NAME.fullmatch, overrides) if match}
    for number, name in enumerate(names):
        if name is not None:
            subset, split = name.config or parts.get("config"), name.split or parts.get("split")
            inputs[number] = str(dataclasses.replace(name, config=subset, split=split))
    return inputs, [each for each in overrides if not _PART_OF_A_NAME.fullmatch(each)]


def check_output(output: epath.Path, inputs: Sequence[str], saved: Opened, *, own_start: bytes) -> None:
    """Refuses to write over an input, the run's data or its own files, by whatever name.

    An earlier output of the same command, which begins with `own_start`, may be replaced inside the run too.
    """
    if output.is_dir():
        raise ConfigError(f"--output needs the name of a file, and {output} is a folder.")
    if not output.exists():
        return
    for path in inputs:
        if _is_among(output, path):
            raise ConfigError(f"--output would overwrite {output}, which is an input. Give another name.")
    with saved.where_launched():
        settings = saved.record["config"] if isinstance(saved, SavedRun) else config.to_json(saved.config_with([]))
        for field, text in _texts_in(settings):
            # Only a `path` is a glob or a folder of data, but any field may name a file, as `labels` can.
            if _is_among(output, text) if field.endswith("path") else _is_same(output, text):
                raise ConfigError(f"--output would overwrite {output}, which is the run's {field}. Give another name.")
    owner, folder = ("model", saved.name) if isinstance(saved, Baseline) else ("run", str(saved.directory))
    if _is_inside(output, folder):
        with output.open("rb") as file:
            if file.read(len(own_start)) != own_start:
                raise ConfigError(
                    f"--output would overwrite {output}, which is part of the {owner}. Give another name."
                )


def _texts_in(value: object, field: str = "") -> Iterator[tuple[str, str]]:
    """Every string in a saved config, with the name of the field that holds it."""
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, list):
        for child in value:
            yield from _texts_in(child, field)
    elif isinstance(value, dict):
        for name, child in value.items():
            yield from _texts_in(child, field if name.startswith("$") else name)


def _is_among(file: epath.Path, path: str) -> bool:
    """Whether `file` is in the folder `path`, or is one of the files that a pipeline reads for that path."""
    if _is_inside(file, path):
        return True
    # Looking would list a bucket, or download from the hub.
    if HubName.parse(path) or files.is_remote(path) != files.is_remote(file):
        return False
    try:
        return any(_is_same(file, str(each)) for each in find_files(path))
    except DataError:  # The training data may be gone.
        return False


def _is_same(file: epath.Path, path: str) -> bool:
    try:
        return str(file) == path or os.path.samefile(file, os.path.expanduser(path))
    except (OSError, ValueError):
        return False


def _is_inside(file: epath.Path, folder: str) -> bool:
    real = file if files.is_remote(file) else epath.Path(os.path.realpath(file))
    return any(_is_same(parent, folder.rstrip("/")) for parent in (*file.parents, *real.parents))
