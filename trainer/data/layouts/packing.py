"""Decides which examples share a row, from their sizes alone.

One row width would waste a fifth of a small update, and each further width costs a compilation. So a few widths are
chosen for the data set, and every update uses the combination of them that wastes least.
"""

import bisect
import collections
import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import numpy as np

_LEAST_SAVING_FOR_A_WIDTH = 0.025
_LEAST_TOKENS_SAVED_IN_AN_EPOCH = 400
_CANDIDATE_WIDTHS = 10
_TRIAL_UPDATES = 24
_TRIAL_EXAMPLES = 2048
TRIAL_SHARDS = 8
# No search looks at more examples than this at once, which keeps planning linear in the size of an update.
_SEARCHED_EXAMPLES = 32

Row = list[int]
Plan = list[tuple[int, list[Row]]]
"""For each microbatch its width and, for each device, the examples in its row."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Packer:
    widths: tuple[int, ...]
    limit: int
    """A row wider than this is opened only for an example that needs it."""
    shards: int
    batch_size: int
    """The most sequences that a batch has room for."""
    smallest: int
    """A row has a slot for every so many tokens."""
    largest: int
    overhead: int = 48
    """Every microbatch reads all the weights and adds to all the gradients, which takes as long as these tokens."""
    multiple: int = 32
    """What every width is a multiple of."""
    most_widths: int = 4
    fewest_in_a_row: int = 1
    """How many examples the usual row holds at least, if that is more than their sizes promise."""

    def slots(self, width: int) -> int:
        """The most examples that a row can hold."""
        return min(self.batch_size, max(1, width // self.smallest))

    def capacity(self, width: int) -> int:
        """The most microbatches of this width that an update can have."""
        # A row is closed only when no waiting example fits, so each but the last holds `width // largest` or more.
        return math.ceil(self.batch_size / (self.shards * max(self.fewest_in_a_row, width // self.largest)))

    def with_shapes_for(self, plans: Sequence[Plan], pieces: float) -> Self:
        """Has twice the room that some sample plans need, in which an example had up to so many `pieces` on average."""
        filled = [[(width, len(row)) for width, rows in plan for row in rows if row] for plan in plans]
        smallest = min(width // (2 * count) for rows in filled for width, count in rows)
        packer = dataclasses.replace(self, smallest=min(self.smallest, max(1, smallest)))
        if pieces == 1:  # No update has more than `batch_size` then.
            return packer
        fewest = min(sum(count for _, count in rows) // len(rows) for rows in filled)
        return dataclasses.replace(packer, batch_size=math.ceil(2 * pieces * self.batch_size), fewest_in_a_row=fewest)

    def with_room_for(self, plan: Plan) -> Self:
        """Doubles the slots and the capacity until they hold the plan, so that few shapes are ever compiled."""
        counts = collections.Counter(width for width, _ in plan)
        if all(
            counts[width] <= self.capacity(width) and max(map(len, rows)) <= self.slots(width) for width, rows in plan
        ):
            return self
        doubled = dataclasses.replace(self, batch_size=2 * self.batch_size, smallest=max(1, self.smallest // 2))
        return doubled.with_room_for(plan)

    def round_up(self, size: float) -> int:
        """The least width that holds `size`."""
        return max(1, math.ceil(round(size) / self.multiple)) * self.multiple

    def plan(self, sizes: Sequence[int]) -> Plan:
        plan = self._plan(_Waiting(sizes, range(len(sizes))), look_ahead=True)
        if self.shards > 1:
            for width in self.widths:
                _even_out([row for used, rows in plan if used == width for row in rows], sizes, width)
        return plan

    def cost(self, plan: Plan) -> int:
        return sum(width + self.overhead for width, _ in plan)

    def _plan(self, waiting: "_Waiting", *, look_ahead: bool) -> Plan:
        plan: Plan = []
        while waiting:
            widths = self._widths_for(waiting.largest)
            # Near the end, a row that is not the fullest may leave a remainder that fits better.
            near_end = look_ahead and waiting.tokens <= 3 * self.shards * widths[-1]
            width = widths[0] if len(widths) == 1 else min(widths, key=lambda w: self._try(w, waiting, near_end))
            plan.append((width, [waiting.take_row(width) for _ in range(self.shards)]))
        return plan

    def _widths_for(self, size: int) -> list[int]:
        fitting = [width for width in self.widths if width >= size]
        return [width for width in fitting if width <= self.limit] or fitting[:1]

    def _try(self, width: int, waiting: "_Waiting", to_the_end: bool) -> float:
        """The cost of one more microbatch: together with all that follow it, or else for each token it holds."""
        tokens = waiting.tokens
        few = len(waiting) <= _SEARCHED_EXAMPLES
        rows = [waiting.take_row(width) for _ in range(self.shards)]
        cost: float = width + self.overhead
        if not to_the_end:
            cost /= tokens - waiting.tokens
        elif few:
            cost += self.cost(self._plan(waiting.copy(), look_ahead=False))
        else:
            cost += self._cost_of_full_rows(waiting.tokens)
        waiting.add(itertools.chain(*rows))
        return cost

    def _cost_of_full_rows(self, tokens: int) -> int:
        """About what these tokens cost, when there are so many examples to choose from that every row can be filled."""
        costs = []
        for first, last in itertools.product(self._widths_for(self.smallest), repeat=2):
            count, rest = divmod(math.ceil(tokens / self.shards), first)
            costs.append(count * (first + self.overhead) + math.ceil(rest / last) * (last + self.overhead))
        return min(costs)


class _Waiting:
    """The examples that have no row yet, sorted by size."""

    def __init__(self, sizes: Sequence[int], items: Iterable[int]) -> None:
        self._sizes = sizes
        self._entries = sorted((sizes[item], -item) for item in items)
        self.tokens = sum(size for size, _ in self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def largest(self) -> int:
        return self._entries[-1][0]

    def copy(self) -> "_Waiting":
        return _Waiting(self._sizes, (-negated for _, negated in self._entries))

    def add(self, items: Iterable[int]) -> None:
        for item in items:
            bisect.insort(self._entries, (self._sizes[item], -item))
            self.tokens += self._sizes[item]

    def take_row(self, width: int) -> Row:
        """Removes the largest example and whichever others fill its row best."""
        row: Row = []
        room = width
        while fitting := bisect.bisect(self._entries, (room, 1)):
            places = range(fitting - 1, -1, -math.ceil(fitting / _SEARCHED_EXAMPLES))
            chosen = _best_subset(self._entries, places, room) if row else [fitting - 1]
            row += [-self._entries[place][1] for place in chosen]
            room -= sum(self._entries.pop(place)[0] for place in reversed(chosen))
        self.tokens -= width - room
        return row


def _best_subset(entries: Sequence[tuple[int, int]], places: range, room: int) -> list[int]:
    """The places whose sizes come closest to `room` without passing it, in reverse order."""
    sums, in_room = 1, (2 << room) - 1
    reachable = []  # Bit s of entry n: some of the first n sizes sum to s.
    for place in places:
        reachable.append(sums)
        sums = (sums | sums << entries[place][0]) & in_room
        if sums >> room:
            break
    total, chosen = sums.bit_length() - 1, []
    for count in reversed(range(len(reachable))):
        if not reachable[count] >> total & 1:
            chosen.append(places[count])
            total -= entries[places[count]][0]
    return chosen


def _even_out(rows: list[Row], sizes: Sequence[int], width: int) -> None:
    """Deals the rows' examples again, each to the emptiest row. Rows that are too full for that stay as they are."""
    dealt: list[Row] = [[] for _ in rows]
    loads = [(0, row) for row in range(len(rows))]
    for item in sorted(itertools.chain(*rows), key=lambda item: -sizes[item]):
        load, row = loads[0]
        if load + sizes[item] > width:
            return
        dealt[row].append(item)
        heapq.heapreplace(loads, (load + sizes[item], row))
    for old, new in zip(rows, dealt, strict=True):
        old[:] = new


