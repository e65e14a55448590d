"""Reads every data layout into one form, a prompt with its completions, before anything is tokenized."""

import dataclasses
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from trainer.data.chat.columns import COMPLETION_COLUMNS, Columns, is_pair, with_chosen_and_rejected
from trainer.data.chat.messages import (
    ASSISTANT_MARKER,
    Chat,
    is_assistant,
    is_system,
    is_trained,
    shared_length,
    strings_in,
    text_as_chat,
    text_of,
)
from trainer.data.chat.tool_calls import Message, calls_of, without_null_arguments
from trainer.data.example import Tally
from trainer.data.readers import Record
from trainer.data.readers.record import folded
from trainer.errors import DataError, suggest

NO_PROMPT = "have no 'prompt' column, other columns of text, and no start that chosen and rejected share"

_PROMPT_LIKE_COLUMNS = ("question", "query", "problem", "input", "inputs", "context")
# Chinese and Japanese have no spaces, so there a word is known to end only at punctuation.
_UP_TO_LAST_WORD_BREAK = re.compile(r".*[\s。！？，、：；]", re.DOTALL)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placeholder:
    """A piece of a rendered prompt that is replaced before tokenizing.

    Attributes:
        text: What the prompt holds, such as `"<image>"`.
        expansion: The text that takes its place.
    """

    text: str
    expansion: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """A prompt and its completions: all strings, or all chats.

    Attributes:
        prompt: The text or messages before the completions. It may be empty.
        completions: The chosen and the rejected completion, or the single completion of a demonstration.
        record: The record that the row was read from.
        variables: The chat template's variables besides the messages, such as `tools`.
        placeholders: The placeholders in the prompt, in order.
        is_whole_chat: Whether the completion is just the last answer of a chat whose earlier answers are trainable too.
        answer_start: The start of the answer, if the prompt gives it. Each completion includes it, as context.
    """

    prompt: str | Chat
    completions: tuple[str | Chat, ...]
    record: Record
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    placeholders: tuple[Placeholder, ...] = ()
    is_whole_chat: bool = False
    answer_start: Message | None = None

    @property
    def messages(self) -> Chat:
        """The prompt's messages. It is empty if the prompt is a string."""
        return () if isinstance(self.prompt, str) else self.prompt

    @property
    def chats(self) -> list[Chat]:
        """The prompt's messages followed by those of each completion, or alone if it has none. Strings give none."""
        if not self.completions and self.messages:
            return [self.messages]
        return [self.messages + completion for completion in self.completions if not isinstance(completion, str)]

    @property
    def group(self) -> str:
        """The prompt as text. For a whole chat, it is the part before the first answer."""
        if isinstance(self.prompt, str):
            return self.prompt
        answers = [i for i, message in enumerate(self.prompt) if i and is_assistant(message)]
        opening = self.prompt[: answers[0]] if self.is_whole_chat and answers else self.prompt
        return json.dumps(opening, sort_keys=True, ensure_ascii=False, default=repr)

    def with_messages(self, change: Callable[[Message], Message]) -> "Row":
        """Returns the row with `change` applied to each of its messages."""
        prompt, *completions = (
            part if isinstance(part, str) else tuple(map(change, part)) for part in (self.prompt, *self.completions)
        )
        start = None if self.answer_start is None else change(self.answer_start)
        return dataclasses.replace(self, prompt=prompt, completions=tuple(completions), answer_start=start)


