"""Writes parameters as the weights that transformers loads, and adapters as a folder that peft loads.

Every process must take part, since tensors are gathered from all, one at a time. Only the first one writes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath

from trainer.core.quantized import LazyArray, is_lazy, values_of
from trainer.errors import ConfigError, TrainingError, suggest
from trainer.hf import companions, hub, layerwise, peft, rounding
from trainer.hf.checkpoint import STORED_AS, Tensor
from trainer.hf.fused import Part
from trainer.hf.mxfp4 import Mxfp4
from trainer.hf.weight_names import Index, WeightNames
from trainer.system import files, hosts

SHARD_BYTES = 2 * 2**30

_DTYPES = ("float32", "bfloat16", "float16")

Visitor = Callable[[str, np.ndarray, np.ndarray], None]


class Mergeable(Protocol):
    """A pytree of a `base` array and whatever adapts it, as `trainer.models.layers.weights` makes them."""

    @property
    def base(self) -> jax.Array | LazyArray: ...

    def merged(self) -> np.ndarray: ...


Weights = Mapping[str, Mergeable]


def choose_dtype(requested: str | None, config: Mapping[str, Any], source: Mapping[str, Tensor]) -> str:
    """Returns the requested dtype. The default is the source's, which a server loads without rounding it again."""
    if requested is None:
        named = hub.dtype_of(config)
        return named if named in STORED_AS else _dtype_of_values(source)
    if requested not in _DTYPES:
        raise ConfigError(f"Weights can't be exported as {requested!r}. {suggest(requested, _DTYPES)}")
    return requested


def write_weights(
    weights: Weights,
    names: WeightNames,
    folder: epath.Path,
    dtype: str,
    *,
    source: Mapping[str, Tensor],
    convert_unchanged: bool,
    carried: Sequence[Tensor] = (),
) -> rounding.Survival:
    """Writes the weights with their adapters merged, holding about one file on the host at a time.

    Args:
        source: The base model's tensors by canonical name. Those that training didn't change are copied.
        convert_unchanged: Whether the copies are cast to `dtype`. Otherwise they keep the source's.
        carried: The base model's tensors that the model has no use for. They are copied as they are.
    """
    sizes = _tensor_sizes(weights, names, dtype) | {tensor.name: tensor.nbytes for tensor in carried}
    shards, survival = _Shards(folder, "model", sizes), rounding.Survival()
    contents, parts = _contents(weights, names), dict[str, np.ndarray]()
    # The source's values are not where the training of a quantized weight started.
    quantized = {name for path, _, name in itertools.chain(*contents.values()) if is_lazy(weights[path].base)}

    def add(name: str, stored: np.ndarray) -> None:
        """The parts of a fused tensor come one after another, and wait here for the last."""
        parts[name], whole = stored, names.written_in(name)
        if len(parts) == len(contents[whole]):
            shards.add(whole, fused.join(parts) if (fused := names.fusion_of(whole)) else stored)
            parts.clear()

    def write(name: str, weight: np.ndarray, trained: np.ndarray) -> None:
        tensor = None if name in quantized else source.get(names.canonical(name))
        original = tensor.read(()) if tensor and tensor.shape == trained.shape else None
        if original is not None and np.array_equal(original, trained):
            stored = original.astype(dtype) if convert_unchanged else original
        else:
            stays_wide = tensor and tensor.dtype == "F32" and names.is_in(name, names.wide) and not convert_unchanged
            stored = trained if stays_wide else rounding.round_stochastically(trained, jnp.dtype(dtype))
            served = stored.astype(jnp.bfloat16) if dtype == "float32" else stored
            if not np.array_equal(weight, trained):  # The update is an adapter's.
                survival.add(weight, trained, served)
            elif original is not None:
                survival.add(original.astype(weight.dtype, copy=False), trained, served)
        if not np.isfinite(stored).all():
            raise TrainingError(f"the model can't be exported in {dtype}: {name} is not finite in it.")
        add(name, stored)

    _visit_tensors(weights, names, write)
    hosts.on_first(lambda: shards.finish_with(carried))
    return survival


