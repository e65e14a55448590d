"""A mixture of expert MLPs with top-k routing. No token is ever dropped, so none affects another's result.

Shapes: W tokens in a row, D width, E experts, k choices per token, T tiles of B tokens.
"""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from trainer.models.attention import COSTLY
from trainer.models.families import Architecture
from trainer.models.layers import activation, parameter

Weights = tuple[jax.Array, ...]
Mlp = Callable[[Weights, jax.Array], jax.Array]

_SMALLEST_TILE = 16


class MixtureOfExperts(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output [R, W, D] and the router's float32 logits [R, W, E]."""
        gate = parameter(self, "gate", (self.architecture.experts, x.shape[-1]))
        logits = jnp.einsum("rwd,ed->rwe", x.astype(jnp.float32), gate.astype(jnp.float32))
        top_logits, choices = jax.lax.top_k(logits, self.architecture.top_k)
        outputs = Experts(self.architecture, name="experts")(x, choices)
        return (outputs * jax.nn.softmax(top_logits)[..., None]).sum(-2).astype(x.dtype), logits


class Experts(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array, choices: jax.Array) -> jax.Array:
        """What the chosen experts [R, W, k] make of each token: [R, W, k, D]."""
        count, inner, width = self.architecture.experts, self.architecture.mlp_width, x.shape[-1]
        shapes = {"w1": (count, inner, width), "w3": (count, inner, width), "w2": (count, width, inner)}
        weights = tuple(parameter(self, name, shape).astype(x.dtype) for name, shape in shapes.items())
        mlp = functools.partial(_mlp, activation(self.architecture.activation))
        # Half an expert's fair share: the tiles then hold 1.5 times the assignments, however these fall.
        tile_size = choices[0].size // (2 * count)
        if tile_size < _SMALLEST_TILE or 3 * self.architecture.top_k >= 2 * count:
            return jax.vmap(functools.partial(_through_all, mlp, weights))(x, choices)
        return jax.vmap(functools.partial(_through_chosen, mlp, weights, tile_size))(x, choices)


def _mlp(activate: Callable[[jax.Array], jax.Array], weights: Weights, x: jax.Array) -> jax.Array:
    def project(x: jax.Array, weight: jax.Array) -> jax.Array:
        return checkpoint_name(jnp.einsum("tbi,toi->tbo", x, weight), COSTLY)

    gate, up, down = weights
    return project(activate(project(x, gate)) * project(x, up), down)


def _through_all(mlp: Mlp, weights: Weights, x: jax.Array, choices: jax.Array) -> jax.Array:
    outputs = mlp(weights, jnp.broadcast_to(x, (len(weights[0]), *x.shape)))
    return outputs[choices, jnp.arange(len(x))[:, None]]


def _through_chosen(mlp: Mlp, weights: Weights, tile_size: int, x: jax.Array, choices: jax.Array) -> jax.Array:
    """Groups the assignments by expert, and pads each group to whole tiles, so that a tile needs one expert."""
    count, assigned = len(weights[0]), choices.ravel()
    tile_count = len(assigned) // tile_size + count
    seen = jax.nn.one_hot(assigned, count, dtype=jnp.int32).cumsum(0)
    tiles_of = (seen[-1] + tile_size - 1) // tile_size
    ends = tiles_of.cumsum()
    slots = ((ends - tiles_of)[assigned] * tile_size + seen[jnp.arange(len(assigned)), assigned] - 1).reshape(
        choices.shape
    )
    owners = (jnp.arange(tile_count)[:, None] >= ends[:-1]).sum(-1)
    tiles = jnp.zeros((tile_count * tile_size, x.shape[-1]), x.dtype).at[slots].set(x[:, None], unique_indices=True)
    outputs = mlp(tuple(weight[owners] for weight in weights), tiles.reshape(tile_count, tile_size, -1))
    return outputs.reshape(tiles.shape)[slots]