def fit(
    sizes: np.ndarray, batch_size: int, limit: int, shards: int, *, multiple: int = 32, most_widths: int = 4
) -> Packer:
    """Chooses widths by trying them on sample updates. The result depends on the arguments only.

    Args:
        multiple: What every width is a multiple of. A smaller `limit` takes its place.
        most_widths: The most widths to choose. Examples longer than `limit` get one of their own in any case.
    """
    overhead = 3 * multiple // 2  # A device that wants wide rows computes more tokens in the time it reads a weight.
    multiple = int(min(multiple, limit))
    trial = Packer(
        widths=(),
        limit=int(limit) // multiple * multiple,
        shards=min(shards, TRIAL_SHARDS),
        batch_size=batch_size,
        smallest=int(sizes.min()),
        largest=int(sizes.max()),
        overhead=overhead,
        multiple=multiple,
        most_widths=most_widths,
    )
    updates = _sample_updates(sizes, batch_size, math.ceil(batch_size * trial.shards / shards))

    def cost(packer: Packer) -> int:
        return sum(packer.cost(packer.plan(update)) for update in updates)

    least_saving = _LEAST_TOKENS_SAVED_IN_AN_EPOCH / sizes.sum()
    best = with_best_widths(trial, cost, max(map(sum, updates)) / trial.shards, least_saving=least_saving)
    return dataclasses.replace(best, shards=shards)


