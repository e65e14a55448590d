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


def write_parts(
    submodules: Mapping[tuple[str, ...], Exporter], params: Tree, folder: epath.Path, dtype: str | None
) -> None:
    """Has each submodule export the parameters at its path. Every process must call this."""
    hosts.on_first(lambda: _make_folders(folder, [".".join(path) for path in submodules]))
    others = trees.flatten(params)
    for path, submodule in submodules.items():
        name, share = ".".join(path), params
        for key in path:
            share = share.get(key, {})
        submodule.export(share, folder / name, dtype=dtype)
        others = {other: leaf for other, leaf in others.items() if not other.startswith(f"{name}.")}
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