def read_pair(record: Record, tally: Tally, *, use_chat_template: bool = False, also_used: Collection[str] = ()) -> Row:
    """Reads a preference row, whose completions are the chosen and the rejected one.

    A column of a known layout is counted as unused if it is neither read here nor listed in `also_used`.
    """
    columns = Columns(with_chosen_and_rejected(record), tally)
    sides = [columns.text_or_chat(column) for column in ("chosen", "rejected")]
    prompt = columns.prompt()
    if prompt is None:
        prompt = columns.chat()
    if isinstance(sides[0], str) != isinstance(sides[1], str):
        raise DataError("columns 'chosen' and 'rejected' should both be text or both be messages.")
    if prompt is None:
        tally.note("With no 'prompt' column, the prompt is what chosen and rejected start with.")
    repeats_prompt = any(not isinstance(side, str) and side and not is_assistant(side[0]) for side in sides)
    if is_shared := repeats_prompt or prompt is None:
        given, (prompt, sides) = prompt, _split_shared_prompt(*sides)
        if given and not _repeats(prompt + sides[0], given):
            tally.count("have a prompt that their chosen chat doesn't repeat; the chat's own is used")
        if given is None:
            _check_for_another_prompt(columns, prompt, tally)
        if isinstance(prompt, str) and (use_chat_template or columns.needs_template()):
            sides = [side.lstrip(" ") for side in sides]  # The space only joined them to the prompt.
    row = _row(columns, prompt, sides, use_chat_template, tally)
    if not is_shared:
        row = with_answer_continued(row)
    # Sets of pairs often carry the chosen answer again, for supervised fine-tuning.
    columns.count_unused([*also_used, *COMPLETION_COLUMNS, *(["messages"] if row.chats else [])])
    return row


def read_demonstration(
    record: Record, tally: Tally, *, use_chat_template: bool = False, also_used: Collection[str] = ()
) -> Row:
    """Reads a row for supervised fine-tuning: a prompt with a completion, or a whole chat."""
    columns = Columns(record, tally)
    column = columns.first_of(COMPLETION_COLUMNS)
    prompt = columns.prompt()
    chat = columns.chat() if column is None or prompt is None else None
    if chat is not None and column is None:
        if prompt and not _repeats(chat, prompt):
            tally.count("have a prompt that their chat doesn't repeat; the chat's own is used")
        row = _whole_chat(columns, chat, tally)
    elif (prompt := prompt if chat is None else chat) is None:
        raise DataError(
            f"there is no 'prompt', 'instruction' or 'messages' column. {suggest('prompt', record.values)} "
            "Map other names with columns={'prompt': ..., 'completion': ...}; plain text needs the Text pipeline."
        )
    else:
        column = column or next((name for name in COMPLETION_COLUMNS if name in record.values), "completion")
        row = _row(columns, prompt, [columns.text_or_chat(column)], use_chat_template, tally)
        row = with_answer_continued(row)
        if columns.history and len(row.completions[0]) == 1 and any(map(is_trained, row.chats[0][-1:])):
            row = dataclasses.replace(row, is_whole_chat=True)
    columns.count_unused(also_used)
    return row


def read_prompt(record: Record, tally: Tally, *, use_chat_template: bool, unused: Collection[str] = ()) -> Row:
    """Reads a row in any layout, with or without answers. Only the columns in `unused` are counted as such."""
    used = {folded(name) for name in record.values} - set(unused)
    if is_pair(record) and (record.has("rejected") or not record.has("chosen")):
        return read_pair(record, tally, use_chat_template=use_chat_template, also_used=used)
    if has_answer(record):
        return read_demonstration(record, tally, use_chat_template=use_chat_template, also_used=used)
    row = read_demonstration(with_empty_answer(record), tally, use_chat_template=use_chat_template, also_used=used)
    return dataclasses.replace(row, completions=())


def has_answer(record: Record) -> bool:
    """Whether the row has a completion, or a chat that ends with the assistant's turn."""
    columns = Columns(record, Tally())
    return columns.first_of(COMPLETION_COLUMNS) is not None or any(map(is_assistant, (columns.chat() or ())[-1:]))


def with_empty_answer(record: Record) -> Record:
    return dataclasses.replace(record, values=record.values | {"completion": ""})


def with_answer_continued(row: Row) -> Row:
    """If the prompt ends with the start of an answer, makes one turn of that start and each completion."""
    sides = [side for side in row.completions if not isinstance(side, str)]
    if not row.messages or not all(side and is_assistant(side[0]) for side in sides):
        return row
    prompt, start = row.messages[:-1], row.messages[-1]
    if not is_trained(start) or calls_of(start):
        return row
    if any(text_of(side[0]) == text_of(start) for side in sides):  # The prompt's column holds the whole answer too.
        return dataclasses.replace(row, prompt=prompt)
    joined = tuple(({**start, **first, "content": text_of(start) + text_of(first)}, *later) for first, *later in sides)
    return dataclasses.replace(row, prompt=prompt, completions=joined, answer_start=start)


