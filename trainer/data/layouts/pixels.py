"""Adds the pixels to packed batches.

| Array | Meaning |
|---|---|
| `tiles` | uint8 [R, T, S, S, 3]: the tiles of a row's distinct images, then empty slots |
| `feature_ids` | int32 [R, W]: 0 for text, or k + 1 for the kth of the tokens that the row's tiles become |
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from trainer.data.dataset import Batch, Dataset
from trainer.data.images.reading import ImageReference, image_digest, read_image
from trainer.data.images.tiles import Tiling
from trainer.errors import DataError

__all__ = ["TileCollator"]

ReadTiles = Callable[[ImageReference, str], np.ndarray]


class TileCollator:
    """Each example's `info["images"]` gives the `reference`, `digest` and number of `tiles` of its images."""

    def __init__(self, dataset: Dataset, tiling: Tiling) -> None:
        assert dataset.sizes is not None
        self._examples, self._tiling = dataset.examples, tiling
        self._sizes = dataset.sizes[dataset.numbers]
        self._counts = np.array([sum(image["tiles"] for image in self._images([n])) for n in dataset.numbers])
        self._capacity = functools.cache(self._most_tiles)

    def add_to(self, batch: Batch) -> Batch:
        read = functools.cache(self._read)
        stacks = tuple(stack.replace(arrays=self._with_tiles(stack.arrays, read)) for stack in batch.arrays.stacks)
        sample = self._with_tiles(batch.arrays.sample, read)
        return dataclasses.replace(batch, arrays=batch.arrays.replace(stacks=stacks, sample=sample))

    def _read(self, reference: ImageReference, digest: str) -> np.ndarray:
        if isinstance(reference, str) and image_digest(reference) != digest:
            raise DataError(f"the image {reference} has changed since the run started.")
        return self._tiling.tiles(read_image(reference))

    def _most_tiles(self, width: int, slots: int) -> int:
        """The most that a row can need, going both by its number of examples and by its width."""
        fits = self._sizes <= width
        counts, sizes = self._counts[fits], self._sizes[fits]
        return max(1, min(slots * counts.max(initial=0), (width * counts // sizes).max(initial=0)))

    def _with_tiles(self, arrays: Mapping[str, np.ndarray], read: ReadTiles) -> dict[str, np.ndarray]:
        ids, mask = arrays["input_ids"], arrays["example_mask"]
        side, per_tile = self._tiling.tile_size, self._tiling.tokens_per_tile
        tiles = np.zeros((*ids.shape[:-1], self._capacity(ids.shape[-1], mask.shape[-1]), side, side, 3), np.uint8)
        feature_ids = np.zeros(ids.shape, np.int32)
        for row in np.ndindex(ids.shape[:-1]):
            known: dict[str, range] = {}
            features, used = [], 0
            for image in self._images(arrays["example_ids"][row][mask[row]]):
                if image["digest"] not in known:
                    pixels = read(image["reference"], image["digest"])
                    tiles[row][used : used + len(pixels)] = pixels
                    known[image["digest"]] = range(used * per_tile + 1, (used + len(pixels)) * per_tile + 1)
                    used += len(pixels)
                features.append(known[image["digest"]])
            is_image = (ids[row] == self._tiling.image_token_id) & (arrays["segment_ids"][row] > 0)
            feature_ids[row][is_image] = list(itertools.chain(*features))
        return {**arrays, "tiles": tiles, "feature_ids": feature_ids}

    def _images(self, numbers: Iterable[int]) -> Sequence[Mapping[str, Any]]:
        return [image for number in numbers for image in self._examples[number].info["images"]]
