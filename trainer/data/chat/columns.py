"""Reads the columns of the known data layouts, and counts those that a row has but the pipeline does not use."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from trainer.data.chat.messages import Chat, is_assistant, looks_like_chat, parse_nested, read_chat
from trainer.data.chat.tool_calls import read_tools, wrapped
from trainer.data.example import Tally
from trainer.data.readers import Record
from trainer.data.readers.record import folded
from trainer.errors import DataError

COMPLETION_COLUMNS = ("completion", "response", "output")
_CHAT_COLUMNS = ("messages", "conversations")
_TEMPLATE_COLUMNS = ("tools", "functions", "chat_template_kwargs", "history")
_REJECTED_COLUMNS = ("rejected_response", "rejected_messages")
TEXT_COLUMNS = ("prompt", "instruction", "chosen", "rejected", *COMPLETION_COLUMNS, *_CHAT_COLUMNS)

_KNOWN_COLUMNS = (
    *TEXT_COLUMNS,
    *_TEMPLATE_COLUMNS,
    *("input", "context", "system_prompt", "documents", "reasoning", "reasoning_content", "thinking"),
    *("label", "kto_tag", "weight", "image", "images", "audio", "audios", "video", "videos"),
)
_ADVICE = {
    **dict.fromkeys(
        ("label", "kto_tag"), ", so an answer that it marks as bad is trained like any other; KTO reads it"
    ),
    **dict.fromkeys(("image", "images"), "; VisionSFT and VisionPreference read it"),
}
NOT_TEMPLATE_VARIABLES = frozenset(
    "add_generation_prompt chat_template continue_final_message conversation max_length messages padding "  # noqa: SIM905
    "return_assistant_tokens_mask return_dict return_tensors tokenize tokenizer_kwargs truncation".split()
)


class Columns:
    """Reads a record's columns as prompts, chats and template variables, and remembers which it has read."""

    def __init__(self, record: Record, tally: Tally) -> None:
        self.record, self._tally = _from_openai_pair(record), tally
        self._values = {folded(name): value for name, value in self.record.values.items() if value is not None}
        self.used: set[str] = set()

    def first_of(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self._values), None)

    def text_or_chat(self, column: str) -> Any:
        self.used.add(column)
        value = self.record.get(column)
        if isinstance(value, str) and looks_like_chat(value):
            self._tally.note(f"Column {column!r} holds messages written as JSON or Python. They are read as a chat.")
        elif not isinstance(value, list | tuple | Mapping | np.ndarray):
            return self.record.text(column)
        return read_chat(value, column)

    def prompt(self) -> str | Chat | None:
        if "prompt" in self._values:
            return self.text_or_chat("prompt")
        if "instruction" not in self._values:
            return None
        names = [name for name in ("instruction", "input", "context") if name in self._values]
        self.used.update(names)
        return ({"role": "user", "content": "\n\n".join(filter(None, map(self.record.text, names)))},)

    def chat(self) -> Chat | None:
        if (column := self.first_of(_CHAT_COLUMNS)) is None:
            return None
        self.used.add(column)
        return read_chat(self.record.get(column), column)

    def system(self) -> str:
        self.used.add("system")
        return self.record.text("system") if "system" in self._values else ""

    def needs_template(self) -> bool:
        return "system" in self._values or bool(self.variables or self.history)

    @functools.cached_property
    def history(self) -> Chat:
        """Alpaca's earlier turns: pairs of a question and an answer, or else messages."""
        value = self._values.get("history")
        if isinstance(value, str) and not value.lstrip().startswith("["):  # The column holds ordinary prose.
            return ()
        turns = self._nested("history", list) or []
        if all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
            roles = ("user", "assistant")
            turns = [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]
        return read_chat(turns, "history")

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        """The variables that the chat template gets in addition to the messages."""
        tools = self._tools("tools") or [
            wrapped(function) if isinstance(function, Mapping) else function for function in self._tools("functions")
        ]
        variables = {"tools": tools or None, **(self._nested("chat_template_kwargs", dict) or {})}
        if reserved := sorted(NOT_TEMPLATE_VARIABLES & variables.keys()):
            raise DataError(f"column 'chat_template_kwargs' can't set {reserved[0]!r}, which the pipeline decides.")
        return {name: value for name, value in variables.items() if value is not None}

    def unread_texts(self) -> dict[str, str]:
        texts = {name: value for name, value in self._values.items() if isinstance(value, str) and value.strip()}
        return {name: text for name, text in texts.items() if name not in (*self.used, "system", *_TEMPLATE_COLUMNS)}

    def count_unused(self, also_used: Collection[str]) -> None:
        for name in _KNOWN_COLUMNS:
            if name in self._values and name not in self.used and name not in also_used and _holds(self._values[name]):
                self._tally.count(f"have the column {name!r}, which is not used{_ADVICE.get(name, '')}")

    def _tools(self, column: str) -> list[Any]:
        return [read_tools(parse_nested(tool, f"column {column!r}")) for tool in self._nested(column, list) or ()]

    def _nested(self, column: str, kind: type) -> Any:
        if column not in self._values:
            return None
        self.used.add(column)
        value = parse_nested(self.record.get(column), f"column {column!r}")
        if value and not isinstance(value, kind):
            raise DataError(f"column {column!r} should be a {kind.__name__}, but is a {type(value).__name__}.")
        return value or None


