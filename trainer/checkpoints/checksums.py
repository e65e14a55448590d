"""Checksums of arrays. They are computed on the devices, and don't depend on how the arrays are sharded."""

import functools
import math
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from trainer.system import files


def checksums(arrays: Mapping[str, jax.Array], as_float32: Collection[str] = ()) -> dict[str, int]:
    """Returns a checksum of each array. Those named in `as_float32` are first widened, so their dtype is ignored."""
    return {name: int(value) for name, value in jax.device_get(_checksums(dict(arrays), frozenset(as_float32))).items()}


def digest_of(arrays: Mapping[str, jax.Array], as_float32: Collection[str] = ()) -> str:
    return files.digest(sorted(checksums(arrays, as_float32).items()))


@functools.partial(jax.jit, static_argnums=1)
def _checksums(arrays: dict[str, jax.Array], as_float32: frozenset[str]) -> dict[str, jax.Array]:
    return {name: _checksum(x.astype(jnp.float32) if name in as_float32 else x) for name, x in arrays.items()}


def _checksum(array: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag])
    if array.dtype != bool:
        array = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{min(32, 8 * array.dtype.itemsize)}"))
    words = array.astype(jnp.uint32)
    position = jnp.uint32(0)
    for axis in range(words.ndim):
        stride = jnp.uint32(math.prod(words.shape[axis + 1 :]) % 2**32)
        position += jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis) * stride
    # Each step is invertible, so no change to a single word goes unseen; the position makes order count.
    mixed = (words + position) * jnp.uint32(0x9E3779B1)
    return ((mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)).sum(dtype=jnp.uint32)
