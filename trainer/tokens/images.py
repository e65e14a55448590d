"""Images in a packed row. Each of an image's tokens stands for a square of its pixels.

An image has one *part* that its encoder sees at once, or several if it is split into tiles. The encoder works through
*buffers* of a fixed length, each of which holds whole parts. `TokenBatch` describes the columns.
"""

import concurrent.futures
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from trainer.tokens.batch import PROMPT

Grid = tuple[int, int]
"""The rows and the columns of a part's tokens."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TokenImage:
    """An image as a model reads it.

    Attributes:
        digest: A hash of its file, in hexadecimal.
        grids: Its parts, in the order of their tokens.
        largest_part: The most tokens that its processor gives any part.
        squares: Decodes it into bytes `[tokens, S, S, 3]`, each part row by row.
    """

    digest: str
    grids: Sequence[Grid]
    largest_part: int
    squares: Callable[[], np.ndarray]

    @property
    def part_sizes(self) -> list[int]:
        return [rows * columns for rows, columns in self.grids]

    @property
    def size(self) -> int:
        """The number of its tokens."""
        return sum(self.part_sizes)


def decoded(images: Iterable[TokenImage]) -> list[np.ndarray]:
    """The `squares` of each image. Pillow lets several threads work at once."""
    with concurrent.futures.ThreadPoolExecutor() as threads:
        return list(threads.map(lambda image: image.squares(), images))


def grid_column(grids: Sequence[Grid]) -> np.ndarray:
    """The column `image_grid` of these parts, laid end to end."""
    parts = [np.stack(np.broadcast_arrays(*np.indices(grid), *grid), -1).reshape(-1, 4) for grid in grids]
    return np.concatenate(parts).astype(np.int32)


def fill_buffers(sizes: Sequence[int], length: int) -> np.ndarray:
    """Packs parts that lie end to end, the largest first. Returns their `image_buffers`, `[N, length]`."""
    starts = list(itertools.accumulate(sizes, initial=1))
    buffers: list[list[int]] = []
    for part in sorted(range(len(sizes)), key=lambda part: -sizes[part]):
        if (buffer := next((each for each in buffers if len(each) + sizes[part] <= length), None)) is None:
            buffers.append(buffer := [])
        buffer += range(starts[part], starts[part + 1])
    return np.array([buffer + [0] * (length - len(buffer)) for buffer in buffers], np.int32).reshape(-1, length)


def most_buffers(tokens: int, length: int) -> int:
    """The most buffers that so many tokens can need. No two of them would fit into one."""
    return 2 * tokens // length + 1


def identities(ids: Sequence[int] | np.ndarray, is_image: np.ndarray, images: Sequence[TokenImage]) -> np.ndarray:
    """The ids, with a negative number from its image's digest in the place of each token of an image."""
    numbers = np.array(ids, np.int64)
    numbers[is_image] = np.repeat([-1 - int(each.digest[:15], 16) for each in images], [each.size for each in images])
    return numbers


def rotary_offsets(
    is_image: np.ndarray, images: Sequence[TokenImage], branches: np.ndarray | None = None
) -> np.ndarray:
    """The column `rotary_offsets` of one example. In a tree, its first images may lie in an earlier example.

    A part's tokens all have the time at which it starts, and that plus their row and their column. The text after it
    goes on from the greatest of these, so a part takes up only as many positions as its longer side has tokens.
    """
    offsets, places = np.zeros((len(is_image), 3), np.int32), np.flatnonzero(is_image)
    branches = np.full(len(is_image), PROMPT) if branches is None else branches
    first = len(places) - sum(image.size for image in images)
    for grid in (grid for image in images for grid in image.grids):
        size, follows = grid[0] * grid[1], np.ones(len(is_image), bool)
        if first >= 0:
            start = places[first]
            within = np.column_stack([np.zeros(size, np.int32), grid_column([grid])[:, :2]])
            offsets[start : start + size] += within - np.arange(size, dtype=np.int32)[:, None]
            follows = (branches == branches[start]) | (branches[start] == PROMPT)
            follows[: start + size] = False
        offsets[follows] += max(grid) - size
        first += size
    return offsets