def has_chat_columns(record: Record) -> bool:
    """Whether the row has a column that only a chat template can show. A table can't tell a null `system` from ""."""
    if any(folded(name) == "system" for name in record.values):
        return True
    try:
        return Columns(record, Tally()).needs_template()
    except DataError:  # It is reported when the row is encoded.
        return False


def with_blank_system(record: Record) -> Record:
    values = {name: value for name, value in record.values.items() if folded(name) != "system" or value is not None}
    return record if record.has("system") else dataclasses.replace(record, values=values | {"system": ""})


def without_chat_columns(record: Record) -> Record:
    values = {name: v for name, v in record.values.items() if folded(name) not in ("system", *_TEMPLATE_COLUMNS)}
    return dataclasses.replace(record, values=values)


def is_pair(record: Record) -> bool:
    return any(map(record.has, ("chosen", "preferred_output", *_REJECTED_COLUMNS)))


def with_chosen_and_rejected(record: Record) -> Record:
    """ms-swift writes a pair as a demonstration, with a `rejected_response` or `rejected_messages` beside it."""
    columns = Columns(record, Tally())
    if record.has("chosen") or (column := columns.first_of(_REJECTED_COLUMNS)) is None:
        return record
    if (completion := columns.first_of(COMPLETION_COLUMNS)) is not None:
        return record.renamed({"chosen": completion, "rejected": column})
    if not (chat := columns.chat()) or not is_assistant(chat[-1]):
        raise DataError(f"a row with {column!r} needs the chosen answer in 'response', or at the end of 'messages'.")
    rejected = columns.text_or_chat(column)
    if isinstance(rejected, str):
        rejected = ({"role": "assistant", "content": rejected},)
    if column == "rejected_response":
        rejected = chat[:-1] + rejected
    values = {name: value for name, value in record.values.items() if folded(name) not in _CHAT_COLUMNS}
    return dataclasses.replace(record, values=values | {"chosen": list(chat), "rejected": list(rejected)})


def _from_openai_pair(record: Record) -> Record:
    """OpenAI's preference layout keeps the prompt and the tools inside `input`."""
    if "preferred_output" not in record.values or record.has("chosen"):
        return record
    given = parse_nested(record.get("input"), "column 'input'")
    if not isinstance(given, Mapping) or "messages" not in given:
        raise DataError("column 'input' should be an object with 'messages', since the row has a 'preferred_output'.")
    record = record.renamed({"chosen": "preferred_output", "rejected": "non_preferred_output"})
    values = {name: value for name, value in record.values.items() if folded(name) != "input"}
    return dataclasses.replace(record, values=values | dict(given))


def _holds(value: Any) -> bool:
    return value.strip() not in ("", "[]") if isinstance(value, str) else not isinstance(value, list) or bool(value)
