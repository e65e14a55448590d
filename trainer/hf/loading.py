"""Reads safetensors checkpoints straight into a model's sharded parameters."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Protocol, runtime_checkable

import jax
import numpy as np

from trainer.checkpoints.init_transform import InitTransform, Variables
from trainer.core import trees
from trainer.core.from_root import from_root
from trainer.errors import ConfigError, ModelError
from trainer.hf import hub, layerwise, peft
from trainer.hf.added_tokens import AddedTokens
from trainer.hf.checkpoint import FLOATS, STORED_AS, Tensor, Window, list_tensors
from trainer.hf.layerwise import Reader
from trainer.hf.weight_names import ROW_IDS, ROWS, SCALE, UP, Index, WeightNames, is_adapter
from trainer.system import console

__all__ = ["FromPretrained"]

_NAMES_SHOWN = 3


@runtime_checkable
class Loadable(Protocol):
    """What loading needs to know of a model. `trainer.models.Pretrained` implements it."""

    def weight_names(self) -> WeightNames: ...

    def added_tokens(self) -> AddedTokens: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromPretrained(InitTransform):
    """Loads a Hugging Face checkpoint, or a peft adapter with its base, into a `Pretrained` model of the same shape.

    Only the model's heads and its added tokens may be missing from the checkpoint. If the source is not an adapter,
    the model's own adapters are reset so that they change nothing.

    Attributes:
        source: A hub name, a local folder, or a folder in a bucket.
        model: The model to load into. By default it is the trainer's.

    Example:
        >>> init_transform = trainer.models.FromPretrained(source="runs/sft/export")
    """

    source: str
    model: Loadable = from_root("model")

    def overwrites(self, variables: Variables) -> set[str]:
        params = trees.flatten(variables["params"])
        return set(trees.named_leaves({f"params.{path}": params[path] for path in self._readers(params)}))

    def transform(self, variables: Variables) -> Variables:
        params = trees.flatten(variables["params"])
        readers = self._readers(params)
        if new := sorted(path for path in params if path not in readers and not is_adapter(path)):
            console.say(f"Starting from random values for {_some(new)}, which {self.source} has none for.")
        if rounded := [path for path, read in readers.items() if _rounds(read, params[path].dtype.name)]:
            console.say(f"{_some(rounded)} of {self.source} lose digits. model.frozen_dtype=float32 keeps them.")
        self._report_carried()
        axes = self.model.weight_names().stacked_axes
        loaded = {path: layerwise.load(params[path], axes(path), read) for path, read in readers.items()}
        return {**variables, "params": trees.unflatten(params | loaded)}

    def _report_carried(self) -> None:
        names = self.model.weight_names()
        stored = list_tensors(hub.model_folder(self.source, weights=True))
        if carried := [tensor for name, tensor in stored.items() if names.is_carried(name)]:
            modules = [module for module in names.carried if any(names.is_in(t.name, [module]) for t in carried)]
            count = sum(math.prod(tensor.shape) for tensor in carried)
            console.say(
                f"The {count:,} parameters of {self.source} in {_some(modules)} are not loaded or trained. "
                "An export copies them unchanged from model.pretrained."
            )

    def _readers(self, params: Mapping[str, jax.Array]) -> dict[str, Reader]:
        """Returns a reader for each parameter that the source decides. Raises unless source and model fit exactly."""
        if not isinstance(self.model, Loadable):
            raise ConfigError(f"FromPretrained needs a trainer.models.Pretrained, not {type(self.model).__name__}.")
        names = self.model.weight_names()
        added = self.model.added_tokens().for_checkpoint(self.source)
        adapter = peft.read_adapter(self.source)
        if adapter and adapter.token_ids not in ((), added.ids):
            raise ModelError(f"The adapter {self.source} trains other tokens than those in model.add_tokens.")
        unread = self._base_tensors(names)
        if adapter:
            unread |= self._adapter_tensors(names, adapter)
        readers: dict[str, Reader] = {}
        missing: list[str] = []
        for path, leaf in sorted(params.items(), key=lambda item: is_adapter(item[0])):  # Tables before their rows.
            module, _, kind = path.rpartition(".")
            wanted = names.tensors(path, leaf.shape)
            absent = [name for name in wanted.values() if names.canonical(name) not in unread]
            if not absent:
                tensors = {index: unread.pop(names.canonical(name)) for index, name in wanted.items()}
                grown = added if added.ids and path in names.token_tables else None
                readers[path] = self._reader(leaf, tensors, names.is_transposed(path), grown)
            elif kind == ROWS and (table := readers.get(f"{module}.embedding")):
                readers[path] = functools.partial(_rows_of, table, added.ids)
            elif kind == SCALE and adapter:
                readers[path] = functools.partial(_filled, leaf, adapter.scale)
            elif kind == UP and not adapter:
                readers[path] = functools.partial(_filled, leaf, 0)
            elif not (names.is_head(path) or kind == ROW_IDS or (is_adapter(path) and not adapter)):
                missing += absent
        problems = []
        if missing:
            problems.append(f"It lacks {_some(missing)}.")
        if unread:
            problems.append(f"The model has no place for {_some(tensor.name for tensor in unread.values())}.")
        if problems:
            raise ModelError(f"{self.source} doesn't fit {type(self.model).__name__}. {' '.join(problems)}")
        return readers

    def _base_tensors(self, names: WeightNames) -> dict[str, Tensor]:
        """Lists the base model's tensors that have to be read, by canonical name."""
        tensors = names.to_read(list_tensors(hub.model_folder(self.source, weights=True)))
        for copy_name, name in names.tied.items():
            if copy := tensors.pop(names.canonical(copy_name), None):
                original = tensors.setdefault(names.canonical(name), copy)
                sample = (slice(0, min(64, copy.shape[0])),)
                if copy.shape != original.shape or not np.array_equal(copy.read(sample), original.read(sample)):
                    raise ModelError(
                        f"The config of {self.source} ties {copy_name} to {name}, but their values differ. "
                        "Set tie_word_embeddings to false in its config.json."
                    )
        return tensors

    def _adapter_tensors(self, names: WeightNames, adapter: peft.Adapter) -> dict[str, Tensor]:
        """peft saves a separate weight for each tied module, so a tied model can load them only if they are equal."""
        tensors = {names.canonical(name): tensor for name, tensor in adapter.tensors_for(names).items()}
        for copy_name, name in names.tied.items():
            copy = tensors.pop(names.canonical(copy_name), None)
            original = tensors.get(names.canonical(name))
            if (copy or original) and not (copy and original and np.array_equal(copy.read(()), original.read(()))):
                raise ModelError(
                    f"The adapter {self.source} unties {copy_name} from {name} through modules_to_save, which is not "
                    "implemented. Merge it with peft, set tie_word_embeddings to false, and train from that model."
                )
        return tensors

    def _reader(
        self, leaf: jax.Array, tensors: Mapping[Index, Tensor], transposed: bool, added: AddedTokens | None
    ) -> Reader:
        for index, tensor in tensors.items():
            expected = tuple(leaf.shape[len(index) :])
            if transposed:
                expected = expected[::-1]
            shape = tensor.shape
            if added and added.grows_to(shape[0], expected[0]):
                shape = (expected[0], *shape[1:])
            if shape != expected:
                raise ModelError(f"{self.source}: {tensor.name} has shape {tensor.shape}; the model needs {expected}.")
            if tensor.dtype not in FLOATS:
                raise ModelError(f"{self.source}: {tensor.name} is {tensor.dtype}. Quantized weights can't be loaded.")
        return _Stored(tensors, transposed, added, leaf.shape)


