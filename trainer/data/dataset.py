"""A table of loaded examples, the order in which a run meets them, and the feed that follows that order."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar, runtime_checkable

import grain
import numpy as np

from trainer.core.trees import Tree
from trainer.data.feed import Batch, Feed, Launch, PendingBatch
from trainer.data.hashing import contents_digest
from trainer.data.readers.hub_datasets import HubSplit
from trainer.data.runner import Runner
from trainer.data.sharing import Sharing
from trainer.data.workers import in_workers
from trainer.errors import ConfigError, DataError
from trainer.system import files

_ENDLESS = 2**60
_SMALL_GROUP = 32
_LEAST_TRIAL_UPDATES = 24
CONSUMED = "examples_consumed"
_DRAWS_FINGERPRINTED = 32

Numbers = Sequence[int] | np.ndarray
Collate = Callable[[Numbers], Batch]


class TrainingData(Protocol):
    """What a run trains on: a `Dataset`, which is a table, or a `DataStream`."""

    @property
    def summary(self) -> str:
        """How much data there is, for the user."""

    @property
    def largest_size(self) -> int:
        """The most tokens that one of its examples can have, or 0 if they have none."""

    def feed(self) -> Feed:
        """Returns what makes its batches."""

    def arrays(self, shards: int) -> Iterator[Tree]:
        """Gives the arrays of a run's batches, without end and without model columns."""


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
    def num_workers(self) -> int: ...
    @property
    def grouped_by(self) -> str: ...
    def collator(self, dataset: "Dataset", shards: int) -> Collate: ...
    def prepare(self, dataset: "Dataset", blocks: Sequence[Numbers], model: Runner) -> "Dataset": ...


