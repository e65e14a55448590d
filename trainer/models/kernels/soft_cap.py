"""The soft cap, which keeps logits or attention scores between -cap and cap. A cap of None changes nothing."""

import jax
import jax.numpy as jnp


def capped(scores: jax.Array, cap: jax.Array | float | None) -> jax.Array:
    return scores if cap is None else cap * jnp.tanh(scores / cap)


def before_cap(gradient: jax.Array, capped_scores: jax.Array, cap: jax.Array | float | None) -> jax.Array:
    """Turns the gradient of capped scores into that of the scores, for backward passes that are written by hand."""
    return gradient if cap is None else gradient * (1 - jnp.square(capped_scores / cap))
