"""Writes parameters as the weights that transformers loads, and adapters as a folder that peft loads.

Every process must take part, since tensors are gathered from all, one at a time. Only the first one writes.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath

from trainer.errors import ConfigError, TrainingError, suggest
from trainer.hf import companions, layerwise, lora, rounding
from trainer.hf.loading import Tensor
from trainer.hf.weight_names import WeightNames
from trainer.system import files, hosts

SHARD_BYTES = 2 * 2**30

_DTYPES = ("float32", "bfloat16", "float16")
_MOST_PARAMETERS_IN_FLOAT32 = 10**9

Visitor = Callable[[str, np.ndarray, np.ndarray], None]


def choose_dtype(requested: str | None, parameter_count: int, config: Mapping[str, Any]) -> str:
    """Float32, which is exact, unless the model is large."""
    if requested is None:
        source = config.get("dtype") or config.get("torch_dtype")
        return source if parameter_count > _MOST_PARAMETERS_IN_FLOAT32 and source in _DTYPES else "float32"
    if requested not in _DTYPES:
        raise ConfigError(f"Weights can't be exported as {requested!r}. {suggest(requested, _DTYPES)}")
    return requested


def write_weights(
    params: Mapping[str, Any],
    names: WeightNames,
    folder: epath.Path,
    dtype: str,
    *,
    source: Mapping[str, Tensor],
    convert_unchanged: bool,
) -> rounding.Survival:
    """Writes flat parameters with their adapters merged, holding about one file on the host at a time.

    Args:
        source: The base model's tensors by canonical name. Those that training didn't change are copied.
        convert_unchanged: Whether the copies are cast to `dtype`. Otherwise they keep the source's.
    """
    paths = [path for path in params if not lora.is_adapter(path)]
    shards, survival = _Shards(folder, _assign_files(params, paths, names, dtype)), rounding.Survival()

    def write(name: str, weight: np.ndarray, trained: np.ndarray) -> None:
        tensor = source.get(names.canonical(name))
        original = tensor.read(()) if tensor and tensor.shape == trained.shape else None
        if original is not None and np.array_equal(original, trained):
            stored = original.astype(dtype) if convert_unchanged else original
        else:
            stored = rounding.round_stochastically(trained, jnp.dtype(dtype))
            if not np.array_equal(weight, trained):  # The update is an adapter's.
                survival.add(weight, trained, stored)
            elif original is not None:
                survival.add(original.astype(weight.dtype, copy=False), trained, stored)
        if not np.isfinite(stored).all():
            raise TrainingError(f"the model can't be exported in {dtype}: {name} is not finite in it.")
        shards.add(name, stored)

    _visit_tensors(params, paths, names, write)
    hosts.on_first(shards.write_index)
    return survival


def check_weights(params: Mapping[str, Any], names: WeightNames, stored: Mapping[str, Tensor]) -> float:
    """Raises unless the tensors, by name, are these parameters merged and rounded. Returns the largest rounding."""
    errors = [0.0]

    def check(name: str, _: np.ndarray, trained: np.ndarray) -> None:
        values = stored[name].read(())
        if not rounding.is_rounded_from(values, trained):
            raise TrainingError(f"{stored[name].file} is faulty: {name} does not read back as it was trained.")
        errors.append(float(abs(values - trained).max()))

    _visit_tensors(params, [path for path in params if not lora.is_adapter(path)], names, check)
    return hosts.on_first(lambda: max(errors))


def write_adapter(
    params: Mapping[str, Any], names: WeightNames, folder: epath.Path, base: str, in_full: Sequence[str]
) -> None:
    """Writes the adapters, and the parameters that were trained `in_full`, in float32. They apply to `base`."""
    paths = [*(path for path in params if path.endswith((lora.DOWN, lora.UP))), *in_full]
    config = lora.peft_config(params, names, base)
    tensors: dict[str, np.ndarray] = {}
    _visit_tensors(params, paths, names, lambda name, _, trained: tensors.update({name: trained}))

    def write() -> None:
        # peft unties the modules that it saves, so each needs its own copy.
        tensors.update({copy: tensors[name] for copy, name in names.tied.items() if name in tensors})
        _write_tensors(folder / "adapter_model.safetensors", {lora.PEFT_PREFIX + n: t for n, t in tensors.items()})
        companions.write_json(folder / "adapter_config.json", config | lora.peft_modules(tensors))
        companions.copy_files(folder.parent, (*companions.TOKENIZER_FILES, companions.GENERATION), folder)

    hosts.on_first(write)


def device_bytes(shapes: Mapping[str, jax.ShapeDtypeStruct], names: WeightNames) -> int:
    """What an export needs on each device beside the parameters, from compiling its program for the largest tensor."""

    def tensor_bytes(path: str) -> int:
        return math.prod(shapes[path].shape[names.stacked_axes(path) :]) * shapes[path].dtype.itemsize

    path = max(shapes, key=tensor_bytes)
    index = (0,) * names.stacked_axes(path)
    programs = [layerwise.gatherer(leaf.sharding).lower(leaf, index).compile() for leaf in lora.parts(shapes, path)]
    needs = [program.memory_analysis() for program in programs]
    return sum(need.output_size_in_bytes + need.temp_size_in_bytes for need in needs)


def _visit_tensors(params: Mapping[str, Any], paths: Iterable[str], names: WeightNames, visit: Visitor) -> None:
    """Gives `visit`, on the first process, each tensor's name, its weight, and that in float32 with its adapter.

    The devices only gather. All arithmetic is the host's, so that the result depends on no mesh or kind of device.
    """

    def on_host(path: str, name: str, gathered: list[Any]) -> None:
        weight, *adapter = map(np.asarray, gathered)
        trained = lora.merge(weight, *adapter) if adapter else weight
        if names.is_transposed(path):
            weight, trained = weight.T, trained.T
        visit(name, weight, np.asarray(trained, np.float32, order="C"))

    for path in paths:
        for index, name in names.tensors(path, params[path].shape).items():
            gathered = jax.block_until_ready([layerwise.gather(leaf, index) for leaf in lora.parts(params, path)])
            hosts.on_first(functools.partial(on_host, path, name, gathered))
            del gathered  # Frees the devices' copy before the next one is made.


def _assign_files(params: Mapping[str, Any], paths: Iterable[str], names: WeightNames, dtype: str) -> dict[str, str]:
    """The file of each tensor."""
    numbers, sizes = {}, [0]
    for path in paths:
        tensors = names.tensors(path, params[path].shape)
        size = params[path].size // len(tensors) * jnp.dtype(dtype).itemsize
        for name in tensors.values():
            if sizes[-1] and sizes[-1] + size > SHARD_BYTES:
                sizes.append(0)
            sizes[-1] += size
            numbers[name] = len(sizes)
    if len(sizes) == 1:
        return dict.fromkeys(numbers, "model.safetensors")
    return {name: f"model-{number:05d}-of-{len(sizes):05d}.safetensors" for name, number in numbers.items()}


class _Shards:
    """Writes each file as soon as its last tensor has been added."""

    def __init__(self, folder: epath.Path, file_of: Mapping[str, str]) -> None:
        self._folder, self._files = folder, file_of
        self._last_names = {file: name for name, file in file_of.items()}
        self._pending: dict[str, np.ndarray] = {}
        self._total_size = 0

    def add(self, name: str, tensor: np.ndarray) -> None:
        self._pending[name] = tensor
        self._total_size += tensor.nbytes
        if name == self._last_names[file := self._files[name]]:
            _write_tensors(self._folder / file, self._pending)
            self._pending = {}

    def write_index(self) -> None:
        if len(self._last_names) > 1:
            index = {"metadata": {"total_size": self._total_size}, "weight_map": self._files}
            companions.write_json(self._folder / "model.safetensors.index.json", index)


def _write_tensors(path: epath.Path, tensors: dict[str, np.ndarray]) -> None:
    files.write_atomically(path, safetensors.numpy.save(tensors, metadata={"format": "pt"}))
