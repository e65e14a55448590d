"""A simple image tokenizer: each small square patch becomes the number of the nearest patch in a codebook."""

import dataclasses
import io
import math
from typing import Self

import numpy as np
from etils import epath

from trainer.errors import ConfigError
from trainer.system import files

__all__ = ["PatchCodebook"]

_MOST_PATCHES = 32_768
_MOST_ITERATIONS = 25


@dataclasses.dataclass(frozen=True, eq=False)
class PatchCodebook:
    """Turns a square RGB image into one code for each patch, row by row, and back.

    All distances are whole numbers and are computed exactly, so a fit gives the same codebook on every machine.

    Attributes:
        patches: uint8 `[codes, size, size, 3]`, the patch that each code stands for.

    Example:
        >>> book = trainer.data.PatchCodebook(np.array([0, 255], np.uint8).repeat(3).reshape(2, 1, 1, 3))
        >>> book.encode(np.full((2, 2, 3), 200, np.uint8)).tolist()
        [1, 1, 1, 1]
    """

    patches: np.ndarray

    @classmethod
    def fit(cls, images: np.ndarray, *, patch_size: int, codes: int, seed: int) -> Self:
        """Runs k-means on the patches of uint8 `[N, S, S, 3]` images. Few distinct patches give fewer codes."""
        random = np.random.RandomState(seed % 2**32)
        points = _patches_of(images, patch_size)
        points = points[random.permutation(len(points))[:_MOST_PATCHES]].astype(np.float64)
        centres = _spread_out(points, codes, random)
        for _ in range(_MOST_ITERATIONS):
            nearest = _nearest(points, centres)
            counts = np.bincount(nearest, minlength=len(centres))[:, None]
            sums = np.stack([np.bincount(nearest, column, len(centres)) for column in points.T], axis=1)
            before, centres = centres, np.where(counts > 0, np.rint(sums / np.maximum(counts, 1)), centres)
            if np.array_equal(before, centres):
                break
        return cls(centres.astype(np.uint8).reshape(-1, patch_size, patch_size, 3))

    @classmethod
    def load(cls, path: epath.PathLike) -> Self:
        """Reads a codebook that `save` wrote."""
        try:
            patches = np.lib.format.read_array(io.BytesIO(files.absolute(path).read_bytes()))
        except (OSError, ValueError) as error:
            raise ConfigError(f"The codebook {path} can't be read: {error}") from None
        if patches.dtype != np.uint8 or patches.ndim != 4 or patches.shape[2:] != (patches.shape[1], 3):
            raise ConfigError(f"{path} holds {patches.dtype} {list(patches.shape)}, not uint8 [codes, size, size, 3].")
        return cls(patches)

    def save(self, path: epath.PathLike) -> None:
        """Writes the patches as a `.npy` file."""
        contents = io.BytesIO()
        np.save(contents, self.patches)
        files.write_atomically(epath.Path(path), contents.getvalue())

    def __len__(self) -> int:
        return len(self.patches)

    @property
    def patch_size(self) -> int:
        """The side of a patch, in pixels."""
        return self.patches.shape[1]

    def encode(self, image: np.ndarray) -> np.ndarray:
        """Returns the codes of a uint8 `[S, S, 3]` image, as `[(S / patch_size) ** 2]`."""
        points, centres = _patches_of(image[None], self.patch_size), self.patches.reshape(len(self), -1)
        return _nearest(points.astype(np.float64), centres.astype(np.float64))

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Returns the image of these codes. An unknown code, such as a text token's, is drawn in magenta."""
        side, known = math.isqrt(len(codes)), (codes >= 0) & (codes < len(self))
        patches = self.patches[np.where(known, codes, 0)]
        patches[~known] = (255, 0, 255)
        grid = patches.reshape(side, side, *patches.shape[1:]).swapaxes(1, 2)
        return grid.reshape(side * self.patch_size, side * self.patch_size, 3)


def _patches_of(images: np.ndarray, size: int) -> np.ndarray:
    side = images.shape[1] // size
    return images.reshape(len(images), side, size, side, size, 3).swapaxes(2, 3).reshape(-1, size * size * 3)


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return (np.square(centres).sum(1) - 2 * (points @ centres.T)).argmin(1)


def _spread_out(points: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    """The k-means++ start: each point is drawn in proportion to its squared distance from the earlier ones."""
    chosen, distances, norms = [0], np.full(len(points), np.inf), np.square(points).sum(1)
    while len(chosen) < count:
        distances = np.minimum(distances, norms - 2 * (points @ points[chosen[-1]]) + norms[chosen[-1]])
        if not distances.any():
            break
        chosen.append(int(np.searchsorted(distances.cumsum(), random.random() * distances.sum(), side="right")))
    return points[chosen]
