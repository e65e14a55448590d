"""Moves a stacked parameter between the host and the devices one tensor at a time, so that neither holds it whole."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from trainer.hf.checkpoint import Window
from trainer.hf.weight_names import Index

Reader = Callable[[Index, Window], np.ndarray]


def load(leaf: Any, axes: int, read: Reader) -> jax.Array:
    """Loads an array like `leaf`, which has `axes` stacked axes. `read` returns a part of the tensor at an index."""
    sharding = getattr(leaf, "sharding", None)

    def tensor(index: Index) -> jax.Array:
        def part(window: Any) -> np.ndarray:
            return np.asarray(read(index, window), leaf.dtype)

        if sharding is None:
            return jax.device_put(part((slice(None),) * (len(leaf.shape) - axes)))
        return jax.make_array_from_callback(leaf.shape[axes:], _of_tensor(sharding, axes), part, leaf.dtype)

    if not axes:
        return tensor(())
    stack = jnp.zeros(leaf.shape, leaf.dtype, device=sharding)
    for index in np.ndindex(*leaf.shape[:axes]):
        # Without the wait, the host would read ahead of the devices and the tensors would pile up.
        stack = writer(sharding)(stack, tensor(index), index).block_until_ready()
    return stack


def gather(leaf: Any, index: Index) -> Any:
    """Returns the tensor at `index`, whole on every device. Every process must call this."""
    return gatherer(leaf.sharding)(leaf, index) if isinstance(leaf, jax.Array) else leaf[index]


# The index is an argument of these programs, so each is compiled once for all layers.


@functools.cache
def writer(sharding: Sharding | None) -> Any:
    def write(stack: jax.Array, tensor: jax.Array, index: Index) -> jax.Array:
        return jax.lax.dynamic_update_slice(stack, tensor[(None,) * len(index)], index + (0,) * tensor.ndim)

    return jax.jit(write, donate_argnums=0, out_shardings=sharding)


@functools.cache
def gatherer(sharding: Sharding) -> Any:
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
