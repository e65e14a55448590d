"""cuDNN's attention. It takes our mask as a dense bias, so it skips the upper triangle and nothing else.

JAX gives no name to its softmax's statistics, so they can't be kept, and the backward pass runs it forward again.
"""

from typing import Any

import jax

from trainer.tokens.mask import CausalMask, pad_rows


def prepare(mask: CausalMask, window: int) -> jax.Array:
    return mask.dense(window, multiple=2)[:, None]


def attend(query: jax.Array, key: jax.Array, value: jax.Array, allowed: jax.Array, library: Any = "cudnn") -> jax.Array:
    output = jax.nn.dot_product_attention(
        pad_rows(query, 2),
        pad_rows(key, 2),
        pad_rows(value, 2),
        mask=allowed,
        scale=1.0,
        is_causal=query.shape[1] == key.shape[1],  # A device's stretch of a row does not start on the diagonal.
        implementation=library,
    )
    return output[:, : query.shape[1]]
