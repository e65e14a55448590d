"""Gemma 4's per-layer embeddings: a short vector for each token and layer, which the layer mixes into its output.

Both functions create their parameters in the module that calls them. Shapes: L layers, R rows of W tokens, D features,
and P features in a layer's own input.
"""

import jax
import jax.numpy as jnp

from trainer.models.decoder.architecture import Architecture
from trainer.models.decoder.norms import norm
from trainer.models.layers import Linear, activation
from trainer.models.layers.vocabulary import TokenEmbed


def layer_inputs(arch: Architecture, ids: jax.Array, embeddings: jax.Array) -> jax.Array:
    """Returns [L, R, W, P]: the sum of a second table's vectors and a projection of the embeddings [R, W, D]."""
    size, shape = arch.depth * arch.layer_input_width, (*ids.shape, arch.depth, arch.layer_input_width)
    looked_up = TokenEmbed(arch.vocab_size, size, arch.padding_id, name="embed_tokens_per_layer")(ids)
    looked_up = looked_up.astype(embeddings.dtype).reshape(shape) * arch.layer_input_width**0.5
    projected = Linear(size, use_bias=False, name="per_layer_model_projection")(embeddings) * arch.width**-0.5
    projected = norm(arch, "per_layer_projection_norm")(projected.reshape(shape))
    return jnp.moveaxis((looked_up + projected) * 0.5**0.5, 2, 0)


def gated_input(arch: Architecture, x: jax.Array, own_input: jax.Array) -> jax.Array:
    """Returns what a layer adds to `x` [R, W, D] for its own input [R, W, P]."""
    gate = activation(arch.activation)(Linear(arch.layer_input_width, use_bias=False, name="per_layer_input_gate")(x))
    projected = Linear(arch.width, use_bias=False, name="per_layer_projection")(gate * own_input)
    return norm(arch, "post_per_layer_input_norm")(projected)
