"""Shows what a model of discrete image tokens predicts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.keys import Key
from trainer.errors import ConfigError
from trainer.summaries.base import ImagesValue, Summary
from trainer.summaries.samples import FirstRows
from trainer.tokens.batch import TokenBatch, slot_mask

__all__ = ["PredictedImages"]

_EXAMPLES_PER_IMAGE = 32  # Neighbouring examples often share their image.
_LEAST_SIDE = 128
_GAP = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictedImages(Summary):
    """Shows side by side an image, its true tokens, and each token as predicted from the true ones before it.

    Pre-tokenized examples can't be drawn, and are left out.

    Attributes:
        predictions: The most likely token at each position, `[R, W]`.
        batch: A batch of `trainer.data.VisionText`.
        count: The number of images to show.
    """

    predictions: Key = "preds.scores.argmax"
    batch: Key = "batch"
    count: int = 4

    def __post_init__(self) -> None:
        if self.count < 1:
            raise ConfigError(f"count must be at least 1, not {self.count}.")

    def get_state(self, predictions: jax.Array, batch: TokenBatch) -> FirstRows:
        in_image = slot_mask(batch) & batch["label_vision_mask"][:, None]
        return FirstRows.take(
            self.count * _EXAMPLES_PER_IMAGE,
            batch["example_mask"],
            fill=-1,
            number=batch["example_ids"],
            predicted=jnp.where(in_image, predictions[:, None], -1),
        )

    def compute(self, state: FirstRows, examples: Sequence[Any]) -> ImagesValue:
        rows = state.rows()
        pictures: dict[bytes, np.ndarray] = {}
        for number, predicted in zip(rows["number"], rows["predicted"], strict=True):
            example = examples[number]
            if len(pictures) == self.count or "draw" not in example.info:
                break
            pixels, draw = example.info["pixels"], example.info["draw"]
            true = example.tokens["labels"][example.tokens["label_vision_mask"]]
            pictures[pixels.tobytes()] = _side_by_side([pixels, draw(true), draw(predicted[predicted >= 0])])
        return ImagesValue(np.array(list(pictures.values()), np.uint8))


def _side_by_side(images: Sequence[np.ndarray]) -> np.ndarray:
    zoom = -(-_LEAST_SIDE // len(images[0]))
    enlarged = (image.repeat(zoom, 0).repeat(zoom, 1) for image in images)
    return np.hstack([np.pad(image, [(_GAP, _GAP), (_GAP, _GAP), (0, 0)], constant_values=255) for image in enlarged])
