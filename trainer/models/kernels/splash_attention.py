"""JAX's splash attention for TPUs, given our mask as an array. It skips the blocks that are wholly masked."""

import math

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from trainer.models.kernels import Heads, PreparedMask, Sinks
from trainer.models.kernels.plain_attention import ATTENDED
from trainer.system import devices
from trainer.tokens.mask import CausalMask, pad_rows

_LANES = 128
_LARGEST_BLOCK = 512


def prepare(mask: CausalMask, window: int) -> PreparedMask:
    """A kernel for each row, as one pytree."""
    allowed = mask.dense(window, _LANES)
    queries, keys = map(block_size, allowed.shape[1:])
    sizes = splash.BlockSizes(
        block_q=queries, block_kv=keys, block_q_dq=queries, block_kv_dq=keys, block_q_dkv=queries, block_kv_dkv=keys
    )
    options = {"block_sizes": sizes, "residual_checkpoint_name": ATTENDED, "interpret": devices.current().interprets}
    kernels = jax.vmap(lambda row: splash.make_splash_mha_single_device(row[None], **options))(allowed)
    if jax.__version_info__ >= (0, 12):  # From then on it takes bytes. Booleans are widened to 32 bits at each call.
        kernels = jax.tree.map(lambda leaf: leaf.astype(jnp.int8) if leaf.dtype == bool else leaf, kernels)
    return jax.lax.optimization_barrier(kernels)  # Or the compiler makes the mask anew in every layer.


def attend(
    query: Heads,
    key: Heads,
    value: Heads,
    kernels: PreparedMask,
    sinks: Sinks | None = None,
    cap: float | None = None,
) -> Heads:
    def one_row(kernel: PreparedMask, *inputs: jax.Array) -> jax.Array:
        # This flag has become an array, and JAX 0.12 branches on it.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        kernel.kwargs = kernel.kwargs | {"attn_logits_soft_cap": cap}
        return kernel(*inputs, sinks=sinks)

    output = jax.vmap(one_row)(kernels, *(pad_rows(x, _LANES).swapaxes(1, 2) for x in (query, key, value)))
    return output.swapaxes(1, 2)[:, : query.shape[1]]


def block_size(width: int) -> int:
    return math.gcd(width + -width % _LANES, _LARGEST_BLOCK)
