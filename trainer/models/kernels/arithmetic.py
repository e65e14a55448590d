"""What the kernels and the layers compute alike: matrix products, the soft cap and attention sinks.

The soft cap keeps logits or attention scores between -cap and cap. A cap of None changes nothing.

A head's sink is one more score in each of its softmaxes, for a key whose value is zero. It changes only the normalizer.
So a kernel can run without it, and the kernel's backward pass needs no change.
"""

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


def capped(scores: jax.Array, cap: jax.Array | float | None) -> jax.Array:
    return scores if cap is None else cap * jnp.tanh(scores / cap)


def before_cap(gradient: jax.Array, capped_scores: jax.Array, cap: jax.Array | float | None) -> jax.Array:
    """Turns the gradient of capped scores into that of the scores, for backward passes that are written by hand."""
    return gradient if cap is None else gradient * (1 - jnp.square(capped_scores / cap))


def with_sinks(output: jax.Array, logsumexp: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Corrects an output and the logsumexp of its scores. The three arrays must broadcast against each other."""
    return (output * jax.nn.sigmoid(logsumexp - sinks)).astype(output.dtype), jnp.logaddexp(logsumexp, sinks)


def sink_gradient(sinks: jax.Array, logsumexp: jax.Array, mean_d_weight: jax.Array) -> jax.Array:
    """Takes each query's corrected logsumexp, and the product of its output with that output's gradient."""
    by_query = -jnp.exp(sinks - logsumexp) * mean_d_weight
    return by_query.sum([axis for axis, size in enumerate(sinks.shape) if size == 1], keepdims=True)
