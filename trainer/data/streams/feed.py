"""A stream, and its feed, which reads, shuffles, encodes and mixes the sources while the run trains."""

import abc
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainer.core.trees import Tree
from trainer.data import model_columns
from trainer.data.dataset import Dataset, source_at
from trainer.data.example import Example, Tally, group_number
from trainer.data.feed import Batch, Feed, Launch, PendingBatch, Position
from trainer.data.hashing import contents_digest
from trainer.data.layouts.stacked import records_digest
from trainer.data.sharing import Sharing
from trainer.data.sources import Files
from trainer.data.streams.blocks import files_digest
from trainer.data.streams.cursors import Opener, can_seek, check_resumes
from trainer.data.streams.windows import Place, Row, shuffled_rows
from trainer.data.transforms import Transforms
from trainer.data.workers import map_in_workers
from trainer.errors import ConfigError, DataError
from trainer.system import console, files

_MOST_ROWS_WITH_NO_EXAMPLE = 100_000

Convert = Callable[[Any, str, np.random.Generator | None, Tally], Sequence[Any]]
"""Gives the examples of an item, which comes with its origin. Without a generator, it draws nothing."""
MakeBatch = Callable[[Sequence[Any]], Batch]


@dataclasses.dataclass(frozen=True)
class StreamSource:
    """One of a stream's mixed sources.

    Attributes:
        rows: The files or the Python object that the user gave.
        open_at: Opens a pass over the rows.
        convert: Turns a row into examples.
        in_blocks: Whether `open_at` reads shuffled blocks of files, and so has places of another form.
    """

    rows: Any
    open_at: Opener
    convert: Convert
    in_blocks: bool = False

    def digest(self) -> str | None:
        """A hash of all the rows, where they can be had without running the user's code."""
        if isinstance(self.rows, Files):
            return files_digest(self.rows.paths)
        return records_digest(self.rows) if isinstance(self.rows, list | tuple) else None


@dataclasses.dataclass(frozen=True)
class DataStream(abc.ABC):
    """Training data that is read only as it is needed.

    Attributes:
        start: The examples of the sources' first rows. Those that it doesn't use are held out.
    """

    start: Dataset

    @abc.abstractmethod
    def sources(self) -> list[StreamSource]:
        """Opens the whole of each source."""

    @abc.abstractmethod
    def batch_maker(self, shards: int, blanks: Mapping[str, np.ndarray], sharing: Sharing) -> MakeBatch:
        """Makes the function from examples to a batch. It adds `blanks` to each example, for the model columns."""

    @property
    def summary(self) -> str:
        return f"a stream, which starts with {self.start.summary}"

    @property
    def largest_size(self) -> int:
        return 0

    def feed(self) -> Feed:
        return StreamFeed(self)

    def arrays(self, shards: int) -> Iterator[Tree]:
        return (batch.arrays for batch in StreamFeed(self).read(self.batch_maker(shards, {}, Sharing()), {}, None))


