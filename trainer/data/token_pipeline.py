"""The base class of pipelines that go from records to tokens to packed batches."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from etils import epath

from trainer.core.from_root import from_root, is_given
from trainer.core.marks import Location, MayChange
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.dataset import Collate, Dataset, TrainingData
from trainer.data.example import Example, Tally
from trainer.data.hashing import is_ours
from trainer.data.layouts.batcher import Batcher
from trainer.data.layouts.packing import Packer
from trainer.data.layouts.rows import Arrays, PackedRows, Rows
from trainer.data.predictors import Output, Prediction, Predictor, packed_predictor
from trainer.data.readers import Record
from trainer.data.record_pipeline import RecordPipeline
from trainer.data.runner import Runner
from trainer.data.sharing import Sharing
from trainer.data.sources import Source
from trainer.data.streams.cursors import opener, rewindable
from trainer.data.streams.records import RecordStream, start_of
from trainer.data.streams.windows import FIRST_ROWS, all_rows
from trainer.errors import ConfigError, check_at_least_one
from trainer.hf import hub
from trainer.system import devices
from trainer.tokens.scores import IGNORE_INDEX
from trainer.tokens.spec import TokenSpec

_BRANCH_TITLES = ("", "\nchosen: ", "\nrejected: ")
_LEAST_EXAMPLES_TO_PREDICT = 32  # A small training batch would leave most of each row empty.
_LAYOUT_METHODS = ("packer", "pack", "token_mask", "batcher", "collator", "prepare", "feed")


class _Default(int):
    """A number that was not given. It stays known as such in a copy of its pipeline."""


class _RowTokens:
    """A field that reads as the number given or, if none was given, as the number that suits the device."""

    def __set__(self, pipeline: object, value: int | None) -> None:
        vars(pipeline)["microbatch_tokens"] = value

    def __get__(self, pipeline: object, owner: type | None = None) -> int | None:
        if pipeline is None:
            return None
        return vars(pipeline)["microbatch_tokens"] or _Default(devices.current().row_tokens)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenPipeline(RecordPipeline):
    """Reads, tokenizes, caches and packs. A subclass writes `encode`, and may choose another `layout`.

    Attributes:
        tokenizer: A hub name or folder; by default the model's. With none, bytes are the tokens.
        add_tokens: New tokens for the tokenizer; by default the model's `add_tokens`.
        chat_template: A template, or a file holding one, to use in place of the tokenizer's.
        max_length: The most tokens in a sequence.
        microbatch_tokens: Tokens per device in one forward pass; by default what suits the device, 1,024 on a CPU.
            A longer example gets a longer row. So, unless this is set, does a tree that would repeat a long prefix.
        streaming: Whether to read and tokenize the rows while training, and not beforehand. `source` can then be any
            iterable of rows. The run's length must be given as `num_train_steps`.
        shuffle_buffer: With `streaming`, the number of consecutive rows that are shuffled among themselves.
        shuffle_blocks: With `streaming` and `shuffle`, whether files are interleaved and read in shuffled blocks.
            Otherwise they are read one after another, each from its start to its end.

    Example:
        >>> class Digits(trainer.data.TokenPipeline):
        ...     def encode(self, record, tally):
        ...         ids = np.array([int(digit) for digit in record.text("number")], np.int32)
        ...         yield trainer.data.Example(tokens={"input_ids": ids})
        >>> Digits(source=[{"number": 314}], batch_size=1).dataset.examples[0].tokens["input_ids"].tolist()
        [3, 1, 4]
    """

    layout: ClassVar[PackedRows] = PackedRows()
    """How examples are arranged in the arrays of a microbatch."""
    _knows_of_streams: ClassVar[bool] = True

    tokenizer: Location[str | None] = from_root("model.pretrained", None)
    add_tokens: Sequence[str] = from_root("model.add_tokens", ())
    chat_template: str | None = None
    max_length: int = 1024
    microbatch_tokens: MayChange[int] = _RowTokens()  # type: ignore[assignment]
    streaming: bool = False
    shuffle_buffer: int = 10_000
    shuffle_blocks: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        given_tokens = vars(self)["microbatch_tokens"]  # Asking the device this early would start JAX.
        for name, value, least in (("max_length", self.max_length, 2), ("microbatch_tokens", given_tokens, 1)):
            if value is not None and value < least:
                raise ConfigError(f"{name} must be at least {least}, not {value}.")
        if self.streaming:
            check_at_least_one(self, "shuffle_buffer")
            streams = next(cls for cls in type(self).__mro__ if vars(cls).get("_knows_of_streams"))
            for name in ("collator", "prepare", "feed"):  # A stream would pass over an override without a word.
                if getattr(type(self), name) is not getattr(streams, name):
                    raise ConfigError(f"{type(self).__name__} can't stream, since its `{name}` needs all the examples.")
            object.__setattr__(self, "source", rewindable(self.source, FIRST_ROWS, is_mixture=self.weights is not None))

    def sources(self) -> list[Source]:
        """Opens the data. With `streaming`, these hold only the first rows, and the feed reads the rest."""
        return self._first_rows if self.streaming else super().sources()

    def training_data(self, train: Dataset) -> TrainingData:
        if not self.streaming:
            return train
        return RecordStream(train, self._whole_sources, self.sources(), self._reads_in_blocks)

    def as_table(self) -> Self:
        if not self.streaming:
            return self
        if self.source is None:
            return dataclasses.replace(self, streaming=False)
        rows = [all_rows(opener(source)) for source in self._sources(self.source)]
        return dataclasses.replace(self, streaming=False, source=rows[0] if self.weights is None else rows)

    def for_evaluation(self) -> Self:
        pipeline = super().for_evaluation()
        return dataclasses.replace(pipeline, streaming=False) if self.streaming else pipeline

    @functools.cached_property
    def loaded_tokenizer(self) -> Tokenizer:
        """The tokenizer that `tokenizer` names, with `add_tokens` and any `chat_template`."""
        return Tokenizer.load(self.tokenizer, chat_template=self.chat_template, add_tokens=self.add_tokens)

    @property
    def largest_size(self) -> int:
        """The most positions that an example can take in a row."""
        return self.max_length

    @property
    def takes_trees(self) -> bool:
        """Whether its rows may be trees. They may unless a subclass has a hand in making the batches."""
        return type(self.layout) is PackedRows and all(is_ours(getattr(type(self), name)) for name in _LAYOUT_METHODS)

    @property
    def spare_tokens(self) -> int:
        """How much wider than `microbatch_tokens` a row may be, if that saves repeating a long prefix."""
        is_set = self.microbatch_tokens and not isinstance(self.microbatch_tokens, _Default)
        return 0 if is_set else devices.current().spare_row_tokens

    def token_spec(self) -> TokenSpec:
        """Describes the batches, so that a model can check that it can take them."""
        tokenizer = self.loaded_tokenizer
        return TokenSpec(
            tokenizer=tokenizer.name,
            vocab_size=tokenizer.vocab_size,
            vocabulary=tokenizer.hf.get_vocab,
            added_tokens=tokenizer.new_tokens,
            largest_token=self._largest_token,
            find_token=self._find_token,
            max_length=self.max_length,
        )

    def packer(self, sizes: np.ndarray, shards: int) -> Packer:
        """Makes the packer, which divides an update's examples among the rows of its microbatches."""
        limit = self.microbatch_tokens or devices.current().row_tokens  # A subclass may declare the field again.
        return self.layout.packer(sizes, shards, batch_size=self.batch_size, limit=limit, max_length=self.max_length)

    def pack(self, rows: Rows, width: int, slots: int, like: Example) -> Arrays:
        """Makes the arrays of one microbatch. Any row may be empty, so the columns are taken from `like`."""
        return self.layout.pack(rows, width, slots, like)

    def token_mask(self, microbatch: Mapping[str, np.ndarray]) -> np.ndarray:
        """Marks the real tokens among all the positions that the model computes."""
        return self.layout.token_mask(microbatch)

    def batcher(self, like: Example, sizes: np.ndarray, shards: int, every: Iterable[Example] | None = None) -> Batcher:
        """Makes the function from a list of examples to a batch.

        Args:
            like: An example with the columns that all examples have.
            sizes: `[N]`, the sizes of the examples, or of a sample of them. The row widths are chosen to suit these.
            shards: The number of devices that a microbatch is split over.
            every: All the examples, if they are known in advance. Otherwise room is left for examples of any size.
        """
        if every is None:
            sizes = np.append(sizes, [1, self.largest_size])
        return Batcher(packer=self.packer(sizes, shards), pack=self.pack, token_mask=self.token_mask, like=like)

    def collator(self, dataset: Dataset, shards: int) -> Collate:
        def fetch(index: int) -> Example:
            number = index % len(dataset.examples)
            added = {name: column[number] for name, column in dataset.columns.items()}
            return dataset.examples[index].with_values(**added, example_ids=np.int32(number))

        assert dataset.sizes is not None
        numbers = dataset.numbers
        batcher = self.batcher(fetch(numbers[0]), dataset.sizes[numbers], shards, dataset.every_example())
        batcher = batcher.suited_to(dataset.trial_updates(fetch), dataset.sharing, self.spare_tokens)
        return lambda indexes: batcher([fetch(index) for index in indexes])

    def predictor(self, model: Runner) -> Predictor:
        """Packs the examples from `encode_input`, runs the model, and gives the outputs to `read_prediction`."""
        if type(self).read_prediction is TokenPipeline.read_prediction:
            raise ConfigError(f"{type(self).__name__} can't predict: it has no `read_prediction` method.")
        pipeline = dataclasses.replace(self, batch_size=max(self.batch_size, _LEAST_EXAMPLES_TO_PREDICT))
        # The widths don't depend on the inputs, so that a second call compiles nothing again.
        sizes = np.geomspace(min(16, self.max_length), self.max_length, 8).astype(int)
        # A user's `read_prediction` may look for the tokens that its example shares.
        sharing = model.sharing if is_ours(type(self).read_prediction) else Sharing()
        return packed_predictor(
            model,
            make_batcher=lambda like: pipeline.batcher(like, sizes, model.shards).with_sharing(sharing),
            encode=lambda record, tally: self.encode_input(self._transformed(record), tally),
            read=self.read_prediction,
            batch_size=pipeline.batch_size,
        )

    def encode_input(self, record: Record, tally: Tally) -> Iterable[Example]:
        """Gives the examples of a row that has no label. By default it calls `encode`.

        Args:
            record: The row.
            tally: Where to count whatever is cut.
        """
        return self.encode(record, tally)

    def read_prediction(self, outputs: Sequence[Output]) -> Prediction:
        """Returns the prediction for one row, as a dictionary of JSON data.

        Args:
            outputs: One for each example that `encode_input` gave for the row. Each has the `example`, and gives its
                part of the model's output through `for_example(key)` or `for_tokens(key)`.
        """
        raise NotImplementedError

    def show(self, example: Example) -> str:
        """Returns the example's text, with the tokens that are trained on between ⟦ and ⟧."""
        if len(branches := example.pieces()) > 1:
            return f"{self.show(branches[0])}\n(and {len(branches) - 1} more branches, for the chat's earlier turns)"
        ids = example.tokens.get("input_ids")
        if ids is None:
            return ""
        trained = example.tokens.get("labels", np.full(len(ids), IGNORE_INDEX)) != IGNORE_INDEX
        kinds = trained + 2 * example.tokens.get("branch_ids", 0)
        pieces = []
        for places in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(kinds)) + 1):
            text, side = self.decode(ids[places]), _BRANCH_TITLES[kinds[places[0]] // 2]
            pieces.append(f"{side}⟦{text}⟧" if trained[places[0]] else text)
        return "".join(pieces)

    def decode(self, ids: np.ndarray) -> str:
        """Returns the text of these ids. Those that the tokenizer doesn't have, such as an image's, are counted."""
        known, tokenizer = ids < self.loaded_tokenizer.vocab_size, self.loaded_tokenizer
        return tokenizer.decode(ids[known]) + ("" if known.all() else f"<{(~known).sum()} other tokens>")

    def export(self, folder: epath.Path) -> None:
        self.loaded_tokenizer.save(folder, beside_own_model=not is_given(self, "tokenizer"))
        if stop_ids := self._stop_ids():  # The model's export merges this with its own generation config.
            settings = json.dumps({"eos_token_id": stop_ids})
            (folder / "generation_config.json").write_text(settings + "\n", encoding="utf-8")
        (folder / hub.PIPELINE).write_text(json.dumps(self._trained_form(), default=str) + "\n", encoding="utf-8")

    def _trained_form(self) -> dict[str, Any]:
        """The fields with which `sample`, `eval` and `predict` treat the export as they treat its run."""
        return {"max_length": self.max_length}

    def _stop_ids(self) -> list[int]:
        """The tokens with which a model that is trained on this data ends its text."""
        return []

    @property
    def _reads_in_blocks(self) -> bool:
        return self.shuffle and self.shuffle_blocks

    @functools.cached_property
    def _whole_sources(self) -> list[Source]:
        return self._open_sources()

    @functools.cached_property
    def _first_rows(self) -> list[Source]:
        return [start_of(source, in_blocks=self._reads_in_blocks) for source in self._whole_sources]

    def _input_ids(self) -> Iterator[np.ndarray]:
        for example in self.dataset.examples:
            yield from (ids for name, ids in example.tokens.items() if "input_ids" in name)

    def _largest_token(self) -> tuple[int, str]:
        largest = max((int(ids.max()) for ids in self._input_ids()), default=0)
        return largest, self.loaded_tokenizer.decode([largest])

    def _find_token(self, wanted: Sequence[int]) -> str | None:
        found = (token for ids in self._input_ids() for token in wanted if token in ids)
        return next((self.loaded_tokenizer.decode([token]) for token in found), None)

    def _encoder_key(self) -> object:
        return super()._encoder_key(), self.loaded_tokenizer.fingerprint


def tokenizer_of(pipeline: Any) -> Tokenizer:
    if not hasattr(type(pipeline), "loaded_tokenizer"):
        raise ConfigError(f"prompts need a tokenizer, and a {type(pipeline).__name__} pipeline has none.")
    return pipeline.loaded_tokenizer
