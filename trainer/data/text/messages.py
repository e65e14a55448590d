"""Chat messages in the form that templates expect, from the forms that data sets have."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from trainer.data.text.tool_calls import Message, read_calls
from trainer.errors import DataError, suggest

__all__ = ["ASSISTANT_MARKER", "Chat", "is_assistant", "is_system", "parse_json", "read_chat", "text_as_chat"]

Chat = tuple[Message, ...]

ASSISTANT_MARKER = "\n\nAssistant:"
_TURN_MARKER = re.compile(r"\n\n(Human|Assistant):")

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}


def is_assistant(message: Message) -> bool:
    return message["role"] == "assistant"


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def read_chat(value: Any, column: str) -> Chat:
    """A column's message, or list of messages, with `role` and `content` or ShareGPT's `from` and `value`."""
    messages = [value] if isinstance(value, Mapping) else value
    if not isinstance(messages, list | tuple):
        raise DataError(f"column {column!r} should be a list of messages, but is {reprlib.repr(value)}.")
    return tuple(_read_message(message, f"message {n} of column {column!r}") for n, message in enumerate(messages, 1))


def text_as_chat(text: str, role: str) -> Chat:
    """Text as one message by `role`, unless it is a transcript with "Human:" and "Assistant:" turns."""
    transcript = "\n\n" + text.lstrip()
    if not transcript.startswith("\n\nHuman:"):
        return ({"role": role, "content": text},)
    pieces = _TURN_MARKER.split(transcript.removesuffix(ASSISTANT_MARKER + " ").removesuffix(ASSISTANT_MARKER))
    turns = zip(pieces[1::2], pieces[2::2], strict=True)
    return tuple({"role": _ROLES[speaker.lower()], "content": said.strip()} for speaker, said in turns)


def parse_json(value: Any, where: str) -> Any:
    """Tables hold nested values as JSON text. Anything but text passes through."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError as error:
        raise DataError(f"{where} should be a list, an object or their JSON, but is other text ({error}).") from None


def _read_message(raw: Any, where: str) -> Message:
    if not isinstance(raw, Mapping):
        raise DataError(f"{where} should have a 'role' and a 'content', but is {reprlib.repr(raw)}.")
    # Parquet gives every message every field, as null where it has none.
    names = {"from": "role", "value": "content"}
    message = {names.get(str(key), str(key)): value for key, value in raw.items() if value is not None}
    if "role" not in message:
        raise DataError(f"{where} has no 'role' (or 'from'), only {list(message)}.")
    role = str(message["role"]).lower()
    if role not in _ROLES:
        raise DataError(f"{where} has the unknown role {message['role']!r}. {suggest(role, _ROLES)}")
    message["role"] = _ROLES[role]
    if role == "function_call":
        message.update(content="", tool_calls=parse_json(message.get("content"), where) or [None])
    if calls := parse_json(message.get("tool_calls"), f"'tool_calls' in {where}"):
        message["tool_calls"] = read_calls(calls, where)
    if "content" not in message and not message.get("tool_calls"):
        raise DataError(f"{where} has no 'content' (or 'value'), only {list(message)}.")
    if message["role"] != "tool" and not _is_content(message.get("content", "")):
        raise DataError(f"{where} should hold text or a list of parts, but holds {reprlib.repr(message['content'])}.")
    return message


def _is_content(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and "type" in part for part in content)
    return isinstance(content, str)
