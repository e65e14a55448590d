"""Exports a model part by part: each part that has a format in a folder of its own, and the rest in plain files."""

from collections.abc import Mapping, Sequence

import jax
import safetensors.numpy
from etils import epath
from jax.experimental import multihost_utils

from trainer.checkpoints.reading import FROZEN_PREFIX, Checkpoint
from trainer.core import trees
from trainer.core.trees import Tree
from trainer.models.hooks import ExportHooks
from trainer.models.parts import Part
from trainer.system import files, hosts

OTHER_WEIGHTS = "other_weights.safetensors"
COLLECTIONS = "collections.safetensors"


class ExportOfParts(ExportHooks):
    """The export hooks of a model's parts as one. A part that has a format exports the parts inside it too."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._outermost = parts[0].module
        self._exported: list[Part] = []
        for part in parts:
            if part.module.has_export() and not any(outer.relative(part.name) for outer in self._exported):
                self._exported.append(part)

    def has_export(self) -> bool:
        return bool(self._exported)

    def export(self, params: Tree, folder: epath.Path, *, dtype: str | None = None) -> None:
        if self._outermost.has_export():
            self._outermost.export(params, folder, dtype=dtype)
            return
        parts = self._exported
        # With several models, nothing says which of them the pipeline's tokenizer belongs to.
        hosts.on_first(lambda: _make_folders(folder, [part.name for part in parts], copy_files=len(parts) == 1))
        others = trees.flatten(params)
        for part in parts:
            part.module.export(part.take(params), folder / part.name, dtype=dtype)
            others = {path: leaf for path, leaf in others.items() if not part.relative(path)}
        if others:
            _write_arrays(trees.cast_floats(others, dtype or "float32"), folder / OTHER_WEIGHTS)

    def keep_for_export(self, folder: epath.Path) -> None:
        self._outermost.keep_for_export(folder)

    def export_bytes(self, shapes: Tree) -> int:
        return max((part.module.export_bytes(part.take(shapes)) for part in self._exported), default=0)


def export_collections(checkpoint: Checkpoint, folder: epath.Path) -> None:
    """Writes a step's variables that are no parameters, such as `batch_stats`. Every process must call this."""
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P())
    shapes = {
        name: jax.ShapeDtypeStruct(saved["shape"], saved["dtype"], sharding=everywhere)
        for name, saved in checkpoint.arrays.items()
        if name.startswith("collections.") and not name.startswith(FROZEN_PREFIX)
    }
    if arrays := {name.removeprefix("collections."): array for name, array in checkpoint.load(shapes).items()}:
        _write_arrays(arrays, folder / COLLECTIONS)


def _write_arrays(arrays: Mapping[str, jax.Array], file: epath.Path) -> None:
    whole = multihost_utils.process_allgather(arrays, tiled=True)
    hosts.on_first(lambda: files.write_atomically(file, safetensors.numpy.save(whole)))


def _make_folders(folder: epath.Path, names: Sequence[str], copy_files: bool) -> None:
    existing = [file for file in folder.iterdir() if not file.is_dir()] if copy_files else []
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for file in existing:
            file.copy(folder / name / file.name)
