"""Two common random transforms for images."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import grain
import numpy as np

from trainer.errors import ConfigError, check_at_least_one


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomCrop(grain.transforms.RandomMap):
    """Pads an image `[H, W, ...]` by repeating its edges, then cuts out a random window.

    Attributes:
        padding: The pixels added on each side.
        size: The side of the window. By default the image keeps its shape, so it is shifted by up to `padding`.
        key: The record's key for the image.

    Example:
        >>> crop = trainer.data.RandomCrop(size=6)
        >>> crop.random_map({"image": np.zeros((8, 8, 3))}, np.random.default_rng(0))["image"].shape
        (6, 6, 3)
    """

    padding: int = 0
    size: int | None = None
    key: str = "image"

    def __post_init__(self) -> None:
        check_at_least_one(self, "size")
        if self.padding < 0:
            raise ConfigError(f"padding must be 0 or more, not {self.padding}.")

    def random_map(self, element: Mapping[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Returns the record with its image cropped."""
        image = np.asarray(element[self.key])
        for axis, length in enumerate(image.shape[:2]):
            size = self.size or length
            if size > length + 2 * self.padding:
                raise ValueError(f"size={size} is more than the padded image's {length + 2 * self.padding} pixels")
            start = rng.integers(-self.padding, length + self.padding - size, endpoint=True)
            image = image.take(np.arange(start, start + size), axis, mode="clip")
        return {**element, self.key: image}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomFlip(grain.transforms.RandomMap):
    """Mirrors an image `[H, W, ...]` from left to right, half of the time.

    Attributes:
        key: The record's key for the image.
    """

    key: str = "image"

    def random_map(self, element: Mapping[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Returns the record with its image mirrored or as it was."""
        image = np.asarray(element[self.key])
        return {**element, self.key: image[:, ::-1] if rng.random() < 0.5 else image}
