"""Decides which examples share a row, from their sizes alone.

One row width would waste a fifth of a small update, and each further width costs a compilation. So a few widths are
chosen for the data set, and every update uses the combination of them that wastes least.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

_WIDTH_MULTIPLE = 32
_MOST_WIDTHS = 4
_LEAST_SAVING_FOR_A_WIDTH = 0.025
_LEAST_TOKENS_SAVED_IN_AN_EPOCH = 400
_CANDIDATE_WIDTHS = 10
_TRIAL_UPDATES = 24
_TRIAL_EXAMPLES = 512
# Every microbatch reads all the weights and adds to all the gradients, which takes about as long as these tokens.
_MICROBATCH_OVERHEAD = 48

Rows = list[list[int]]
Plan = list[tuple[int, Rows]]
"""For each microbatch its width and, for each device, the examples in its row."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Packer:
    widths: tuple[int, ...]
    limit: int
    """A row wider than this is opened only for an example that needs it."""
    shards: int
    batch_size: int
    smallest: int
    largest: int

    def slots(self, width: int) -> int:
        """The most examples that a row can hold."""
        return min(self.batch_size, max(1, width // self.smallest))

    def capacity(self, width: int) -> int:
        """The most microbatches of this width that an update can have."""
        # Any two rows of one width hold more than that width between them, or they would be one.
        rows = min(self.batch_size, 2 * self.batch_size * self.largest // width + 1)
        return -(-rows // self.shards)

    def plan(self, sizes: Sequence[int]) -> Plan:
        return self._plan(sorted(range(len(sizes)), key=lambda item: -sizes[item]), sizes, look_ahead=True)

    def cost(self, plan: Plan) -> int:
        return sum(width + _MICROBATCH_OVERHEAD for width, _ in plan)

    def _plan(self, waiting: list[int], sizes: Sequence[int], *, look_ahead: bool) -> Plan:
        plan: Plan = []
        while waiting:
            options = [(width, *self._fill(waiting, sizes, width)) for width in self._widths_for(sizes[waiting[0]])]
            if look_ahead and sum(sizes[item] for item in waiting) <= 3 * self.shards * options[-1][0]:
                # Near the end, a row that is not the fullest may leave a remainder that fits better.
                costs = [
                    self.cost([(w, rows), *self._plan(rest, sizes, look_ahead=False)]) for w, rows, rest in options
                ]
            else:
                costs = [self.cost([(w, rows)]) / sum(sizes[i] for row in rows for i in row) for w, rows, _ in options]  # type: ignore[misc]
            width, rows, waiting = options[costs.index(min(costs))]
            plan.append((width, rows))
        return plan

    def _widths_for(self, size: int) -> list[int]:
        fitting = [width for width in self.widths if width >= size]
        return [width for width in fitting if width <= self.limit] or fitting[:1]

    def _fill(self, waiting: list[int], sizes: Sequence[int], width: int) -> tuple[Rows, list[int]]:
        """A row for each device, made of the largest example waiting and whichever others fill it best."""
        rows = []
        for _ in range(self.shards):
            row = waiting[:1] + _best_subset(waiting[1:], sizes, width - sizes[waiting[0]]) if waiting else []
            rows.append(row)
            waiting = [item for item in waiting if item not in row]
        return rows, waiting


def _best_subset(items: list[int], sizes: Sequence[int], room: int) -> list[int]:
    """The items whose sizes come closest to `room` without passing it."""
    reachable = [1]  # Bit s of entry n: some of the first n items sum to s.
    for item in items:
        if reachable[-1] >> room:
            break
        reachable.append((reachable[-1] | reachable[-1] << sizes[item]) & ((2 << room) - 1))
    total, chosen = reachable[-1].bit_length() - 1, []
    for count in range(len(reachable) - 1, 0, -1):
        if not reachable[count - 1] >> total & 1:
            chosen.append(items[count - 1])
            total -= sizes[items[count - 1]]
    return chosen


def fit(sizes: np.ndarray, batch_size: int, limit: int, shards: int) -> Packer:
    """Chooses widths by trying them on sample updates. The result depends on the arguments only."""
    trials = max(1, min(_TRIAL_UPDATES, _TRIAL_EXAMPLES // batch_size))
    updates = np.random.RandomState(0).choice(sizes, (trials, batch_size)).tolist()
    smallest, largest = int(sizes.min()), int(sizes.max())
    limit = max(_WIDTH_MULTIPLE, int(limit) // _WIDTH_MULTIPLE * _WIDTH_MULTIPLE)
    useful = min(limit, _round_up(max(largest, *(sum(update) / shards for update in updates))))
    candidates = {_round_up(width) for width in np.linspace(useful / 5, useful, _CANDIDATE_WIDTHS)}
    candidates |= {_round_up(width) for width in np.geomspace(useful, max(useful, largest), 4)}
    candidates |= {min(useful, _round_up(largest * n)) for n in (1, 2, 3, 4)}

    @functools.cache
    def trial(widths: frozenset[int]) -> tuple[int, Packer]:
        packer = Packer(
            widths=tuple(sorted(widths)),
            limit=limit,
            shards=shards,
            batch_size=batch_size,
            smallest=smallest,
            largest=largest,
        )
        return sum(packer.cost(packer.plan(update)) for update in updates), packer

    def cheapest(choices: list[frozenset[int]]) -> frozenset[int]:
        return min(choices, key=lambda widths: trial(widths)[0])

    if largest <= limit:
        widths = cheapest([frozenset([width]) for width in sorted(candidates) if width >= largest])
    else:
        widths = frozenset([_round_up(largest), *([limit] if smallest <= limit else [])])
    while len(widths) < _MOST_WIDTHS:
        more = cheapest([widths | {width} for width in sorted(candidates)])
        saving = 1 - trial(more)[0] / trial(widths)[0]
        if saving < _LEAST_SAVING_FOR_A_WIDTH or saving * sizes.sum() < _LEAST_TOKENS_SAVED_IN_AN_EPOCH:
            break
        widths = more
    return trial(widths)[1]


def _round_up(size: float) -> int:
    return -(-round(size) // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE or _WIDTH_MULTIPLE
