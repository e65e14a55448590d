"""Attention sinks. A head's sink is one more score in each of its softmaxes, for a key whose value is zero.

A sink changes only the normalizer. So a kernel can run without it, and the kernel's backward pass needs no change.
"""

import jax
import jax.numpy as jnp


def with_sinks(output: jax.Array, logsumexp: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Corrects an output and the logsumexp of its scores. The three arrays must broadcast against each other."""
    return (output * jax.nn.sigmoid(logsumexp - sinks)).astype(output.dtype), jnp.logaddexp(logsumexp, sinks)


def sink_gradient(sinks: jax.Array, logsumexp: jax.Array, mean_d_weight: jax.Array) -> jax.Array:
    """Takes each query's corrected logsumexp, and the product of its output with that output's gradient."""
    by_query = -jnp.exp(sinks - logsumexp) * mean_d_weight
    return by_query.sum([axis for axis, size in enumerate(sinks.shape) if size == 1], keepdims=True)
