"""From a row to its tokens, in the one way that training, sampling, scoring and predicting share."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence

from trainer.data.chat import coverage, oddities
from trainer.data.chat.chat_template import TEMPLATE_DATE
from trainer.data.chat.messages import is_trained
from trainer.data.chat.pretokenized import is_pretokenized, read_prompt_and_answer
from trainer.data.chat.rows import Placeholder, Row, read_prompt
from trainer.data.chat.splitting import Split, placeholder_spans, render_prompt, split
from trainer.data.chat.tokenizer import Message, Tokenizer
from trainer.data.chat.truncation import Truncation, TruncationMode
from trainer.data.example import Tally
from trainer.data.images.packing import ImageInfo
from trainer.data.images.prompts import PromptImages
from trainer.data.images.reading import ImageReference
from trainer.data.readers import Record
from trainer.errors import DataError
from trainer.sampling.prompt import TokenPrompt

EMPTIED = "dropped: the chat template shows nothing of one of their answers"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatEncoder:
    """Holds every setting that decides a row's tokens, so it is also their key in the cache.

    The settings are a pipeline's fields of the same names. `placeholders` is its method, which a user may replace.
    """

    tokenizer: Tokenizer
    max_length: int = sys.maxsize
    use_chat_template: bool = False
    chat_template_kwargs: Mapping[str, object] = dataclasses.field(default_factory=dict)
    special_tokens_as_text: bool | None = None
    images: PromptImages | None = None
    placeholders: Callable[[Row], Sequence[Placeholder]] = lambda row: ()
    truncation_mode: TruncationMode = "keep_end"
    assistant_turns_only: bool = True

    @property
    def key(self) -> dict[str, object]:
        """The settings as plain data. `placeholders` is left out: only our own is cached, and `images` decides it."""
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return settings | {"tokenizer": (self.tokenizer.name, self.tokenizer.fingerprint), "placeholders": None}

    @property
    def truncation(self) -> Truncation:
        """The part that shortens a row to `max_length`."""
        return Truncation(tokenizer=self.tokenizer, max_length=self.max_length, mode=self.truncation_mode)

    def split_row(self, row: Row, tally: Tally) -> tuple[Row, Split]:
        """Returns the row as it is rendered, and its tokens before truncation. Anything odd is counted."""
        tokenizer, row = self.tokenizer, self._prepared(row, tally)
        if (found := len(placeholder_spans(tokenizer, row))) < len(row.placeholders):
            missing = row.placeholders[found].text
            raise DataError(f"the prompt should hold {missing!r} {len(row.placeholders)} times, not {found}.")
        tokens = split(tokenizer, row)
        oddities.count_unknown_characters(tokenizer, tokens, tally)
        if not isinstance(row.prompt, str):
            if tokenizer.template_mentions("strftime_now"):
                tally.note(f"The chat template asks for today's date. It gets {TEMPLATE_DATE}, so that runs repeat.")
            if self._has_empty_message(row):
                tally.count("have an empty message in the prompt")
            tokens = dataclasses.replace(tokens, has_emptied_turn=self._check_lost_parts(row, tally))
        elif tokenizer.has_chat_template:
            tally.note(
                f"{tokenizer.name} is a chat model, but plain strings are used as they are. "
                "Set use_chat_template=True to send them through its chat template."
            )
        if row.completions:
            self._count_odd_completions(row, tokens, tally)
        return row, tokens

    def prompt_ids(self, row: Row, tally: Tally) -> list[int]:
        """Returns the tokens that a model continues to answer the row. For a decoder they are never cut."""
        if row.prompt == () and row.answer_start is None:
            return []
        _, tokens = self.split_row(dataclasses.replace(row, completions=(), is_whole_chat=False), tally)
        return tokens.whole_prompt

    def text_ids(self, text: str) -> list[int]:
        """Returns the tokens of a plain string as a prompt, with no image or other placeholder expanded."""
        plain = dataclasses.replace(self, images=None, placeholders=lambda row: ())
        return plain.prompt_ids(Row(prompt=text, completions=(), record=Record({})), Tally())

    def read_prompt(self, record: Record, tally: Tally) -> Row:
        """Reads a record in any layout, with or without answers."""
        unused = () if self.images else PromptImages.columns  # Metrics and rewards get all other columns.
        return read_prompt(record, tally, use_chat_template=self.use_chat_template, unused=unused)

    def prompt(self, record: Record, tally: Tally) -> Sequence[int]:
        """Returns what a model continues to answer the record: its prompt's tokens, with any images."""
        if is_pretokenized(record, "input_ids"):
            ids, _ = read_prompt_and_answer(record, self.tokenizer)
            return ids
        if self.images is None:
            return self.prompt_ids(self.read_prompt(record, tally), tally)
        record = self.images.with_references(record, self.read_prompt)
        ids = self.prompt_ids(self.read_prompt(record, tally), tally)
        return self.images.prompt(ids, self.images.inspect(record.get("images")))

    def with_images(self, ids: Sequence[int], images: Sequence[ImageInfo]) -> Sequence[int]:
        """Returns what a model continues for these tokens, which hold these images."""
        return self.images.prompt(ids, images) if self.images else ids

    def to_check(self, ids: Sequence[int]) -> Sequence[int]:
        """Returns what a sampler's `check` needs of such a prompt. All images of a data set would fill the memory."""
        return TokenPrompt(ids, image_id=self.images.processor.image_token_id) if self.images else ids

    def _prepared(self, row: Row, tally: Tally) -> Row:
        """The row with all template variables, its placeholders, and its typed tokens marked as text."""
        if not isinstance(row.prompt, str):
            row = dataclasses.replace(row, variables={**self.chat_template_kwargs, **row.variables})
        if self.images:
            row = self.images.mark(row)
        row = dataclasses.replace(row, placeholders=tuple(self.placeholders(row)))
        return oddities.with_typed_tokens(self.tokenizer, row, tally, as_text=self.special_tokens_as_text)

    def _count_odd_completions(self, row: Row, tokens: Split, tally: Tally) -> None:
        if not row.prompt:
            tally.count("have an empty prompt")
        if any(map(oddities.is_empty, row.completions)):
            tally.count("have an empty completion")
        if tokens.unmatched:
            tally.count("have a prompt whose last tokens change before a completion, which starts at the change")
        oddities.count_odd_turns(row, tally, assistant_turns_only=self.assistant_turns_only)

    def _render(self, row: Row) -> str:
        """The text that is tokenized for a chat with one completion, or with none."""
        if not row.completions:
            return render_prompt(self.tokenizer, row)
        return self.tokenizer.render(row.chats[0], **row.variables)

    def _lost_parts(self, row: Row) -> list[coverage.LostPart]:
        return coverage.lost_parts(row, self._render, self.tokenizer.template_mentions)

    def _check_lost_parts(self, row: Row, tally: Tally) -> bool:
        """Counts what the template leaves out, or raises if that is tool use. Returns whether an answer is lost."""
        sides = [dataclasses.replace(row, completions=(side,)) for side in row.completions if side]
        lost = [(part, side) for side in (sides if row.completions else [row]) for part in self._lost_parts(side)]
        for part, _ in lost:
            if part.is_missing_tool_use:
                raise DataError(
                    f"the row has {part.what}, which the chat template of {self.tokenizer.name} can't show. "
                    "Choose another template with chat_template, or a model that can use tools."
                )
        for what in dict.fromkeys(part.what for part, _ in lost):
            tally.count(f"have {what}, which the chat template ignores")
        first = self._first_trained_message(row)
        emptied = [side.chats[0][part.turn] for part, side in lost if part.empties_turn and part.turn >= first]
        return any(map(is_trained, emptied))

    def _has_empty_message(self, row: Row) -> bool:
        return any(oddities.is_empty((message,)) for message in row.messages)

    def _first_trained_message(self, row: Row) -> int:
        return len(row.prompt)


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of a plain string that a model continues."""
    return ChatEncoder(tokenizer=tokenizer).text_ids(text)


def encode_answered(
    encoder: ChatEncoder,
    prompt: str | Sequence[Message],
    answer: str | Sequence[Message],
    variables: Mapping[str, object],
    images: Sequence[ImageReference] = (),
) -> list[int]:
    """The tokens of a prompt and its answer, both strings or both chats, as a reward model is trained to read them.

    They are those of `split_row`. Its checks are left out, because a sampled answer must be scored whatever it holds.
    """
    prompt, answer = (part if isinstance(part, str) else tuple(part) for part in (prompt, answer))
    row = Row(prompt=prompt, completions=(answer,), record=Record({"images": images}), variables=variables)
    tokens = split(encoder.tokenizer, encoder._prepared(row, Tally()))
    return tokens.prompt + tokens.completions[0]
