"""Lays out the examples of an update as their prefix tree, so that what they start with alike is computed once.

An example's *stem* is its prompt up to its first target. Only stems are shared, so every target stays in its own
example, where the losses look for it. Once the examples are sorted by their stems, each shares the most with a
neighbor, and the tree is each example less what it shares with the one before.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from trainer.data.example import Example
from trainer.data.layouts import packing
from trainer.data.layouts.packing import Packer, Plan
from trainer.tokens.batch import PROMPT
from trainer.tokens.scores import IGNORE_INDEX

Identify = Callable[[Example], np.ndarray]
"""Gives an integer for each token of an example, which is equal only for tokens that stand for the same."""

_CAUSAL_COLUMNS = frozenset({"input_ids", "positions", "branch_ids", "labels", "lookback"})
_LEAST_SHARE_TO_BUNDLE = 1 / 16  # An example that shares less of itself is more useful for filling a gap.
_LEAST_SAVING_FOR_A_WIDER_ROW = 0.1


def is_causal(example: Example) -> bool:
    """Whether it has the columns of `tokens/layout.py`."""
    return example.tokens.keys() >= _CAUSAL_COLUMNS


@dataclasses.dataclass(frozen=True)
class Forest:
    """Examples in an order in which they can be laid out depth first.

    Attributes:
        items: The index of each example in its update.
        sizes: The number of tokens in each.
        shared: How many of those each has in common with the one before.
    """

    items: tuple[int, ...]
    sizes: tuple[int, ...]
    shared: tuple[int, ...]

    @classmethod
    def of(cls, examples: Sequence[Example], identify: Identify, length_switches: Sequence[int] = ()) -> Self:
        stems = [_Stem.of(example, identify, length_switches) for example in examples]
        items = sorted(range(len(stems)), key=lambda item: stems[item].key)
        shared = [0, *(stems[before].in_common(stems[item]) for before, item in itertools.pairwise(items))]
        return cls(tuple(items), tuple(examples[item].size for item in items), tuple(shared))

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
        )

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

    @functools.cached_property
    def _shared(self) -> np.ndarray:
        return np.array(self.shared)


@dataclasses.dataclass(frozen=True)
class _Stem:
    """The tokens that an example may share.

    Attributes:
        kind: Only stems of one kind are shared.
        columns: The tokens' identities, and then any other columns that must agree.
    """

    kind: int
    columns: list[np.ndarray]

    @classmethod
    def of(cls, example: Example, identify: Identify, length_switches: Sequence[int]) -> Self:
        tokens = example.tokens
        is_own = (tokens["labels"] != IGNORE_INDEX) | (tokens["branch_ids"] != PROMPT)
        is_own[-1] = True  # So that every example has a place in its row.
        length = is_own.argmax()
        others = [tokens[name] for name in ("positions", *tokens.keys() - _CAUSAL_COLUMNS)] if length else []
        kind = sum(tokens["positions"].max() >= switch for switch in length_switches)
        return cls(kind, [column[:length] for column in (identify(example), *others)])

    @property
    def key(self) -> tuple[int, bytes]:
        return self.kind, self.columns[0].tobytes()

    def in_common(self, other: Self) -> int:
        length = min(len(self.columns[0]), len(other.columns[0])) if self.kind == other.kind else 0
        for ours, theirs in zip(self.columns, other.columns, strict=False):
            if length and len(differing := (ours[:length] != theirs[:length]).nonzero()[0]):
                length = int(differing[0])
        return length


# Cutting a forest into rows.


def plan(packer: Packer, forest: Forest) -> Plan:
    """Divides the forest among rows, each of which repeats the path to its examples. A row lists places in the order.

    Every row holds the *trunk*, which all examples share. Neighbors that share much more form a *bundle*, and the
    packer fills the rest of each row with bundles. Each width is tried as the limit of a bundle's size.
    """
    trunk = min(forest.shared[1:], default=0)
    widths = tuple(width - trunk for width in packer.widths if width > trunk)
    beyond_trunk = dataclasses.replace(
        packer, widths=widths, limit=packer.limit - trunk, overhead=packer.overhead + trunk, smallest=1
    )
    widest = max(packer.limit, next(width for width in packer.widths if width >= max(forest.sizes)))
    rooms = [room for room in widths if trunk + room <= widest]
    plans = []
    for bundles in dict.fromkeys(tuple(_bundles(forest, trunk, room)) for room in rooms):
        places, sizes = zip(*bundles, strict=True)
        microbatches = []
        for width, rows in beyond_trunk.plan(sizes):
            microbatches.append(
                (width + trunk, [[place for item in items for place in places[item]] for items in rows])
            )
        plans.append(microbatches)
    return min(plans, key=packer.cost)


def _bundles(forest: Forest, trunk: int, room: int) -> Iterator[tuple[range, int]]:
    """Gives the places of each bundle, and its tokens beyond the trunk."""
    start, total = 0, forest.sizes[0] - trunk
    for place in range(1, len(forest.sizes)):
        size, shared = forest.sizes[place] - trunk, forest.shared[place] - trunk
        if shared > _LEAST_SHARE_TO_BUNDLE * size and total + size - shared <= room:
            total += size - shared
        else:
            yield range(start, place), total
            start, total = place, size
    yield range(start, len(forest.sizes)), total


@functools.lru_cache(maxsize=16)  # A launch asks several times for the same data.
def fit(packer: Packer, updates: tuple[Forest, ...], spare_tokens: int) -> Packer:
    """Chooses the widths again, for these sample updates. The result depends on the arguments only.

    A row gets up to `spare_tokens` more than the packer would give it, if that saves much repetition.
    """
    shards = packer.shards
    # A device's share of an update, with a path of the usual length.
    needs = [(forest.size + (shards - 1) * float(np.median(forest.shared))) / shards for forest in updates]

    def cost(trial: Packer) -> int:
        return sum(trial.cost(plan(trial, forest)) for forest in updates)

    def best_within(limit: int) -> Packer:
        trial = dataclasses.replace(packer, limit=limit)
        return packing.with_best_widths(trial, cost, max(needs), also=np.percentile(needs, [25, 50, 75, 90]))

    best = best_within(packer.limit)
    if spare_tokens and max(needs) > packer.limit:
        wider = best_within(max(packer.limit, packer.round_up(packer.largest)) + spare_tokens)
        if cost(wider) < (1 - _LEAST_SAVING_FOR_A_WIDER_ROW) * cost(best):
            best = wider
    return best


# Laying out one row.


def row(update: Sequence[Example], forest: Forest) -> list[Example]:
    """The forest's examples, each less what it shares with the one before, and with the columns that join it on again.

    Laid end to end, they are the row's tree.
    """
    forest = forest.larger_branches_last()
    examples, shared = [update[item] for item in forest.items], forest.shared
    lookbacks = _lookbacks(examples, shared)
    # For each token that the next example shares: how many later tokens and how many later examples descend from it.
    later_tokens = later_examples = np.zeros(0, np.int32)
    trimmed = []
    for example, start, lookback in zip(examples[::-1], shared[::-1], lookbacks[::-1], strict=True):
        size = start + len(lookback)
        reach, uses = np.zeros(size, np.int32), np.ones(size, np.int32)
        reach[: len(later_tokens)] += later_tokens
        uses[: len(later_examples)] += later_examples
        later_tokens, later_examples = reach[:start] + len(lookback), uses[:start]
        tokens = {
            name: column[start:] for name, column in (dict(example.tokens) | {"reach": reach, "uses": uses}).items()
        }
        trimmed.append(dataclasses.replace(example, tokens=tokens | {"lookback": lookback}))
    return trimmed[::-1]


def _lookbacks(examples: Sequence[Example], shared: Sequence[int]) -> list[np.ndarray]:
    """The column `lookback` of what is left of each example. The children of a fork look back further than before."""
    lookbacks, place = [], 0
    path: list[tuple[int, int]] = []  # For each example on the way to this one: its first own token, and that's place.
    for example, start in zip(examples, shared, strict=True):
        while path and path[-1][0] >= start:
            path.pop()
        lookback = example.tokens["lookback"][start:].copy()
        if path:
            first, first_place = path[-1]
            fork = first_place + start - 1 - first
            lookback[lookback > np.arange(len(lookback))] += place - 1 - fork
        lookbacks.append(lookback)
        path.append((start, place))
        place += len(lookback)
    return lookbacks
