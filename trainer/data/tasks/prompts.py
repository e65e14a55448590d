"""Prompts to sample from, each with the rest of its row."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from trainer.data.chat.columns import TEXT_COLUMNS
from trainer.data.chat.pretokenized import is_pretokenized, read_prompt_and_answer
from trainer.data.chat.rows import Row
from trainer.data.chat.tool_calls import Message
from trainer.data.dataset import Dataset
from trainer.data.encoding import Encoder
from trainer.data.example import Example, Tally, group_number
from trainer.data.images.packing import ImageInfo
from trainer.data.images.processors import IMAGE_TOKEN
from trainer.data.images.prompts import without_images
from trainer.data.images.reading import image_digest
from trainer.data.readers import Record
from trainer.data.readers.record import folded
from trainer.data.tasks.chat_encoder import ChatEncoder
from trainer.data.tasks.chat_pipeline import ChatPipeline, in_one_form
from trainer.data.token_pipeline import TokenPipeline

QUESTION_COLUMNS = ("question", "problem")
_NOT_INHERITED = ("path", "config", "split", "source", "weights", "shuffle", "streaming", "model_columns")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompt:
    """One row of `Prompts`.

    Attributes:
        ids: The tokens that the model continues.
        prompt: The prompt as a string, or as a list of messages, of which the last may be the start of an answer.
        reference: The row's own answer, in the same form as the prompt, or `None` if it has none.
        columns: The row's other columns, apart from `completion`.
        place: Where the row is in its file, such as `"line 12"`.
        images: The prompt's images, each with its path or its file's contents as `reference`.
    """

    ids: list[int]
    prompt: str | list[Message]
    reference: str | list[Message] | None
    columns: Mapping[str, Any]
    place: str
    images: Sequence[ImageInfo] = ()

    @classmethod
    def of(cls, example: Example) -> Self:
        """Unpacks an example.

        Args:
            example: One of the `dataset.examples` of a `Prompts` pipeline.
        """
        images = example.info.get("images", ())
        return cls(ids=example.tokens["input_ids"].tolist(), images=images, **json.loads(example.info["row"]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompts(ChatPipeline):
    """Reads prompts in any layout that `SFT` or `Preference` reads, with or without answers.

    A row's answer becomes its reference: the completion, the chosen completion, or the assistant's message that ends
    a chat. A prompt of more than `max_length` tokens is dropped and counted. In a row that has none of those
    layouts, a `question` or `problem` is the prompt, as a user's message if the tokenizer has a chat template.

    Example:
        >>> pipeline = trainer.data.Prompts(source=[{"prompt": "2 + 3 =", "answer": 5}], batch_size=1)
        >>> row = trainer.data.Prompt.of(pipeline.dataset.examples[0])
        >>> row.prompt, row.reference, row.columns
        ('2 + 3 =', None, {'answer': 5})
    """

    _has_targets: ClassVar[bool] = False
    _compares_answers = True

    @functools.cached_property
    def chat_encoder(self) -> ChatEncoder:
        return QuestionEncoder(**self._chat_settings())

    def read_row(self, record: Record, tally: Tally) -> Row:
        """Reads the prompt, with no completions if the row has no answer."""
        return self.chat_encoder.read_prompt(record, tally)

    def _encode_text(self, record: Record, tally: Tally) -> Iterable[Example]:
        return _prompt_examples(self, record, tally, wanted=lambda group: True)


class QuestionEncoder(ChatEncoder):
    """Also takes a `question` or a `problem` as the prompt."""

    def read_prompt(self, record: Record, tally: Tally) -> Row:
        column = next(filter(record.has, QUESTION_COLUMNS), None)
        if column is not None and not any(map(record.has, TEXT_COLUMNS)):
            question = record.text(column)
            prompt = [{"role": "user", "content": question}] if self.tokenizer.has_chat_template else question
            record = dataclasses.replace(record, values=record.values | {"prompt": prompt})
        return super().read_prompt(record, tally)


def _prompt_examples(
    pipeline: ChatPipeline, record: Record, tally: Tally, *, wanted: Callable[[str], bool]
) -> Iterable[Example]:
    """Gives the row's prompt as `pipeline` reads and tokenizes it, if its group is wanted."""
    tokenizer, max_length = pipeline.loaded_tokenizer, pipeline.max_length
    if is_pretokenized(record, "input_ids"):
        ids, answer_ids = read_prompt_and_answer(record, tokenizer)
        answer = tokenizer.decode(answer_ids, skip_special_tokens=True)
        row = Row(prompt=tokenizer.decode(ids), completions=(answer,) if answer else (), record=record)
        if not wanted(group := str(ids)):
            return
    else:
        row = pipeline.read_row(record, of_this_row := Tally(origin=tally.origin))
        if not wanted(group := row.group):
            return
        for what in of_this_row.counts:
            tally.count(what)
        ids = pipeline.chat_encoder.prompt_ids(row, tally)
        if pipeline.images:
            row = pipeline.images.mark(row)
            if isinstance(row.prompt, str):  # Rewards get the marker that any model reads.
                row = dataclasses.replace(row, prompt=row.prompt.replace(pipeline.images.processor.marker, IMAGE_TOKEN))
    if not ids:
        tally.count("dropped: the prompt is empty")
        return
    if len(ids) > max_length:
        tally.count(f"dropped: the prompt is longer than max_length={max_length}")
        return

    def as_json(value: object) -> object:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        tally.note(f"Metrics and rewards get values of type {type(value).__name__} as text.")
        return str(value)

    columns = {name: value for name, value in record.values.items() if folded(name) not in ("prompt", "completion")}
    if images := pipeline.images:  # The example has them apart.
        columns = {
            name: _without_images(value) for name, value in columns.items() if folded(name) not in images.columns
        }
    fields = {
        "prompt": row.prompt if row.answer_start is None else (*row.messages, row.answer_start),
        "reference": next(iter(row.completions), None) or None,
        "columns": columns,
        "place": record.origin.rpartition(", ")[2],  # Without the file's name, moved data is still the same data.
    }
    info = {"row": json.dumps(fields, default=as_json)}
    yield Example(tokens={"input_ids": np.array(ids, np.int32)}, info=info, group=group)


