"""The base class of pipelines that read records, encode them once and cache the examples."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from trainer.core.marks import Location, MayChange, marked_fields
from trainer.data.augmenting import Reencoding
from trainer.data.cache import Entry, ExampleStore, open_store, temporary_store
from trainer.data.dataset import Augmented, Concatenation, Dataset, Indexable
from trainer.data.encoding import Encoder
from trainer.data.example import Example, Tally
from trainer.data.hashing import NotDataError, describe, is_ours, package_digest
from trainer.data.pipeline import Pipeline
from trainer.data.readers import FileFormat, Record
from trainer.data.readers.hub_datasets import UNSEEN, VALIDATION, hub_names
from trainer.data.sources import Files, Source, class_names_of
from trainer.data.transforms import Transforms
from trainer.errors import ConfigError, DataError
from trainer.system import files

T = TypeVar("T")

_STREAMING_FIELDS = ("streaming", "shuffle_buffer", "shuffle_blocks")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordPipeline(Pipeline):
    """Joins `sources` to an `encoder`, and keeps the examples in the cache.

    Attributes:
        path: A file, glob or folder, a data set of the hub as `OWNER/NAME`, or a list of them.
        config: The config, or subset, of a data set of the hub. By default it is the data set's default.
        split: The split of a data set of the hub. By default it is `train`.
        source: In place of `path`, any object with `__len__` and `__getitem__` whose records are dictionaries.
        format: How to read the files, where their name and contents don't say.
        columns: The data's name for each column, by the name that this pipeline expects.
        skip_bad_rows: Whether to count the rows that can't be used and go on, instead of stopping at the first.
    """

    _load_applies_transforms: ClassVar[bool] = True

    path: Location[str | Sequence[str] | None] = None
    config: Location[str | None] = None
    split: Location[str | None] = None
    source: Any = None
    format: FileFormat = FileFormat()
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    skip_bad_rows: bool = False

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        """Gives the examples of one row.

        Args:
            record: The row.
            tally: Where to count whatever is dropped or cut.

        Raises:
            DataError: If the row is bad. The row's file and line are added to the message.
        """
        raise NotImplementedError

    def linked_files(self, record: Record) -> Iterable[str]:
        """Names the other files that `encode` reads for this row, such as its images."""
        return ()

    def open_path(self, path: str | Sequence[str]) -> Files | Indexable:
        """Finds the files that `path` means. To read something that isn't files of rows, return a list of `Record`."""
        return Files.at(path, self.config, self.split)

    def unseen_like(self, train: Pipeline | None) -> Self:
        names = hub_names(self.path)
        if not names:
            return self
        config, split = None, UNSEEN
        trained = {name.repo: name for name in hub_names(getattr(train, "path", None))}
        if isinstance(train, RecordPipeline) and all(name.repo in trained for name in names):
            first = trained[names[0].repo]
            config, split = first.config or train.config, "validation"
            if (first.split or train.split) in VALIDATION and not (names[0].split or self.split):
                raise ConfigError(f"the validation split of {first.repo} is trained on. Give {first.repo}::SPLIT")
        return dataclasses.replace(self, config=self.config or config, split=self.split or split)

    def sources(self) -> list[Source]:
        """Opens the data without reading it. There is one source, or one for each of `weights`."""
        sources = self._open_sources()
        if not all(isinstance(source.rows, Files | Indexable) for source in sources):
            raise ConfigError(
                "source needs __len__ and __getitem__. A text pipeline with streaming=True needs neither."
            )
        return sources

    def encoder(self, records: Iterable[Record]) -> Encoder:
        """Makes the encoder for one source. It may look through `records`, which are all or the first of its rows."""
        return Encoder(self.encode, self.skip_bad_rows)

    def records(self) -> Iterator[Record]:
        """Reads every usable row of every source."""
        for source in self.sources():
            yield from source.records()

    def survey(self, read: Callable[[Record], T]) -> Iterator[T]:
        """Gives `read(record)` for every row, for use in `fitted`. Bad rows are treated as in `encode`."""
        for record in self.records():
            try:
                yield read(record)
            except DataError as error:
                Tally().reject(f"{record.origin}: {error}", skip=self.skip_bad_rows)

    def fitted(self) -> Self:
        """Returns this pipeline with the fields that it learns from its data, such as the labels, filled in.

        The result encodes the training data and the evaluation data, so both get the same values.
        """
        return self

    @functools.cached_property
    def learned(self) -> Self:
        """The result of `fitted`, which is computed once. Whatever depends on the data reads it from here."""
        return self.fitted()

    def learned_fields(self) -> dict[str, Any]:
        learned = {field.name: getattr(self.learned, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in learned.items() if _is_plain(value) and value != getattr(self, name)}

    def load(self) -> Dataset:
        sources = self.sources()
        for source in sources:
            source.check_transforms()
        stores = [self.learned._cached_examples(source) for source in sources]
        if len({tuple(store.column_names) for store in stores}) > 1:
            raise DataError(f"mixed sources must give the same columns, not {[s.column_names for s in stores]}.")
        examples = Concatenation(stores)
        hub_splits = [split for source in sources for split in source.hub_splits]
        dataset = Dataset(
            pipeline=self.learned,
            examples=examples,
            parts=examples.parts,
            fingerprint=files.digest([store.fingerprint for store in stores]),
            groups=np.concatenate([store.groups for store in stores]),
            sizes=np.concatenate([store.sizes for store in stores]),
            hub_splits=hub_splits,
            notes=(
                *(split.note for split in hub_splits if split),
                f"rows read: {sum(store.rows for store in stores):,}",
                *dict.fromkeys(note for store in stores for note in store.notes),
            ),
        )
        if not self._row_transforms.has("random"):
            return dataset
        draw = Reencoding(self.seed)
        for source, store in zip(sources, stores, strict=True):
            draw.add(source, store, self.learned.encoder(source.records()))
        return Augmented.of(draw.usable(dataset), draw)

    def _open_sources(self) -> list[Source]:
        if self.source is not None:
            given = self._sources(self.source)
        elif self.path is not None:
            if (self.config or self.split) and not hub_names(self.path):
                raise ConfigError(f"config and split choose within a data set of the hub, and {self.path} is not one.")
            given = [self.open_path(path) for path in self._sources(self.path)]
        else:
            raise ConfigError("give a path or a source.")
        return [
            Source(
                rows=rows,
                format=self.format,
                columns=self.columns,
                transforms=self._row_transforms,
                skip_bad_rows=self.skip_bad_rows,
                class_names=class_names_of(rows),
                hub_splits=rows.hub_splits if isinstance(rows, Files) else (None,),
            )
            for rows in given
        ]

    @property
    def _row_transforms(self) -> Transforms:
        """The transforms that act on rows, before they are encoded."""
        return Transforms.of(self.transforms)

    def _transformed(self, record: Record) -> Record:
        """An unlabelled row after the transforms."""
        return dataclasses.replace(record, values=dict(self._transform_input(record.values, record.origin)))

    def _encoder_key(self) -> object:
        """All that decides the examples of a record, apart from the code. By default, the fields of the subclass."""
        of_the_source = {field.name for field in dataclasses.fields(RecordPipeline)}
        left_out = {*of_the_source, *_STREAMING_FIELDS, *marked_fields(type(self), MayChange)}
        return {
            field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name not in left_out
        }

    @property
    def _links_files(self) -> bool:
        """Whether `linked_files` can name any. If not, that saves a pass over the data."""
        return False

    def _cached_examples(self, source: Source) -> ExampleStore:
        def produce(tally: Tally) -> Iterator[Entry]:
            return self.encoder(source.records()).entries(source.records(tally), tally, self.num_workers)

        key = self._cache_key(source)
        return open_store(key, produce) if key else temporary_store(produce)

    def _cache_key(self, source: Source) -> str | None:
        """A hash of all that decides the examples, or None if only making them can tell."""
        if not is_ours(type(self)):  # A user's `encode` may read anything, such as a global or the environment.
            return None
        try:
            encoder, rows = describe(self._encoder_key()), source.digest()
        except NotDataError:
            return None
        return files.digest(package_digest(), type(self), encoder, rows, self._linked_files_digest(source))

    def _linked_files_digest(self, source: Source) -> str:
        if not self._links_files:
            return ""
        paths: set[str] = set()
        for record in source.records():
            with contextlib.suppress(DataError):  # `encode` reports it, with its row.
                paths.update(self.linked_files(record))
        return files.digest([(path, files.stamp(path)) for path in sorted(paths)])


def _is_plain(value: object) -> bool:
    """Whether JSON can hold the value."""
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, str | int | float)
