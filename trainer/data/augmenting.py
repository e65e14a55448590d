"""Applies transforms to a data set, so that its examples can be drawn anew in every epoch."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainer.data.cache.example_store import ExampleStore
from trainer.data.dataset import Dataset
from trainer.data.encoding import Encoder
from trainer.data.example import Example, Tally
from trainer.data.sources import Source, transform_record
from trainer.data.transforms import Transforms, contents_digest, generator
from trainer.errors import ConfigError, DataError
from trainer.system import console, files

_RECORDS_FINGERPRINTED = 256
_MOST_EXAMPLES_OF_A_ROW = 32
_MOST_DRAWS = 32


@dataclasses.dataclass(frozen=True)
class Drawn(Sequence[Any]):
    """N examples that can be indexed past their end, as `Dataset.is_random` describes.

    Attributes:
        length: N.
        make: Gives an example by its number and the epoch. With None as the epoch, it draws nothing.
    """

    length: int
    make: Callable[[int, int | None], Any]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        lap, number = divmod(int(index), self.length)
        return self.make(number, lap - 1 if lap > 0 else None)

    def __iter__(self) -> Iterator[Any]:
        return (self.make(number, None) for number in range(self.length))


def with_transforms(dataset: Dataset, transforms: Transforms) -> Dataset:
    """Applies the transforms to the examples as they are read. Filters are applied now, to all of them."""
    if not transforms:
        return dataset
    examples, length, seed, was_random = (
        dataset.examples,
        len(dataset.examples),
        dataset.pipeline.seed,
        dataset.is_random,
    )
    transforms.check((examples[number], f"record {number}") for number in dataset.numbers.tolist())

    def make(number: int, epoch: int | None) -> Any:
        if epoch is None:
            return transforms.apply(examples[number], f"record {number}")
        example = examples[number + (epoch + 1) * length if was_random else number]
        if (drawn := transforms.apply(example, f"record {number}", generator(seed, epoch, number))) is None:
            raise DataError(f"record {number} passed the filters once, and fails them in epoch {epoch + 1}.")
        return drawn

    if transforms.has("filter"):
        dataset = _filtered(dataset, transforms.split()[0])
    dataset = dataclasses.replace(
        dataset, examples=Drawn(length, make), is_random=was_random or transforms.has("random")
    )
    if dataset.is_random:  # The feed's fingerprint covers the draws.
        return dataset
    sample = [dataset.examples[number] for number in dataset.numbers[evenly_spaced(len(dataset))]]
    return dataclasses.replace(dataset, fingerprint=files.digest(dataset.fingerprint, contents_digest(sample)))


def evenly_spaced(length: int) -> range:
    """The numbers of the records that stand for all in a hash of what the transforms give."""
    return range(0, length, -(-length // _RECORDS_FINGERPRINTED))


def _filtered(dataset: Dataset, transforms: Transforms) -> Dataset:
    tally = Tally()

    def is_kept(number: int) -> bool:
        return transforms.apply(dataset.examples[number], f"record {number}", tally=tally) is not None

    parts = [part[[is_kept(n) for n in console.track(part.tolist(), "Filtering")]] for part in dataset.parts]
    return _keeping(dataset, parts, tally)


def _keeping(dataset: Dataset, parts: Sequence[np.ndarray], tally: Tally) -> Dataset:
    """The data set with only these examples in use. `tally` has counted the others."""
    if not all(len(part) for part in parts):
        raise DataError("\n  ".join(["no example is left to use.", *tally.lines()]))
    return dataclasses.replace(dataset, parts=tuple(parts), notes=(*dataset.notes, *tally.lines()))


class Reencoding:
    """Draws the examples of a token pipeline: it transforms a row again and encodes the result.

    The cached examples, which are made without the random transforms, decide how many examples each row has.
    """

    def __init__(self, examples: Sequence[Example], seed: int) -> None:
        self._examples, self._seed = examples, seed
        self._rows: list[tuple[Any, Transforms, Encoder]] = []
        self._row_of = np.empty(0, int)

    def add(self, source: Source, store: ExampleStore, encoder: Encoder) -> None:
        """Reads the rows of the next source into memory. `store` holds their cached examples."""
        fixed, rest = source.transforms.split()
        records = list(dataclasses.replace(source, transforms=fixed).records())
        if (counts := np.bincount(store.row_numbers)).max() > _MOST_EXAMPLES_OF_A_ROW:
            raise ConfigError(
                f"{records[counts.argmax()].origin} gives {counts.max():,} examples, and with a random transform the "
                f"whole row is encoded again for each of them. Split it into rows of at most {_MOST_EXAMPLES_OF_A_ROW}."
            )
        self._row_of = np.append(self._row_of, store.row_numbers + len(self._rows))
        self._rows += [(record, rest, encoder) for record in records]

    def usable(self, dataset: Dataset) -> Dataset:
        """Leaves out the rows of which no draw gives an example. Every other row then has one for each epoch."""
        tally, skipped = Tally(), []
        for row in console.track(np.unique(self._row_of).tolist(), "Trying the random transforms on row"):
            if not self._draw(row, generator(self._seed, 0, row)):
                skipped.append(row)
                tally.origin = self._rows[row][0].origin
                tally.count(f"dropped: the random transforms left no example in {_MOST_DRAWS} draws")
        return _keeping(dataset, [part[~np.isin(self._row_of[part], skipped)] for part in dataset.parts], tally)

    def __call__(self, number: int, epoch: int | None) -> Example:
        if epoch is None:
            return self._examples[number]
        row = int(self._row_of[number])
        rng = generator(self._seed, epoch, row)
        examples = self._draw(row, rng) or self._draw(row, generator(self._seed, 0, row))  # `usable` has tried this.
        first, end = np.searchsorted(self._row_of, [row, row + 1])
        # A draw may give more or fewer examples than are cached. Each must have its chance.
        choices = examples[(number - first) % len(examples) :: end - first]
        return choices[rng.integers(len(choices))]

    def _draw(self, row: int, rng: np.random.Generator) -> list[Example]:
        """The examples of the first draw that leaves any."""
        record, transforms, encoder = self._rows[row]
        for _ in range(_MOST_DRAWS):
            drawn = transform_record(record, transforms, rng)
            assert drawn is not None  # All filters come before the first random transform.
            if examples := list(encoder(drawn, Tally())):
                return examples
        return []
