"""The order in which a run meets its examples. Any place in it can be computed directly."""

import math
from collections.abc import Sequence

import numpy as np


class Order:
    """Shuffles each source anew in every epoch, and mixes the sources by their weights.

    This is not grain's `shuffle` and `mix`, which take longer for a batch than a small model takes for its step.
    """

    def __init__(self, parts: Sequence[np.ndarray], weights: Sequence[float], seed: int | None) -> None:
        """`parts` holds the example numbers of each source. With None as the `seed`, nothing is shuffled."""
        self._parts, self._weights, self._seed = parts, weights, seed
        self._latest = [(-1, part) for part in parts]

    def take(self, start: int, count: int, stride: int = 0) -> np.ndarray:
        """The numbers of the examples at `count` positions, each plus `stride` for every epoch its source has begun."""
        runs, end = [], start + count
        while start < end:
            source, given = source_at(self._weights, start)
            epoch, place = divmod(given, len(self._parts[source]))
            length = end - start if len(self._parts) == 1 else 1  # Mixed sources take turns.
            runs.append(self._in_epoch(source, epoch)[place : place + length] + (epoch + 1) * stride)
            start += len(runs[-1])
        return np.concatenate(runs)

    def _in_epoch(self, source: int, epoch: int) -> np.ndarray:
        known_epoch, numbers = self._latest[source]
        if epoch != known_epoch and self._seed is not None:
            numbers = np.random.RandomState([self._seed, source, epoch]).permutation(self._parts[source])
            self._latest[source] = epoch, numbers
        return numbers


def source_at(weights: Sequence[float], position: int) -> tuple[int, int]:
    """Which of the mixed sources gives the example at `position`, and how many it has given before."""
    for source in range(len(weights) - 1):
        # Each source takes its share, evenly spaced, of the positions that the sources before it have left.
        share = weights[source] / sum(weights[source:])
        if (taken := math.ceil(position * share)) < math.ceil((position + 1) * share):
            return source, taken
        position -= taken
    return max(0, len(weights) - 1), position