@dataclasses.dataclass(frozen=True)
class _Stored:
    """Reads a parameter from its tensors. With `added`, it is a table that gets rows for those tokens."""

    tensors: Mapping[Index, Tensor]
    transposed: bool
    added: AddedTokens | None
    shape: tuple[int, ...]

    def __call__(self, index: Index, window: Window) -> np.ndarray:
        tensor = self.tensors[index]
        if self.added:
            return self.added.read_rows(tensor, range(self.shape[0])[window[0]])[:, window[1]]
        return tensor.read(window[::-1]).T if self.transposed else tensor.read(window)


def _rounds(read: Reader, dtype: str) -> bool:
    stored = {tensor.dtype for tensor in read.tensors.values()} if isinstance(read, _Stored) else set()
    return dtype in STORED_AS and bool(stored - {STORED_AS[dtype]})


def _rows_of(table: Reader, ids: tuple[int, ...], index: Index, window: Window) -> np.ndarray:
    return np.concatenate([table(index, (slice(row, row + 1), window[1])) for row in ids[window[0]]])


def _filled(leaf: jax.Array, value: float, index: Index, window: Window) -> np.ndarray:
    return np.full(leaf.shape[len(index) :], value, leaf.dtype)[window]


def _some(names: Iterable[str]) -> str:
    listed = list(dict.fromkeys(names))
    more = len(listed) - _NAMES_SHOWN
    return ", ".join(listed[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
