"""cuDNN's fused attention, where it applies and has been seen to give the right result on this device."""

import concurrent.futures
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer import console
from trainer.models.attention import NO_WINDOW, CausalMask, attend

__all__ = ["attend_fastest"]

# cuDNN takes the mask as a dense array and skips nothing, so long rows are better off in blocks.
_WIDEST_ROW = 2048


def attend_fastest(query: jax.Array, key: jax.Array, value: jax.Array, mask: CausalMask, window: Any) -> jax.Array:
    """`attend`, but for its result at padding."""
    _, width, _, depth = query.shape
    on_one_gpu = jax.default_backend() == "gpu" and jax.device_count() == 1
    if on_one_gpu and query.dtype.itemsize == 2 and width % 2 == 0 and width <= _WIDEST_ROW:
        with concurrent.futures.ThreadPoolExecutor(1) as outside_the_trace:
            if outside_the_trace.submit(works, "cudnn", query.dtype, depth).result():
                return attend_fused("cudnn", query, key, value, mask, window)
    return attend(query, key, value, mask, window)


def attend_fused(kernel: Any, query: jax.Array, key: jax.Array, value: jax.Array, mask: CausalMask, window: Any) -> Any:
    width = query.shape[1]
    allowed = mask.dense(window)[:, :width, :width] | jnp.eye(width, dtype=bool)  # Padding sees itself.
    return jax.nn.dot_product_attention(query, key, value, mask=allowed[:, None], scale=1.0, implementation=kernel)


@functools.cache
def works(kernel: str, dtype: Any, depth: int) -> bool:
    """Whether the kernel runs here and agrees with `attend`, in value and gradient. JAX has no fallback of its own."""
    random, places = np.random.default_rng(0), jnp.arange(128)[None]
    inputs = [jnp.asarray(random.normal(size=(1, 128, heads, depth)) / depth**0.25, dtype) for heads in (4, 2, 2)]
    mask = CausalMask.create(1 + places // 50, places % 50 // 20, places % 50)

    def results(function: Any) -> list[np.ndarray]:
        output, backward = jax.vjp(lambda *inputs: function(*inputs, mask, NO_WINDOW), *inputs)
        return [np.asarray(result, np.float32) for result in (output, *backward(inputs[0]))]

    try:
        pairs = zip(results(functools.partial(attend_fused, kernel)), results(attend), strict=True)
        if all(np.linalg.norm(fused - plain) < 0.05 * np.linalg.norm(plain) for fused, plain in pairs):
            return True
        reason = "its results differ"
    except Exception as error:  # It depends on the device, the head size and the versions of cuDNN and JAX.
        reason = str(error).partition("\n")[0][:200]
    console.say(f"Attention runs in blocks, without the {kernel} kernel: {reason}")
    return False
