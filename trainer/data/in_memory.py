"""The pipelines over records of one shape: arrays and lists, and streams of such records."""

import dataclasses
import functools
import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import grain
import jax
import numpy as np

from trainer.core.marks import MayChange
from trainer.core.trees import Tree
from trainer.data.augmenting import evenly_spaced, with_transforms
from trainer.data.dataset import Augmented, Collate, Concatenation, Dataset, Indexable, TrainingData
from trainer.data.example import Tally
from trainer.data.feed import Batch
from trainer.data.hashing import contents_digest
from trainer.data.layouts.stacked import as_arrays, in_microbatches, records_digest, stack
from trainer.data.pipeline import Pipeline
from trainer.data.predictors import Predictor, array_predictor
from trainer.data.runner import Runner
from trainer.data.sharing import Sharing
from trainer.data.streams.cursors import opener, rewindable
from trainer.data.streams.feed import DataStream, MakeBatch, StreamSource
from trainer.data.streams.windows import FIRST_ROWS, all_rows, first_rows
from trainer.data.transforms import Transforms
from trainer.errors import ConfigError, DataError, check_at_least_one
from trainer.system import files

_ENDLESS_LENGTH = sys.maxsize // 2**20  # grain reports sys.maxsize, or that divided by a batch size or stride.


@dataclasses.dataclass(frozen=True, kw_only=True)
class InMemory(Pipeline):
    """Stacks records of one shape into batches.

    Attributes:
        data: A dictionary of arrays of one length, or any object with `__len__` and `__getitem__`, such as a list, a
            grain `MapDataset` or a Hugging Face data set. After the transforms, a record holds numbers and arrays.
        microbatch_size: Examples in one forward pass, over all devices. It changes memory and speed only.

    Example:
        >>> def add_noise(record, rng):
        ...     return {"x": record["x"] + rng.normal(0, 0.1, 3)}
        >>> pipeline = trainer.data.InMemory(data={"x": np.zeros((10, 3))}, transforms=[add_noise], batch_size=4)
        >>> next(iter(pipeline))["x"].shape
        (4, 3)
    """

    grouped_by: ClassVar[str] = "record"
    _load_applies_transforms: ClassVar[bool] = True

    data: Any
    microbatch_size: MayChange[int | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least_one(self, "microbatch_size")

    def load(self) -> Dataset:
        sources = self._open_all()
        dataset = self._table_of(sources)
        sampled = [rows for rows in sources if not isinstance(rows, _Columns) and evenly_spaced(len(rows)).step > 1]
        if not sampled:
            return dataset
        every_record = records_digest(rows[number] for rows in sampled for number in range(len(rows)))
        return dataclasses.replace(dataset, fingerprint=files.digest(dataset.fingerprint, every_record))

    def learn_from(self, train: Dataset) -> Dataset:
        drawing = [data for data in self._sources(self.data) if _has_stage(data, "RandomMap")]
        if any(_has_stage(data, "Shuffle", "Mix") for data in drawing) and len(train) < len(train.examples):
            raise ConfigError(
                "data is a grain dataset that shuffles or mixes anew in each epoch, so no record can be held out or "
                "filtered out of it. Leave that to the pipeline, which has `shuffle` and `weights`."
            )
        return train

    def collator(self, dataset: Dataset, shards: int) -> Collate:
        size, columns = self.microbatch_size, dataset.columns
        if isinstance(self.data, Mapping) and not self.transforms:
            whole = as_arrays(self.data)  # Indexing whole arrays is much faster than stacking records.
            return in_microbatches(lambda numbers: jax.tree.map(lambda x: x[numbers], whole), size, columns)
        return in_microbatches(functools.partial(stack, dataset.examples), size, columns)

    def predictor(self, model: Runner) -> Predictor:
        like = self._open(self._sources(self.data)[0])[0]
        return array_predictor(model, self.microbatch_size or self.batch_size, self._transform_input, like)

    def _open_all(self) -> list[Indexable]:
        return [self._open(data) for data in self._sources(self.data)]

    def _open(self, data: Any) -> Indexable:
        source = _Columns(data, numeric=not self.transforms) if isinstance(data, Mapping) else data
        if not isinstance(source, Indexable):
            raise DataError(f"data needs __len__ and __getitem__, and a {type(source).__name__} lacks them.")
        if not len(source):
            raise DataError("data holds no examples.")
        if len(source) >= _ENDLESS_LENGTH:
            raise DataError("data is endless. Leave out `.repeat()`: the pipeline repeats the data for every epoch.")
        if _has_stage(source, "Filter") and any(source[number] is None for number in range(len(source))):
            raise DataError("data has gaps where its `.filter()` drops a record. Put the filter in `transforms`.")
        return source

    def _table_of(self, sources: Sequence[Indexable]) -> Dataset:
        """The transformed records. Of a long list, the fingerprint covers only a sample."""
        fingerprint = hashlib.sha256()
        for source in sources:
            for contents in self._contents(source):
                fingerprint.update(contents)
        joined = Concatenation(sources)
        dataset = Dataset(pipeline=self, examples=joined, parts=joined.parts, fingerprint=fingerprint.hexdigest())
        if any(_has_stage(source, "RandomMap") for source in sources):
            dataset = Augmented.of(dataset, functools.partial(_in_epoch, joined))
        return with_transforms(dataset, Transforms.of(self.transforms))

    def _contents(self, source: Any) -> Iterator[bytes]:
        """The whole of arrays, or a sample of a source's records."""
        is_arrays, numbers = isinstance(source, _Columns), evenly_spaced(len(source))
        if self.transforms:
            yield contents_digest([len(source), source.arrays if is_arrays else [source[n] for n in numbers]]).encode()
            return
        arrays = source.arrays if is_arrays else stack(source, numbers)
        for leaf in jax.tree.leaves(arrays):
            yield repr((len(source), leaf.shape)).encode() + leaf.tobytes()


class _Columns:
    """A dictionary of arrays as a sequence of records."""

    def __init__(self, data: Mapping[str, Any], *, numeric: bool) -> None:
        self.arrays = as_arrays(data, numeric=numeric)
        lengths = jax.tree.map(lambda array: len(array) if array.ndim else 0, self.arrays)
        if len(set(jax.tree.leaves(lengths))) != 1:
            raise DataError(f"the arrays in data must have one length, not {lengths}.")
        self._length = jax.tree.leaves(lengths)[0]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> Tree:
        return jax.tree.map(lambda array: array[number], self.arrays)


def _has_stage(source: object, *kinds: str) -> bool:
    """Whether a grain dataset has a stage of one of these kinds. Their classes are private, so this goes by name."""
    if not isinstance(source, grain.MapDataset):
        return False
    is_grains = type(source).__module__.startswith("grain.")
    is_one = is_grains and any(kind in type(source).__name__ for kind in kinds)
    return is_one or any(_has_stage(parent, *kinds) for parent in source.parents)


def _in_epoch(sources: Concatenation, number: int, epoch: int) -> Any:
    """A grain dataset draws anew when it is indexed past its end, as it is by its own `repeat`."""
    source, place = sources.locate(number)
    return source[place + epoch * len(source) if _has_stage(source, "RandomMap") else place]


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

    def batch_maker(self, shards: int, blanks: Mapping[str, np.ndarray], sharing: Sharing) -> MakeBatch:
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
