"""Reads the layouts that data sets come in as one thing: a prompt and its completions. No tokens yet."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.data.example import Tally
from trainer.data.readers import Record
from trainer.data.text.messages import (
    ASSISTANT_MARKER,
    Chat,
    is_assistant,
    is_system,
    parse_json,
    read_chat,
    text_as_chat,
)
from trainer.data.text.prefixes import shared_length
from trainer.errors import DataError, suggest

__all__ = ["Placeholder", "Row", "read_demonstration", "read_pair", "shared_length"]

_CHAT_COLUMNS = ("messages", "conversations")
_COMPLETION_COLUMNS = ("completion", "response", "output")
_NOT_TEMPLATE_VARIABLES = frozenset(
    "add_generation_prompt chat_template continue_final_message conversation max_length messages padding "  # noqa: SIM905
    "return_assistant_tokens_mask return_dict return_tensors tokenize tokenizer_kwargs truncation".split()
)
# Chinese and Japanese have no spaces, so there a word is known to end only at punctuation.
_UP_TO_LAST_WORD_BREAK = re.compile(r".*[\s。！？，、：；]", re.DOTALL)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placeholder:
    """Text in a rendered prompt, such as "<image>", and what it becomes before tokenizing."""

    text: str
    expansion: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """A prompt and its completions: all strings, or all chats.

    Attributes:
        prompt: What the completions follow. It may be empty.
        completions: Chosen and rejected, or the single one of a demonstration.
        record: What it was read from.
        variables: What the chat template gets beside the messages, such as `tools`.
        placeholders: Those in the prompt, in order.
        is_whole_chat: The completion is only the last answer of a chat whose earlier answers are as good.
    """

    prompt: str | Chat
    completions: tuple[str | Chat, ...]
    record: Record
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    placeholders: tuple[Placeholder, ...] = ()
    is_whole_chat: bool = False

    @property
    def messages(self) -> Chat:
        """The prompt's messages; none if it is a string."""
        return () if isinstance(self.prompt, str) else self.prompt

    @property
    def group(self) -> str:
        """The prompt as text; of a whole chat, the part before the first answer."""
        if isinstance(self.prompt, str):
            return self.prompt
        answers = [i for i, message in enumerate(self.prompt) if i and is_assistant(message)]
        opening = self.prompt[: answers[0]] if self.is_whole_chat and answers else self.prompt
        return json.dumps(opening, sort_keys=True, ensure_ascii=False, default=repr)


def read_pair(record: Record, tally: Tally, *, use_chat_template: bool = False) -> Row:
    """A preference row. Its completions are the chosen and the rejected one."""
    sides = [_text_or_chat(record, column) for column in ("chosen", "rejected")]
    prompt = _given_prompt(record)
    if prompt is None:
        prompt = _chat_column(record)
    if isinstance(sides[0], str) != isinstance(sides[1], str):
        raise DataError("columns 'chosen' and 'rejected' should both be text or both be messages.")
    if prompt is None:
        tally.note("With no 'prompt' column, the prompt is what chosen and rejected start with.")
    if any(not isinstance(side, str) and side and not is_assistant(side[0]) for side in sides) or prompt is None:
        given, (prompt, sides) = prompt, _split_shared_prompt(*sides)
        if given and not _repeats(prompt + sides[0], given):
            tally.count("have a prompt that their chosen chat doesn't repeat; the chat's own is used")
        if isinstance(prompt, str) and _wants_template(record, use_chat_template):
            sides = [side.lstrip(" ") for side in sides]  # The space only joined them to the prompt.
    return _row(record, prompt, sides, use_chat_template)


