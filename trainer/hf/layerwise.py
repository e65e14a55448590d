"""Moves a stacked parameter between the host and the devices one tensor at a time, so that neither holds it whole."""

import concurrent.futures
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from trainer.core.quantized import BLOCK, Quantized
from trainer.hf.checkpoint import Window
from trainer.hf.weight_names import Index

Reader = Callable[[Index, Window], np.ndarray]
Shaped = jax.Array | jax.ShapeDtypeStruct


def load(leaf: Shaped | Quantized, axes: int, read: Reader) -> jax.Array | Quantized:
    """Loads a parameter like `leaf`, which has `axes` stacked axes. `read` returns a part of the tensor at an index."""

    def tensor(index: Index) -> jax.Array | Quantized:
        if isinstance(leaf, Quantized):
            arrays = read_quantized(leaf, read, index)
            return jax.tree.map(lambda like, array: _put(like, axes, array.__getitem__), leaf, arrays)
        return _put(leaf, axes, functools.partial(read, index))

    def write(index: Index, like: Shaped, stack: jax.Array, tensor: jax.Array) -> jax.Array:
        # Without the wait, the host would read ahead of the devices and the tensors would pile up.
        return writer(_sharding_of(like))(stack, tensor, index).block_until_ready()

    if not axes:
        return tensor(())
    stack = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=_sharding_of(like)), leaf)
    for index in np.ndindex(*leaf.shape[:axes]):
        stack = jax.tree.map(functools.partial(write, index), leaf, stack, tensor(index))
    return stack


def read_quantized(like: Quantized, read: Reader, index: Index) -> Quantized:
    """Quantizes a whole tensor. The host does so, and the result is then the same for any mesh and kind of device."""
    tensor = np.asarray(read(index, (slice(None),) * (like.ndim - len(index))), like.dtype)
    # A piece of this many rows holds whole blocks, and fits in the processor's cache.
    pieces = np.split(tensor, range(BLOCK, tensor.shape[-2], BLOCK), axis=-2)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        done = pool.map(lambda piece: Quantized.of(piece, like.format), pieces)
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-2), *done)


def _put(like: Shaped, axes: int, read: Callable[[Window], np.ndarray]) -> jax.Array:
    """Puts one tensor of a stack on the devices."""

    def part(window: Window | None) -> np.ndarray:
        return np.asarray(read(window or ()), like.dtype)

    if (sharding := _sharding_of(like)) is None:
        return jax.device_put(part((slice(None),) * (len(like.shape) - axes)))
    return jax.make_array_from_callback(like.shape[axes:], _of_tensor(sharding, axes), part, like.dtype)


def _sharding_of(like: Shaped) -> Sharding | None:
    return getattr(like, "sharding", None)


def gather(leaf: jax.Array | np.ndarray, index: Index) -> jax.Array | np.ndarray:
    """Returns the tensor at `index`, whole on every device. Every process must call this."""
    if not isinstance(leaf, jax.Array):
        return leaf[index]
    return leaf if is_whole(leaf, index) else gatherer(leaf.sharding)(leaf, index)


def is_whole(leaf: Shaped, index: Index) -> bool:
    """Whether every device already holds that tensor as an array of its own, so that it needs no copy."""
    return not index and leaf.sharding.is_fully_replicated


# The index is an argument of these programs, so each is compiled once for all layers.


@functools.cache
def writer(sharding: Sharding | None) -> jax.stages.Wrapped:
    def write(stack: jax.Array, tensor: jax.Array, index: Index) -> jax.Array:
        return jax.lax.dynamic_update_slice(stack, tensor[(None,) * len(index)], index + (0,) * tensor.ndim)

    return jax.jit(write, donate_argnums=0, out_shardings=sharding)


@functools.cache
def gatherer(sharding: Sharding) -> jax.stages.Wrapped:
    def take(stack: jax.Array, index: Index) -> jax.Array:
        # Indexed by arrays, and not by scalars, a stack stays split even if it is split along its stacked axes. The
        # devices then add up their parts, which as integers keeps every bit.
        bits = stack.view(f"uint{8 * stack.dtype.itemsize}")[tuple(jnp.reshape(place, 1) for place in index)]
        tensor = bits.view(stack.dtype).reshape(stack.shape[len(index) :])
        # This keeps the compiler from gathering the stack first and slicing it afterwards.
        return jax.lax.with_sharding_constraint(tensor, _of_tensor(sharding, len(index)))

    whole = NamedSharding(sharding.mesh, PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding
    return jax.jit(take, out_shardings=whole)


def _of_tensor(sharding: Sharding, axes: int) -> Sharding:
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[axes:]))
    return sharding
