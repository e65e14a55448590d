"""Loaded examples, and the order in which a run meets them."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import grain
import numpy as np

from trainer.data.feed import Batch
from trainer.errors import DataError
from trainer.system import files

__all__ = ["Batch", "Dataset"]

_ENDLESS = 2**60


Numbers = Sequence[int] | np.ndarray
Collate = Callable[[Numbers], Batch]


class Batching(Protocol):
    """What a data set needs of its pipeline: the order of the examples, and how some of them become a batch."""

    @property
    def batch_size(self) -> int: ...
    @property
    def shuffle(self) -> bool: ...
    @property
    def seed(self) -> int: ...
    @property
    def weights(self) -> Sequence[float] | None: ...
    @property
    def grouped_by(self) -> str: ...
    def collator(self, dataset: "Dataset", shards: int) -> Collate: ...


P = TypeVar("P", bound=Batching)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Dataset(Generic[P]):
    """A pipeline's examples.

    Attributes:
        pipeline: The pipeline that loaded them, with whatever it has learned from them.
        examples: Every example that was loaded, by number.
        parts: The numbers of the examples in use, for each of the mixed sources.
        fingerprint: A hash of the contents, by which a resumed run knows its data.
        former_fingerprint: What release 0.1.0 called these examples, if that was something else.
        groups: An integer for each example. Equal ones stay on one side of a held-out split.
        sizes: The tokens in each example, for pipelines that pack.
        columns: Values computed after loading, by example number.
        notes: What the user should know: rows dropped, truncated or skipped.
    """

    pipeline: P
    examples: Sequence[Any]
    parts: tuple[np.ndarray, ...]
    fingerprint: str
    former_fingerprint: str | None = None
    groups: np.ndarray | None = None
    sizes: np.ndarray | None = None
    columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    _collators: dict[int, Collate] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return sum(len(part) for part in self.parts)

    @property
    def numbers(self) -> np.ndarray:
        return np.concatenate(self.parts)

    @property
    def selection(self) -> str:
        """A hash of the examples in use."""
        return files.digest(self.fingerprint, self.numbers.tobytes())

    @property
    def tokens(self) -> int:
        return 0 if self.sizes is None else int(self.sizes[self.numbers].sum())

    def collator(self, shards: int) -> Collate:
        if shards not in self._collators:
            self._collators[shards] = self.pipeline.collator(self, shards)
        return self._collators[shards]

    def updates(self, position: int = 0) -> grain.MapDataset:
        """The example numbers of each update, without end, once `position` examples have been consumed."""
        size, seed = self.pipeline.batch_size, self.pipeline.seed % 2**32

        # Not grain's shuffle and mix, which take longer for a batch's examples than a small model for its step.
        @functools.lru_cache(maxsize=2 * len(self.parts))
        def order(source: int, epoch: int) -> np.ndarray:
            part = self.parts[source]
            return np.random.RandomState([seed, source, epoch]).permutation(part) if self.pipeline.shuffle else part

        def number_at(position: int) -> int:
            source, count = self._source_at(position)
            epoch, place = divmod(count, len(self.parts[source]))
            return order(source, epoch)[place]

        starts = grain.MapDataset.range(position, _ENDLESS, size)
        return starts.map(lambda start: np.array([number_at(position) for position in range(start, start + size)]))

    def _source_at(self, position: int) -> tuple[int, int]:
        """Which source gives the example at `position`, and how many it has given before."""
        weights = self.pipeline.weights or ()
        for source in range(len(self.parts) - 1):
            # Each source takes its share of what those before it have left, evenly spaced.
            share = weights[source] / sum(weights[source:])
            if (taken := math.ceil(position * share)) < math.ceil((position + 1) * share):
                return source, taken
            position -= taken
        return len(self.parts) - 1, position

    def once(self) -> list[np.ndarray]:
        """The example numbers in batches, each example once. The last batch may be short."""
        numbers, size = self.numbers, self.pipeline.batch_size
        return [numbers[start : start + size] for start in range(0, len(numbers), size)]

    def split(self, count: int) -> tuple[Self, Self]:
        """The examples to train on, and whole groups of about `count` examples to hold out."""
        numbers = self.numbers
        groups = numbers if self.groups is None else self.groups[numbers]
        _, group_of, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
        # The last group drawn is never held out, so something is left to train on.
        drawn = np.random.RandomState(self.pipeline.seed % 2**32).permutation(len(group_sizes))[:-1]
        held_before = np.cumsum(group_sizes[drawn]) - group_sizes[drawn]
        held = numbers[np.isin(group_of, drawn[held_before < count])]
        kept = tuple(part[~np.isin(part, held)] for part in self.parts)
        if not len(held) or not all(len(part) for part in kept):
            raise DataError(
                f"{len(self)} examples with {len(group_sizes)} distinct {self.pipeline.grouped_by}s are too few "
                "to hold some out. Give eval_ds.path, or set eval_ds=None."
            )
        return dataclasses.replace(self, parts=kept), dataclasses.replace(self, parts=(held,), notes=())


class Concatenation(Sequence[Any]):
    """Several random-access sources as one."""

    def __init__(self, sources: Sequence[Any]) -> None:
        self._sources = sources
        self._starts = [0, *itertools.accumulate(len(source) for source in sources)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: Any) -> Any:
        if not 0 <= number < len(self):
            raise IndexError(number)
        part = bisect.bisect_right(self._starts, number) - 1
        return self._sources[part][int(number) - self._starts[part]]

    @property
    def parts(self) -> tuple[np.ndarray, ...]:
        return tuple(np.arange(start, end) for start, end in itertools.pairwise(self._starts))