def read_demonstration(record: Record, tally: Tally, *, use_chat_template: bool = False) -> Row:
    """A row for supervised fine-tuning: a prompt with a completion, or a whole chat."""
    column = next(filter(record.has, _COMPLETION_COLUMNS), None)
    prompt = _given_prompt(record)
    if (column is None or prompt is None) and (chat := _chat_column(record)) is not None:
        if column is None:
            return _whole_chat(record, chat, tally)
        prompt = chat
    if prompt is None:
        raise DataError(
            f"there is no 'prompt', 'instruction' or 'messages' column. {suggest('prompt', record.values)} "
            "Map other names with columns={'prompt': ..., 'completion': ...}; plain text needs the Text pipeline."
        )
    column = column or next((name for name in _COMPLETION_COLUMNS if name in record.values), "completion")
    return _row(record, prompt, [_text_or_chat(record, column)], use_chat_template)


def _whole_chat(record: Record, chat: Chat, tally: Tally) -> Row:
    answers = [i for i, message in enumerate(chat) if is_assistant(message)]
    last = answers[-1] if answers else len(chat)
    if last < len(chat) - 1:
        tally.count("have messages after the last assistant turn, which are left out")
    row = _row(record, chat[:last], [chat[last : last + 1]], use_chat_template=True)
    return dataclasses.replace(row, is_whole_chat=True)


def _row(record: Record, prompt: str | Chat, completions: Sequence[str | Chat], use_chat_template: bool) -> Row:
    plain = all(isinstance(part, str) for part in (prompt, *completions))
    if plain and not _wants_template(record, use_chat_template):
        return Row(prompt=prompt, completions=tuple(completions), record=record)
    chat = text_as_chat(prompt, "user") if isinstance(prompt, str) else prompt
    answers = [({"role": "assistant", "content": side},) if isinstance(side, str) else side for side in completions]
    variables = _template_variables(record)
    return Row(prompt=_with_system(record, chat), completions=tuple(answers), record=record, variables=variables)


def _wants_template(record: Record, use_chat_template: bool) -> bool:
    return use_chat_template or record.has("system") or bool(_template_variables(record))


def _with_system(record: Record, chat: Chat) -> Chat:
    system = record.text("system") if record.has("system") else ""
    if not system:
        return chat
    if not chat or not is_system(chat[0]):
        return ({"role": "system", "content": system}, *chat)
    if chat[0]["content"] != system:
        raise DataError("column 'system' and the chat's own system message differ. Keep one of them.")
    return chat


def _template_variables(record: Record) -> dict[str, Any]:
    def read(column: str, kind: type) -> Any:
        value = parse_json(record.get(column), f"column {column!r}") if record.has(column) else None
        if value and not isinstance(value, kind):
            raise DataError(f"column {column!r} should be a {kind.__name__}, but is a {type(value).__name__}.")
        return value or None

    variables = {"tools": read("tools", list), **(read("chat_template_kwargs", dict) or {})}
    if reserved := sorted(_NOT_TEMPLATE_VARIABLES & variables.keys()):
        raise DataError(f"column 'chat_template_kwargs' can't set {reserved[0]!r}, which the pipeline decides.")
    return {name: value for name, value in variables.items() if value is not None}


def _given_prompt(record: Record) -> str | Chat | None:
    if record.has("prompt"):
        return _text_or_chat(record, "prompt")
    if record.has("instruction"):
        parts = [record.text(column) for column in ("instruction", "input", "context") if record.has(column)]
        return ({"role": "user", "content": "\n\n".join(filter(None, parts))},)
    return None


def _chat_column(record: Record) -> Chat | None:
    column = next(filter(record.has, _CHAT_COLUMNS), None)
    return None if column is None else read_chat(parse_json(record.get(column), f"column {column!r}"), column)


def _text_or_chat(record: Record, column: str) -> Any:
    value = record.get(column)
    return read_chat(value, column) if isinstance(value, list | tuple | Mapping) else record.text(column)


def _repeats(chat: Chat, prompt: str | Chat) -> bool:
    if isinstance(prompt, str):
        return any(prompt.strip() in str(message.get("content")) for message in chat)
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