class StreamFeed(Feed):
    """The feed of a stream. Its position is the number of examples used, and a `Place` in each source."""

    def __init__(self, stream: DataStream) -> None:
        start, sources = stream.start, stream.sources()
        self._stream, self._start, self._sources = stream, start, sources
        pipeline = self._pipeline = start.pipeline
        self.batch_size, self.examples = pipeline.batch_size, _NotKept()
        for source in sources:
            check_resumes(source.rows)
        sizes = [[path.stat().length for path in s.rows.paths] for s in sources if isinstance(s.rows, Files)]
        order = (pipeline.shuffle and pipeline.shuffle_buffer, pipeline.seed, tuple(map(float, pipeline.weights or ())))
        outline = files.digest(start.fingerprint, sizes, order)
        self._rows_name = files.digest(outline, [(source.digest(), source.in_blocks) for source in sources])
        self.fingerprint = self.fingerprint_with(self._rows_name)
        self.rows_names = [self._rows_name]
        """What a position may call these rows. Older checkpoints, never read in blocks, have the outline."""
        if not any(source.in_blocks for source in sources):
            self.rows_names.append(outline)

    def fingerprint_with(self, rows_name: str) -> str:
        """Adds the held-out split, the first draws and the batch size to a hash of the rows."""
        draws = contents_digest([self._start.examples[index] for index in self._start.once()[0]])
        return files.digest(rows_name, self._start.selection, draws, self.batch_size)

    def batches(self, launch: Launch) -> Iterator[Batch | PendingBatch]:
        columns = self._pipeline.columns_to_compute(self._start, launch.model)
        blanks = {name: np.zeros(column.shape, np.float32) for name, column in columns.items()}
        make = self._stream.batch_maker(launch.model.shards, blanks, launch.model.sharing)
        if not launch.updates:
            updates = self._start.updates()
            return (make([self._start.examples[n] for n in updates[index]]) for index in itertools.count())
        batches = self.read(make, self.resumed(launch.position), launch.updates)
        if not columns:
            return batches
        return (functools.partial(model_columns.filled, batch, columns, launch.model) for batch in batches)

    def resumed(self, saved: Position) -> Position:
        """The position to read from, for a run that was saved at this one."""
        position = saved if saved.get("rows") in self.rows_names else {}
        if saved and not position:
            console.say("The stream has changed, so it is read from its start again.")
        elif position and not all(can_seek(source.rows) for source in self._sources):
            console.say("The stream can't seek, so the rows that were trained on are read again and skipped.")
        return position

    def read(self, make: MakeBatch, position: Position, updates: int | None) -> Iterator[Batch]:
        """Gives so many batches from `position` on. Their notes say what was dropped or cut."""
        count = position.get("examples", 0)
        places = list(position.get("places") or [(Place(), 0)] * len(self._sources))
        report, weights = _Report(), self._pipeline.weights or ()
        with contextlib.ExitStack() as stack:
            sources = [
                stack.enter_context(contextlib.closing(self._examples(index, Place(*place), given, report.tally)))
                for index, (place, given) in enumerate(places)
            ]
            for update in itertools.count(1):
                examples = []
                for at in range(count, count + self.batch_size):
                    index, _ = source_at(weights, at)
                    example, places[index] = next(sources[index])
                    examples.append(example)
                count += self.batch_size
                resume_at = {"rows": self._rows_name, "examples": count, "places": list(places)}
                notes = report.news(at_end=update == updates)
                batch = dataclasses.replace(make(examples), resume_at=resume_at, notes=notes)
                if update == updates:
                    break
                yield batch
        yield batch  # Nobody asks for a batch after it, so the files and the workers are closed first.

    def _examples(
        self, index: int, start: Place, given: int, tally: Tally
    ) -> Generator[tuple[Any, tuple[Place, int]], None, None]:
        """Gives a source's examples, each with its row's place and how many examples of that row are then used."""
        pipeline, source = self._pipeline, self._sources[index]
        seed = [pipeline.seed % 2**32, index]
        rows = shuffled_rows(source.open_at, start, pipeline.shuffle_buffer, seed if pipeline.shuffle else None)
        draws = Transforms.of(pipeline.transforms).has("random")
        convert = _RowConverter(source.convert, self._held_out, seed, pipeline.shuffle, draws)
        epoch, in_vain = start.epoch, 0
        with contextlib.closing(map_in_workers(convert, rows, pipeline.num_workers)) as converted:
            for place, examples, counted in converted:
                tally.add(counted)
                if place.epoch != epoch:
                    epoch, tally.origin = place.epoch, f"source {index + 1}"
                    tally.count("× a source ended and was read again")
                in_vain = 0 if examples else in_vain + 1
                if in_vain > _MOST_ROWS_WITH_NO_EXAMPLE:
                    raise DataError("\n  ".join([f"{in_vain:,} consecutive rows gave no example.", *tally.lines()]))
                yield from ((example, (place, used)) for used, example in enumerate(examples[given:], start=given + 1))
                given = 0

    @functools.cached_property
    def _held_out(self) -> frozenset[int | str]:
        """The groups and the hashes of the examples that `start` has and doesn't use."""
        start = self._start
        numbers = np.setdiff1d(np.arange(len(start.examples)), start.numbers).tolist()
        groups = [] if start.groups is None else start.groups[numbers].tolist()
        examples = (start.examples[number] for number in numbers)
        return frozenset([*groups, *(contents_digest(example) for example in examples if example is not None)])


@dataclasses.dataclass(frozen=True)
class _RowConverter:
    """Gives a row's place, the examples to train on, and the count of what was dropped. Workers run it."""

    convert: Convert
    held_out: frozenset[int | str]
    seed: list[int]
    shuffle: bool
    draws: bool

    def __call__(self, row: Row) -> tuple[Place, list[Any], Tally]:
        origin, tally = f"source[{row.number}]", Tally()
        rng = np.random.default_rng([*self.seed, row.place.epoch, row.number]) if self.draws else None
        examples = list(self.convert(row.item, origin, rng, tally))
        count = len(examples)
        if self.held_out and self.draws:  # What is drawn from a held-out example is not recognized as it.
            examples = [] if any(map(self._is_held_out, self.convert(row.item, origin, None, Tally()))) else examples
        elif self.held_out:
            examples = [example for example in examples if not self._is_held_out(example)]
        if len(examples) < count:
            tally.origin = tally.origin or origin
            tally.count("skipped, wholly or in part, as the same as a held-out example")
        if self.shuffle and len(examples) > 1:  # They may be the many windows of a long document.
            np.random.RandomState([*self.seed, row.place.epoch, row.number % 2**32]).shuffle(examples)
        return row.place, examples, tally

    def _is_held_out(self, example: Any) -> bool:
        if isinstance(example, Example) and example.group:
            return group_number(example.group) in self.held_out
        return contents_digest(example) in self.held_out


class _Report:
    """Says what has been dropped or cut: the first time, whenever a count gains a digit, and when the launch ends."""

    def __init__(self) -> None:
        self.tally = Tally()
        self._digits_said: dict[str, int] = {}

    def news(self, *, at_end: bool) -> list[str]:
        tally = self.tally
        digits = {what: len(str(count)) for what, count in tally.counts.items()} | dict.fromkeys(tally.notes, 1)
        said, self._digits_said = self._digits_said, digits
        return [
            f"of {tally.rows:,} rows streamed in this launch: {line}"
            for what, line in zip(digits, tally.lines(), strict=True)
            if at_end or digits[what] != said.get(what)
        ]


class _NotKept(Sequence[Any]):
    def __len__(self) -> int:
        return 0

    def __getitem__(self, number: Any) -> Any:
        raise ConfigError("a stream keeps no examples for a metric or summary to look up. Move that one to evals.")
