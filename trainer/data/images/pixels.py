"""Adds the pixels of images to packed rows.

| Array | Meaning |
|---|---|
| `tiles` | uint8 [R, T, S, S, 3]: the tiles of a row's distinct images, then empty slots |
| `feature_ids` | int32 [R, W]: 0 for text, or k + 1 for the kth of the tokens that the row's tiles become |
"""

import dataclasses
import itertools

import numpy as np

from trainer.data.example import Example
from trainer.data.images.reading import ImageReference, image_digest, read_image
from trainer.data.images.tiles import Tiling
from trainer.data.layouts.batcher import Pack
from trainer.data.layouts.rows import Arrays, Rows
from trainer.errors import DataError


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class WithTiles:
    """Wraps a layout's `pack`. An example's `info["images"]` has the `reference` and `digest` of each of its images.

    Attributes:
        pack: Lays out the tokens.
        tiling: Cuts an image into tiles.
        sizes_and_tiles: `[N, 2]`, the tokens and the tiles of every example, if they are known in advance.
    """

    pack: Pack
    tiling: Tiling
    sizes_and_tiles: np.ndarray | None

    def __call__(self, rows: Rows, width: int, slots: int, like: Example) -> Arrays:
        arrays = self.pack(rows, width, slots, like)
        side, per_tile = self.tiling.tile_size, self.tiling.tokens_per_tile
        tiles = np.zeros((len(rows), self._most_tiles(width, slots), side, side, 3), np.uint8)
        feature_ids = np.zeros((len(rows), width), np.int32)
        for row, examples in enumerate(rows):
            known: dict[str, range] = {}
            features, used = [], 0
            for image in (image for example in examples for image in example.info["images"]):
                if image["digest"] not in known:
                    pixels = self._read(image["reference"], image["digest"])
                    tiles[row, used : used + len(pixels)] = pixels
                    known[image["digest"]] = range(used * per_tile + 1, (used + len(pixels)) * per_tile + 1)
                    used += len(pixels)
                features.append(known[image["digest"]])
            is_image = (arrays["input_ids"][row] == self.tiling.image_token_id) & (arrays["segment_ids"][row] > 0)
            feature_ids[row, is_image] = list(itertools.chain(*features))
        return {**arrays, "tiles": tiles, "feature_ids": feature_ids}

    def _read(self, reference: ImageReference, digest: str) -> np.ndarray:
        if isinstance(reference, str) and image_digest(reference) != digest:
            raise DataError(f"the image {reference} has changed since the run started.")
        return self.tiling.tiles(read_image(reference))

    def _most_tiles(self, width: int, slots: int) -> int:
        """The most tiles that a row can need. Both its number of examples and its width set a limit."""
        if self.sizes_and_tiles is None:
            return max(1, width // self.tiling.tokens_per_tile)
        sizes, counts = self.sizes_and_tiles[self.sizes_and_tiles[:, 0] <= width].T
        return max(1, min(slots * counts.max(initial=0), (width * counts // sizes).max(initial=0)))
