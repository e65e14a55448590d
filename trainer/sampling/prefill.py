"""Lays out prompts for `Program.prefill`, as a prefix tree on each device. Their last tokens are left to `decode`."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from trainer.core.subclassing import takes_trees
from trainer.sampling.prompt import TokenPrompt
from trainer.sampling.slots import Program, row_shards
from trainer.tokens.forest import Forest

_TOKENS_PER_SLOT = 8  # The usual row has at least this many tokens for each slot of a device.
_WIDTHS = (1, 1.5, 2, 3, 4)  # In usual rows. A wider one is taken only to save computing a long prefix again.
_LEAST_SHARE = 1 / 32  # Sharing copies a row of the cache, which is not worth it for a smaller part of that row.


@dataclasses.dataclass(frozen=True, eq=False)
class _Placed:
    """A prompt in the batch.

    Attributes:
        ids: Its tokens but the last.
        row: Its row in the cache of prompts.
        kind: It shares tokens only with prompts of this kind, and with none if this is negative.
    """

    prompt: TokenPrompt
    ids: np.ndarray
    row: int
    kind: int


class PromptBatch:
    """The prompts of one pass."""

    def __init__(self, program: Program) -> None:
        self._program, shards = program, row_shards(program.mesh)
        self._width = max(program.prompt_width, _TOKENS_PER_SLOT * program.slots // shards)
        self._is_tree = takes_trees(program.model)
        self._switches = program.model.length_switches()
        self._rows: list[list[_Placed]] = [[] for _ in range(shards)]
        self._sizes = [0] * shards

    def add(self, prompt: TokenPrompt, cache_row: int) -> bool:
        """Returns False if there is no room for the prompt."""
        ids = np.array(prompt[:-1], np.int32)
        if not len(ids):
            return True
        may_share = self._is_tree and prompt.tiles is None
        kind = sum(len(ids) > switch for switch in self._switches) if may_share else -1
        new = _Placed(prompt, ids, cache_row, kind)
        shared = [max((self._shared(other, new) for other in row), default=0) for row in self._rows]
        row = int(np.subtract(self._sizes, shared).argmin())
        size = self._sizes[row] + len(ids) - shared[row]
        if size > self._width * (_WIDTHS[-1] if 2 * shared[row] >= len(ids) else 1):
            return False
        self._rows[row].append(new)
        self._sizes[row] = size
        return True

    def arrays(self, *, widest: bool = False) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The arguments `batch` and `copies`. A plan asks for the `widest` that they can be."""
        size = _WIDTHS[-1] * self._width if widest and self._is_tree else max(self._sizes)
        width = next(int(times * self._width) for times in _WIDTHS if times * self._width >= size)
        names = ("input_ids", "positions", "segment_ids", "branch_ids", *(["reach"] if self._is_tree else []))
        batch = {name: np.zeros((len(self._rows), width), np.int32) for name in names}
        copies, starts = [], []
        for number, row in enumerate(self._rows):
            forest, start = self._forest(row), 0
            for place, links in enumerate(forest.descendants()):
                placed, shared = row[forest.items[place]], forest.shared[place]
                own = links | {"input_ids": placed.ids[shared:], "positions": np.arange(shared, len(placed.ids))}
                own["segment_ids"] = np.full(len(placed.ids) - shared, placed.row + 1)
                for name in batch.keys() & own.keys():
                    batch[name][number, start : start + len(own[name])] = own[name]
                if shared:
                    copies.append((row[forest.items[place - 1]].row, placed.row, shared))
                starts.append((placed.prompt, number, start))
                start += len(placed.ids) - shared
        if self._is_tree:  # Its shape tells a recurrence how many forks there can be.
            batch["example_mask"] = np.ones((len(self._rows), self._program.prompt_rows), bool)
        copies += [(0, 0, 0)] * (self._program.prompt_rows - len(copies))
        return batch | _image_columns(starts, len(self._rows), width), np.array(copies, np.int32)

    def _forest(self, row: Sequence[_Placed]) -> Forest:
        items = sorted(range(len(row)), key=lambda item: (row[item].kind, row[item].ids.tobytes()))
        shared = [self._shared(row[before], row[item]) for before, item in itertools.pairwise(items)]
        sizes = tuple(len(row[item].ids) for item in items)
        return Forest(tuple(items), sizes, (0, *shared) if items else ()).larger_branches_last()

    def _shared(self, first: _Placed, second: _Placed) -> int:
        """Each prompt keeps a token of its own, which is where a recurrence finds its state."""
        if first.kind != second.kind or first.kind < 0:
            return 0
        length = min(len(first.ids), len(second.ids)) - 1
        common = int(np.append(first.ids[:length] != second.ids[:length], True).argmax())
        return common if common > _LEAST_SHARE * self._program.prompt_width else 0


def _image_columns(starts: Sequence[tuple[TokenPrompt, int, int]], rows: int, width: int) -> dict[str, np.ndarray]:
    """The `tiles` and `feature_ids` of packed prompts, each given with its row and its first place, in order.

    If no prompt has an image, there are no such columns.
    """
    tiles, used = None, [0] * rows
    is_image = np.zeros((rows, width), bool)
    for prompt, row, start in starts:
        if prompt.tiles is None or prompt.is_image is None:
            continue
        if tiles is None:
            most_in_a_row = width * len(prompt.tiles) // prompt.is_image.sum()
            tiles = np.zeros((rows, most_in_a_row, *prompt.tiles.shape[1:]), np.uint8)
        tiles[row, used[row] : used[row] + len(prompt.tiles)] = prompt.tiles
        is_image[row, start : start + len(prompt) - 1] = prompt.is_image[:-1]
        used[row] += len(prompt.tiles)
    return {} if tiles is None else {"tiles": tiles, "feature_ids": is_image.cumsum(1, np.int32) * is_image}
