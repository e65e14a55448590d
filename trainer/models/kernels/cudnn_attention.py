"""cuDNN's attention. It takes our mask as a dense bias, so it skips at most the upper triangle.

JAX gives no name to its softmax's statistics, so they can't be kept, and the backward pass runs it forward again.
"""

from typing import Literal

import jax
from flax import struct

from trainer.models.kernels import Heads, Sinks
from trainer.tokens.mask import CausalMask, pad_rows


class Bias(struct.PyTreeNode):
    allowed: jax.Array
    is_triangular: bool = struct.field(pytree_node=False)


def prepare(mask: CausalMask, window: int) -> Bias:
    is_whole = mask.queries.place.shape == mask.keys.place.shape  # A stretch of a row does not start on the diagonal.
    return Bias(mask.dense(window, multiple=2)[:, None], is_triangular=is_whole and not mask.looks_ahead)


def attend(
    query: Heads,
    key: Heads,
    value: Heads,
    bias: Bias,
    sinks: Sinks | None = None,
    cap: float | None = None,
    library: Literal["cudnn", "xla"] = "cudnn",
) -> Heads:
    if sinks is not None or cap is not None:
        raise NotImplementedError("JAX's call to cuDNN has no attention sinks and no soft cap.")
    output = jax.nn.dot_product_attention(
        pad_rows(query, 2),
        pad_rows(key, 2),
        pad_rows(value, 2),
        mask=bias.allowed,
        scale=1.0,
        is_causal=bias.is_triangular,
        implementation=library,
    )
    return output[:, : query.shape[1]]
