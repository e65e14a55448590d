"""Reads safetensors checkpoints straight into a model's sharded parameters."""

import dataclasses
import functools
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors

from trainer.checkpoints.init_transform import InitTransform, Variables
from trainer.core import trees
from trainer.core.from_root import from_root
from trainer.errors import ConfigError, ModelError
from trainer.hf import hub, layerwise, lora
from trainer.hf.layerwise import Reader, Window
from trainer.hf.weight_names import Index, WeightNames
from trainer.system import console

__all__ = ["FromPretrained"]

STORED_AS = {"bfloat16": "BF16", "float16": "F16"}
_FLOATS = ("F64", "F32", "F16", "BF16")
_NAMES_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor on disk. Only the parts that are asked for are read."""

    file: pathlib.Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, window: Window) -> np.ndarray:
        # The file is mapped for one tensor at a time, so what has been read doesn't stay resident.
        with safetensors.safe_open(self.file, "numpy") as file:
            if all(part.indices(size) == (0, size, 1) for part, size in zip(window, self.shape, strict=False)):
                return file.get_tensor(self.name)
            return file.get_slice(self.name)[window]


def list_tensors(folder: pathlib.Path, stem: str = "model") -> dict[str, Tensor]:
    """The tensors in `model.safetensors`, or in the files that its index names."""
    files = [folder / f"{stem}.safetensors"]
    if not files[0].exists():
        index = folder / f"{stem}.safetensors.index.json"
        if not index.exists():
            raise ModelError(f"{folder} has no {stem}.safetensors. Weights in other formats must be converted first.")
        files = [folder / name for name in sorted(set(hub.read_json(index).get("weight_map", {}).values()))]
    tensors = {}
    for path in files:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118  It is not a mapping.
                    header = file.get_slice(name)
                    tensors[name] = Tensor(path, name, tuple(header.get_shape()), header.get_dtype())
        except (OSError, safetensors.SafetensorError) as error:
            raise ModelError(f"{path} can't be read: {error}") from None
    return tensors


def adapter_tensors(folder: pathlib.Path) -> dict[str, Tensor]:
    """A peft adapter's tensors, under the names they have in the model."""
    tensors = list_tensors(folder, "adapter_model")
    return {name.removeprefix(lora.PEFT_PREFIX): tensor for name, tensor in tensors.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromPretrained(InitTransform):
    """Loads a Hugging Face checkpoint, or a peft adapter with its base, into a `Pretrained` model of the same shape.

    Only heads may be missing from it. If it has no adapter, the model's adapters are reset to change nothing.
    """

    source: str
    """A hub name, a local folder or one in a bucket."""
    model: Any = from_root("model")

    def overwrites(self, variables: Variables) -> set[str]:
        return {f"params.{path}" for path in self._readers(trees.flatten(variables["params"]))}

    def transform(self, variables: Variables) -> Variables:
        params = trees.flatten(variables["params"])
        readers = self._readers(params)
        if new := sorted(path for path in params if path not in readers and not lora.is_adapter(path)):
            console.say(f"Starting from random values for {_some(new)}, which {self.source} has none for.")
        if rounded := [path for path, read in readers.items() if _rounds(read, params[path].dtype.name)]:
            console.say(f"{_some(rounded)} of {self.source} lose digits. model.frozen_dtype=float32 keeps them.")
        axes = self.model.weight_names().stacked_axes
        loaded = {path: layerwise.load(params[path], axes(path), read) for path, read in readers.items()}
        return {**variables, "params": trees.unflatten(params | loaded)}

    def _readers(self, params: Mapping[str, Any]) -> dict[str, Reader]:
        """How to read each parameter that the source has. Raises unless source and model fit exactly."""
        if not hasattr(self.model, "weight_names"):
            raise ConfigError(f"FromPretrained needs a trainer.models.Pretrained, not {type(self.model).__name__}.")
        names: WeightNames = self.model.weight_names()
        adapter = hub.adapter_folder(self.source, weights=True)
        unread = self._tensors(names, adapter)
        readers: dict[str, Reader] = {}
        missing: list[str] = []
        for path, leaf in params.items():
            if adapter and path.endswith(lora.SCALE):
                readers[path] = functools.partial(_filled, leaf, lora.read_peft_config(adapter).scale)
            elif not adapter and lora.is_adapter(path):
                if path.endswith(lora.UP):
                    readers[path] = functools.partial(_filled, leaf, 0)
            else:
                wanted = names.tensors(path, leaf.shape)
                if absent := [name for name in wanted.values() if names.canonical(name) not in unread]:
                    missing += [] if names.is_head(path) else absent
                    continue
                tensors = {index: unread.pop(names.canonical(name)) for index, name in wanted.items()}
                readers[path] = self._reader(leaf, tensors, names.is_transposed(path))
        problems = [f"It lacks {_some(missing)}."] if missing else []
        problems += [f"The model has no place for {_some(t.name for t in unread.values())}."] if unread else []
        if problems:
            raise ModelError(f"{self.source} doesn't fit {type(self.model).__name__}. {' '.join(problems)}")
        return readers

    def _tensors(self, names: WeightNames, adapter: pathlib.Path | None) -> dict[str, Tensor]:
        """The tensors that have to be read, by canonical name."""
        stored = list_tensors(hub.model_folder(self.source, weights=True))
        tensors = {names.canonical(name): tensor for name, tensor in stored.items() if not names.is_unused(name)}
        for copy_name, name in names.tied.items():
            if copy := tensors.pop(names.canonical(copy_name), None):
                original = tensors.setdefault(names.canonical(name), copy)
                sample = (slice(0, min(64, copy.shape[0])),)
                if copy.shape != original.shape or not np.array_equal(copy.read(sample), original.read(sample)):
                    raise ModelError(
                        f"The config of {self.source} ties {copy_name} to {name}, but their values differ. "
                        "Set tie_word_embeddings to false in its config.json."
                    )
        return tensors | (self._adapter_tensors(names, adapter) if adapter else {})

    def _adapter_tensors(self, names: WeightNames, adapter: pathlib.Path) -> dict[str, Tensor]:
        """peft gives each module that it saves a weight of its own, which a tied model can follow only if all agree."""
        tensors = {names.canonical(name): tensor for name, tensor in adapter_tensors(adapter).items()}
        for copy_name, name in names.tied.items():
            copy, original = tensors.pop(names.canonical(copy_name), None), tensors.get(names.canonical(name))
            if (copy or original) and not (copy and original and np.array_equal(copy.read(()), original.read(()))):
                raise ModelError(
                    f"The adapter {self.source} unties {copy_name} from {name} through modules_to_save, which is not "
                    "implemented. Merge it with peft, set tie_word_embeddings to false, and train from that model."
                )
        return tensors

    def _reader(self, leaf: Any, tensors: Mapping[Index, Tensor], transposed: bool) -> Reader:
        for index, tensor in tensors.items():
            expected = tuple(leaf.shape[len(index) :])[:: -1 if transposed else 1]
            if tensor.shape != expected:
                raise ModelError(f"{self.source}: {tensor.name} has shape {tensor.shape}; the model needs {expected}.")
            if tensor.dtype not in _FLOATS:
                raise ModelError(f"{self.source}: {tensor.name} is {tensor.dtype}. Quantized weights can't be loaded.")
        return _Stored(tensors, transposed)


@dataclasses.dataclass(frozen=True)
class _Stored:
    """Reads a parameter from its tensors."""

    tensors: Mapping[Index, Tensor]
    transposed: bool

    def __call__(self, index: Index, window: Window) -> np.ndarray:
        return self.tensors[index].read(window[::-1]).T if self.transposed else self.tensors[index].read(window)


def _rounds(read: Reader, dtype: str) -> bool:
    stored = {tensor.dtype for tensor in read.tensors.values()} if isinstance(read, _Stored) else set()
    return dtype in STORED_AS and bool(stored - {STORED_AS[dtype]})


def _filled(leaf: Any, value: float, index: Index, window: Window) -> np.ndarray:
    return np.full(leaf.shape[len(index) :], value, leaf.dtype)[window]


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    more = len(listed) - _NAMES_SHOWN
    return ", ".join(listed[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
