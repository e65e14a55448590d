"""Images as token ids: a simple image tokenizer, and rows whose images the user's own has already turned into ids."""

import dataclasses
import io
import math
from typing import Self

import numpy as np
from etils import epath

from trainer.data.chat.pretokenized import integers
from trainer.data.example import Example, Tally
from trainer.data.readers import Record
from trainer.errors import ConfigError, DataError
from trainer.system import files
from trainer.tokens.layout import sequence_layout
from trainer.tokens.scores import IGNORE_INDEX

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


def vision_layout(ids: np.ndarray, labels: np.ndarray, is_image: np.ndarray) -> dict[str, np.ndarray]:
    """The causal layout of one sequence, with `label_vision_mask` aligned with its labels."""
    columns = sequence_layout(ids.tolist())
    columns["labels"][1:] = labels[1:]
    return columns | {"label_vision_mask": is_image.astype(bool)}


def pretokenized_example(record: Record, tally: Tally, *, max_length: int, vocab_size: int | None) -> Example | None:
    """The row without its padding, or None if it is dropped."""
    ids = integers(record, "input_ids")
    labels = integers(record, "labels") if record.has("labels") else ids
    attended = integers(record, "attention_mask") if record.has("attention_mask") else np.ones_like(ids)
    is_image = integers(record, "label_vision_mask")
    if len(is_image) == len(ids) - 1:
        is_image = np.pad(is_image, (1, 0))
    for name, column in (("labels", labels), ("attention_mask", attended), ("label_vision_mask", is_image)):
        if len(column) != len(ids):
            raise DataError(f"column {name!r} has {len(column)} entries, but 'input_ids' has {len(ids)}.")
    ids, labels, is_image = (column[attended != 0] for column in (ids, labels, is_image != 0))
    _check_range("input_ids", ids, vocab_size)
    _check_range("labels", labels[labels != IGNORE_INDEX], vocab_size)

    if is_image[max_length:].any():
        tally.count(f"dropped: max_length={max_length} would cut into an image")
        return None
    tokens = vision_layout(ids[:max_length], labels[:max_length], is_image[:max_length])
    if (tokens["labels"] == IGNORE_INDEX).all():
        tally.count("dropped: no token to predict")
        return None
    if len(ids) > max_length:
        tally.count(f"lost the end of their text to fit max_length={max_length}")
    return Example(tokens=tokens, group=files.digest(ids[is_image].tolist()) if is_image.any() else "")


def _check_range(name: str, ids: np.ndarray, vocab_size: int | None) -> None:
    if (ids < 0).any():
        raise DataError(f"column {name!r} has the negative id {ids.min()}.")
    if vocab_size is not None and (ids >= vocab_size).any():
        raise DataError(
            f"column {name!r} has the id {ids.max()}, but the model's vocabulary has {vocab_size} tokens. "
            "Set model.vocab_size to the number of text and image tokens."
        )
