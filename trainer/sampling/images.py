"""Encodes the images of one call of the sampler, each once, and gives them to its programs."""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from trainer.core.trees import Tree
from trainer.sampling.prompt import TokenPrompt
from trainer.sampling.slots import Program, power_of_two, row_shards
from trainer.tokens.images import TokenImage, decoded, fill_buffers, grid_column

_MOST_BYTES_KEPT = 2**30  # Enough for any images that come up again soon. An evaluation may have thousands.


class Stretch(NamedTuple):
    """The tokens of a prompt or a reply from `start` up to `stop`, which lie in a batch's `row` from `place` on."""

    prompt: TokenPrompt
    start: int
    stop: int
    row: int
    place: int


class ImageEncoder:
    """Keeps what the model's encoder gave on the host.

    Args:
        program: The sampler's.
        params: The weights.
        kept: If given, it gets the encodings of all images by their digests. Otherwise only the latest are kept.
    """

    def __init__(self, program: Program, params: Tree, kept: dict[str, np.ndarray] | None) -> None:
        self._program, self._params = program, params
        self._encodings, self._keeps_all = {} if kept is None else kept, kept is not None

    def columns(self, stretches: Sequence[Stretch], shape: tuple[int, int]) -> dict[str, np.ndarray]:
        """The columns that the images of these stretches give a batch `[R, W]`. There are none if they have none."""
        stretches = [stretch for stretch in stretches if stretch.prompt.images]
        if not stretches:
            return {}
        self._encode(image for stretch in stretches for image in stretch.prompt.images)
        like = self._encodings[stretches[0].prompt.images[0].digest]
        columns = blank_columns(shape, like.shape[1], like.dtype)
        for prompt, start, stop, row, place in stretches:
            columns["rotary_offsets"][row, place : place + stop - start] = prompt.rotary_offsets[start:stop]
            sizes = list(itertools.accumulate(image.size for image in prompt.images))
            for image, places in zip(prompt.images, np.split(np.flatnonzero(prompt.is_image), sizes), strict=False):
                is_here = (start <= places) & (places < stop)
                here = places[is_here] - start + place
                columns["encoded_images"][row, here] = self._encodings[image.digest][is_here]
                columns["feature_ids"][row, here] = here + 1
        return columns

    def _encode(self, images: Iterable[TokenImage]) -> None:
        """Makes sure of these images' encodings, and forgets the oldest of the others if there are too many."""
        wanted = {image.digest: image for image in images}
        if not self._keeps_all:
            self._forget_oldest(but=wanted)
        if new := [image for digest, image in wanted.items() if digest not in self._encodings]:
            pieces = np.split(self._encode_together(new), np.cumsum([image.size for image in new])[:-1])
            self._encodings |= {image.digest: piece.copy() for image, piece in zip(new, pieces, strict=True)}

    def _forget_oldest(self, but: Container[str]) -> None:
        newest_first, total = [digest for digest in reversed(self._encodings) if digest not in but], 0
        for digest in newest_first:
            total += self._encodings[digest].nbytes
            if total > _MOST_BYTES_KEPT:
                del self._encodings[digest]

    def _encode_together(self, images: Sequence[TokenImage]) -> np.ndarray:
        """Each device takes one buffer at a time."""
        sizes, rows = [size for image in images for size in image.part_sizes], row_shards(self._program.mesh)
        buffers = fill_buffers(sizes, buffer_length(self._program, max(sizes), images[0].largest_part))
        buffers = np.pad(buffers, [(0, -len(buffers) % rows), (0, 0)])
        pixels = np.concatenate(decoded(images))
        grid = grid_column([grid for image in images for grid in image.grids])
        outputs = []
        for places in np.split(buffers, len(buffers) // rows):
            own_places = np.where(places > 0, np.arange(places.shape[1], dtype=np.int32) + 1, 0)
            batch = {"pixels": pixels[places - 1], "image_grid": grid[places - 1], "image_buffers": own_places[:, None]}
            outputs.append(jax.device_get(self._program.run(Program.encode, self._params, batch))[places > 0])
        return np.concatenate(outputs)[np.argsort(buffers[buffers > 0])]


def buffer_length(program: Program, needed: int, most: int) -> int:
    """It follows the width of the prompts, so that the size of one of their images causes no compilation."""
    return max(needed, min(most, max(program.prompt_width, power_of_two(needed))))


def blank_columns(shape: tuple[int, int], features: int, dtype: np.dtype) -> dict[str, np.ndarray]:
    return {
        "encoded_images": np.zeros((*shape, features), dtype),
        "feature_ids": np.zeros(shape, np.int32),
        "rotary_offsets": np.zeros((*shape, 3), np.int32),
    }