def _whole_chat(columns: Columns, chat: Chat, tally: Tally) -> Row:
    answers = [i for i, message in enumerate(chat) if is_trained(message)]
    last = answers[-1] if answers else len(chat)
    if last < len(chat) - 1:
        tally.count("have messages after the last assistant turn that is trained, which are left out")
    return dataclasses.replace(_row(columns, chat[:last], [chat[last : last + 1]], True, tally), is_whole_chat=True)


def _row(
    columns: Columns, prompt: str | Chat, completions: Sequence[str | Chat], use_chat_template: bool, tally: Tally
) -> Row:
    plain = all(isinstance(part, str) for part in (prompt, *completions))
    if plain and not use_chat_template and not columns.needs_template():
        return Row(prompt=prompt, completions=tuple(completions), record=columns.record)
    chat = text_as_chat(prompt, "user") if isinstance(prompt, str) else prompt
    start = int(bool(chat) and is_system(chat[0]))
    if not _repeats(chat[start:], columns.history):
        chat = chat[:start] + columns.history + chat[start:]
    chat = _with_system(columns.system(), chat)
    answers = [({"role": "assistant", "content": side},) if isinstance(side, str) else side for side in completions]
    row = Row(prompt=chat, completions=tuple(answers), record=columns.record, variables=columns.variables)
    if not (calls := _calls(row)):
        return row
    cleaned = row.with_messages(lambda message: without_null_arguments(message, row.variables.get("tools", ())))
    if _calls(cleaned) != calls:
        tally.count("have tool calls with null arguments, which are left out")
    return cleaned


def _calls(row: Row) -> list[Any]:
    return [call for chat in row.chats for message in chat for call in calls_of(message)]


def _with_system(system: str, chat: Chat) -> Chat:
    if not system:
        return chat
    if not chat or not is_system(chat[0]):
        return ({"role": "system", "content": system}, *chat)
    if chat[0]["content"] != system:
        raise DataError("column 'system' and the chat's own system message differ. Keep one of them.")
    return chat


def _check_for_another_prompt(columns: Columns, shared: str | Chat, tally: Tally) -> None:
    """Looks for a prompt under another column name. If one were missed, the answers would be trained without it."""
    others = columns.unread_texts()
    for name in others.keys() & _PROMPT_LIKE_COLUMNS:
        if not _repeats(({"content": shared},) if isinstance(shared, str) else shared, others[name]):
            raise DataError(
                f"there is no 'prompt' column, and chosen and rejected don't start with column {name!r}. "
                f"If that is the prompt, set columns={{'prompt': {name!r}}}."
            )
        columns.used.add(name)
    if others and not shared:
        tally.count(NO_PROMPT)


def _repeats(chat: Chat, prompt: str | Chat) -> bool:
    if isinstance(prompt, str):
        return any(prompt.strip() in text for message in chat for text in strings_in(message.get("content")))
    return shared_length(chat, prompt) == len(prompt)


def _split_shared_prompt(chosen: Any, rejected: Any) -> tuple[Any, list[Any]]:
    end = _end_of_text_prompt(chosen, rejected) if isinstance(chosen, str) else _end_of_chat_prompt(chosen, rejected)
    return chosen[:end], [chosen[end:], rejected[end:]]


def _end_of_text_prompt(chosen: str, rejected: str) -> int:
    end = shared_length(chosen, rejected)
    if (marker := chosen.rfind(ASSISTANT_MARKER, 0, end)) >= 0:
        return marker + len(ASSISTANT_MARKER)
    if any(side[end : end + 1].strip() for side in (chosen, rejected)):
        whole_words = _UP_TO_LAST_WORD_BREAK.match(chosen, 0, end)
        end = whole_words.end() if whole_words else 0
    return len(chosen[:end].rstrip(" "))  # Tokenizers attach a space to the word after it.


def _end_of_chat_prompt(chosen: Chat, rejected: Chat) -> int:
    end = shared_length(chosen, rejected)
    if end == min(len(chosen), len(rejected)):  # One is the start of the other; each still needs an answer.
        end = max((i for i in range(end) if is_assistant(chosen[i])), default=end)
    if any(side[end:] and not is_assistant(side[end]) for side in (chosen, rejected)):
        raise DataError(
            f"'chosen' and 'rejected' first differ at message {end + 1}, which is not the assistant's. "
            "They should answer the same prompt."
        )
    return end
