"""Rounds trained weights to a narrower dtype without losing the update, and measures how much of it is left.

A fine-tune moves most weights by far less than the gap between two bfloat16 numbers, so rounding to the nearest puts
them back where they started. Stochastic rounding moves a matching share of them by a whole gap instead.
"""

import concurrent.futures
import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import TypeVar

import numpy as np

T = TypeVar("T")

_BLOCK = 2**18  # Small enough for the processor's cache. Changing it changes the random draws.
_LEAST_SHARE_KEPT = 0.9


def round_stochastically(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Takes each float32 value to one of its two neighbors in `dtype`, with odds that leave its expectation as it is.

    The values themselves are the seed: equal weights give equal bytes, and other weights get independent draws.
    """
    if values.dtype == dtype:
        return values

    def round_block(block: np.ndarray, result: np.ndarray) -> None:
        near, far = _neighbors(block, dtype)
        draws = np.random.PCG64(zlib.crc32(block.data)).random_raw(len(block)).astype(np.uint32).astype(np.float32)
        near_value = near.astype(np.float32)
        with np.errstate(invalid="ignore"):
            goes_far = draws * 2.0**-32 * abs(far.astype(np.float32) - near_value) < abs(block - near_value)
        result[:] = np.where(goes_far, far, near)

    rounded = np.empty(values.shape, dtype)
    _map_blocks(round_block, values, rounded)
    return rounded


def is_rounded_from(stored: np.ndarray, values: np.ndarray) -> bool:
    """Whether each stored number is one of the two neighbors of its float32 value."""

    def check(block: np.ndarray, values: np.ndarray) -> bool:
        near, far = _neighbors(values, block.dtype)
        return bool(((block == near) | (block == far)).all())

    return np.array_equal(stored, values) if stored.itemsize > 2 else all(_map_blocks(check, stored, values))


@dataclasses.dataclass
class Survival:
    """Compares the update that a server loads with the trained one, each as one long vector."""

    update: float = 0.0
    """The squared norm of the trained update."""
    error: float = 0.0
    """The squared norm of what rounding added."""
    overlap: float = 0.0
    """The dot product of the two."""

    def add(self, start: np.ndarray, trained: np.ndarray, stored: np.ndarray) -> None:
        def sums(start: np.ndarray, trained: np.ndarray, stored: np.ndarray) -> list[float]:
            update = trained - start.astype(np.float32)
            error = stored.astype(np.float32) - trained
            return [float((update * update).sum()), float((error * error).sum()), float((update * error).sum())]

        for update, error, overlap in _map_blocks(sums, start, trained, stored):
            self.update += update
            self.error += error
            self.overlap += overlap

    @property
    def share_kept(self) -> float:
        """The length of the exported update along the trained one, as a share of that one's."""
        return 1 + self.overlap / self.update

    def describe(self, dtype: str) -> str:
        """Says what is left of the update. The figures for float32 are those of the weights rounded to bfloat16."""
        kept = f"keeps {self.share_kept:.1%} of the update"
        if self.error:
            kept += f", and rounding adds noise of {math.sqrt(self.error / self.update):.2g} times its norm"
        if dtype == "float32":
            said = f"In float32 the export is exact. A server that loads it in bfloat16 {kept}."
            advice = "For such a server, export it with --dtype=bfloat16."
        else:
            said = f"In {dtype} the export {kept}."
            advice = "Export it with --dtype=float32, and serve it in float32."
        return f"{said} {advice}" if self.share_kept < _LEAST_SHARE_KEPT else said


def _neighbors(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The nearest number in a 16-bit dtype, and the next one on the value's other side. Both, if it is exact."""
    with np.errstate(over="ignore", invalid="ignore"):
        near = values.astype(dtype)
        outwards = np.sign(abs(values) - abs(near.astype(np.float32))).astype(np.int16)
    # Floats of one sign are ordered as their bits are.
    return near, (near.view(np.int16) + outwards).view(dtype)


def _map_blocks(function: Callable[..., T], *arrays: np.ndarray) -> list[T]:
    flat = [array.reshape(-1) for array in arrays]
    blocks = [[array[start : start + _BLOCK] for start in range(0, array.size, _BLOCK)] for array in flat]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(function, *blocks))
