"""Lays out the examples of an update as their prefix tree, so that what they start with alike is computed once.

An example's *stem* is its prompt up to its first target. Only stems are shared, so every target stays in its own
example, where the losses look for it. Once the examples are sorted by their stems, each shares the most with a
neighbor, and the tree is each example less what it shares with the one before.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from trainer.data.example import Example
from trainer.data.layouts import packing
from trainer.data.layouts.packing import Packer, Plan
from trainer.tokens.batch import PROMPT
from trainer.tokens.forest import Forest
from trainer.tokens.scores import IGNORE_INDEX

Identify = Callable[[Example], np.ndarray]
"""Gives an integer for each token of an example, which is equal only for tokens that stand for the same.

The tokens of an image all have one negative number.
"""

_CAUSAL_COLUMNS = frozenset({"input_ids", "positions", "branch_ids", "labels", "lookback"})
_LEAST_SHARE_TO_BUNDLE = 1 / 16  # An example that shares less of itself is more useful for filling a gap.
_LEAST_SAVING_FOR_A_WIDER_ROW = 0.1
_COST_OF_ENCODING = 4  # A small model's encoder does so many times the work on an image that its decoder does.


def is_causal(example: Example) -> bool:
    """Whether it has the columns of `tokens/layout.py`."""
    return example.tokens.keys() >= _CAUSAL_COLUMNS


def forest_of(examples: Sequence[Example], identify: Identify, length_switches: Sequence[int] = ()) -> Forest:
    stems = [_Stem.of(example, identify, length_switches) for example in examples]
    keys = [stem.key for stem in stems]
    items = sorted(range(len(stems)), key=keys.__getitem__)
    # Examples with the same image follow the first of them, even if their texts part before it.
    leaders = {stems[item].images[0]: keys[item] for item in items[::-1] if len(stems[item].images)}
    if leaders:
        items.sort(key=lambda item: leaders[stems[item].images[0]] if len(stems[item].images) else keys[item])
    neighbors = [(stems[before], stems[item]) for before, item in itertools.pairwise(items)]
    shared = (0, *(before.in_common(stem) for before, stem in neighbors))
    ties = (0, *(int(np.isin(stem.images, before.images).sum()) for before, stem in neighbors)) if leaders else ()
    return Forest(tuple(items), tuple(examples[item].size for item in items), shared, ties)


@dataclasses.dataclass(frozen=True)
class _Stem:
    """The tokens that an example may share.

    Attributes:
        kind: Only stems of one kind are shared.
        columns: The tokens' identities, and then any other columns that must agree.
        images: The identities of the tokens of all the example's images.
    """

    kind: int
    columns: list[np.ndarray]
    images: np.ndarray

    @classmethod
    def of(cls, example: Example, identify: Identify, length_switches: Sequence[int]) -> Self:
        tokens = example.tokens
        is_own = (tokens["labels"] != IGNORE_INDEX) | (tokens["branch_ids"] != PROMPT)
        is_own[-1] = True  # So that every example has a place in its row.
        length = is_own.argmax()
        others = [tokens[name] for name in ("positions", *tokens.keys() - _CAUSAL_COLUMNS)] if length else []
        kind = sum(tokens["positions"].max() >= switch for switch in length_switches)
        identities = identify(example)
        return cls(kind, [column[:length] for column in (identities, *others)], identities[identities < 0])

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
    return min(plans, key=lambda plan: (_encoded_again(forest, plan), packer.cost(plan)))


def _encoded_again(forest: Forest, plan: Plan) -> int:
    """The tokens of images that the plan puts into more than one row."""
    if not any(forest.ties):
        return 0
    return sum(forest.ties[place] for _, rows in plan for row in rows for place in row if place - 1 not in row)


def _bundles(forest: Forest, trunk: int, room: int) -> Iterator[tuple[range, int]]:
    """Gives the places of each bundle, and its tokens beyond the trunk."""
    start, total = 0, forest.sizes[0] - trunk
    for place in range(1, len(forest.sizes)):
        size, shared = forest.sizes[place] - trunk, forest.shared[place] - trunk
        if (shared > _LEAST_SHARE_TO_BUNDLE * size or forest.tie(place)) and total + size - shared <= room:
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
        plans = [(forest, plan(trial, forest)) for forest in updates]
        return sum(trial.cost(each) + _COST_OF_ENCODING * _encoded_again(forest, each) for forest, each in plans)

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
    trimmed = []
    for example, start, links, lookback in zip(
        examples, shared, forest.descendants(), _lookbacks(examples, shared), strict=True
    ):
        tokens = {name: column[start:] for name, column in example.tokens.items()}
        trimmed.append(dataclasses.replace(example, tokens=tokens | links | {"lookback": lookback}))
    return trimmed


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
