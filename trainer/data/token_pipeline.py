"""The base class of pipelines that go from records to tokens to packed batches."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from etils import epath

from trainer.core.from_root import from_root
from trainer.core.microbatches import Microbatches, Stack, each_microbatch
from trainer.data import readers
from trainer.data.cache.example_store import ExampleStore, open_store
from trainer.data.cache.key import code_digest, describe
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.dataset import Batch, Collate, Concatenation, Dataset, Numbers
from trainer.data.example import Example, Tally
from trainer.data.layouts import packing
from trainer.data.pipeline import Pipeline
from trainer.data.readers import FileFormat, Record
from trainer.data.readers.columnar import class_names
from trainer.data.readers.data_file import PassedOver
from trainer.errors import ConfigError, DataError
from trainer.system import console, devices, files
from trainer.tokens.scores import IGNORE_INDEX

__all__ = ["TokenPipeline"]

T = TypeVar("T")
Rows = Sequence[Sequence[Example]]

_FIELDS_THAT_LEAVE_TOKENS_ALONE = {"batch_size", "shuffle", "seed", "weights", "path", "source", "microbatch_tokens"}


class _RowTokens:
    """A field whose default is None, and that reads as a number: the one given, or else the device's."""

    def __set__(self, pipeline: Any, value: int | None) -> None:
        vars(pipeline)["microbatch_tokens"] = value

    def __get__(self, pipeline: Any, owner: type | None = None) -> int | None:
        return None if pipeline is None else vars(pipeline)["microbatch_tokens"] or devices.current().row_tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenPipeline(Pipeline):
    """Reads, tokenizes, caches and packs. A subclass writes `encode`.

    Attributes:
        path: A file, glob or folder, or a list of them.
        source: In place of `path`, any object with `__len__` and `__getitem__` whose records are dictionaries.
        format: How to read the files, where their name and contents don't say.
        columns: The names that columns have in the data, by the names that this pipeline expects.
        tokenizer: A hub name or folder; by default the model's. With none, bytes are the tokens.
        chat_template: A template, or a file holding one, to use in place of the tokenizer's.
        max_length: The most tokens in a sequence.
        microbatch_tokens: Tokens per device in one forward pass; by default what suits the device, 1,024 on a CPU.
            A longer example gets a longer row.
        skip_bad_rows: Count the rows that can't be used and go on, instead of stopping at the first.
    """

    path: str | Sequence[str] | None = None
    source: Any = None
    format: FileFormat = FileFormat()
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tokenizer: str | None = from_root("model.pretrained", None)
    chat_template: str | None = None
    max_length: int = 1024
    microbatch_tokens: int = _RowTokens()  # type: ignore[assignment]
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        given_tokens = vars(self)["microbatch_tokens"]  # Asking the device this early would start JAX.
        for name, value, least in (("max_length", self.max_length, 2), ("microbatch_tokens", given_tokens, 1)):
            if value is not None and value < least:
                raise ConfigError(f"{name} must be at least {least}, not {value}.")

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        """The examples that one row gives. Count in `tally` whatever is dropped or cut; raise `DataError` if bad."""
        raise NotImplementedError

    def linked_files(self, record: Record) -> Iterable[str]:
        """Other files that `encode` reads for this row. If one changes, appears or goes, the cache is rebuilt."""
        return ()

    def fitted(self) -> Self:
        """This pipeline with what it learns from its data, such as a set of labels, filled in. Evaluation keeps it."""
        return self

    def pack(self, rows: Rows, width: int, slots: int, like: Example) -> dict[str, np.ndarray]:
        """The arrays of one microbatch. Any row may be empty; `like` shows the columns."""
        arrays = {name: _blank(name, column[0], len(rows), width) for name, column in like.tokens.items()}
        arrays |= {name: np.zeros((len(rows), slots, *value.shape), value.dtype) for name, value in like.values.items()}
        arrays["segment_ids"] = np.zeros((len(rows), width), np.int32)
        arrays["example_mask"] = np.zeros((len(rows), slots), bool)
        for row, examples in enumerate(rows):
            start = 0
            for slot, example in enumerate(examples):
                for name, column in example.tokens.items():
                    arrays[name][row, start : start + len(column)] = column
                for name, value in example.values.items():
                    arrays[name][row, slot] = value
                arrays["segment_ids"][row, start : start + example.size] = slot + 1
                arrays["example_mask"][row, slot] = True
                start += example.size
        return arrays

    def packer(self, sizes: np.ndarray, shards: int) -> packing.Packer:
        """What divides an update's examples into the rows of microbatches."""
        target = devices.current()
        limit = self.microbatch_tokens or target.row_tokens  # A subclass may declare the field anew.
        return packing.fit(
            sizes, self.batch_size, limit, shards, multiple=target.row_multiple, most_widths=target.most_row_widths
        )

    def token_mask(self, microbatch: Mapping[str, np.ndarray]) -> np.ndarray:
        """Which of all the positions that the model computes are no padding."""
        return microbatch["segment_ids"] != 0

    def open_path(self, path: str | Sequence[str]) -> Any:
        """The source that a `path` means. For what isn't files of rows, return a list of `Record`."""
        return _Files(readers.find_files(path))

    @functools.cached_property
    def loaded_tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.tokenizer, chat_template=self.chat_template)

    def records(self) -> Iterator[Record]:
        """Every readable row of every source."""
        for source in self._open_sources():
            yield from self._read(source, Tally())

    def survey(self, read: Callable[[Record], T]) -> Iterator[T]:
        """`read(record)` for every row, for `fitted`. A row that it finds bad is treated as in `encode`."""
        for record in self.records():
            try:
                yield read(record)
            except DataError as error:
                if not self.skip_bad_rows:
                    raise DataError(f"{record.origin}: {error}") from None

    def load(self) -> Dataset:
        pipeline = self.fitted()
        stores = [pipeline._store(source) for source in self._open_sources()]
        if len({tuple(store.column_names) for store in stores}) > 1:
            raise DataError(f"mixed sources must give the same columns, not {[s.column_names for s in stores]}.")
        examples = Concatenation(stores)
        return Dataset(
            pipeline=pipeline,
            examples=examples,
            parts=examples.parts,
            fingerprint=files.digest([store.fingerprint for store in stores]),
            groups=np.concatenate([store.groups for store in stores]),
            sizes=np.concatenate([store.sizes for store in stores]),
            notes=(
                f"rows read: {sum(store.rows for store in stores):,}",
                *dict.fromkeys(note for store in stores for note in store.notes),
            ),
        )

    def collator(self, dataset: Dataset, shards: int) -> Collate:
        sizes = dataset.sizes
        assert sizes is not None
        packer = self.packer(sizes[dataset.numbers], shards)

        def fetch(number: int) -> Example:
            example = dataset.examples[number]
            added = {name: column[number] for name, column in dataset.columns.items()}
            values = {**example.values, **added, "example_ids": np.int32(number)}
            return dataclasses.replace(example, values=values)

        def pack(rows: Rows, width: int) -> dict[str, np.ndarray]:
            return self.pack(rows, width, packer.slots(width), like)

        like = fetch(dataset.numbers[0])
        blanks = {width: pack([[]] * shards, width) for width in packer.widths}

        def collate(numbers: Numbers) -> Batch:
            examples = [fetch(number) for number in numbers]
            plan = [
                (width, [[examples[item] for item in row] for row in rows])
                for width, rows in packer.plan([example.size for example in examples])
            ]
            stacks = tuple(
                Stack.of([pack(rows, width) for used, rows in plan if used == width], blank, packer.capacity(width))
                for width, blank in blanks.items()
            )
            widest = packer.widths[-1]
            arrays = Microbatches(stacks, sample=pack([row[: packer.slots(widest)] for row in plan[0][1]], widest))
            masks = [self.token_mask(microbatch) for microbatch in each_microbatch(arrays)]
            return Batch(arrays, tokens=sum(int(mask.sum()) for mask in masks), positions=sum(m.size for m in masks))

        return collate

    def show(self, example: Example) -> str:
        """The text, with each stretch of tokens that is trained on between ⟦ and ⟧."""
        ids = example.tokens.get("input_ids")
        if ids is None:
            return ""
        trained = example.tokens.get("labels", np.full(len(ids), IGNORE_INDEX)) != IGNORE_INDEX
        kinds = trained + 2 * example.tokens.get("branch_ids", 0)
        pieces = []
        for places in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(kinds)) + 1):
            text, side = self.decode(ids[places]), ("", "\nchosen: ", "\nrejected: ")[kinds[places[0]] // 2]
            pieces.append(f"{side}⟦{text}⟧" if trained[places[0]] else text)
        return "".join(pieces)

    def decode(self, ids: np.ndarray) -> str:
        known, tokenizer = ids < self.loaded_tokenizer.vocab_size, self.loaded_tokenizer
        return tokenizer.decode(ids[known]) + ("" if known.all() else f"<{(~known).sum()} other tokens>")

    def export(self, folder: epath.Path) -> None:
        self.loaded_tokenizer.save(folder, beside_own_model="tokenizer" not in vars(self))

    def _open_sources(self) -> list[Any]:
        if self.source is None:
            if self.path is None:
                raise ConfigError("give a path or a source.")
            return [self.open_path(path) for path in self._sources(self.path)]
        sources = self._sources(self.source)
        if not all(hasattr(source, "__len__") and hasattr(source, "__getitem__") for source in sources):
            raise ConfigError("source needs __len__ and __getitem__.")
        return sources

    def _read(self, source: Any, tally: Tally) -> Iterator[Record]:
        def on_bad_row(error: DataError) -> None:
            if not self.skip_bad_rows:
                raise error from None
            tally.origin = str(error)
            tally.count("skipped as bad")

        def on_passed_over(row: PassedOver) -> None:
            tally.origin = row.origin
            tally.count(row.what)

        records: Iterable[Record]
        if isinstance(source, _Files):
            records = (r for file in source.paths for r in readers.read(file, self.format, on_bad_row, on_passed_over))
        else:
            records = _records(source)
        for record in records:
            try:
                yield record.renamed(self.columns)
            except DataError as error:
                on_bad_row(DataError(f"{record.origin}: {error}"))

    def _examples(self, source: Any, tally: Tally) -> Iterator[Example]:
        for record in console.track(self._read(source, tally), "Tokenizing row"):
            tally.origin = record.origin
            tally.rows += 1
            try:
                examples = self.encode(record, tally)
                # A row that is skipped must give nothing. Otherwise a long document's windows needn't be held at once.
                yield from list(examples) if self.skip_bad_rows else examples
            except DataError as error:
                tally.origin = f"{record.origin}: {error}"
                if not self.skip_bad_rows:
                    raise DataError(tally.origin) from None
                tally.count("skipped as bad")

    def _store(self, source: Any) -> ExampleStore:
        settings = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.name not in _FIELDS_THAT_LEAVE_TOKENS_ALONE
        }
        inputs = _contents_digest(source), self._linked_files_digest(source)
        key = files.digest(inputs, describe(settings), self.loaded_tokenizer.fingerprint, code_digest(type(self)))
        return open_store(key, functools.partial(self._examples, source))

    def _linked_files_digest(self, source: Any) -> str:
        if type(self).linked_files is TokenPipeline.linked_files:
            return ""
        paths: set[str] = set()
        for record in self._read(source, Tally()):
            with contextlib.suppress(DataError):  # `encode` reports it, with its row.
                paths.update(self.linked_files(record))
        return files.digest([(path, files.stamp(path)) for path in sorted(paths)])


