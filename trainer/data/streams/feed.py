"""The feed that reads, shuffles, encodes and mixes its sources while the run trains."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainer.core.trees import Tree
from trainer.data import model_columns
from trainer.data.dataset import Dataset
from trainer.data.example import Example, Tally, group_number
from trainer.data.feed import Batch, Feed, Launch
from trainer.data.layouts.stacked import records_digest
from trainer.data.order import source_at
from trainer.data.sources import Files
from trainer.data.streams.blocks import files_digest
from trainer.data.streams.cursors import Opener, can_seek, check_resumes
from trainer.data.streams.windows import Place, Row, shuffled_rows
from trainer.data.transforms import contents_digest
from trainer.data.workers import map_in_workers
from trainer.errors import ConfigError, DataError
from trainer.system import console, devices, files

_MOST_ROWS_WITH_NO_EXAMPLE = 100_000

Convert = Callable[[Any, str, np.random.Generator | None, Tally], Sequence[Any]]
"""Gives the examples of an item, which comes with its origin. Without a generator, it draws nothing."""
MakeBatch = Callable[[Sequence[Any]], Batch]
BatchMaker = Callable[[int, dict[str, np.ndarray]], MakeBatch]
"""Takes the number of shards, and blank values to add to each example for the model columns."""


@dataclasses.dataclass(frozen=True)
class Part:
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
class _Unfilled(Batch):
    """A batch whose model columns are still to be computed, in its arrays `on_host`."""

    on_host: Tree = None
    columns: model_columns.Columns = dataclasses.field(default_factory=dict)


class StreamFeed(Feed):
    """Its position is the number of examples used, and a `Place` in each source."""

    def __init__(self, start: Dataset, parts: Sequence[Part], batch_maker: BatchMaker) -> None:
        """`start` holds the first examples of the parts. Those that it doesn't use are held out."""
        self._start, self._parts, self._batch_maker = start, parts, batch_maker
        pipeline = self._pipeline = start.pipeline
        self.batch_size, self.examples = pipeline.batch_size, _NotKept()
        for part in parts:
            check_resumes(part.rows)
        sizes = [[path.stat().length for path in part.rows.paths] for part in parts if isinstance(part.rows, Files)]
        order = (pipeline.shuffle and pipeline.shuffle_buffer, pipeline.seed, tuple(map(float, pipeline.weights or ())))
        draws = contents_digest([start.examples[number] for number in start.once()[0]])
        outline = files.digest(start.fingerprint, sizes, order)
        self._rows_fingerprint = files.digest(outline, [(part.digest(), part.in_blocks) for part in parts])
        self.fingerprint = files.digest(self._rows_fingerprint, start.selection, draws, self.batch_size)
        # Earlier releases knew a stream by its outline alone, and never read it in blocks.
        self._former_rows = self._rows_fingerprint if any(part.in_blocks for part in parts) else outline
        self.former_fingerprint = files.digest(self._former_rows, start.selection, draws, self.batch_size)

    def batches(self, launch: Launch) -> Iterator[Batch]:
        columns = self._pipeline.columns_to_compute(self._start, launch.model)
        blanks = {name: np.zeros(column.shape, np.float32) for name, column in columns.items()}
        make = self._batch_maker(launch.model.shards, blanks)
        if not launch.updates:
            updates = self._start.updates()
            return (make([self._start.examples[n] for n in updates[index]]) for index in itertools.count())
        position = launch.position if launch.position.get("rows") in (self._rows_fingerprint, self._former_rows) else {}
        if launch.position and not position:
            console.say("The stream has changed, so it is read from its start again.")
        elif position and not all(can_seek(part.rows) for part in self._parts):
            console.say("The stream can't seek, so the rows that were trained on are read again and skipped.")
        batches = self._read(make, position, launch.updates)
        return (
            (_Unfilled(**vars(batch), on_host=batch.arrays, columns=columns) for batch in batches)
            if columns
            else batches
        )

    def before_update(self, batch: Batch, state: Any, launch: Launch) -> Batch:
        if not isinstance(batch, _Unfilled):
            return batch
        model_columns.fill_batch(batch.on_host, batch.columns, launch.model)
        return dataclasses.replace(batch, arrays=batch.on_host)

    def __iter__(self) -> Iterator[Tree]:
        """Gives the arrays of a run's batches, without end and without model columns."""
        return (batch.arrays for batch in self._read(self._batch_maker(devices.current().count, {}), {}, None))

    def _read(self, make: MakeBatch, position: Any, updates: int | None) -> Iterator[Batch]:
        """Gives so many batches from `position` on. Their notes say what was dropped or cut."""
        count, places = position.get("examples", 0), list(position.get("places") or [(Place(), 0)] * len(self._parts))
        report, weights = _Report(), self._pipeline.weights or ()
        with contextlib.ExitStack() as stack:
            sources = [
                stack.enter_context(contextlib.closing(self._examples(index, Place(*place), given, report.tally)))
                for index, (place, given) in enumerate(places)
            ]
            for update in itertools.count(1):
                examples = []
                for index, _ in (source_at(weights, at) for at in range(count, count + self.batch_size)):
                    example, places[index] = next(sources[index])
                    examples.append(example)
                count += self.batch_size
                resume_at = {"rows": self._rows_fingerprint, "examples": count, "places": list(places)}
                notes = report.news(at_end=update == updates)
                batch = dataclasses.replace(make(examples), resume_at=resume_at, notes=notes)
                if update == updates:
                    break
                yield batch
        yield batch  # Nobody asks for a batch after it, so the files and the workers are closed first.

    def _examples(self, index: int, start: Place, given: int, tally: Tally) -> Any:
        """Gives a source's examples, each with its row's place and how many examples of that row are then used."""
        pipeline, part = self._pipeline, self._parts[index]
        seed = [pipeline.seed % 2**32, index]
        rows = shuffled_rows(part.open_at, start, pipeline.shuffle_buffer, seed if pipeline.shuffle else None)
        convert = _RowConverter(part.convert, self._held_out, seed, pipeline.shuffle, self._start.is_random)
        epoch, in_vain = start.epoch, 0
        with contextlib.closing(map_in_workers(convert, rows, pipeline.num_workers)) as converted:
            for place, examples, counted in converted:
                tally.add(counted)
                if place.epoch != epoch:
                    epoch, tally.origin = place.epoch, f"source {index + 1}"
                    tally.count("× a source ended and was read again")
                if (in_vain := 0 if examples else in_vain + 1) > _MOST_ROWS_WITH_NO_EXAMPLE:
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
    is_random: bool

    def __call__(self, row: Row) -> tuple[Place, list[Any], Tally]:
        origin, tally = f"source[{row.number}]", Tally()
        rng = np.random.default_rng([*self.seed, row.place.epoch, row.number]) if self.is_random else None
        examples = list(self.convert(row.item, origin, rng, tally))
        count = len(examples)
        if self.held_out and self.is_random:  # What is drawn from a held-out example is not recognized as it.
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
