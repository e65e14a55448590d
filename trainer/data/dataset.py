"""Loaded examples, and the order in which a run meets them."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import grain
import numpy as np

from trainer.data.feed import Batch
from trainer.data.order import Order
from trainer.errors import ConfigError, DataError
from trainer.system import files

__all__ = ["Batch", "Dataset"]

_ENDLESS = 2**60
_SMALL_GROUP = 32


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
    """The examples that a pipeline has loaded.

    Attributes:
        pipeline: The pipeline that loaded them, with whatever it has learned from them.
        examples: Every example that was loaded, by number.
        parts: The numbers of the examples in use, for each of the mixed sources.
        fingerprint: A hash of the contents, by which a resumed run knows its data.
        former_fingerprint: The fingerprint that an earlier release gave these examples, if it was different.
        groups: An integer for each example. Equal ones stay on one side of a held-out split.
        sizes: The tokens in each example, for pipelines that pack.
        columns: Values computed after loading, by example number.
        notes: What the user should know: rows dropped, truncated or skipped.
        is_random: Whether the examples are drawn anew in each epoch. If so, and there are N of them, then
            `examples[n + (epoch + 1) * N]` is example n as it is drawn in that epoch, and `examples[n]` is the
            example without the random transforms.
        is_partial: Whether these are only the first examples of a stream.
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
    is_random: bool = False
    is_partial: bool = False
    _collators: dict[int, Collate] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.is_random and self.columns:
            raise ConfigError(
                f"random transforms change an example in every epoch, but {', '.join(self.columns)} is computed once "
                "for each example. Leave out the random transforms, or use a loss that doesn't need that column."
            )

    def __len__(self) -> int:
        return sum(len(part) for part in self.parts)

    @property
    def numbers(self) -> np.ndarray:
        """The numbers of the examples in use."""
        return np.concatenate(self.parts)

    @property
    def selection(self) -> str:
        """A hash of the examples in use."""
        return files.digest(self.fingerprint, self.numbers.tobytes())

    @property
    def tokens(self) -> int:
        """The number of tokens in the examples in use."""
        return 0 if self.sizes is None else int(self.sizes[self.numbers].sum())

    def collator(self, shards: int) -> Collate:
        """Returns the pipeline's function from example numbers to a batch for `shards` devices."""
        if shards not in self._collators:
            self._collators[shards] = self.pipeline.collator(self, shards)
        return self._collators[shards]

    def updates(self, position: int = 0) -> grain.MapDataset:
        """Gives the indexes into `examples` of each update, without end, once `position` examples have been used."""
        pipeline = self.pipeline
        size, stride = pipeline.batch_size, len(self.examples) * self.is_random
        order = Order(self.parts, pipeline.weights or (), pipeline.seed % 2**32 if pipeline.shuffle else None)
        return grain.MapDataset.range(position, _ENDLESS, size).map(lambda start: order.take(start, size, stride))

    def once(self) -> list[np.ndarray]:
        """Gives the indexes of one pass in batches, the last of which may be short. Every pass has the same draws."""
        numbers, size = self.numbers + len(self.examples) * self.is_random, self.pipeline.batch_size
        return [numbers[start : start + size] for start in range(0, len(numbers), size)]

    def split(self, count: int) -> tuple[Self, Self]:
        """Returns the examples to train on, and whole groups of about `count` examples to hold out."""
        numbers = self.numbers
        groups = numbers if self.groups is None else self.groups[numbers]
        _, group_of, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
        drawn = np.random.RandomState(self.pipeline.seed % 2**32).permutation(len(group_sizes))
        held = numbers[np.isin(group_of, _groups_to_hold_out(drawn, group_sizes, count))]
        kept = tuple(part[~np.isin(part, held)] for part in self.parts)
        if not len(held) or not all(len(part) for part in kept):
            raise DataError(
                f"{len(self)} examples with {len(group_sizes)} distinct {self.pipeline.grouped_by}s are too few "
                f"to hold out about {count}. Give eval_ds.path, or set eval_ds=None."
            )
        return dataclasses.replace(self, parts=kept), dataclasses.replace(
            self, parts=(held,), notes=(), is_random=False
        )


def _groups_to_hold_out(drawn: np.ndarray, sizes: np.ndarray, count: int) -> list[int]:
    """Takes groups in the order drawn until they have `count` examples, passing over any that would give far more."""
    most = min(count + max(count // 2, 4), sizes.sum() - 1)
    chosen, total = [], 0
    for group in drawn:
        if total + sizes[group] <= most:
            chosen.append(group)
            total += sizes[group]
        if total >= count:
            break
    if not chosen and sizes.min() <= _SMALL_GROUP:  # In a small data set, even one group may be more than the share.
        return [drawn[sizes[drawn].argmin()]]
    return chosen


class Concatenation(Sequence[Any]):
    """Several random-access sources as one."""

    def __init__(self, sources: Sequence[Any]) -> None:
        self._sources = sources
        self._starts = [0, *itertools.accumulate(len(source) for source in sources)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: Any) -> Any:
        source, place = self.locate(number)
        return source[place]

    def locate(self, number: int) -> tuple[Any, int]:
        """The source that holds this item, and the item's number in it."""
        if not 0 <= number < len(self):
            raise IndexError(number)
        part = bisect.bisect_right(self._starts, number) - 1
        return self._sources[part], int(number) - self._starts[part]

    @property
    def parts(self) -> tuple[np.ndarray, ...]:
        return tuple(np.arange(start, end) for start, end in itertools.pairwise(self._starts))
