"""The cache of layers that convolve or recur. Its size doesn't depend on the number of tokens so far.

Shapes: L layers, R rows, C channels, T taps of the convolution, H heads with keys of size K and values of size V.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from trainer.models.decoder.mixers import Mixer


class State(NamedTuple):
    """What is left of each row's tokens so far."""

    recent: jax.Array
    """[L, R, C, T - 1]: the last inputs of the convolution, oldest first."""
    memory: jax.Array | None
    """[L, R, H, K, V], in float32."""

    @classmethod
    def empty(cls, sizes: Mixer, depth: int, rows: int, dtype: DTypeLike) -> Self:
        memory = None if sizes.memory is None else jnp.zeros((depth, rows, *sizes.memory), jnp.float32)
        return cls(jnp.zeros((depth, rows, sizes.channels, sizes.taps - 1), dtype), memory)

    def written(self, new: Self, rows: jax.Array, places: jax.Array) -> Self:
        """The layers return the state of every row, so nothing is left of the old one."""
        return new

    def started(self, prompts: Self, starts: jax.Array, sources: jax.Array) -> Self:
        """Gives each row that `starts` a copy of the row `sources` [R] of the prompts, or zeros if there is none."""

        def start(old: jax.Array, shared: jax.Array) -> jax.Array:
            copies = shared.at[:, sources].get(mode="fill", fill_value=0)
            return jnp.where(starts.reshape(-1, *[1] * (old.ndim - 2)), copies, old)

        return jax.tree.map(start, self, prompts)

    def reading(self, prompts: Self | None, readers: jax.Array | None) -> Self:
        """A row has all that it needs of its prompt from the start."""
        return self
