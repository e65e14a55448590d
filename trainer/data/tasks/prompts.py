"""Prompts to sample from, each with the rest of its row."""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from trainer.data.chat import oddities
from trainer.data.chat.columns import COMPLETION_COLUMNS, Columns, has_chat_columns, with_blank_system
from trainer.data.chat.messages import is_assistant
from trainer.data.chat.pretokenized import is_pretokenized, read_sequence
from trainer.data.chat.prompts import encode_prompt
from trainer.data.chat.rows import Row, read_demonstration, read_pair
from trainer.data.chat.tool_calls import Message
from trainer.data.dataset import Dataset
from trainer.data.encoding import Encoder
from trainer.data.example import Example, Tally, group_number
from trainer.data.prediction import Predictor, TrainedModel
from trainer.data.predictors import generating_predictor
from trainer.data.readers import Record
from trainer.data.readers.record import folded
from trainer.data.tasks.completion_pipeline import CompletionPipeline, chat_field
from trainer.data.token_pipeline import TokenPipeline

__all__ = ["Prompt", "Prompts"]

_NOT_INHERITED = ("path", "source", "weights", "shuffle", "streaming", "model_columns")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompt:
    """One row of `Prompts`.

    Attributes:
        ids: The tokens that the model continues.
        prompt: The prompt as a string, or as a list of messages.
        reference: The row's own answer, in the same form as the prompt, or `None` if it has none.
        columns: The row's other columns, apart from `completion`.
        place: Where the row is in its file, such as `"line 12"`.
    """

    ids: list[int]
    prompt: str | list[Message]
    reference: str | list[Message] | None
    columns: Mapping[str, Any]
    place: str

    @classmethod
    def of(cls, example: Example) -> Self:
        """Unpacks an example.

        Args:
            example: One of the `dataset.examples` of a `Prompts` pipeline.
        """
        return cls(ids=example.tokens["input_ids"].tolist(), **json.loads(example.info["row"]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompts(TokenPipeline):
    """Reads prompts in any layout that `SFT` or `Preference` reads, with or without answers.

    A row's answer becomes its reference: the completion, the chosen completion, or the assistant's message that ends
    a chat. A prompt of more than `max_length` tokens is dropped and counted.

    Attributes:
        use_chat_template: Sends a plain string through the chat template, as a user's message.
        special_tokens_as_text: Spells out a special token that is typed in a message, so that it marks nothing.

    Example:
        >>> pipeline = trainer.data.Prompts(source=[{"prompt": "2 + 3 =", "answer": 5}], batch_size=1)
        >>> row = trainer.data.Prompt.of(pipeline.dataset.examples[0])
        >>> row.prompt, row.reference, row.columns
        ('2 + 3 =', None, {'answer': 5})
    """

    use_chat_template: bool = False
    special_tokens_as_text: bool = False

    def encoder(self, records: Iterable[Record]) -> Encoder:
        return self._encoder(records, self.encode)

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        return self._examples(record, tally, self._read_row, lambda group: True)

    def predictor(self, model: TrainedModel) -> Predictor:
        # No prompt is dropped for its length here. The model says if it has too few positions.
        unlimited = dataclasses.replace(self, max_length=sys.maxsize)

        def prompt_ids(record: Record, tally: Tally) -> list[int]:
            examples = unlimited.encode(self._transformed(record), tally)
            ids = [token for example in examples for token in example.tokens["input_ids"].tolist()]
            if len(ids) > self.max_length:
                tally.count(f"have a prompt that is kept whole, but is longer than max_length={self.max_length}")
            return ids

        return generating_predictor(model, unlimited.loaded_tokenizer, prompt_ids)

    def learned_fields(self) -> dict[str, Any]:
        return super().learned_fields() | chat_field(self, self._read_row)

    def _encoder(self, records: Iterable[Record], encode: Callable[[Record, Tally], Iterable[Example]]) -> Encoder:
        """As in training, if a column sends some rows of a source through the chat template, all of them go."""
        is_optional = self.loaded_tokenizer.has_chat_template and not self.use_chat_template
        if is_optional and any(map(has_chat_columns, records)):
            return Encoder(lambda record, tally: encode(with_blank_system(record), tally), self.skip_bad_rows)
        return Encoder(encode, self.skip_bad_rows)

    def _read_row(self, record: Record, tally: Tally) -> Row:
        # The metrics get all columns, so only images count as unused.
        return read_prompt(record, tally, use_chat_template=self.use_chat_template, unused=("image", "images"))

    def _examples(
        self, record: Record, tally: Tally, read_row: Callable[[Record, Tally], Row], wanted: Callable[[str], bool]
    ) -> Iterable[Example]:
        tokenizer = self.loaded_tokenizer
        if is_pretokenized(record, "input_ids"):
            sequence, is_target = read_sequence(record, tokenizer)
            start = is_target.index(True) if any(is_target) and not any(is_target[:2]) else len(sequence)
            ids, answer = sequence[:start], tokenizer.decode(sequence[start:], skip_special_tokens=True)
            row = Row(prompt=tokenizer.decode(ids), completions=(answer,) if answer else (), record=record)
            if not wanted(group := str(ids)):
                return
        else:
            row = read_row(record, own_tally := Tally(origin=tally.origin))
            if not wanted(group := row.group):
                return
            for what in own_tally.counts:
                tally.count(what)
            ids = self._tokenize(row, tally)
        if not ids or len(ids) > self.max_length:
            tally.count(f"dropped: the prompt is {f'longer than max_length={self.max_length}' if ids else 'empty'}")
            return

        def as_json(value: object) -> object:
            if isinstance(value, np.ndarray | np.generic):
                return value.tolist()
            tally.note(f"Metrics and rewards get values of type {type(value).__name__} as text.")
            return str(value)

        fields = {
            "prompt": row.prompt,
            "reference": next(iter(row.completions), None) or None,
            "columns": {name: v for name, v in record.values.items() if folded(name) not in ("prompt", "completion")},
            "place": record.origin.rpartition(", ")[2],  # Without the file's name, moved data is still the same data.
        }
        info = {"row": json.dumps(fields, default=as_json)}
        yield Example(tokens={"input_ids": np.array(ids, np.int32)}, info=info, group=group)

    def _tokenize(self, row: Row, tally: Tally) -> list[int]:
        tokenizer = self.loaded_tokenizer
        if isinstance(row.prompt, str) and tokenizer.has_chat_template:
            tally.note(
                f"{tokenizer.name} is a chat model, but plain strings are continued as they are. "
                "Set use_chat_template=True to send them through its chat template."
            )
        alone = dataclasses.replace(row, completions=(row.prompt[:0],))
        alone = oddities.with_typed_tokens(tokenizer, alone, tally, as_text=self.special_tokens_as_text)
        return [] if alone.prompt == () else encode_prompt(tokenizer, alone.prompt, alone.variables)


def read_prompt(record: Record, tally: Tally, *, use_chat_template: bool, unused: Iterable[str] = ()) -> Row:
    """The prompt, with no completions if the row has no answer."""
    used = {folded(name) for name in record.values} - set(unused)
    options: dict[str, Any] = {"use_chat_template": use_chat_template, "also_used": used}
    if (record.has("chosen") and record.has("rejected")) or record.has("preferred_output"):
        return read_pair(record, tally, **options)
    if any(map(record.has, COMPLETION_COLUMNS)):
        return read_demonstration(record, tally, **options)
    if (chat := Columns(record, Tally()).chat()) and is_assistant(chat[-1]):
        return read_demonstration(record, tally, **options)
    answered = dataclasses.replace(record, values=record.values | {"completion": ""})
    return dataclasses.replace(read_demonstration(answered, tally, **options), completions=())


def prompts_like(pipeline: TokenPipeline, **changes: Any) -> Prompts:
    """A `Prompts` pipeline that reads and tokenizes as `pipeline` does. It has no data until `changes` give it some."""
    names = [field.name for field in dataclasses.fields(Prompts) if field.name not in _NOT_INHERITED]
    return Prompts(**{name: getattr(pipeline, name) for name in names if hasattr(pipeline, name)} | changes)


def reads_chats(pipeline: TokenPipeline) -> bool:
    """Whether a pipeline's data goes through the chat template, judged by its first usable row."""
    if not isinstance(pipeline, CompletionPipeline | Prompts):
        return False
    reader = prompts_like(pipeline, skip_bad_rows=True)
    first = next(_examples_of(pipeline, reader, lambda group: True, Tally()), None)
    return pipeline.use_chat_template or (first is not None and not isinstance(Prompt.of(first).prompt, str))


def prompts_in(dataset: Dataset, pipeline: CompletionPipeline, tally: Tally) -> list[Prompt]:
    """The prompts of the rows of `pipeline` that the examples of `dataset` were made from.

    Those examples hold only tokens, so the rows are read again, and recognized by their groups.
    """
    assert dataset.groups is not None
    groups = set(dataset.groups[dataset.numbers].tolist())
    examples = _examples_of(pipeline, prompts_like(pipeline), lambda group: group_number(group) in groups, tally)
    return list(map(Prompt.of, examples))


def _examples_of(
    pipeline: CompletionPipeline | Prompts, reader: Prompts, wanted: Callable[[str], bool], tally: Tally
) -> Iterator[Example]:
    read_row = pipeline.read_row if isinstance(pipeline, CompletionPipeline) else reader._read_row
    encode = functools.partial(reader._examples, read_row=read_row, wanted=wanted)
    for source in pipeline.sources():
        encoder = reader._encoder(source.records(), encode)
        for record in source.records():
            yield from encoder(record, tally)
