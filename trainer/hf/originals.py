"""Puts a checkpoint's own weights back in the place of quantized ones, without ever holding them all."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct

from trainer.core.quantized import LazyArray, Quantized
from trainer.hf import layerwise
from trainer.hf.layerwise import Reader
from trainer.hf.weight_names import Index
from trainer.system import hosts


class OnDisk(LazyArray):
    """A parameter whose tensors are read each time that they are used, so a model can run without fitting.

    Attributes:
        numbers: The number of each tensor. It has the parameter's stacked axes, so a scan picks a layer's own.
        read: Returns the tensor with a number.
        tensor: The shape of one tensor, and its type on a device.
    """

    numbers: Any
    read: Callable[[int], np.ndarray] = struct.field(pytree_node=False)
    tensor: jax.ShapeDtypeStruct = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.numbers.shape, *self.tensor.shape)

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype

    def values(self) -> Any:
        read, shape, dtype = self.read, self.shape, self.dtype

        def on_host(numbers: Any) -> np.ndarray:
            return np.stack([read(number) for number in np.asarray(numbers).flat]).reshape(shape)

        if not isinstance(self.numbers, jax.Array):
            return on_host(self.numbers)
        result = jax.ShapeDtypeStruct(shape, dtype)
        return jax.pure_callback(lambda numbers: on_host(numbers).astype(dtype, copy=False), result, self.numbers)


def original_of(parameter: Any, axes: int, read: Reader) -> Any:
    """Returns what `read` gives if the parameter was quantized from that, and otherwise the parameter itself.

    The source may have changed since the run read it, or an `init_transform` may have loaded other weights. So each
    tensor is quantized again and compared. Every process must call this.
    """
    if not isinstance(parameter, Quantized):
        return parameter

    def is_same(index: Index, held: Quantized) -> bool:
        again = layerwise.read_quantized(parameter, read, index)
        return np.array_equal(again.codes, held.codes) and np.array_equal(again.scales, held.scales)

    indices, whole = list(np.ndindex(*parameter.shape[:axes])), (slice(None),) * (parameter.ndim - axes)
    for index in indices:
        held = jax.tree.map(functools.partial(layerwise.gather, index=index), parameter)
        if not hosts.on_first(functools.partial(is_same, index, held)):
            return parameter
    numbers = np.arange(len(indices), dtype=np.int32).reshape(parameter.shape[:axes])
    tensor = jax.ShapeDtypeStruct(parameter.shape[axes:], parameter.dtype)
    return OnDisk(numbers, lambda number: read(indices[number], whole), tensor)
