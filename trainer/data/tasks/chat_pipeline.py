"""From a row to its tokens, in the one way that training, sampling, scoring and predicting share."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from trainer.data.chat import coverage, oddities
from trainer.data.chat.attachments import Attachments
from trainer.data.chat.chat_template import TEMPLATE_DATE
from trainer.data.chat.columns import NOT_TEMPLATE_VARIABLES, has_chat_columns, with_blank_system, without_chat_columns
from trainer.data.chat.messages import is_trained, text_as_chat
from trainer.data.chat.pretokenized import is_pretokenized, read_prompt_and_answer
from trainer.data.chat.prompts import encode_prompt, tokenizer_of
from trainer.data.chat.rows import Placeholder, Row, read_prompt
from trainer.data.chat.splitting import Split, placeholder_spans, render_prompt, split
from trainer.data.encoding import Encode, Encoder
from trainer.data.example import Example, Tally
from trainer.data.prediction import Predictor, TrainedModel
from trainer.data.predictors import generating_predictor
from trainer.data.readers import Record
from trainer.data.token_pipeline import TokenPipeline
from trainer.errors import ConfigError, DataError

__all__ = ["ChatPipeline"]

_ROWS_LOOKED_AT = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatPipeline(TokenPipeline):
    """The base of the pipelines whose rows have a prompt, as a string or as a chat.

    Attributes:
        use_chat_template: Sends plain strings through the chat template, as a user's and an assistant's message.
        chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`. A row's own column
            of this name overrides them one by one.
        special_tokens_as_text: Whether a special token that is typed in a message is spelled out, so that it marks
            nothing. By default it is, except in the assistant's messages and for the marker of an image or a sound.
    """

    use_chat_template: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    special_tokens_as_text: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise ConfigError(f"chat_template_kwargs must be a dictionary, not {self.chat_template_kwargs!r}.")
        if reserved := sorted(NOT_TEMPLATE_VARIABLES.intersection(self.chat_template_kwargs or ())):
            raise ConfigError(f"chat_template_kwargs can't set {reserved[0]!r}, which the pipeline decides.")

    def read_row(self, record: Record, tally: Tally) -> Row:
        """Reads the prompt and its completions, as text or messages."""
        raise NotImplementedError

    def placeholders(self, row: Row) -> Sequence[Placeholder]:
        """Override this to expand text in the rendered prompt, such as an image's marker, before it is tokenized.

        Give one for each occurrence, in order. A row is dropped if truncation would cut into an expansion.
        """
        return ()

    @property
    def attachments(self) -> Attachments:
        """The part that deals with whatever a prompt holds besides text."""
        return Attachments()

    def split_row(self, row: Row, tally: Tally) -> tuple[Row, Split]:
        """Returns the row as it is rendered, and its tokens before truncation. Anything odd is counted."""
        tokenizer, row = self.loaded_tokenizer, self._prepared(row, tally)
        if (found := len(placeholder_spans(tokenizer, row))) < len(row.placeholders):
            missing = row.placeholders[found].text
            raise DataError(f"the prompt should hold {missing!r} {len(row.placeholders)} times, not {found}.")
        tokens = split(tokenizer, row)
        oddities.count_unknown_characters(tokenizer, tokens, tally)
        if isinstance(row.prompt, str):
            if tokenizer.has_chat_template:
                tally.note(
                    f"{tokenizer.name} is a chat model, but plain strings are used as they are. "
                    "Set use_chat_template=True to send them through its chat template."
                )
            return row, tokens
        if tokenizer.template_mentions("strftime_now"):
            tally.note(f"The chat template asks for today's date. It gets {TEMPLATE_DATE}, so that runs repeat.")
        if any(oddities.is_empty((message,)) for message in row.prompt):
            tally.count("have an empty message in the prompt")
        return row, dataclasses.replace(tokens, has_emptied_turn=self._check_lost_parts(row, tally))

    def prompt_ids(self, row: Row, tally: Tally) -> list[int]:
        """Returns the tokens that a model continues to answer the row. They are never cut."""
        if row.prompt == () and row.answer_start is None:
            return []
        return self.split_row(dataclasses.replace(row, completions=(), is_whole_chat=False), tally)[1].whole_prompt

    def predictor(self, model: TrainedModel) -> Predictor:
        """Has the model answer each row's prompt."""

        def prompt(record: Record, tally: Tally) -> Sequence[int]:
            ids = self._prompt_of(self._transformed(record), tally)
            if len(ids) > self.max_length:  # The model says if it has too few positions.
                tally.count(f"have a prompt that is kept whole, but is longer than max_length={self.max_length}")
            return ids

        return generating_predictor(model, self.loaded_tokenizer, prompt)

    def encoder(self, records: Iterable[Record]) -> Encoder:
        """If a column sends some rows of a source through the chat template, the encoder sends all of them."""
        return Encoder(self._in_one_form(self.encode, records), self.skip_bad_rows)

    def learned_fields(self) -> dict[str, Any]:
        # If a model was trained on chats, a plain string to predict for must go through the chat template too.
        return super().learned_fields() | ({"use_chat_template": True} if reads_chats(self) else {})

    def for_evaluation(self) -> Self:
        pipeline = super().for_evaluation()
        if not self.use_chat_template and self.loaded_tokenizer.has_chat_template and self._forms == {"chat"}:
            return dataclasses.replace(pipeline, use_chat_template=True)
        return pipeline

    def _prepared(self, row: Row, tally: Tally) -> Row:
        """The row with the pipeline's template variables, its placeholders, and its typed tokens marked as text."""
        if self.chat_template_kwargs and not isinstance(row.prompt, str):
            row = dataclasses.replace(row, variables={**self.chat_template_kwargs, **row.variables})
        row = self.attachments.mark(row)
        row = dataclasses.replace(row, placeholders=tuple(self.placeholders(row)))
        return oddities.with_typed_tokens(self.loaded_tokenizer, row, tally, as_text=self.special_tokens_as_text)

    def _read_prompt(self, record: Record, tally: Tally) -> Row:
        unused = {"image", "images"}.difference(self.attachments.columns)  # Metrics and rewards get all other columns.
        return read_prompt(record, tally, use_chat_template=self.use_chat_template, unused=unused)

    def _prompt_of(self, record: Record, tally: Tally) -> Sequence[int]:
        if is_pretokenized(record, "input_ids"):
            return read_prompt_and_answer(record, self.loaded_tokenizer)[0]
        return self.attachments.prompt(record, tally, self._read_prompt, self.prompt_ids)

    def _in_one_form(self, encode: Encode, records: Iterable[Record]) -> Encode:
        """Wraps `encode` for a source, of which `records` are all the rows or, in a stream, the first."""
        if self.use_chat_template or not self.loaded_tokenizer.has_chat_template:
            return encode
        if any(map(has_chat_columns, records)):
            return lambda record, tally: encode(with_blank_system(record), tally)

        def encode_as_it_is(record: Record, tally: Tally) -> Iterable[Example]:
            if has_chat_columns(record) and self._form_of(without_chat_columns(record)) == "plain":
                raise DataError(
                    "this row has a system message, tools or a history, which need the chat template, but the first "
                    "rows have none and were used as plain strings. Set use_chat_template=True."
                )
            return encode(record, tally)

        return encode_as_it_is

    @functools.cached_property
    def _forms(self) -> set[str]:
        """The forms in which the rows are trained: "plain", "chat" or both."""
        found: set[str] = set()
        for source in self.sources() if self.path is not None or self.source is not None else ():
            forms = set(filter(None, map(self._form_of, itertools.islice(source.records(), _ROWS_LOOKED_AT))))
            if "plain" in forms and self.loaded_tokenizer.has_chat_template:
                forms = {"chat"} if any(map(has_chat_columns, source.records())) else forms
            found |= forms
        return found

    def _form_of(self, record: Record) -> str | None:
        with contextlib.suppress(DataError, NotImplementedError):  # A bad row is reported when it is encoded.
            return "plain" if isinstance(self.read_row(record, Tally()).prompt, str) else "chat"
        return None

    def _render(self, row: Row) -> str:
        """The text that is tokenized for a chat with one completion, or with none."""
        if not row.completions:
            return render_prompt(self.loaded_tokenizer, row)
        return self.loaded_tokenizer.render(row.chats[0], **row.variables)

    def _lost_parts(self, row: Row) -> list[coverage.Part]:
        return coverage.lost_parts(row, self._render, self.loaded_tokenizer.template_mentions)

    def _check_lost_parts(self, row: Row, tally: Tally) -> bool:
        """Counts what the template leaves out, or raises if that is tool use. Returns whether an answer is lost."""
        sides = [dataclasses.replace(row, completions=(side,)) for side in row.completions if side]
        lost = [(part, side) for side in (sides if row.completions else [row]) for part in self._lost_parts(side)]
        for part, _ in lost:
            if part.is_missing_tool_use:
                raise DataError(
                    f"the row has {part.what}, which the chat template of {self.loaded_tokenizer.name} can't show. "
                    "Choose another template with chat_template, or a model that can use tools."
                )
        for what in dict.fromkeys(part.what for part, _ in lost):
            tally.count(f"have {what}, which the chat template ignores")
        first = self._first_trained_message(row)
        emptied = [side.chats[0][part.turn] for part, side in lost if part.empties_turn and part.turn >= first]
        return any(map(is_trained, emptied))

    def _first_trained_message(self, row: Row) -> int:
        return len(row.prompt)


def reads_chats(pipeline: object) -> bool:
    """Whether any of a pipeline's data goes through the chat template."""
    return isinstance(pipeline, ChatPipeline) and (pipeline.use_chat_template or "chat" in pipeline._forms)


def encode_question(pipeline: object, text: str, *, as_chat: bool) -> Sequence[int]:
    """The tokens of a prompt that a person typed: a user's message in one of the pipeline's rows, or a plain string."""
    if as_chat and isinstance(pipeline, ChatPipeline):
        return pipeline._prompt_of(Record({"prompt": list(text_as_chat(text, "user"))}), Tally())
    return encode_prompt(tokenizer_of(pipeline), text)
