"""Adds the columns of images to a packed microbatch. An example lists its images under `info["images"]`."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import numpy as np
from jax.typing import DTypeLike

from trainer.data.example import Example
from trainer.data.images.processors import ImageProcessor
from trainer.data.images.reading import ImageReference, image_digest, read_image
from trainer.data.layouts.batcher import Batcher, Pack
from trainer.data.layouts.rows import Arrays, Rows
from trainer.errors import DataError
from trainer.tokens.images import (
    TokenImage,
    decoded,
    fill_buffers,
    grid_column,
    identities,
    most_buffers,
    rotary_offsets,
)
from trainer.tokens.scores import IGNORE_INDEX


class ImageInfo(TypedDict):
    """All that is kept of an image until its pixels are needed.

    Attributes:
        reference: Its path, or its file's contents.
        digest: A hash of those contents.
        size: Its width and height.
    """

    reference: ImageReference
    digest: str
    size: Sequence[int]


def token_images(processor: ImageProcessor, images: Iterable[ImageInfo]) -> list[TokenImage]:
    return [
        TokenImage(
            digest=image["digest"],
            grids=processor.grids((image["size"][0], image["size"][1])),
            largest_part=processor.largest_part,
            squares=functools.partial(_squares, processor, image),
        )
        for image in images
    ]


def _squares(processor: ImageProcessor, image: ImageInfo) -> np.ndarray:
    reference = image["reference"]
    if isinstance(reference, str) and image_digest(reference) != image["digest"]:
        raise DataError(f"the image {reference} has changed since the run started.")
    return processor.squares(read_image(reference))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Encoded:
    """What a frozen encoder has already given for the images of the batches.

    Attributes:
        features: The size of a token's vector.
        dtype: Its type.
        by_digest: `[tokens, features]` for each image. Its owner fills it before a batch is made.
    """

    features: int
    dtype: DTypeLike
    by_digest: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


def with_images(
    batcher: Batcher, processor: ImageProcessor, examples: Iterable[Example] | None, encoded: Encoded | None = None
) -> Batcher:
    """Makes the batcher add images and tell them apart. `examples` is None if they aren't known in advance."""
    sizes = []
    for piece in (piece for example in examples or () for piece in example.pieces()):
        parts = [size for image in token_images(processor, piece.info["images"]) for size in image.part_sizes]
        sizes.append((piece.size, sum(parts), max(parts, default=0)))
    pack = WithImages(pack=batcher.pack, processor=processor, sizes=np.array(sizes) if sizes else None, encoded=encoded)
    return dataclasses.replace(batcher, pack=pack, identify=pack.identities)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class WithImages:
    """Wraps a layout's `pack`. A row holds each of its distinct images once.

    Attributes:
        pack: Lays out the tokens.
        processor: Scales an image.
        sizes: `[N, 3]`. For every example, if they are known in advance: the least room that it takes in a row, the
            tokens of its images, and those of their largest part.
        encoded: If given, it is added as the column `encoded_images`.
    """

    pack: Pack
    processor: ImageProcessor
    sizes: np.ndarray | None
    encoded: Encoded | None
    _latest: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    def __call__(self, rows: Rows, width: int, slots: int, like: Example) -> Arrays:
        arrays, side = self.pack(rows, width, slots, like), self.processor.token_size
        tokens, length = self._room(width, slots, is_tree="reach" in arrays)
        shapes = {
            "image_grid": (tokens, 4),
            "image_buffers": (most_buffers(tokens, length), length),
            "feature_ids": (width,),
            "rotary_offsets": (width, 3),
        }
        arrays |= {name: np.zeros((len(rows), *shape), np.int32) for name, shape in shapes.items()}
        arrays["pixels"] = np.zeros((len(rows), tokens, side, side, 3), np.uint8)
        if self.encoded:
            arrays["encoded_images"] = np.zeros((len(rows), tokens, self.encoded.features), self.encoded.dtype)
        squares = self._decoded(example for row in rows for example in row)
        for row, examples in enumerate(rows):
            self._fill({name: column[row] for name, column in arrays.items()}, examples, squares)
        return arrays

    def identities(self, example: Example) -> np.ndarray:
        images = token_images(self.processor, example.info.get("images", ()))
        return identities(example.tokens["input_ids"], self._is_image(example), images)

    def _decoded(self, examples: Iterable[Example]) -> dict[str, np.ndarray]:
        """The squares of each image. The latest are kept, since the next call may have them."""
        images = {image["digest"]: image for example in examples for image in example.info.get("images", ())}
        squares = {digest: each for digest, each in self._latest.copy().items() if digest in images}
        new = {digest: image for digest, image in images.items() if digest not in squares}
        squares |= zip(new, decoded(token_images(self.processor, new.values())), strict=True)
        self._latest.clear()
        self._latest.update(squares)
        return squares

    def _fill(self, row: Arrays, examples: Sequence[Example], squares: Mapping[str, np.ndarray]) -> None:
        held: dict[str, range] = {}
        parts: list[int] = []
        for slot, example in enumerate(examples, 1):
            images = token_images(self.processor, example.info.get("images", ()))
            is_image, places = self._is_image(example), np.flatnonzero(row["segment_ids"] == slot)
            for image in images:
                if image.digest not in held:
                    held[image.digest] = own = range(sum(parts), sum(parts) + image.size)
                    row["pixels"][own], row["image_grid"][own] = squares[image.digest], grid_column(image.grids)
                    if self.encoded:
                        row["encoded_images"][own] = self.encoded.by_digest[image.digest]
                    parts += image.part_sizes
            features = [index + 1 for image in images for index in held[image.digest]]
            # In a tree, the first ones may lie in an earlier example.
            row["feature_ids"][places[is_image]] = features[len(features) - is_image.sum() :]
            row["rotary_offsets"][places] = rotary_offsets(is_image, images, example.tokens["branch_ids"])
        buffers = fill_buffers(parts, row["image_buffers"].shape[1])
        row["image_buffers"][: len(buffers)] = buffers

    def _is_image(self, example: Example) -> np.ndarray:
        """A model may sample the token of an image. It is then a target, and stands for nothing."""
        tokens = example.tokens
        return (tokens["input_ids"] == self.processor.image_token_id) & (tokens["labels"] == IGNORE_INDEX)

    def _room(self, width: int, slots: int, *, is_tree: bool) -> tuple[int, int]:
        """The most tokens of images that a row can hold, and the most in one part."""
        if self.sizes is None:
            return width, min(width, self.processor.largest_part)
        sizes, tokens, parts = self.sizes[self.sizes[:, 0] <= width].T
        fitting = width if is_tree else (width * tokens // sizes).max(initial=0)
        return max(1, min(slots * tokens.max(initial=0), fitting)), parts.max(initial=1)