def with_best_widths(
    trial: Packer, cost_of: Callable[[Packer], int], need: float, *, also: Iterable[float] = (), least_saving: float = 0
) -> Packer:
    """Starts from the widths that can't be done without, and adds one at a time for as long as that saves enough.

    Args:
        trial: A packer with all other settings.
        cost_of: Gives the cost of some sample updates with a packer.
        need: The most tokens that one device has in such an update.
        also: Further sizes to try as widths.
        least_saving: The share of the cost that a further width must save, if that is more than usual.
    """
    round_up, limit, largest = trial.round_up, trial.limit, trial.largest
    useful = min(limit, round_up(max(largest, need)))
    candidates = {round_up(width) for width in np.linspace(useful / 5, useful, _CANDIDATE_WIDTHS)}
    candidates |= {round_up(width) for width in np.geomspace(useful, max(useful, largest), 4)}
    candidates |= {min(useful, round_up(size)) for size in (*also, *(largest * n for n in (1, 2, 3, 4)))}

    def packer(widths: frozenset[int]) -> Packer:
        return dataclasses.replace(trial, widths=tuple(sorted(widths)))

    cost = functools.cache(lambda widths: cost_of(packer(widths)))
    if largest <= limit:
        widths = min((frozenset([width]) for width in sorted(candidates) if width >= largest), key=cost)
    elif trial.smallest <= limit:
        widths = frozenset([limit, round_up(largest)])
    else:
        widths = frozenset([round_up(largest)])
    while len(widths) < trial.most_widths:
        more = min((widths | {width} for width in sorted(candidates)), key=cost)
        if 1 - cost(more) / cost(widths) < max(least_saving, _LEAST_SAVING_FOR_A_WIDTH):
            break
        widths = more
    return packer(widths)


def trial_updates(examples: int) -> int:
    """How many updates of so many examples to try widths on."""
    return max(1, min(_TRIAL_UPDATES, _TRIAL_EXAMPLES // examples))


def _sample_updates(sizes: np.ndarray, batch_size: int, kept: int) -> list[list[int]]:
    """Random updates, each scaled down to `kept` examples with nearly the same mean and the same largest size."""
    updates = np.sort(np.random.RandomState(0).choice(sizes, (trial_updates(kept), batch_size)))
    means = np.stack([similar.mean(1) for similar in np.array_split(updates, kept, axis=1)], axis=1)
    means[:, -1] = updates[:, -1]
    return np.ceil(means).astype(int).tolist()
