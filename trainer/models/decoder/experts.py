"""A mixture of expert MLPs with top-k routing. No token is ever dropped, so none affects another's result.

Shapes: R rows of W tokens, D width, E experts, k choices per token.
"""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from trainer.models.decoder import remat
from trainer.models.decoder.architecture import Architecture
from trainer.models.kernels import choice
from trainer.models.layers.basic import activation, parameter
from trainer.system import placement

_TILE_SIZES = (128, 64, 32, 16)


class MixtureOfExperts(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the output [R, W, D] and the router's float32 logits [R, W, E]."""
        gate = parameter(self, "gate", (self.architecture.experts, x.shape[-1]))
        logits = jnp.einsum("rwd,ed->rwe", x.astype(jnp.float32), gate.astype(jnp.float32))
        top_logits, choices = jax.lax.top_k(logits, self.architecture.top_k)
        outputs = Experts(self.architecture, name="experts")(x, choices)
        return (outputs * jax.nn.softmax(top_logits)[..., None]).sum(-2).astype(x.dtype), logits


class Experts(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array, choices: jax.Array) -> jax.Array:
        """Applies each token's chosen experts [R, W, k] to it, which gives [R, W, k, D]."""
        count, inner, width = self.architecture.experts, self.architecture.mlp_width, x.shape[-1]
        shapes = {"w1": (count, inner, width), "w3": (count, inner, width), "w2": (count, width, inner)}
        gate, up, down = (parameter(self, name, shape).astype(x.dtype) for name, shape in shapes.items())
        axes = placement.dividing(("tp",), inner)
        own_inner = inner // placement.size_of(axes)
        kernel = "loops" if self.is_initializing() else choice.grouped_product(x.dtype, width, own_inner)
        mlps = functools.partial(_apply_experts, kernel, activation(self.architecture.activation))
        whole, tp = PartitionSpec(), axes or None
        specs = (whole, whole, PartitionSpec(None, tp), PartitionSpec(None, tp), PartitionSpec(None, None, tp))
        parts = placement.per_device(mlps, placement.open_axes(), specs, PartitionSpec(tp))(x, choices, gate, up, down)
        return checkpoint_name(parts.sum(0), remat.DOWN)


def _apply_experts(
    kernel: str, activate: Callable[[jax.Array], jax.Array], x: jax.Array, choices: jax.Array, *weights: jax.Array
) -> jax.Array:
    """Groups the tokens by expert, padded to whole tiles if the kernel has tiles, and returns [1, R, W, k, D]."""
    (gate, up, down), assigned = weights, choices.ravel()
    # A tile is at most half of an expert's fair share, so that padding adds a quarter on average.
    fitting = (size for size in _TILE_SIZES if size <= len(assigned) // (2 * len(gate)))
    tile = 1 if kernel == "ragged" else next(fitting, _TILE_SIZES[-1])
    seen = jax.nn.one_hot(assigned, len(gate), dtype=jnp.int32).cumsum(0)
    sizes = seen[-1] + -seen[-1] % tile
    slots = ((sizes.cumsum() - sizes)[assigned] + seen[jnp.arange(len(assigned)), assigned] - 1).reshape(choices.shape)
    most_rows = (len(assigned) + len(gate) * (tile - 1)) // tile * tile
    rows = jnp.zeros((most_rows, x.shape[-1]), x.dtype).at[slots].set(x[..., None, :], unique_indices=True)

    def project(rows: jax.Array, weight: jax.Array) -> jax.Array:
        return choice.grouped_function(kernel)(rows, weight, sizes, tile)

    gated = activate(checkpoint_name(project(rows, gate), remat.GATE)) * checkpoint_name(project(rows, up), remat.UP)
    return project(gated, down).at[slots].get(unique_indices=True)[None]