P = TypeVar("P", bound=Batching)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Dataset(Generic[P]):
    """The examples that a pipeline has loaded.

    Attributes:
        pipeline: The pipeline that loaded them, with whatever it has learned from them.
        examples: Every example that was loaded, by number.
        parts: The numbers of the examples in use, for each of the mixed sources.
        fingerprint: A hash of the contents, by which a resumed run knows its data.
        groups: An integer for each example. Equal ones stay on one side of a held-out split.
        sizes: The tokens in each example, for pipelines that pack.
        columns: Values computed after loading, by example number.
        notes: What the user should know: rows dropped, truncated or skipped.
        hub_splits: For each path or source that it was read from, the split of the hub that this means, or None.
        sharing: Whether its batches may be trees. A run sets it, once it knows what reads them.
    """

    pipeline: P
    examples: Sequence[Any]
    parts: tuple[np.ndarray, ...]
    fingerprint: str
    groups: np.ndarray | None = None
    sizes: np.ndarray | None = None
    columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    hub_splits: Sequence[HubSplit | None] = ()
    sharing: Sharing = Sharing()
    _collators: dict[int, Collate] = dataclasses.field(default_factory=dict, init=False, repr=False)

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

    @property
    def largest_size(self) -> int:
        """The most tokens in an example, or 0 if they have none."""
        return 0 if self.sizes is None else int(self.sizes.max())

    @property
    def summary(self) -> str:
        """The numbers of examples and tokens, as text."""
        return f"{len(self):,} examples" + (f", {self.tokens:,} tokens" if self.tokens else "")

    def with_notes(self, *notes: str) -> Self:
        """Returns a copy that also has these notes."""
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def every_example(self) -> Iterator[Any] | None:
        """Gives each example that a batch can hold, or returns `None` if they are drawn anew in every epoch."""
        return (self.examples[number] for number in self.numbers)

    def index(self, number: np.ndarray | int, epoch: np.ndarray | int) -> np.ndarray:
        """Returns where `examples` has these examples as they are in these epochs. Both may be arrays."""
        return np.asarray(number)

    def collator(self, shards: int) -> Collate:
        """Returns the pipeline's function from indexes into `examples` to a batch for `shards` devices."""
        if shards not in self._collators:
            self._collators[shards] = self.pipeline.collator(self, shards)
        return self._collators[shards]

    def updates(self, position: int = 0) -> grain.MapDataset:
        """Gives the indexes into `examples` of each update, without end, once `position` examples have been used."""
        pipeline, size = self.pipeline, self.pipeline.batch_size
        order = Order(self.parts, pipeline.weights or (), pipeline.seed % 2**32 if pipeline.shuffle else None)
        return grain.MapDataset.range(position, _ENDLESS, size).map(lambda start: self.index(*order.take(start, size)))

    def trial_updates(self, make: Callable[[int], object]) -> Sequence[Sequence[Any]]:
        """Gives an epoch's updates, or more if it is short, with `make(number)` for each example as it is read."""
        updates = self.updates()

        def update(index: int) -> Computed:
            numbers = updates[index] % len(self.examples)
            return Computed(len(numbers), lambda place: make(numbers[place]))

        return Computed(max(_LEAST_TRIAL_UPDATES, len(self) // self.pipeline.batch_size), update)

    def once(self) -> list[np.ndarray]:
        """Gives the indexes of one pass in batches, the last of which may be short. Every pass has the same draws."""
        indexes, size = self.index(self.numbers, epoch=0), self.pipeline.batch_size
        return [indexes[start : start + size] for start in range(0, len(indexes), size)]

    def feed(self) -> Feed:
        """Returns the feed that takes the examples in the order of `updates`."""
        return IndexedFeed(self, self.pipeline.num_workers)

    def arrays(self, shards: int) -> Iterator[Tree]:
        """Gives the arrays of a run's batches for `shards` devices, without end and without model columns."""
        collate = self.collator(shards)
        return iter(self.updates().map(lambda indexes: collate(indexes).arrays))

    def split(self, count: int) -> tuple[Self, np.ndarray]:
        """Returns the examples to train on, and the numbers of about `count` others, in whole groups, to hold out."""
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
        return dataclasses.replace(self, parts=kept), held

    def _run_fingerprint(self) -> str:
        """A hash of what a run is given, in what order."""
        pipeline = self.pipeline
        order = (pipeline.batch_size, pipeline.shuffle and pipeline.seed + 1, tuple(map(float, pipeline.weights or ())))
        return files.digest(self.selection, order)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Augmented(Dataset[P]):
    """A table whose examples are drawn anew in every epoch.

    `examples[n]` is example n without the random transforms. Its draws lie past the end, where `index` says, so a
    pipeline's `collator` needs to know nothing of them.
    """

    def __post_init__(self) -> None:
        if self.columns:
            raise ConfigError(
                f"random transforms change an example in every epoch, but {', '.join(self.columns)} is computed once "
                "for each example. Leave out the random transforms, or use a loss that doesn't need that column."
            )

    @classmethod
    def of(cls, dataset: Dataset[P], draw: Callable[[int, int], object]) -> Self:
        """The table in which `draw(number, epoch)` stands for each example of `dataset`."""
        examples = dataset.examples

        def example_at(index: int) -> object:
            lap, number = divmod(index, len(examples))
            return draw(number, lap - 1) if lap > 0 else examples[number]

        return cls(**fields_of(dataset, examples=Computed(len(examples), example_at)))

    def every_example(self) -> None:
        return None

    def index(self, number: np.ndarray | int, epoch: np.ndarray | int) -> np.ndarray:
        return np.asarray(number + (epoch + 1) * len(self.examples))

    def _run_fingerprint(self) -> str:
        """Random transforms are known by what they draw."""
        draws = [self.examples[index] for index in self.index(self.numbers[:_DRAWS_FINGERPRINTED], epoch=0)]
        return files.digest(super()._run_fingerprint(), contents_digest(draws))


def fields_of(dataset: Dataset, **changes: object) -> dict[str, Any]:
    """The arguments that make the table again with these changes, perhaps as one of another type."""
    return {field.name: getattr(dataset, field.name) for field in dataclasses.fields(dataset) if field.init} | changes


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


class IndexedFeed(Feed):
    """The feed of a table. Its position is the number of examples used, so resuming replays nothing."""

    def __init__(self, dataset: Dataset, num_workers: int = 0) -> None:
        self.batch_size, self.length, self.examples = dataset.pipeline.batch_size, len(dataset), dataset.examples
        self.fingerprint = dataset._run_fingerprint()
        self._dataset, self._num_workers = dataset, num_workers

    def batches(self, launch: Launch) -> Iterator[Batch | PendingBatch]:
        dataset = dataclasses.replace(self._dataset, sharing=launch.model.sharing)
        size, start = self.batch_size, launch.position.get(CONSUMED, 0)
        # Columns are computed for the batches from the run's start, so that they don't depend on where it was stopped.
        count, offset = divmod(start + launch.updates * size, size)  # The batch size may have been changed.
        blocks = dataset.updates(offset)[:count] if launch.updates else []
        collate = dataset.pipeline.prepare(dataset, blocks, launch.model).collator(launch.model.shards)
        updates = dataset.updates(start)
        if self._num_workers and launch.updates:
            batches = in_workers(updates[: launch.updates].map(collate), self._num_workers)
        else:
            batches = (collate(updates[index]) for index in itertools.count())
        return (
            dataclasses.replace(batch, resume_at={CONSUMED: start + count * size})
            for count, batch in enumerate(batches, start=1)
        )


class Order:
    """Shuffles each source anew in every epoch, and mixes the sources by their weights.

    This is not grain's `shuffle` and `mix`, which take longer for a batch than a small model takes for its step.
    """

    def __init__(self, parts: Sequence[np.ndarray], weights: Sequence[float], seed: int | None) -> None:
        """`parts` holds the example numbers of each source. With None as the `seed`, nothing is shuffled."""
        self._parts, self._weights, self._seed = parts, weights, seed
        self._latest = [(-1, part) for part in parts]

    def take(self, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the examples at `count` positions, and the epoch that the source of each is in."""
        runs, epochs, end = [], [], start + count
        while start < end:
            source, given = source_at(self._weights, start)
            epoch, place = divmod(given, len(self._parts[source]))
            length = end - start if len(self._parts) == 1 else 1  # Mixed sources take turns.
            runs.append(self._in_epoch(source, epoch)[place : place + length])
            epochs.append(epoch)
            start += len(runs[-1])
        return np.concatenate(runs), np.repeat(epochs, [len(run) for run in runs])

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


@runtime_checkable
class Indexable(Protocol):
    """A list, a grain source, a Hugging Face data set or anything else that gives its items by number."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Computed(Sequence[Any]):
    """Examples that are made as they are asked for. An index past the end goes to `make` too, as `Augmented` needs."""

    length: int
    make: Callable[[int], object]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.make(int(index))

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, range(self.length))


class Concatenation(Sequence[Any]):
    """Several random-access sources as one."""

    def __init__(self, sources: Sequence[Indexable]) -> None:
        self._sources = sources
        self._starts = [0, *itertools.accumulate(len(source) for source in sources)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: Any) -> Any:
        source, place = self.locate(number)
        return source[place]

    def locate(self, number: int) -> tuple[Indexable, int]:
        """The source that holds this item, and the item's number in it."""
        if not 0 <= number < len(self):
            raise IndexError(number)
        part = bisect.bisect_right(self._starts, number) - 1
        return self._sources[part], int(number) - self._starts[part]

    @property
    def parts(self) -> tuple[np.ndarray, ...]:
        return tuple(np.arange(start, end) for start, end in itertools.pairwise(self._starts))
