"""Sentences with a tag for each word."""

import dataclasses
import pathlib
import re
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from etils import epath

from trainer.data.dataset import Dataset
from trainer.data.example import Example, Tally
from trainer.data.labels import class_name, label_text
from trainer.data.predictors import Output, Prediction
from trainer.data.readers import Record
from trainer.data.tasks.bert import LabelledPipeline, first_column
from trainer.errors import DataError
from trainer.export.tokenizer import add_prefix_space
from trainer.metrics.spans import entities
from trainer.tokens.scores import IGNORE_INDEX

_WORD_OR_MARK = re.compile(r"[^\s!-/:-@\[-`{-~]+(?:[-'.,][^\s!-/:-@\[-`{-~]+)*|\S")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tagging(LabelledPipeline):
    """Reads `tokens` and `tags`. A word's first piece carries its tag. A long sentence is split between words."""

    def fitted(self) -> Self:
        class_names = next(self.survey(_words_and_tags), ((), (), ()))[2] if self.labels is None else ()
        tags = (class_name(tag, names) for _, tags, names in self.survey(_words_and_tags) for tag in tags)
        return self.with_labels(tags, "ForTokenClassification", class_names)

    def load(self) -> Dataset:
        dataset = super().load()
        tags = (example.tokens["labels"] for example in dataset.examples)
        counts = self.label_set.counts(some[some != IGNORE_INDEX] for some in tags)
        return dataset.with_notes(f"tagging with {counts}")

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        words, tags, class_names = _words_and_tags(record)
        if not words:
            tally.count("dropped: no words")
        return self._examples(words, self.label_set.numbers(tags, class_names, tally), tally)

    def encode_input(self, record: Record, tally: Tally) -> Iterable[Example]:
        if column := first_column(record, ("tokens", "words")):
            given = record.get(column)
            words = given.split() if isinstance(given, str) else given
        else:
            words = _WORD_OR_MARK.findall(record.text("text" if record.has("text") else "tokens"))
        if not isinstance(words, list | tuple | np.ndarray):
            raise DataError(f"column {column!r} should be a list of words.")
        words = [str(word) for word in words]
        return (dataclasses.replace(x, info={"words": words}) for x in self._examples(words, [0] * len(words), tally))

    def read_prediction(self, outputs: Sequence[Output]) -> Prediction:
        words = outputs[0].example.info["words"] if outputs else []
        # The labels are placeholders, which mark the first piece of each word.
        logits = (each.for_tokens("preds.logits")[each.example.tokens["labels"] != IGNORE_INDEX] for each in outputs)
        tags = [self.label_names[number] for part in logits for number in part.argmax(-1)]
        found = [
            {"type": kind, "text": " ".join(words[first : last + 1]), "start": first, "end": last + 1}
            for kind, first, last in sorted(entities(tags), key=lambda entity: entity[1])
        ]
        return {"tokens": words, "tags": tags, "entities": found}

    def export(self, folder: epath.Path) -> None:
        """Writes the tokenizer, set to put a space before each word as training did."""
        super().export(folder)
        if self.framing.pieces("a") != self.framing.pieces(" a"):
            add_prefix_space(pathlib.Path(folder))

    def _examples(self, words: list[str], tags: Sequence[int], tally: Tally) -> Iterable[Example]:
        # A byte-level tokenizer takes a word with no space before it for the rest of another word.
        pieces = [self.framing.pieces(f" {word}") if word.strip() else [] for word in words]
        room = self.max_length - self.framing.size(1)
        if not all(pieces):
            tally.count("have a word that the tokenizer drops, which becomes its unknown token")
        if sum(map(len, pieces)) > room:
            tally.count(f"are split, as longer than max_length={self.max_length}")
        ids: list[int] = []
        labels: list[int] = []
        info: dict[str, bool] = {}
        for word, tag in zip(pieces, tags, strict=True):
            word = word[:room] or [self.loaded_tokenizer.hf.unk_token_id]
            if len(ids) + len(word) > room:
                yield self._example(ids, labels, words, info)
                ids, labels, info = [], [], {"continues": True}  # `EntityF1` joins it to the window before.
            ids += word
            labels += [tag] + [IGNORE_INDEX] * (len(word) - 1)
        if ids:
            yield self._example(ids, labels, words, info)

    def show(self, example: Example) -> str:
        pieces = self.loaded_tokenizer.hf.convert_ids_to_tokens(example.tokens["input_ids"].tolist())
        tags = ("" if label == IGNORE_INDEX else f"⟦{self.label_names[label]}⟧" for label in example.tokens["labels"])
        return " ".join(piece + tag for piece, tag in zip(pieces, tags, strict=True))

    def _example(self, ids: list[int], labels: list[int], words: list[str], info: dict[str, bool]) -> Example:
        tokens = self.framing.frame(ids) | {"labels": np.array([IGNORE_INDEX, *labels, IGNORE_INDEX], np.int32)}
        return Example(tokens=tokens, info=info, group=" ".join(words))


def _words_and_tags(record: Record) -> tuple[list[str], list[str], Sequence[str]]:
    """Also the file's names for its tags, if they are numbers that it has names for."""
    columns = first_column(record, ("tokens", "words")), first_column(record, ("tags", "ner_tags", "labels"))
    values = record.get(columns[0] or "tokens"), record.get(columns[1] or "tags")
    words, tags = (value.split() if isinstance(value, str) else value for value in values)
    if not isinstance(words, list) or not isinstance(tags, list) or len(words) != len(tags):
        raise DataError("the words and their tags must be two lists of one length.")
    return (
        [str(word) for word in words],
        [label_text(tag) for tag in tags],
        record.names_of_classes(columns[1] or "tags"),
    )
