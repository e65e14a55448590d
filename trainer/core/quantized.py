"""Matrices held in 4 or 8 bits, with the same values that bitsandbytes gives them.

A `Quantized` takes the place of an array in a parameter tree. It is a pytree, so its two arrays are scanned over,
sharded and checkpointed like any others. The arithmetic here works on NumPy arrays and on JAX arrays.

No library fits: bitsandbytes needs torch, and qwix 0.1.10 holds its codes as `uint4`, while checksums and exports need
whole bytes.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

FORMATS = ("nf4", "int8")

BLOCK = 64
"""In NF4, this many consecutive weights share a scale."""

# The 16 levels of NormalFloat (Dettmers et al., "QLoRA"): quantiles of a normal distribution, scaled to [-1, 1].
_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_MIDPOINTS = (_LEVELS[:-1] + _LEVELS[1:]) / 2
_TINY = np.float32(1e-30)  # Keeps a block of zeros from being divided by zero.


class LazyArray(struct.PyTreeNode):
    """A frozen parameter whose values exist only while a layer uses them. Casts leave it as it is."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        """The type that the parameter would have as a plain array."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def values(self) -> Any:
        """Returns a plain array: NumPy's if the leaves are NumPy's."""
        raise NotImplementedError


class Quantized(LazyArray):
    """Matrices `[..., out, in]` as integer codes, and the largest magnitude of each group of weights.

    Attributes:
        codes: In int8, one for each weight. In NF4, uint8 `[..., out, in / 2]`: the high four bits of a group's
            bytes hold the first half of the group, and the low four bits hold the second half.
        scales: `[..., out, groups]`. Each is the magnitude of one weight, so the weights' own type holds it exactly.
    """

    codes: Any
    scales: Any

    @classmethod
    def of(cls, weights: Any, format: str) -> Self:
        """Quantizes each matrix along the last two axes on its own."""
        exact = weights.astype(np.float32)
        codes, scales = _to_nf4(exact) if format == "nf4" else _to_int8(exact)
        return cls(codes, scales.astype(weights.dtype))

    @property
    def format(self) -> str:
        return "nf4" if self.codes.dtype == np.uint8 else "int8"

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, columns = self.codes.shape
        return (*leading, 2 * columns if self.format == "nf4" else columns)

    @property
    def dtype(self) -> np.dtype:
        return self.scales.dtype

    def values(self) -> Any:
        """Returns the weights in float32. The compiler fuses this with a cast that follows."""
        scales = self.scales.astype(np.float32)
        if self.format == "int8":
            return self.codes.astype(np.float32) * scales * np.float32(1 / 127)
        xp = np if isinstance(self.codes, np.ndarray) else jnp
        shifts = (4 - 4 * xp.arange(2)[:, None]).astype(np.uint8)  # A kernel can't hold a constant array.
        numbers = (self.codes.reshape(*scales.shape, 1, -1) >> shifts) & np.uint8(15)
        return (_levels(numbers) * scales[..., None, None]).reshape(self.shape)


def is_lazy(node: object) -> bool:
    return isinstance(node, LazyArray)


def values_of(parameter: Any) -> Any:
    """Returns a parameter as a plain array."""
    return parameter.values() if is_lazy(parameter) else parameter


def parameters_in(tree: Any) -> list[Any]:
    """Returns a tree's leaves, with each lazy array as one leaf."""
    return jax.tree.leaves(tree, is_leaf=is_lazy)


def count_parameters(tree: Any) -> int:
    return sum(leaf.size for leaf in parameters_in(tree))


def quantized_in(tree: Any) -> list[Quantized]:
    return [leaf for leaf in parameters_in(tree) if isinstance(leaf, Quantized)]


def regrouped(tree: Any) -> Any:
    """Puts the quantized arrays together again in nested dictionaries that were built from the names of leaves."""
    if not isinstance(tree, Mapping):
        return tree
    if tree.keys() == {"codes", "scales"} and getattr(tree["codes"], "dtype", None) in (np.uint8, np.int8):
        return Quantized(**tree)
    return {name: regrouped(child) for name, child in tree.items()}


def _to_int8(weights: Any) -> tuple[Any, Any]:
    scales = abs(weights).max(-1, keepdims=True)
    return (weights * (1 / scales.clip(min=_TINY) * 127)).round().astype(np.int8), scales


def _to_nf4(weights: Any) -> tuple[Any, Any]:
    xp = weights.__array_namespace__()
    *leading, rows, columns = weights.shape
    magnitudes = xp.pad(abs(weights).reshape(-1, rows * columns), ((0, 0), (0, -rows * columns % BLOCK)))
    largest = magnitudes.reshape(len(magnitudes), -1, BLOCK).max(-1)
    # A block may run on into the next row. Its scale is then repeated for shorter groups, which rows do hold whole.
    group = math.gcd(columns, BLOCK)
    scales = largest.repeat(BLOCK // group, -1)[:, : rows * columns // group].reshape(*leading, rows, -1)
    scaled = weights.reshape(*scales.shape, group) * (1 / scales.clip(min=_TINY))[..., None]
    numbers: Any = sum((scaled > midpoint).view(np.uint8) for midpoint in _MIDPOINTS)
    codes = numbers[..., : group // 2] * np.uint8(16) + numbers[..., group // 2 :]
    return codes.reshape(*leading, rows, -1), scales


def _levels(numbers: Any) -> Any:
    if isinstance(numbers, np.ndarray):
        return _LEVELS[numbers]
    # Each bit halves the candidates. Unlike a lookup, this is elementwise, which every device does quickly.
    # The first choice is a sum. `where` would broadcast the levels, and JAX would hoist those 16 whole matrices out of
    # the loop over layers and keep them.
    is_odd = (numbers & 1).astype(np.float32)
    candidates = [is_odd * odd + (1 - is_odd) * even for even, odd in _LEVELS.reshape(-1, 2)]
    for bit in (2, 4, 8):
        is_set = (numbers & bit) != 0
        candidates = [jnp.where(is_set, odd, even) for even, odd in zip(candidates[::2], candidates[1::2], strict=True)]
    return candidates[0]
