"""A small convolutional classifier for images."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.core.keys import Key

__all__ = ["ConvNet"]

_NORM_GROUPS = 8


class ConvNet(nn.Module):
    """Stages of two 3×3 convolutions with group normalization, then global average pooling and a linear head.

    It keeps no batch statistics, so results don't depend on microbatching, and it takes images of any size.

    Attributes:
        labels: The class names. The model has one logit for each.
        widths: The channels in each stage. Every stage after the first halves the height and width.
        image: The key of the images `[B, H, W, C]`. Integers are taken to run from 0 to 255, and are scaled.

    Example:
        >>> model = trainer.models.ConvNet(labels=["cat", "dog"], widths=[8])
        >>> preds, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), np.zeros((4, 8, 8, 3), np.uint8))
        >>> preds["logits"].shape
        (4, 2)
    """

    labels: Sequence[str]
    widths: Sequence[int] = (16, 32, 64)
    image: Key = "batch.image"

    @nn.compact
    def __call__(self, image: jax.Array) -> dict[str, jax.Array]:
        """Returns `logits`, `[B, len(labels)]`, for the images `image`, `[B, H, W, C]`."""
        x = image / 127.5 - 1 if jnp.issubdtype(image.dtype, jnp.integer) else image
        for stage, width in enumerate(self.widths):
            for stride in (2 if stage else 1, 1):
                x = nn.Conv(width, (3, 3), stride, use_bias=False)(x)
                x = nn.relu(nn.GroupNorm(math.gcd(width, _NORM_GROUPS))(x))
        return {"logits": nn.Dense(len(self.labels), name="classifier")(x.mean((1, 2)))}
