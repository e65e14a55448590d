"""Lists the tensors of a safetensors checkpoint, and reads parts of them.

A tensor that is stored in FP8 or MXFP4, or with all experts in one, is read as the plain tensors that it stands for.
"""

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


# FP8.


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


# MXFP4, the format of gpt-oss's experts: floats of four bits, of which each 32 share a power of two.

_BLOCK = 32
_EXPONENT_BIAS = 127
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = np.stack([_VALUES[np.arange(256) % 16], _VALUES[np.arange(256) // 16]], -1)  # A byte's low half comes first.


@dataclasses.dataclass(frozen=True)
class Mxfp4(Tensor):
    """The tensor `[experts, inputs, outputs]` that two stored ones stand for. bfloat16 holds its values exactly.

    Attributes:
        blocks: Bytes `[experts, outputs, inputs / 32, 16]`.
        scales: The exponent of each block.
    """

    blocks: Tensor
    scales: Tensor

    def read(self, window: Window) -> np.ndarray:
        experts, inputs, outputs = whole_window(window, 3)
        blocks, scales = self.blocks.read((experts, outputs)), self.scales.read((experts, outputs))
        values = _PAIRS.take(blocks, axis=0).reshape(*scales.shape, _BLOCK)
        values *= np.ldexp(np.float32(1), scales.astype(np.int32) - _EXPONENT_BIAS)[..., None]
        return values.reshape(*scales.shape[:2], -1)[..., inputs].astype(jnp.bfloat16).swapaxes(1, 2)


def dequantized(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replaces each pair `NAME_blocks` and `NAME_scales` with `NAME`. Nothing is read yet."""
    tensors = dict(stored)
    for name in (name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")):
        if f"{name}_scales" in stored:
            tensors[name] = _paired(name, tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales"))
    return tensors


def _paired(name: str, blocks: Tensor, scales: Tensor) -> Mxfp4:
    if {blocks.dtype, scales.dtype} != {"U8"} or len(scales.shape) != 3 or blocks.shape != (*scales.shape, _BLOCK // 2):
        found = " and ".join(f"{part.name} is {part.dtype} {list(part.shape)}" for part in (blocks, scales))
        raise ModelError(f"{found}. In MXFP4 they are U8 [experts, outputs, n, 16] and U8 [experts, outputs, n].")
    experts, outputs, count = scales.shape
    return Mxfp4(blocks.file, name, (experts, count * _BLOCK, outputs), "BF16", blocks, scales)


# Tensors that hold a layer's experts together. They are read and written as if each expert had tensors of its own.


@dataclasses.dataclass(frozen=True)
class Fused:
    """Describes a tensor `MODULE.name`, `[experts, outputs, ...]`, that stands for the tensors `MODULE.N.part`.

    Attributes:
        name: The end of the tensor's name.
        parts: The ends of the names of one expert's tensors. They share the outputs equally, in this order.
        interleaved: Whether the parts take turns. Otherwise each has one stretch of the outputs.
        transposed: Whether the tensor is `[experts, inputs, outputs]`.
        plain_shape: If set, a tensor whose experts have this shape is read as not `transposed`.
    """

    name: str
    parts: tuple[str, ...]
    interleaved: bool = False
    transposed: bool = False
    plain_shape: tuple[int, int] | None = None

    def turned(self, shape: tuple[int, int]) -> "Fused":
        """For experts `[outputs, inputs]` that are published transposed. As in transformers, their shape decides."""
        return dataclasses.replace(self, transposed=shape[0] != shape[1], plain_shape=shape)

    def holder(self, name: str) -> str | None:
        """Returns the name of the tensor that would hold this one, if it is one of the parts."""
        found = re.fullmatch(r"(.*\.experts)\.\d+\.(.*)", name)
        return f"{found[1]}.{self.name}" if found and found[2] in self.parts else None

    def describes(self, name: str) -> bool:
        return name.endswith(f".experts.{self.name}")

    def split(self, whole: Tensor) -> dict[str, Tensor]:
        """Returns the parts by name. Nothing is read yet."""
        experts, *shape = whole.shape
        if transposed := self.transposed and tuple(shape) != self.plain_shape:
            shape.reverse()
        if not shape or shape[0] % len(self.parts):
            raise ModelError(f"{whole.name} has shape {whole.shape}, which can't hold {' and '.join(self.parts)}.")
        module = whole.name.removesuffix(self.name)
        parts: dict[str, Tensor] = {}
        for expert in range(experts):
            for part, rows in self._rows(shape[0]).items():
                parts[f"{module}{expert}.{part}"] = ExpertSlice(
                    file=whole.file,
                    name=whole.name,
                    shape=(len(rows), *shape[1:]),
                    dtype=whole.dtype,
                    whole=whole,
                    expert=expert,
                    rows=rows,
                    transposed=transposed,
                )
        return parts

    def join(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        """Makes a tensor from all of its parts. If their types differ, it is float32."""
        first, *others = parts.values()
        dtype = first.dtype if all(other.dtype == first.dtype for other in others) else np.dtype(np.float32)
        shape = (len(self.parts) * len(first), *first.shape[1:])
        whole = np.empty((len(parts) // len(self.parts), *(shape[::-1] if self.transposed else shape)), dtype)
        rows = self._rows(shape[0])
        by_output = whole.swapaxes(1, 2) if self.transposed else whole
        for name, values in parts.items():
            expert, _, part = name.rpartition(".experts.")[2].partition(".")
            by_output[int(expert)][rows[part]] = values
        return whole

    def _rows(self, outputs: int) -> dict[str, range]:
        """Which of an expert's outputs belong to each part."""
        if self.interleaved:
            return {part: range(n, outputs, len(self.parts)) for n, part in enumerate(self.parts)}
        size = outputs // len(self.parts)
        return {part: range(n * size, (n + 1) * size) for n, part in enumerate(self.parts)}


@dataclasses.dataclass(frozen=True)
class ExpertSlice(Tensor):
    """Some outputs of one expert, as `[outputs, ...]`. Its `name` is that of the whole tensor."""

    whole: Tensor
    expert: int
    rows: range
    transposed: bool

    def read(self, window: Window) -> np.ndarray:
        outputs, *inputs = whole_window(window, len(self.shape))
        rows = self.rows[outputs]
        expert = slice(self.expert, self.expert + 1)
        span = slice(rows[0], rows[-1] + 1)
        if self.transposed:
            return self.whole.read((expert, *inputs, span))[0].T[:: rows.step]
        return self.whole.read((expert, span, *inputs))[0][:: rows.step]
