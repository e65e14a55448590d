"""Lists the tensors of a safetensors checkpoint, and reads parts of them. Those in FP8 are read dequantized."""

import dataclasses
import json
import math
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from trainer.errors import ModelError
from trainer.hf import hub

STORED_AS = {"bfloat16": "BF16", "float16": "F16"}
FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}

_FP8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}

Window = tuple[slice, ...]
"""A part of a tensor. It takes all of the axes that it has no slice for."""


def whole_window(window: Window, axes: int) -> Window:
    """Returns the same window, with a slice for every axis."""
    return window + (slice(None),) * (axes - len(window))


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor on disk. Only the parts that are asked for are read."""

    file: pathlib.Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # Only BOOL has none in its name.
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def read(self, window: Window) -> np.ndarray:
        # The file is mapped for one tensor at a time, so what has been read doesn't stay resident.
        with safetensors.safe_open(self.file, "numpy") as file:
            if all(part.indices(size) == (0, size, 1) for part, size in zip(window, self.shape, strict=False)):
                return file.get_tensor(self.name)
            return file.get_slice(self.name)[window]


@dataclasses.dataclass(frozen=True)
class Fp8(Tensor):
    """The tensor that 8-bit floats and their scales stand for, in the dtype of the rest of its model.

    Attributes:
        codes: The 8-bit floats.
        scales: One factor for each block of them.
        block: The shape of a block. The last one along an axis may be smaller.
    """

    codes: Tensor
    scales: Tensor
    block: tuple[int, ...]

    def read(self, window: Window) -> np.ndarray:
        window = whole_window(window, len(self.shape))
        scales = self.scales.read(()).astype(np.float32).reshape(_grid(self.shape, self.block))
        for axis, part in enumerate(window):
            scales = scales.take(np.arange(self.shape[axis])[part] // self.block[axis], axis)
        return (self._mapped_codes()[window].astype(np.float32) * scales).astype(jnp.dtype(FLOATS[self.dtype]))

    def _mapped_codes(self) -> np.ndarray:
        """safetensors gives NumPy no 8-bit floats, so their place is read from the file's header."""
        with self.file.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell() + header[self.name]["data_offsets"][0]
        return np.asarray(np.memmap(self.file, np.uint8, "r", start, self.shape)).view(_FP8[self.codes.dtype])


def list_tensors(folder: pathlib.Path, stem: str = "model") -> dict[str, Tensor]:
    """Lists the tensors in `model.safetensors`, or in the files that its index names."""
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
    if any(tensor.dtype in _FP8 for tensor in tensors.values()):
        return _with_fp8_scaled(tensors, hub.read_json(folder / "config.json"))
    return tensors


def is_fp8(config: Mapping[str, Any]) -> bool:
    """Whether a `config.json` says that its matrices are stored in FP8."""
    return (config.get("quantization_config") or {}).get("quant_method") == "fp8"


def _with_fp8_scaled(stored: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Joins each tensor in FP8 with its scales. Activations are not quantized here, so their scales are left out."""
    of_activations = ("activation_scale", "input_scale")
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(of_activations)}
    block = (config.get("quantization_config") or {}).get("weight_block_size") or ()
    named = hub.dtype_of(config)
    dtype = next((code for code, name in FLOATS.items() if name == named), "BF16")
    for name, codes in stored.items():
        scales = stored.get(f"{name}_scale_inv") or stored.get(f"{name}_scale")  # Either is a factor.
        if codes.dtype in _FP8 and scales and scales.dtype in FLOATS:
            tensors[name] = Fp8(codes.file, name, codes.shape, dtype, codes, scales, _block_of(codes, scales, block))
            del tensors[scales.name]
    return tensors


def _block_of(codes: Tensor, scales: Tensor, configured: Sequence[int]) -> tuple[int, ...]:
    """The config's block, or if it names none, the one that divides the tensor evenly among its scales."""
    grid = (*scales.shape, *[1] * (len(codes.shape) - len(scales.shape)))
    even = tuple(size // count for size, count in zip(codes.shape, grid, strict=False))
    block = (*even[: len(even) - len(configured)], *configured)
    if 0 in block or _grid(codes.shape, block) != grid:
        raise ModelError(f"{scales.name} has shape {scales.shape}, which doesn't fit the {codes.shape} of its weight.")
    return block


def _grid(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.ceil(size / step) for size, step in zip(shape, block, strict=True))