@dataclasses.dataclass(frozen=True)
class _Files:
    paths: Sequence[epath.Path]


def _records(source: Any) -> Iterator[Record]:
    names = _class_names(source)
    for number in range(len(source)):
        values = source[number]
        if isinstance(values, Mapping):
            values = Record(values=dict(values), origin=f"source[{number}]", class_names=names)
        if not isinstance(values, Record):
            raise DataError(f"source[{number}] is a {type(values).__name__}; records must be dictionaries.")
        yield values


def _class_names(source: Any) -> Mapping[str, Sequence[str]]:
    """Those of a Hugging Face data set."""
    features = getattr(source, "features", None)
    return class_names(features.to_dict()) if type(features).__name__ == "Features" else {}  # type: ignore[union-attr]


def _blank(name: str, entry: np.ndarray, rows: int, width: int) -> np.ndarray:
    return np.full((rows, width, *entry.shape), IGNORE_INDEX if name == "labels" else 0, entry.dtype)


def _contents_digest(source: Any) -> str:
    if isinstance(source, _Files):
        digests = [files.retry(functools.partial(files.file_digest, path), f"read {path}") for path in source.paths]
        return files.digest([(str(path), str(files.absolute(path))) for path in source.paths], digests)
    digest = hashlib.sha256(repr(_class_names(source)).encode())
    for number in range(len(source)):
        digest.update(describe(source[number]).encode(errors="backslashreplace"))
    return digest.hexdigest()
