"""Lays out prompts for `Program.prefill`, as a prefix tree on each device. Their last tokens are left to `decode`."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from trainer.core.subclassing import takes_trees
from trainer.sampling.images import Stretch
from trainer.sampling.prompt import TokenPrompt
from trainer.sampling.slots import Program, row_shards
from trainer.tokens.forest import Forest
from trainer.tokens.images import identities

_TOKENS_PER_SLOT = 8  # The usual row has at least this many tokens for each slot of a device.
_WIDTHS = (1, 1.5, 2, 3, 4)  # In usual rows. A wider one is taken only to save computing a long prefix again.
_LEAST_SHARE = 1 / 32  # Sharing copies a row of the cache, which is not worth it for a smaller part of that row.


@dataclasses.dataclass(frozen=True, eq=False)
class _Placed:
    """A prompt in the batch.

    Attributes:
        ids: The identities of its tokens but the last.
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
        ids = identities(prompt.ids, prompt.is_image, prompt.images)[:-1]
        if not len(ids):
            return True
        kind = sum(len(ids) > switch for switch in self._switches) if self._is_tree else -1
        new = _Placed(prompt, ids, cache_row, kind)
        shared = [max((self._shared(other, new) for other in row), default=0) for row in self._rows]
        row = int(np.subtract(self._sizes, shared).argmin())
        size = self._sizes[row] + len(ids) - shared[row]
        if size > self._width * (_WIDTHS[-1] if 2 * shared[row] >= len(ids) else 1):
            return False
        self._rows[row].append(new)
        self._sizes[row] = size
        return True

    def arrays(self, *, widest: bool = False) -> tuple[dict[str, np.ndarray], np.ndarray, list[Stretch]]:
        """The arguments `batch` and `copies`, and where each prompt lies. A plan asks for the `widest` batch."""
        size = _WIDTHS[-1] * self._width if widest and self._is_tree else max(self._sizes)
        width = next(int(times * self._width) for times in _WIDTHS if times * self._width >= size)
        names = ("input_ids", "positions", "segment_ids", "branch_ids", *(["reach"] if self._is_tree else []))
        batch = {name: np.zeros((len(self._rows), width), np.int32) for name in names}
        copies, stretches = [], []
        for number, row in enumerate(self._rows):
            forest, start = self._forest(row), 0
            for place, links in enumerate(forest.descendants()):
                placed, shared = row[forest.items[place]], forest.shared[place]
                own = links | {
                    "input_ids": np.array(placed.prompt[shared:-1]),
                    "positions": np.arange(shared, len(placed.ids)),
                }
                own["segment_ids"] = np.full(len(placed.ids) - shared, placed.row + 1)
                for name in batch.keys() & own.keys():
                    batch[name][number, start : start + len(own[name])] = own[name]
                if shared:
                    copies.append((row[forest.items[place - 1]].row, placed.row, shared))
                stretches.append(Stretch(placed.prompt, shared, len(placed.ids), number, start))
                start += len(placed.ids) - shared
        if self._is_tree:  # Its shape tells a recurrence how many forks there can be.
            batch["example_mask"] = np.ones((len(self._rows), self._program.prompt_rows), bool)
        copies += [(0, 0, 0)] * (self._program.prompt_rows - len(copies))
        return batch, np.array(copies, np.int32), stretches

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
        common = first.prompt.before_image(int(np.append(first.ids[:length] != second.ids[:length], True).argmax()))
        return common if common > _LEAST_SHARE * self._program.prompt_width else 0
