"""Pairs of a chosen and a rejected completion."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from trainer.data.dataset import Dataset, Numbers
from trainer.data.example import Example, Tally
from trainer.data.pipeline import InitialModel
from trainer.data.readers import Record
from trainer.data.reference import with_reference_scores
from trainer.data.text.causal import pair_layout
from trainer.data.text.completion_pipeline import CompletionPipeline
from trainer.data.text.layouts import Row, read_pair, shared_length
from trainer.data.text.tokenizer import Tokenizer
from trainer.errors import ConfigError, DataError

__all__ = ["PairIds", "Preference"]

PairIds = tuple[list[int], list[int], list[int]]
"""The ids of the prompt, the chosen and the rejected completion."""

_REFERENCE_COLUMNS = ("reference_chosen_log_probs", "reference_rejected_log_probs")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preference(CompletionPipeline):
    """Preference pairs, each laid out as its prompt, once, followed by both completions.

    A subclass can replace any of the steps: `read_row`, `tokenize_pair`, `pair_values` and `pair_tokens`.

    Attributes:
        extra_columns: Numeric columns to carry into the batch as `extras/<name>`. A dot reaches into an object, as in
            "metadata.score_chosen".
        reference_model: A hub name, folder or module to use as the reference, in place of the model as it was before
            the first update. Reference columns in the data win over both.
    """

    extra_columns: str | Sequence[str] = ()
    reference_model: Any = None

    def prepare(self, dataset: Dataset, blocks: Sequence[Numbers], model: InitialModel) -> Dataset:
        if isinstance(self.reference_model, str):
            theirs = Tokenizer.load(self.reference_model).hf.get_vocab()
            if theirs != self.loaded_tokenizer.hf.get_vocab():
                raise ConfigError(f"reference_model: {self.reference_model} has another vocabulary than the model.")
        reference = model if self.reference_model is None else model.replaced_by(self.reference_model)
        return with_reference_scores(dataset, blocks, reference)

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        row = self.read_row(record, tally)
        values = self.pair_values(record)
        if (ids := self.tokenize_pair(row, tally)) is not None:
            yield Example(tokens=self.pair_tokens(*ids), values=values, group=row.group)

    def read_row(self, record: Record, tally: Tally) -> Row:
        """The prompt and both completions, as text or messages, from any layout."""
        return read_pair(record, tally, use_chat_template=self.use_chat_template)

    def tokenize_pair(self, row: Row, tally: Tally) -> PairIds | None:
        """The pair's ids within `max_length`, or None if it is dropped."""
        truncation = self.truncation
        row, tokens = truncation.drop_old_turns(*self.split_row(row, tally), tally)
        if (cut := truncation.cut(row, tokens, tally)) is None:
            return None
        prompt = cut.apply(tokens.prompt)
        chosen, rejected = (ids[: self.max_length - len(prompt)] for ids in tokens.completions)
        if () in row.completions or min(len(chosen), len(rejected)) < (1 if prompt else 2):
            tally.count("dropped: a completion has no token to score")
            return None
        if tokens.completions[0] == tokens.completions[1]:
            tally.count("have the same chosen and rejected tokens, so they teach no preference")
        elif chosen == rejected:
            tally.count(f"dropped: chosen and rejected differ only beyond {truncation.limit}")
            return None
        elif _one_starts_the_other(row):
            tally.count("have one completion that is the start of the other")
        return prompt, chosen, rejected

    def pair_values(self, record: Record) -> dict[str, np.ndarray]:
        """The row's numbers: its extra columns, and its reference log-probabilities if it has them."""
        names = [self.extra_columns] if isinstance(self.extra_columns, str) else self.extra_columns
        values = {f"extras/{name}": np.array(_nested_number(record, name), np.float32) for name in names}
        given = [column for column in _REFERENCE_COLUMNS if record.has(column)]
        if len(given) == 1:
            raise DataError(f"only {given[0]!r} is given. Give both of {_REFERENCE_COLUMNS}, or neither.")
        if given:
            values["reference_log_probs"] = np.array([record.number(column) for column in given], np.float32)
        return values

    def pair_tokens(self, prompt: list[int], chosen: list[int], rejected: list[int]) -> dict[str, np.ndarray]:
        """The example's token columns."""
        return pair_layout(prompt, chosen, rejected)


def _one_starts_the_other(row: Row) -> bool:
    chosen, rejected = (
        side if isinstance(side, str) else "".join(str(message.get("content", "")) for message in side)
        for side in row.completions
    )
    return 0 < shared_length(chosen, rejected) == min(len(chosen), len(rejected)) < max(len(chosen), len(rejected))


def _nested_number(record: Record, name: str) -> float:
    outer, dot, inner = name.partition(".")
    if record.has(name) or not dot or not record.has(outer) or not isinstance(record.get(outer), Mapping):
        return record.number(name)
    try:
        return _nested_number(Record(dict(record.get(outer))), inner)
    except DataError as error:
        raise DataError(f"in column {outer!r}, {error}") from None
