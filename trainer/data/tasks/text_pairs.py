"""Texts to embed. Those of a row are one example, in which they lie end to end, each between its special tokens."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

import numpy as np
from etils import epath

from trainer.core.from_root import from_root
from trainer.core.marks import Location
from trainer.data.dataset import Dataset
from trainer.data.example import Example, Tally
from trainer.data.predictors import Output, Prediction
from trainer.data.readers import Record
from trainer.data.tasks.bert import ROW_TOKENS, Framing, check_max_length, first_column
from trainer.data.token_pipeline import TokenPipeline
from trainer.errors import ConfigError, DataError
from trainer.export.sentence_modules import write_reading
from trainer.hf import hub
from trainer.hf.sentence_modules import SentenceModules, read_modules

_ANCHOR, _POSITIVE = ("anchor", "query"), ("positive", "document")
_MOST_ROWS_OF_A_DOCUMENT = 32  # A positive that more rows have is a class, which a held-out anchor may well be in.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Texts(TokenPipeline):
    """Reads texts as a checkpoint of sentence-transformers says.

    Attributes:
        max_length: The most tokens in each text. By default it is the checkpoint's `max_seq_length`.
        checkpoint: The model whose settings those are.
    """

    max_length: int | None = None  # type: ignore[assignment]
    microbatch_tokens: int = ROW_TOKENS
    checkpoint: Location[str | None] = from_root("model.pretrained", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length is not None:
            check_max_length(self.max_length)

    def fitted(self) -> Self:
        return dataclasses.replace(self, max_length=self._text_length)

    def show(self, example: Example) -> str:
        ids, numbers = example.tokens["input_ids"], example.tokens["text_numbers"]
        return "\n".join(f"⟦{self.decode(ids[numbers == number])}⟧" for number in np.unique(numbers))

    @functools.cached_property
    def _modules(self) -> SentenceModules:
        return read_modules(self.checkpoint)

    @functools.cached_property
    def _framing(self) -> Framing:
        return Framing(self.loaded_tokenizer)

    @functools.cached_property
    def _text_length(self) -> int:
        if length := self.max_length or self._modules.max_length:
            return length
        config = hub.read_json(hub.model_folder(self.checkpoint) / "config.json") if self.checkpoint else {}
        return min(self.loaded_tokenizer.hf.model_max_length, config.get("max_position_embeddings", ROW_TOKENS))

    def _example(self, texts: Sequence[str], tally: Tally, *, room: int) -> Example:
        """The example of these texts, in a data set whose examples have up to `room` of them."""
        pieces = [self._framing.pieces(text.lower() if self._modules.lower_case else text) for text in texts]
        kept = self._text_length - self._framing.size(1)
        if max(map(len, pieces)) > kept:
            tally.count(f"truncated to max_length={self._text_length}")
        framed = [self._framing.frame(ids[:kept]) for ids in pieces]
        tokens = {name: np.concatenate([columns[name] for columns in framed]) for name in framed[0]}
        tokens["text_numbers"] = np.cumsum(tokens["positions"] == 0, dtype=np.int32) - 1
        ids = np.zeros((room, 2), np.uint32)
        ids[: len(texts)] = [_text_id(text) for text in texts]
        return Example(tokens=tokens, values={"text_ids": ids}, group=texts[0])

    def _encoder_key(self) -> object:
        return super()._encoder_key(), dataclasses.asdict(self._modules)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextPairs(_Texts):
    """Reads an `anchor` (or `query`), its `positive` (or `document`), and any hard negatives.

    The negatives are a text or a list in `negative`, or the columns `negative_1`, `negative_2` and so on. A row may
    have none. Rows that share an anchor or a positive stay on one side of a held-out split, except through a positive
    that over 32 rows have. In a stream, only those that share an anchor do.

    Attributes:
        query_prompt: What is put before each anchor. By default it is the checkpoint's `query` prompt, if it has one.
        document_prompt: What is put before each positive and negative. By default it is the checkpoint's `document`,
            `passage` or `corpus` prompt.
        max_negatives: How many of a row's negatives to train on. By default all, which `eval_ds.path` always gets.

    Example:
        >>> pairs = trainer.data.TextPairs(path="faq.csv", columns={"anchor": "q", "positive": "a"}, batch_size=1024)
    """

    grouped_by: ClassVar[str] = "text"

    query_prompt: str | None = None
    document_prompt: str | None = None
    max_negatives: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_negatives is not None and self.max_negatives < 0:
            raise ConfigError(f"max_negatives must be 0 or more, not {self.max_negatives}.")

    @property
    def largest_size(self) -> int:
        return self._text_length * self._most_texts

    def fitted(self) -> Self:
        has_data = self.path is not None or self.source is not None  # A model predicts without any.
        if self.max_negatives is not None or not has_data:
            return super().fitted()
        return dataclasses.replace(super().fitted(), max_negatives=max(map(len, self.survey(_negatives)), default=0))

    def for_evaluation(self) -> Self:
        return dataclasses.replace(super().for_evaluation(), max_negatives=None)

    def load(self) -> Dataset:
        dataset = super().load()
        if self.streaming:  # A stream knows a held-out row by its own group.
            return dataset
        return dataclasses.replace(dataset, groups=_linked_rows(dataset.examples))

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        anchor, positive = (_text(record, first_column(record, names) or names[0]) for names in (_ANCHOR, _POSITIVE))
        documents = [positive, *_negatives(record)]
        if len(documents) >= self._most_texts:
            tally.count(f"have more negatives than the {self.max_negatives} that are used; see max_negatives")
        prompts = self._prompts
        texts = [prompts["query"] + anchor, *(prompts["document"] + document for document in documents)]
        yield self._example(texts[: self._most_texts], tally, room=self._most_texts)

    def encode_input(self, record: Record, tally: Tally) -> Iterable[Example]:
        prompts = {
            "text": self._modules.prompt(),
            **dict.fromkeys(_ANCHOR, self._prompts["query"]),
            **dict.fromkeys(_POSITIVE, self._prompts["document"]),
        }
        for column in [column for column in prompts if record.has(column)] or ["text"]:
            example = self._example([prompts[column] + record.text(column)], tally, room=1)
            yield dataclasses.replace(
                example, info={"name": "embedding" if column == "text" else f"{column}_embedding"}
            )

    def read_prediction(self, outputs: Sequence[Output]) -> Prediction:
        return {output.example.info["name"]: output.for_example("preds.embeddings")[0].tolist() for output in outputs}

    def export(self, folder: epath.Path) -> None:
        super().export(folder)
        prompts = {**self._modules.prompts, **self._prompts}
        write_reading(dataclasses.replace(self._modules, max_length=self._text_length, prompts=prompts), folder)

    @property
    def _most_texts(self) -> int:
        return 2 + (self.max_negatives or 0)

    @functools.cached_property
    def _prompts(self) -> dict[str, str]:
        query, document = self._modules.prompt("query"), self._modules.prompt("document", "passage", "corpus")
        return {
            "query": query if self.query_prompt is None else self.query_prompt,
            "document": document if self.document_prompt is None else self.document_prompt,
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoredPairs(_Texts):
    """Reads `sentence1`, `sentence2` and a `score` of how alike they are, for `trainer.metrics.Similarity`.

    Attributes:
        prompt: What is put before each text. By default it is the checkpoint's default prompt, if it has one.

    Example:
        >>> pairs = trainer.data.ScoredPairs(path="sts.csv")
    """

    grouped_by: ClassVar[str] = "text"

    batch_size: int = 64
    max_length: int | None = from_root("train_ds.max_length", None)
    prompt: str | None = None

    @property
    def largest_size(self) -> int:
        return 2 * self._text_length

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        prompt = self._modules.prompt() if self.prompt is None else self.prompt
        texts = [prompt + _text(record, column) for column in ("sentence1", "sentence2")]
        yield self._example(texts, tally, room=2).with_values(scores=np.array(record.number("score"), np.float32))


def _text(record: Record, column: str) -> str:
    if not (text := record.text(column)).strip():
        raise DataError(f"column {column!r} is empty.")
    return text


def _negatives(record: Record) -> list[str]:
    numbered = (f"negative_{number}" for number in range(len(record.values)))
    texts = []
    for column in filter(record.has, itertools.chain(["negative", "negatives"], numbered)):
        value = record.get(column)
        for item in value if isinstance(value, list | tuple | np.ndarray) else [value]:
            texts.append(Record({column: item}).text(column))
    return [text for text in texts if text.strip()]  # A table has an empty cell where a row has no negative.


def _text_id(text: str) -> np.ndarray:
    """64 bits of a hash, in two halves since JAX computes in 32."""
    return np.frombuffer(hashlib.sha256(text.encode(errors="replace")).digest()[:8], "<u4")


def _linked_rows(examples: Sequence[Example]) -> np.ndarray:
    """A number for each example, which is the same for those that a chain of shared anchors and positives links."""
    from scipy import sparse  # It is slow to import.

    ids = np.array([example.values["text_ids"][:2] for example in examples])
    distinct, places = np.unique(ids.reshape(-1, 2), axis=0, return_inverse=True)
    anchors, positives = places.reshape(-1, 2).T
    is_link = np.bincount(positives)[positives] <= _MOST_ROWS_OF_A_DOCUMENT
    links = sparse.coo_array((np.ones(is_link.sum()), (anchors[is_link], positives[is_link])), (len(distinct),) * 2)
    return sparse.csgraph.connected_components(links, directed=False)[1][anchors]