def _without_images(column: object) -> object:
    is_chat = isinstance(column, list) and all(isinstance(message, Mapping) for message in column)
    return list(map(without_images, column)) if isinstance(column, list) and is_chat else column


def prompts_like(pipeline: TokenPipeline, kind: type[Prompts] = Prompts, **changes: Any) -> Prompts:
    """A `Prompts` pipeline that reads and tokenizes as `pipeline` does. It has no data until `changes` give it some."""
    names = [field.name for field in dataclasses.fields(kind) if field.name not in _NOT_INHERITED]
    return kind(**{name: getattr(pipeline, name) for name in names if hasattr(pipeline, name)} | changes)


def prompts_in(dataset: Dataset, pipeline: ChatPipeline, tally: Tally) -> list[Prompt]:
    """The prompts of the rows of `pipeline` that the examples of `dataset` were made from.

    Those examples hold only tokens, so the rows are read again, and recognized by their groups or their images.
    """
    assert dataset.groups is not None
    groups = set(dataset.groups[dataset.numbers].tolist())
    images, digests = pipeline.images, set[str]()
    if images:
        digests = {image["digest"] for number in dataset.numbers for image in dataset.examples[number].info["images"]}

    def encode(record: Record, tally: Tally) -> Iterable[Example]:
        if images is None or not (record := images.with_references(record, pipeline.read_row)).get("images"):
            return _prompt_examples(pipeline, record, tally, wanted=lambda group: group_number(group) in groups)
        if image_digest(record.get("images")[0]) not in digests:
            return ()
        return images.encode(record, tally, functools.partial(_prompt_examples, pipeline, wanted=lambda group: True))

    prompts = []
    for source in pipeline.sources():
        encoder = Encoder(in_one_form(pipeline, encode, source.records()), pipeline.skip_bad_rows)
        prompts += [Prompt.of(example) for record in source.records() for example in encoder(record, tally)]
    return prompts
