"""Applies transforms to a data set, so that its examples can be drawn anew in every epoch."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from trainer.data.cache import ExampleStore
from trainer.data.dataset import Augmented, Computed, Dataset
from trainer.data.encoding import Encoder
from trainer.data.example import Example, Tally
from trainer.data.hashing import contents_digest
from trainer.data.readers import Record
from trainer.data.sources import Source, transform_record
from trainer.data.transforms import Transforms, generator
from trainer.errors import ConfigError, DataError
from trainer.system import console, files

_RECORDS_FINGERPRINTED = 256
_MOST_EXAMPLES_OF_A_ROW = 32
_MOST_DRAWS = 32


def with_transforms(dataset: Dataset, transforms: Transforms) -> Dataset:
    """Applies the transforms to the examples as they are read. Filters are applied now, to all of them."""
    if not transforms:
        return dataset
    examples, seed = dataset.examples, dataset.pipeline.seed
    transforms.check((examples[number], f"record {number}") for number in dataset.numbers.tolist())

    def without_draws(number: int) -> object:
        return transforms.apply(examples[number], f"record {number}")

    def draw(number: int, epoch: int) -> object:
        example = examples[int(dataset.index(number, epoch))]
        if (drawn := transforms.apply(example, f"record {number}", generator(seed, epoch, number))) is None:
            raise DataError(f"record {number} passed the filters once, and fails them in epoch {epoch + 1}.")
        return drawn

    result = _filtered(dataset, transforms.split()[0]) if transforms.has("filter") else dataset
    result = dataclasses.replace(result, examples=Computed(len(examples), without_draws))
    if transforms.has("random") or isinstance(dataset, Augmented):
        return Augmented.of(result, draw)  # Its feed's fingerprint covers the draws.
    sample = [result.examples[number] for number in result.numbers[evenly_spaced(len(result))]]
    return dataclasses.replace(result, fingerprint=files.digest(result.fingerprint, contents_digest(sample)))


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
    return dataclasses.replace(dataset, parts=tuple(parts)).with_notes(*tally.lines())


class Reencoding:
    """Draws the examples of a token pipeline: it transforms a row again and encodes the result.

    The cached examples, which are made without the random transforms, decide how many examples each row has.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._rows: list[tuple[Record, Transforms, Encoder]] = []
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

    def __call__(self, number: int, epoch: int) -> Example:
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
