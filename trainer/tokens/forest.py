"""The shape of a prefix tree: how long its sequences are, and how much each shares with the one before."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Forest:
    """Examples in an order in which they can be laid out depth first.

    Attributes:
        items: The index of each example in its update.
        sizes: The number of tokens in each.
        shared: How many of those each has in common with the one before.
        ties: How many tokens of images each has in common with the one before, wherever they lie. A row encodes an
            image once. It may be empty.
    """

    items: tuple[int, ...]
    sizes: tuple[int, ...]
    shared: tuple[int, ...]
    ties: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """The number of its distinct tokens."""
        return sum(self.sizes) - sum(self.shared)

    def part(self, places: Sequence[int]) -> "Forest":
        """The forest of the examples at these places of the order."""
        places = sorted(places)
        shared = [int(self._shared[before + 1 : place + 1].min()) for before, place in itertools.pairwise(places)]
        return Forest(
            items=tuple(self.items[place] for place in places),
            sizes=tuple(self.sizes[place] for place in places),
            shared=(0, *shared) if places else (),
            ties=tuple(self.tie(place) * (place - 1 == before) for before, place in itertools.pairwise([-2, *places])),
        )

    def tie(self, place: int) -> int:
        return self.ties[place] if self.ties else 0

    def stretches(self, share: float) -> list["Forest"]:
        """Cuts the order into forests that each have about this share of the examples. A short rest is left out."""
        count = math.ceil(share * len(self.items))
        return [self.part(range(start, start + count)) for start in range(0, len(self.items) - count + 1, count)]

    def larger_branches_last(self) -> "Forest":
        """The same forest, in an order that leaves few forks open at a time. `ancestry.most_open` relies on it."""
        shared = list(self.shared)
        # Neighboring subtrees are joined from the deepest fork up. Each is found by its first and by its last place.
        starting = {place: [place] for place in range(len(shared))}
        start_of_end = {place: place for place in starting}
        for place in sorted(range(1, len(shared)), key=lambda place: -self.shared[place]):
            start = start_of_end.pop(place - 1)
            first, second = sorted([starting[start], starting.pop(place)], key=len)
            shared[first[0]], shared[second[0]] = 0, self.shared[place]
            starting[start] = first + second
            start_of_end[start + len(starting[start]) - 1] = start
        order = starting.get(0, [])
        return Forest(*(tuple(column[place] for place in order) for column in (self.items, self.sizes, shared)))

    def descendants(self) -> list[dict[str, np.ndarray]]:
        """The columns `reach` and `uses` of each example's own tokens, which follow those that it shares."""
        # For each token that the next example shares: how many later tokens and later examples descend from it.
        later_tokens = later_examples = np.zeros(0, np.int32)
        columns = []
        for size, start in zip(self.sizes[::-1], self.shared[::-1], strict=True):
            reach, uses = np.zeros(size, np.int32), np.ones(size, np.int32)
            reach[: len(later_tokens)] += later_tokens
            uses[: len(later_examples)] += later_examples
            later_tokens, later_examples = reach[:start] + size - start, uses[:start]
            columns.append({"reach": reach[start:], "uses": uses[start:]})
        return columns[::-1]

    @functools.cached_property
    def _shared(self) -> np.ndarray:
        return np.array(self.shared)
