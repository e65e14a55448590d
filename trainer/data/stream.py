"""A pipeline over an iterable of records of one shape."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from trainer.core.trees import Tree
from trainer.data.dataset import Dataset
from trainer.data.example import Tally
from trainer.data.feed import Batch, Feed
from trainer.data.in_memory import InMemory
from trainer.data.layouts.stacked import in_microbatches, stack
from trainer.data.sources import Indexable
from trainer.data.streams.cursors import opener, rewindable
from trainer.data.streams.feed import Part, StreamFeed
from trainer.data.streams.windows import FIRST_ROWS, all_rows, first_rows
from trainer.data.transforms import Transforms
from trainer.errors import check_at_least_one

__all__ = ["Stream"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream(InMemory):
    """Stacks records of one shape into batches, reading them only as training needs them.

    A source that ends is read again, so a run's length is given by `num_train_steps`. A resumed run goes straight to
    its place in a grain or `datasets` source. Any other iterable is read again up to there, and so must give the same
    records each time.

    Attributes:
        data: A grain dataset, a Hugging Face `IterableDataset`, any iterable of records, or a function that returns
            one. With `weights`, a list of these.
        shuffle_buffer: The number of consecutive records that are shuffled among themselves.
        streaming: If false, all records are read into memory first. That is how a stream is evaluated on.

    Example:
        >>> def squares():
        ...     for n in range(10**12):
        ...         yield {"x": n, "y": n * n}
        >>> stream = trainer.data.Stream(data=squares, batch_size=4, shuffle=False)
        >>> next(iter(stream))["y"].tolist()
        [0, 1, 4, 9]
    """

    data: Any
    shuffle_buffer: int = 10_000
    streaming: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least_one(self, "shuffle_buffer")
        object.__setattr__(self, "data", rewindable(self.data, FIRST_ROWS, is_mixture=self.weights is not None))

    def load(self) -> Dataset:
        return dataclasses.replace(super().load(), is_partial=self.streaming)

    def feed(self, train: Dataset) -> Feed:
        if not self.streaming:
            return super().feed(train)
        convert = functools.partial(_examples_of, Transforms.of(self.transforms))
        parts = [Part(rows, opener(rows), convert) for rows in self._sources(self.data)]
        return StreamFeed(train, parts, self._batch_maker)

    def for_evaluation(self) -> Self:
        return dataclasses.replace(super().for_evaluation(), streaming=False)

    def __iter__(self) -> Iterator[Tree]:
        return iter(feed) if isinstance(feed := self.feed(self.dataset), StreamFeed) else super().__iter__()

    def _open(self, data: Any) -> Indexable:
        rows = (first_rows if self.streaming else all_rows)(opener(data))
        return super()._open([row for row in rows if row is not None])  # grain's `filter` leaves such gaps.

    def _known_by_every_record(self, dataset: Dataset, sources: Sequence[Indexable]) -> Dataset:
        """While streaming, `sources` are only the first records, and it is the feed that knows the rest."""
        return dataset if self.streaming else super()._known_by_every_record(dataset, sources)

    def _read_whole(self) -> Self:
        return dataclasses.replace(self, streaming=False)

    def _batch_maker(self, shards: int, blanks: dict[str, np.ndarray]) -> Callable[[Sequence[Any]], Batch]:
        columns = {name: np.zeros((self.batch_size, *blank.shape), blank.dtype) for name, blank in blanks.items()}

        def make(records: Sequence[Any]) -> Batch:
            gather = functools.partial(stack, records)
            return in_microbatches(gather, self.microbatch_size, columns)(np.arange(len(records)))

        return make


def _examples_of(
    transforms: Transforms, record: Any, origin: str, rng: np.random.Generator | None, tally: Tally
) -> list[Any]:
    tally.rows += 1
    return [] if record is None or (record := transforms.apply(record, origin, rng, tally)) is None else [record]
