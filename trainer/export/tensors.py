"""A model's weights as a stream of named tensors. The devices gather each, and the first process receives it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import jax
import numpy as np

from trainer.core.quantized import LazyArray, is_lazy, values_of
from trainer.hf import layerwise
from trainer.hf.weight_names import Index, WeightNames
from trainer.system import hosts


class Mergeable(Protocol):
    """A pytree of a `base` array and whatever adapts it, as `trainer.models.layers.weights` makes them."""

    @property
    def base(self) -> jax.Array | LazyArray: ...

    def merged(self) -> np.ndarray: ...


Weights = Mapping[str, Mergeable]
"""A model's weights, by the dotted path of each one's base array."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class NamedTensor:
    """One tensor of a checkpoint, while its values are still on the devices.

    Attributes:
        name: Its name in the checkpoint.
        weight: The weight that holds it, which may be a stack of layers.
        index: Its place along the stacked axes.
        transposed: Whether the checkpoint holds it as `[in, out]`.
    """

    name: str
    weight: Mergeable
    index: Index
    transposed: bool

    @property
    def size(self) -> int:
        return math.prod(self.weight.base.shape[len(self.index) :])

    @property
    def is_quantized(self) -> bool:
        return is_lazy(self.weight.base)


@dataclasses.dataclass(frozen=True)
class Values:
    """A tensor on the host, laid out as the checkpoint holds it.

    Attributes:
        base: The weight without its adapter, in the dtype in which the model held it.
        trained: The weight with its adapter merged, in float32.
    """

    base: np.ndarray
    trained: np.ndarray


Receiver = Callable[[NamedTensor, Values], None]


def named_tensors(weights: Weights, names: WeightNames) -> list[NamedTensor]:
    """Lists the tensors in the order of writing, in which the parts of a fused tensor follow one another."""
    by_whole: dict[str, list[NamedTensor]] = {}
    for path, weight in weights.items():
        for index, name in names.tensors(path, weight.base.shape).items():
            tensor = NamedTensor(name=name, weight=weight, index=index, transposed=names.is_transposed(path))
            by_whole.setdefault(names.written_in(name), []).append(tensor)
    return [tensor for parts in by_whole.values() for tensor in parts]


def stream(tensors: Iterable[NamedTensor], receive: Receiver) -> None:
    """Calls `receive` on the first process with each tensor's values. Every process must call this.

    The devices only gather. The host does all arithmetic, so that the result depends on no mesh or kind of device.
    """

    def deliver(tensor: NamedTensor, gathered: Mergeable) -> None:
        on_host = jax.tree.map(np.asarray, gathered)
        weight = jax.tree.map(values_of, on_host, is_leaf=is_lazy)
        base, merged = weight.base, weight.merged()
        if tensor.transposed:
            base, merged = base.T, merged.T
        receive(tensor, Values(base, np.asarray(merged, np.float32, order="C")))

    for tensor in tensors:
        gathered = jax.tree.map(functools.partial(layerwise.gather, index=tensor.index), tensor.weight)
        hosts.on_first(functools.partial(deliver, tensor, jax.block_until_ready(gathered)))
        del gathered  # Frees the devices' copy before the next one is made.


def device_bytes(shapes: Weights, names: WeightNames) -> int:
    """Returns the extra memory that `stream` needs on each device, which is what the largest tensor needs."""

    def tensor_bytes(path: str) -> int:
        base = shapes[path].base
        return math.prod(base.shape[names.stacked_axes(path) :]) * base.dtype.itemsize

    def is_copied(path: str) -> bool:
        index = (0,) * names.stacked_axes(path)
        return not all(layerwise.is_whole(leaf, index) for leaf in jax.tree.leaves(shapes[path]))

    largest = max(filter(is_copied, shapes), key=tensor_bytes, default=None)
    if largest is None:
        return 0
    index = (0,) * names.stacked_axes(largest)
    total = 0
    for leaf in jax.tree.leaves(shapes[largest]):
        memory = layerwise.gatherer(leaf.sharding).lower(leaf, index).compile().memory_analysis()
        assert memory is not None
        total += memory.output_size_in_bytes + memory.temp_size_in_bytes
    return total


def without_padding(params: Mapping[str, jax.Array], names: WeightNames, rows: int) -> dict[str, jax.Array]:
    """Drops the last `rows` of each token table, since another program would give them probability."""
    shortened = dict(params)
    for path in names.token_tables:
        if rows and path in params:
            # A shortened table can't be split as it was, so it waits on the host and not whole on every device.
            shortened[path] = jax.device_get(layerwise.gather(params[path], ()))[:-rows]
    return shortened