def still_in_mxfp4(weights: Weights, names: WeightNames, source: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    """Returns the stored tensors of each weight that the source has in MXFP4, or nothing if any weight has changed.

    A checkpoint has all its experts in that format or none, and rounding them to it again would undo their training.
    """
    packed: dict[str, list[Tensor]] = {}
    for path, weight in weights.items():
        parts = (source.get(names.canonical(name)) for name in names.tensors(path, weight.base.shape).values())
        for whole in dict.fromkeys(part.whole for part in parts if isinstance(part, Part)):
            if isinstance(whole, Mxfp4):
                packed.setdefault(path, []).extend([whole.blocks, whole.scales])
    changed: list[str] = []

    def compare(name: str, _: np.ndarray, trained: np.ndarray) -> None:
        if not changed and not np.array_equal(source[names.canonical(name)].read(()), trained):
            changed.append(name)

    for path in packed:
        _visit_tensors({path: weights[path]}, names, compare)
        if hosts.on_first(lambda: changed):
            return {}
    return packed


def copy_tensors(tensors: Sequence[Tensor], folder: epath.Path, stem: str) -> None:
    """Writes the tensors as a checkpoint of their own, which `list_tensors(folder, stem)` opens."""
    _Shards(folder, stem, {tensor.name: tensor.nbytes for tensor in tensors}).finish_with(tensors)


def check_weights(weights: Weights, names: WeightNames, stored: Mapping[str, Tensor]) -> float:
    """Raises unless the stored tensors are these weights, merged and rounded. Returns the largest rounding."""
    errors, tensors = [0.0], names.to_read(stored)

    def check(name: str, _: np.ndarray, trained: np.ndarray) -> None:
        tensor = tensors[names.canonical(name)]
        values = tensor.read(())
        if not rounding.is_rounded_from(values, trained):
            raise TrainingError(f"{tensor.file} is faulty: {name} does not read back as it was trained.")
        errors.append(float(abs(values - trained).max()))

    _visit_tensors(weights, names, check)
    return hosts.on_first(lambda: max(errors))


def write_adapter(
    trained: Weights, names: WeightNames, folder: epath.Path, config: Callable[[Collection[str]], Mapping[str, Any]]
) -> None:
    """Writes the parameters that LoRA trained, in float32. `config` makes the adapter's settings from their names."""
    tensors: dict[str, np.ndarray] = {}
    _visit_tensors(trained, names, lambda name, _, values: tensors.update({name: values}))

    def write() -> None:
        # peft unties the modules that it saves, so each needs its own copy.
        tensors.update({copy: tensors[name] for copy, name in names.tied.items() if name in tensors})
        _write_tensors(folder / peft.WEIGHTS, {peft.PREFIX + name: tensor for name, tensor in tensors.items()})
        companions.write_json(folder / peft.CONFIG, config(tensors))
        companions.copy_files(folder.parent, (*companions.TOKENIZER_FILES, companions.GENERATION), folder)

    hosts.on_first(write)


def device_bytes(shapes: Weights, names: WeightNames) -> int:
    """Returns the extra memory that an export needs on each device, which is what its largest tensor needs."""

    def tensor_bytes(path: str) -> int:
        return math.prod(shapes[path].base.shape[names.stacked_axes(path) :]) * shapes[path].base.dtype.itemsize

    path = max(shapes, key=tensor_bytes)
    index, leaves = (0,) * names.stacked_axes(path), jax.tree.leaves(shapes[path])
    needs = [layerwise.gatherer(leaf.sharding).lower(leaf, index).compile().memory_analysis() for leaf in leaves]
    return sum(need.output_size_in_bytes + need.temp_size_in_bytes for need in needs)


def _dtype_of_values(source: Mapping[str, Tensor]) -> str:
    """A config may name no dtype, or float32 for what are really 16-bit weights. The largest tensor shows which."""
    if not source:
        return "float32"
    largest = max(source.values(), key=lambda tensor: math.prod(tensor.shape))
    sample = largest.read((slice(0, min(64, largest.shape[0])),))
    if sample.dtype == np.float16:
        return "float16"
    return "bfloat16" if np.array_equal(sample, sample.astype(jnp.bfloat16)) else "float32"


def _visit_tensors(weights: Weights, names: WeightNames, visit: Visitor) -> None:
    """Calls `visit` on the first process with each tensor's name, its base values, and its merged values in float32.

    The devices only gather. The host does all arithmetic, so that the result depends on no mesh or kind of device.
    """

    def on_host(path: str, name: str, gathered: Mergeable) -> None:
        weight = jax.tree.map(values_of, jax.tree.map(np.asarray, gathered), is_leaf=is_lazy)
        base, merged = weight.base, weight.merged()
        if names.is_transposed(path):
            base, merged = base.T, merged.T
        visit(name, base, np.asarray(merged, np.float32, order="C"))

    for path, index, name in itertools.chain(*_contents(weights, names).values()):
        gathered = jax.block_until_ready(jax.tree.map(functools.partial(layerwise.gather, index=index), weights[path]))
        hosts.on_first(functools.partial(on_host, path, name, gathered))
        del gathered  # Frees the devices' copy before the next one is made.


def _contents(weights: Weights, names: WeightNames) -> dict[str, list[tuple[str, Index, str]]]:
    """Lists the tensors in the order of writing, each with the path, index and name of its parts. Most have one."""
    contents: dict[str, list[tuple[str, Index, str]]] = {}
    for path, weight in weights.items():
        for index, name in names.tensors(path, weight.base.shape).items():
            contents.setdefault(names.written_in(name), []).append((path, index, name))
    return contents


def _tensor_sizes(weights: Weights, names: WeightNames, dtype: str) -> dict[str, int]:
    """Returns the bytes of each tensor, in the order in which they are written."""
    itemsize = jnp.dtype(dtype).itemsize
    return {
        name: itemsize * sum(math.prod(weights[path].base.shape[len(index) :]) for path, index, _ in parts)
        for name, parts in _contents(weights, names).items()
    }


def _assign_files(stem: str, sizes: Mapping[str, int]) -> dict[str, str]:
    """Chooses the file of each tensor."""
    numbers, filled = {}, [0]
    for name, size in sizes.items():
        if filled[-1] and filled[-1] + size > SHARD_BYTES:
            filled.append(0)
        filled[-1] += size
        numbers[name] = len(filled)
    if len(filled) == 1:
        return dict.fromkeys(numbers, f"{stem}.safetensors")
    return {name: f"{stem}-{number:05d}-of-{len(filled):05d}.safetensors" for name, number in numbers.items()}


class _Shards:
    """Writes each file as soon as its last tensor has been added."""

    def __init__(self, folder: epath.Path, stem: str, sizes: Mapping[str, int]) -> None:
        self._folder, self._stem, self._files = folder, stem, _assign_files(stem, sizes)
        self._last_names = {file: name for name, file in self._files.items()}
        self._pending: dict[str, np.ndarray] = {}
        self._total_size = 0

    def add(self, name: str, tensor: np.ndarray) -> None:
        self._pending[name] = tensor
        self._total_size += tensor.nbytes
        if name == self._last_names[file := self._files[name]]:
            _write_tensors(self._folder / file, self._pending)
            self._pending = {}

    def finish_with(self, copies: Sequence[Tensor]) -> None:
        """Adds the last tensors, which are on disk, and writes the index."""
        for tensor in copies:
            self.add(tensor.name, tensor.read(()))
        if len(self._last_names) > 1:
            index = {"metadata": {"total_size": self._total_size}, "weight_map": self._files}
            companions.write_json(self._folder / f"{self._stem}.safetensors.index.json", index)


def _write_tensors(path: epath.Path, tensors: dict[str, np.ndarray]) -> None:
    files.write_atomically(path, safetensors.numpy.save(tensors, metadata={"format": "pt"}))
