"""Writes a stream of tensors as the safetensors files that transformers loads, holding about one file at a time."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath

from trainer.errors import TrainingError
from trainer.export import rounding
from trainer.export.configs import write_json
from trainer.export.tensors import NamedTensor, Values
from trainer.hf.checkpoint import Tensor
from trainer.hf.weight_names import WeightNames
from trainer.system import files

SHARD_BYTES = 2 * 2**30


class WeightWriter:
    """Takes the `tensors` in their order. It copies those that training didn't change, and rounds the others.

    Args:
        folder: Where to write.
        tensors: What `add` will be given.
        names: Says which tensors are fused, and which stay in float32.
        dtype: The dtype to round to.
        converts_all: Whether every tensor gets that dtype. Otherwise copies and wide tensors keep the base model's.
        base: The base model's tensors, by canonical name.
        carried: The base model's tensors that are written after the others, as they are.
    """

    def __init__(
        self,
        folder: epath.Path,
        tensors: Sequence[NamedTensor],
        names: WeightNames,
        *,
        dtype: str,
        converts_all: bool,
        base: Mapping[str, Tensor],
        carried: Sequence[Tensor],
    ) -> None:
        self.survival = rounding.Survival()
        self._names = names
        self._dtype = dtype
        self._converts_all = converts_all
        self._base = base
        self._carried = carried
        self._parts: dict[str, np.ndarray] = {}  # Those of a fused tensor wait here for the last.
        self._last_parts: dict[str, str] = {}
        sizes: dict[str, int] = {}
        for tensor in tensors:
            whole = names.written_in(tensor.name)
            self._last_parts[whole] = tensor.name
            sizes[whole] = sizes.get(whole, 0) + tensor.size * jnp.dtype(dtype).itemsize
        self._shards = _Shards(folder, "model", sizes | {tensor.name: tensor.nbytes for tensor in carried})

    def add(self, tensor: NamedTensor, values: Values) -> None:
        stored = self._to_store(tensor, values)
        if not np.isfinite(stored).all():
            raise TrainingError(f"the model can't be exported in {self._dtype}: {tensor.name} is not finite in it.")
        self._parts[tensor.name] = stored
        whole = self._names.written_in(tensor.name)
        if tensor.name == self._last_parts[whole]:
            fused = self._names.fusion_of(whole)
            self._shards.add(whole, fused.join(self._parts) if fused else stored)
            self._parts = {}

    def finish(self) -> None:
        self._shards.finish_with(self._carried)

    def _to_store(self, tensor: NamedTensor, values: Values) -> np.ndarray:
        trained = values.trained
        # The base model's values are not where the training of a quantized weight started.
        source = None if tensor.is_quantized else self._base.get(self._names.canonical(tensor.name))
        original = source.read(()) if source and source.shape == trained.shape else None
        if original is not None and np.array_equal(original, trained):
            return original.astype(self._dtype) if self._converts_all else original

        is_wide = source is not None and source.dtype == "F32" and self._names.is_in(tensor.name, self._names.wide)
        if is_wide and not self._converts_all:
            stored = trained
        else:
            stored = rounding.round_stochastically(trained, jnp.dtype(self._dtype))
        served = stored.astype(jnp.bfloat16) if self._dtype == "float32" else stored
        if not np.array_equal(values.base, trained):  # The update is an adapter's.
            self.survival.add(values.base, trained, served)
        elif original is not None:
            self.survival.add(original.astype(values.base.dtype, copy=False), trained, served)
        return stored


def copy_tensors(tensors: Sequence[Tensor], folder: epath.Path, stem: str) -> None:
    """Writes the tensors as a checkpoint of their own, which `list_tensors(folder, stem)` opens."""
    _Shards(folder, stem, {tensor.name: tensor.nbytes for tensor in tensors}).finish_with(tensors)


def write_safetensors(path: epath.Path, tensors: dict[str, np.ndarray]) -> None:
    files.write_atomically(path, safetensors.numpy.save(tensors, metadata={"format": "pt"}))


class _Shards:
    """Writes each file as soon as its last tensor has been added. `sizes` has the bytes of each tensor, in order."""

    def __init__(self, folder: epath.Path, stem: str, sizes: Mapping[str, int]) -> None:
        self._folder = folder
        self._stem = stem
        self._files = _assign_files(stem, sizes)
        self._last_names = {file: name for name, file in self._files.items()}
        self._pending: dict[str, np.ndarray] = {}
        self._total_size = 0

    def add(self, name: str, tensor: np.ndarray) -> None:
        self._pending[name] = tensor
        self._total_size += tensor.nbytes
        file = self._files[name]
        if name == self._last_names[file]:
            write_safetensors(self._folder / file, self._pending)
            self._pending = {}

    def finish_with(self, copies: Sequence[Tensor]) -> None:
        """Adds the last tensors, which are on disk, and writes the index."""
        for tensor in copies:
            self.add(tensor.name, tensor.read(()))
        if len(self._last_names) > 1:
            index = {"metadata": {"total_size": self._total_size}, "weight_map": self._files}
            write_json(self._folder / f"{self._stem}.safetensors.index.json", index)


def _assign_files(stem: str, sizes: Mapping[str, int]) -> dict[str, str]:
    """Chooses the file of each tensor."""
    numbers = {}
    count, filled = 1, 0
    for name, size in sizes.items():
        if filled and filled + size > SHARD_BYTES:
            count, filled = count + 1, 0
        filled += size
        numbers[name] = count
    if count == 1:
        return dict.fromkeys(numbers, f"{stem}.safetensors")
    return {name: f"{stem}-{number:05d}-of-{count:05d}.safetensors" for name, number in numbers.items()}
