"""Writes parameters as a folder that transformers loads, and adapters as one that peft loads.

Every process must take part, since weights are gathered from all. Only the first one writes.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath
from jax.experimental import multihost_utils

from trainer import hosts
from trainer.errors import ConfigError, suggest
from trainer.models import lora
from trainer.models.weight_names import WeightNames

TOKENIZER_FILES = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
)
COMPANION_FILES = ("generation_config.json", "*processor_config.json")
SHARD_BYTES = 2 * 2**30

_DTYPES = ("float32", "bfloat16", "float16")
_MOST_PARAMETERS_IN_FLOAT32 = 10**9


def choose_dtype(requested: str | None, parameter_count: int, config: Mapping[str, Any]) -> str:
    """Float32 unless the model is large, because bfloat16 rounds small updates away."""
    if requested is None:
        source = config.get("dtype") or config.get("torch_dtype")
        return source if parameter_count > _MOST_PARAMETERS_IN_FLOAT32 and source in _DTYPES else "float32"
    if requested not in _DTYPES:
        raise ConfigError(f"Weights can't be exported as {requested!r}. {suggest(requested, _DTYPES)}")
    return requested


def write_weights(params: Mapping[str, Any], names: WeightNames, folder: epath.Path, dtype: str) -> None:
    """Writes flat parameters with their adapters merged, holding about one file on the host at a time."""
    paths = [path for path in params if not lora.is_adapter(path)]
    shard_of, sizes = {}, [0]
    for path in paths:
        tensors = names.tensors(path, params[path].shape)
        size = params[path].size // len(tensors) * jnp.dtype(dtype).itemsize
        for name in tensors.values():
            if sizes[-1] and sizes[-1] + size > SHARD_BYTES:
                sizes.append(0)
            sizes[-1] += size
            shard_of[name] = len(sizes)
    count = len(sizes)
    files = {name: f"model-{shard:05d}-of-{count:05d}.safetensors" for name, shard in shard_of.items()}
    last_names = {file: name for name, file in files.items()}
    pending = {}
    for path in paths:
        for name, tensor in _split(path, _to_host(lora.merged(params, path)), names).items():
            pending[name] = np.ascontiguousarray(tensor, jnp.dtype(dtype))
            if name == last_names[files[name]]:
                _write_tensors(folder / (files[name] if count > 1 else "model.safetensors"), pending)
                pending = {}
    if count > 1:
        write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": sum(sizes)}, "weight_map": files}
        )


def write_adapter(params: Mapping[str, Any], names: WeightNames, folder: epath.Path, base: str) -> None:
    """Writes the adapters and the heads, in float32. `base` is the model that they apply to."""
    trained = {path: _to_host(leaf) for path, leaf in params.items() if lora.is_adapter(path) or names.is_head(path)}
    tensors = {
        lora.PEFT_PREFIX + name: np.ascontiguousarray(tensor, np.float32)
        for path, leaf in trained.items()
        if not path.endswith(lora.SCALE)
        for name, tensor in _split(path, leaf, names).items()
    }
    _write_tensors(folder / "adapter_model.safetensors", tensors)
    write_json(folder / "adapter_config.json", lora.peft_config(trained, names, base))


def write_json(path: epath.Path, content: Mapping[str, Any]) -> None:
    _write(path, (json.dumps(content, indent=2) + "\n").encode())


def copy_files(source: epath.PathLike, patterns: Iterable[str], folder: epath.Path) -> None:
    """Copies the files that `folder` lacks."""
    for pattern in patterns if hosts.is_first() else ():
        for path in epath.Path(source).glob(pattern):
            if not path.is_dir() and not (folder / path.name).exists():
                _write(folder / path.name, path.read_bytes())


def _split(path: str, leaf: np.ndarray, names: WeightNames) -> dict[str, np.ndarray]:
    leaf = leaf.swapaxes(-1, -2) if names.is_transposed(path) else leaf
    return {name: leaf[index] for index, name in names.tensors(path, leaf.shape).items()}


def _to_host(leaf: Any) -> np.ndarray:
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        leaf = multihost_utils.process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def _write_tensors(path: epath.Path, tensors: dict[str, np.ndarray]) -> None:
    _write(path, safetensors.numpy.save(tensors, metadata={"format": "pt"}))


def _write(path: epath.Path, content: bytes) -> None:
    if hosts.is_first():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
