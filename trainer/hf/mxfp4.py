"""Reads MXFP4, the format of gpt-oss's experts: floats of four bits, of which each 32 share a power of two."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from trainer.errors import ModelError
from trainer.hf.checkpoint import Tensor, Window, whole_window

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
