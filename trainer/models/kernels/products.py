"""Matrix products."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from trainer.system import devices

# These give float32 results, whatever the type of the factors.
product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)


def times_transposed(x: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Returns `x @ weight.T` for `x` [T, I] and `weight` [..., I], in `dtype` or that of `x`.

    It has the form that the devices' compiler handles best.
    """
    weight = weight.astype(x.dtype)
    if len(x) == 1:  # The CPU compiler has a slow kernel for a matrix of one row, so make it a vector.
        return jnp.matmul(weight, x[0], preferred_element_type=dtype)[None]
    if len(x) <= devices.current().few_rows and x.dtype == jnp.float32:
        # The barrier keeps the compiler from swapping the factors back.
        return jnp.moveaxis(jax.lax.optimization_barrier(jnp.einsum("...i,ti->...t", weight, x)), -1, 0)
    return jnp.einsum("ti,...i->t...", x, weight, preferred_element_type=dtype)
