"""A pipeline over an iterable of records of one shape."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from trainer.core.trees import Tree
from trainer.data.dataset import Dataset, Indexable, TrainingData
from trainer.data.example import Tally
from trainer.data.feed import Batch
from trainer.data.in_memory import InMemory
from trainer.data.layouts.stacked import in_microbatches, stack
from trainer.data.streams.cursors import opener, rewindable
from trainer.data.streams.feed import DataStream, MakeBatch, StreamSource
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
        return self._table_of(self._open_all()) if self.streaming else super().load()

    def training_data(self, train: Dataset) -> TrainingData:
        return _ArrayStream(train, self._sources(self.data)) if self.streaming else train

    def as_table(self) -> Self:
        return dataclasses.replace(self, streaming=False) if self.streaming else self

    def for_evaluation(self) -> Self:
        return super().for_evaluation().as_table()

    def _open(self, data: Any) -> Indexable:
        rows = (first_rows if self.streaming else all_rows)(opener(data))
        return super()._open([row for row in rows if row is not None])  # grain's `filter` leaves such gaps.


@dataclasses.dataclass(frozen=True)
class _ArrayStream(DataStream):
    """Streams each of `data`, and stacks the transformed records."""

    data: Sequence[object]

    def sources(self) -> list[StreamSource]:
        convert = functools.partial(_examples_of, Transforms.of(self.start.pipeline.transforms))
        return [StreamSource(rows, opener(rows), convert) for rows in self.data]

    def batch_maker(self, shards: int, blanks: Mapping[str, np.ndarray]) -> MakeBatch:
        pipeline = self.start.pipeline
        columns = {name: np.zeros((pipeline.batch_size, *blank.shape), blank.dtype) for name, blank in blanks.items()}

        def make(records: Sequence[Tree]) -> Batch:
            gather = functools.partial(stack, records)
            return in_microbatches(gather, pipeline.microbatch_size, columns)(np.arange(len(records)))

        return make


def _examples_of(
    transforms: Transforms, record: Tree, origin: str, rng: np.random.Generator | None, tally: Tally
) -> list[Tree]:
    tally.rows += 1
    if record is not None:
        record = transforms.apply(record, origin, rng, tally)
    return [] if record is None else [record]
