"""What the pipelines over prompts and completions share."""

import contextlib
import dataclasses
import itertools
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
from etils import epath

from trainer.data.chat import coverage, oddities
from trainer.data.chat.attachments import Attachments
from trainer.data.chat.chat_template import TEMPLATE_DATE
from trainer.data.chat.columns import has_chat_columns, with_blank_system
from trainer.data.chat.messages import is_trained
from trainer.data.chat.rows import NO_PROMPT, Placeholder, Row
from trainer.data.chat.splitting import Split, placeholder_spans, split
from trainer.data.chat.truncation import Truncation, TruncationMode
from trainer.data.dataset import Dataset
from trainer.data.encoding import Encoder
from trainer.data.example import Example, Tally
from trainer.data.layouts.batcher import Batcher
from trainer.data.readers import Record
from trainer.data.tasks.stop_tokens import trained_ids, write_stop_tokens
from trainer.data.token_pipeline import TokenPipeline
from trainer.errors import ConfigError, DataError, suggest

__all__ = ["EMPTIED", "CompletionPipeline"]

_ROWS_LOOKED_AT = 100
EMPTIED = "dropped: the chat template shows nothing of one of their answers"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompletionPipeline(TokenPipeline):
    """The base of `Preference` and `SFT`. `max_length` limits a prompt plus one completion.

    Attributes:
        truncation_mode: For a row that is too long, "keep_end" shortens the prompt from its start, whole turns first;
            "keep_start" cuts only the end; "drop" drops the row.
        use_chat_template: Sends plain strings through the chat template, as a user's and an assistant's message.
        assistant_turns_only: Leaves the tool and user turns inside a completion out of the loss.
        special_tokens_as_text: Spells out a special token that is typed in a message, so that it marks nothing.
    """

    truncation_mode: TruncationMode = "keep_end"
    use_chat_template: bool = False
    assistant_turns_only: bool = False
    special_tokens_as_text: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.truncation_mode not in (modes := typing.get_args(TruncationMode)):
            mode = self.truncation_mode
            raise ConfigError(f"There is no truncation_mode {mode!r}. {suggest(mode, modes)}")

    @property
    def attachments(self) -> Attachments:
        """The part that deals with whatever a prompt holds besides text."""
        return Attachments()

    def encoder(self, records: Iterable[Record]) -> Encoder:
        """If a column sends some rows of a source through the chat template, the encoder sends all of them."""
        is_optional = self.loaded_tokenizer.has_chat_template and not self.use_chat_template
        as_chats = is_optional and any(map(has_chat_columns, records))

        def encode(record: Record, tally: Tally) -> Iterable[Example]:
            return self.encode(with_blank_system(record) if as_chats else record, tally)

        return Encoder(encode, self.skip_bad_rows, check=_check_prompts)

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        return self.attachments.encode(record, tally, self._encode_text)

    def learned_fields(self) -> dict[str, Any]:
        return super().learned_fields() | chat_field(self, self.read_row)

    def load(self) -> Dataset:
        return self.attachments.identify(super().load())

    def batcher(self, like: Example, sizes: np.ndarray, shards: int, every: Iterable[Example] | None = None) -> Batcher:
        batcher = super().batcher(like, sizes, shards, every)
        return dataclasses.replace(batcher, pack=self.attachments.add_to(batcher.pack, every))

    def read_row(self, record: Record, tally: Tally) -> Row:
        """Reads the prompt and its completions, as text or messages."""
        raise NotImplementedError

    def placeholders(self, row: Row) -> Sequence[Placeholder]:
        """Override this to expand text in the rendered prompt, such as an image's marker, before it is tokenized.

        Give one for each occurrence, in order. A row is dropped if truncation would cut into an expansion.
        """
        return ()

    def export(self, folder: epath.Path) -> None:
        super().export(folder)
        tokenizer = self.loaded_tokenizer
        ends = [token for token in (*tokenizer.turn_end_ids, tokenizer.eos_id) if token is not None]
        write_stop_tokens(folder, trained_ids(self, ends))
        self.attachments.export(folder)

    @property
    def truncation(self) -> Truncation:
        """The part that shortens a row to `max_length`."""
        return Truncation(tokenizer=self.loaded_tokenizer, max_length=self.max_length, mode=self.truncation_mode)

    @property
    def other_columns(self) -> Collection[str]:
        """Further columns that the pipeline reads. They are not counted as unused."""
        return self.attachments.columns

    def split_row(self, row: Row, tally: Tally) -> tuple[Row, Split]:
        """Returns the row with its placeholders, and its tokens before truncation. Anything odd is counted."""
        tokenizer = self.loaded_tokenizer
        row = self.attachments.mark(row)
        row = dataclasses.replace(row, placeholders=tuple(self.placeholders(row)))
        row = oddities.with_typed_tokens(tokenizer, row, tally, as_text=self.special_tokens_as_text)
        if (found := len(placeholder_spans(tokenizer, row))) < len(row.placeholders):
            missing = row.placeholders[found].text
            raise DataError(f"the prompt should hold {missing!r} {len(row.placeholders)} times, not {found}.")
        tokens = split(tokenizer, row)
        if not row.prompt:
            tally.count("have an empty prompt")
        if any(map(oddities.is_empty, row.completions)):
            tally.count("have an empty completion")
        if tokens.unmatched:
            tally.count("have a prompt whose last tokens change before a completion, which starts at the change")
        oddities.count_unknown_characters(tokenizer, tokens, tally)
        if isinstance(row.prompt, str):
            if tokenizer.has_chat_template:
                tally.note(
                    f"{tokenizer.name} is a chat model, but plain strings are joined as they are. "
                    "Set use_chat_template=True to send them through its chat template."
                )
            return row, tokens
        if tokenizer.template_mentions("strftime_now"):
            tally.note(f"The chat template asks for today's date. It gets {TEMPLATE_DATE}, so that runs repeat.")
        if any(ids and set(ids).isdisjoint(tokenizer.turn_end_ids) for ids in tokens.completions):
            tally.count("have an answer that the chat template ends with no special token, so no stop token is trained")
        oddities.count_odd_turns(row, tally, assistant_turns_only=self.assistant_turns_only)
        return row, dataclasses.replace(tokens, has_emptied_turn=self._count_lost_parts(row, tally))

    def _encode_text(self, record: Record, tally: Tally) -> Iterable[Example]:
        raise NotImplementedError

    def _render(self, row: Row) -> str:
        """The text that is tokenized for a chat with one completion."""
        return self.loaded_tokenizer.render(row.chats[0], **row.variables)

    def _lost_parts(self, row: Row) -> list[coverage.Part]:
        return coverage.lost_parts(row, self._render, self.loaded_tokenizer.template_mentions)

    def _count_lost_parts(self, row: Row, tally: Tally) -> bool:
        """Counts the parts of the row that the template leaves out. Returns whether a whole answer is lost."""
        sides = [dataclasses.replace(row, completions=(side,)) for side in row.completions if side]
        lost = [(part, side.chats[0]) for side in sides for part in self._lost_parts(side)]
        for what in dict.fromkeys(part.what for part, _ in lost):
            tally.count(f"have {what}, which the chat template ignores")
        first = self._first_trained_message(row)
        return any(part.empties_turn and part.turn >= first and is_trained(chat[part.turn]) for part, chat in lost)

    def _first_trained_message(self, row: Row) -> int:
        return len(row.prompt)


def chat_field(pipeline: TokenPipeline, read_row: Callable[[Record, Tally], Row]) -> dict[str, bool]:
    """If a model was trained on chats, a plain string to predict for must go through the chat template too."""
    for record in itertools.islice(pipeline.records(), _ROWS_LOOKED_AT):
        with contextlib.suppress(DataError, NotImplementedError):
            if not isinstance(read_row(record, Tally()).prompt, str):
                return {"use_chat_template": True}
    return {}


def _check_prompts(tally: Tally) -> None:
    if (count := tally.counts[NO_PROMPT]) > tally.rows / 2:
        raise DataError(
            f"{tally.first[NO_PROMPT]}: {count:,} of {tally.rows:,} rows would have an empty prompt. Name the "
            "column that holds it with columns={'prompt': ...}, or add an empty 'prompt' column."
        )
