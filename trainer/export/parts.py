"""Writes a user's module: each submodule that has a format in a folder of its own, and the rest in plain files."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import jax
import safetensors.numpy
from etils import epath
from jax.experimental import multihost_utils

from trainer.checkpoints.reading import FROZEN_PREFIX, Checkpoint
from trainer.core import trees
from trainer.core.trees import Tree
from trainer.system import files, hosts

_OTHER_WEIGHTS = "other_weights.safetensors"
_COLLECTIONS = "collections.safetensors"


class Exporter(Protocol):
    """A module that has a format, as `trainer.ModelHooks` describes it."""

    def export(self, params: Tree, folder: epath.Path, *, dtype: str | None = None) -> None: ...


def write_parts(submodules: Mapping[str, Exporter], params: Tree, folder: epath.Path, dtype: str | None) -> None:
    """Has each submodule export its parameters, which lie under its dotted path. Every process must call this."""
    hosts.on_first(lambda: _make_folders(folder, list(submodules)))
    others = trees.flatten(params)
    for name, submodule in submodules.items():
        paths = [path for path in others if path.startswith(f"{name}.")]
        share = {path.removeprefix(f"{name}."): others.pop(path) for path in paths}
        submodule.export(trees.unflatten(share), folder / name, dtype=dtype)
    if others:
        _write_arrays(trees.cast_floats(others, dtype or "float32"), folder / _OTHER_WEIGHTS)


def write_collections(checkpoint: Checkpoint, folder: epath.Path) -> None:
    """Writes a step's variables that are no parameters, such as `batch_stats`. Every process must call this."""
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P())
    shapes = {
        name: jax.ShapeDtypeStruct(saved["shape"], saved["dtype"], sharding=everywhere)
        for name, saved in checkpoint.arrays.items()
        if name.startswith("collections.") and not name.startswith(FROZEN_PREFIX)
    }
    if arrays := {name.removeprefix("collections."): array for name, array in checkpoint.load(shapes).items()}:
        _write_arrays(arrays, folder / _COLLECTIONS)


def _make_folders(folder: epath.Path, names: Sequence[str]) -> None:
    # With several models, nothing says which of them the pipeline's tokenizer belongs to.
    pipeline_files = [file for file in folder.iterdir() if not file.is_dir()] if len(names) == 1 else []
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for file in pipeline_files:
            file.copy(folder / name / file.name)


def _write_arrays(arrays: Mapping[str, jax.Array], file: epath.Path) -> None:
    whole = multihost_utils.process_allgather(arrays, tiled=True)
    hosts.on_first(lambda: files.write_atomically(file, safetensors.numpy.save(whole)))
