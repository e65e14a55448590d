"""Converts chat messages from the forms that data sets use to the form that templates expect."""

import ast
import json
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainer.data.chat.tool_calls import Message, calls_of, read_calls
from trainer.errors import DataError, suggest

Chat = tuple[Message, ...]

MAX_MESSAGES = 10_000
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_FIELDS = ("weight", "loss_weight", "loss_mask", "loss", "train", "training", "trainable")
"""The names that data sets give to the number or flag that says whether a turn is trained."""

ASSISTANT_MARKER = "\n\nAssistant:"
_TURN_MARKER = re.compile(r"\n\n(Human|Assistant):")

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
    "human": "user",
}
_TEXT_TYPES = ("text", "input_text", "output_text")
# Arrow gives a message the fields of all others, so any field may come first as a null.
_CHAT_START = re.compile(r"""\s*(\[\s*)?{\s*["']((role|content|from|value|tool_calls)["']\s*:|\w+["']: ?(None|null))""")
_NUMPY_GAP = re.compile(r"}\s+{'")
_ROLE_FIELD = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")
_CONTENT_FIELD = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")


def is_assistant(message: Message) -> bool:
    return message["role"] == "assistant"


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def weight_of(message: Message) -> Any:
    """Returns the turn's weight, or `None` if it has none."""
    return next((message[field] for field in WEIGHT_FIELDS if field in message), None)


def is_trained(message: Message) -> bool:
    """Whether it is an answer that is not marked as context only."""
    return is_assistant(message) and weight_of(message) != 0


def text_of(message: Message) -> str:
    """Returns the text of a user's or an assistant's message, whether it is a string or parts."""
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def reasoning_of(message: Message) -> str:
    """Returns an answer's reasoning, which is in a field or between `<think>` tags."""
    inline = message["content"].rpartition("</think>")[0] if isinstance(message.get("content"), str) else ""
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), inline)
    return str(reasoning).strip().removeprefix("<think>").strip()


def looks_like_chat(text: str) -> bool:
    """Whether a table's cell holds messages written as JSON or Python."""
    return bool(_CHAT_START.match(text) and _ROLE_FIELD.search(text) and _CONTENT_FIELD.search(text))


def read_chat(value: Any, column: str) -> Chat:
    """Reads a column's message, or list of messages, with `role` and `content` or ShareGPT's `from` and `value`."""
    messages = parse_nested(value, f"column {column!r}")
    if isinstance(messages, Mapping):
        messages = _transposed(messages) if isinstance(messages.get("role", messages.get("from")), list) else [messages]
    if not isinstance(messages, list | tuple):
        raise DataError(f"column {column!r} should be a list of messages, but is {reprlib.repr(value)}.")
    if len(messages) > MAX_MESSAGES:
        raise DataError(f"column {column!r} has {len(messages):,} messages, over the limit of {MAX_MESSAGES:,}.")
    chat: list[Message] = []
    for number, raw in enumerate(messages, 1):
        message = _read_message(raw, f"message {number} of column {column!r}")
        if message["role"] == "function" and chat and calls_of(chat[-1]):
            message = {**message, "role": "tool"}
        is_lone_call = str(raw.get("role") or raw.get("from")).lower() == "tool_call"
        if is_lone_call and chat and is_assistant(chat[-1]) and is_trained(chat[-1]) == is_trained(message):
            # This dialect writes one turn as several messages: its text, and then each of its calls.
            chat[-1] = {**chat[-1], "tool_calls": [*calls_of(chat[-1]), *calls_of(message)]}
        else:
            chat.append(message)
    return tuple(chat)


def text_as_chat(text: str, role: str) -> Chat:
    """Turns text into one message by `role`, unless it is a transcript with "Human:" and "Assistant:" turns."""
    transcript = "\n\n" + text.lstrip()
    if not transcript.startswith("\n\nHuman:"):
        return ({"role": role, "content": text},)
    pieces = _TURN_MARKER.split(transcript.removesuffix(ASSISTANT_MARKER + " ").removesuffix(ASSISTANT_MARKER))
    turns = zip(pieces[1::2], pieces[2::2], strict=True)
    return tuple({"role": _ROLES[speaker.lower()], "content": said.strip()} for speaker, said in turns)


def parse_json(value: Any, where: str) -> Any:
    """Parses a nested value that a table holds as JSON text. A value that is not text is returned unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError as error:
        raise DataError(f"{where} should be a list, an object or their JSON, but is other text ({error}).") from None


def parse_nested(value: Any, where: str) -> Any:
    """Works like `parse_json`, and also reads lists as pandas stores them: in Python's notation, or as arrays."""
    try:
        return _listed(parse_json(value, where))
    except DataError as error:
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if _NUMPY_GAP.search(value):
                raise DataError(
                    f"{where} holds an array as NumPy prints it, which may be cut short. Save it as JSON or Parquet."
                ) from None
            raise error from None


def strings_in(value: Any) -> Iterator[str]:
    """Yields the strings in nested lists and in the values of objects."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(item)


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Applies `change` to each string that `strings_in` finds, and keeps the value's structure."""
    if isinstance(value, Mapping):
        return {key: map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim == 1:
        value = value.tolist()
    if isinstance(value, list):
        return [_listed(item) for item in value]
    return {key: _listed(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _transposed(fields: Mapping[str, Any]) -> Any:
    """`datasets` stores a sequence of objects as one object of lists."""
    try:
        return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]
    except (TypeError, ValueError):
        return None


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
    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")
    if role in ("function_call", "tool_call"):
        message.update(content="", tool_calls=parse_json(message.get("content"), where) or [None])
    if message.get("function_call") and not calls_of(message):
        message["tool_calls"] = message.pop("function_call")
    if "tool_calls" in message:
        calls = parse_nested(message["tool_calls"], f"'tool_calls' in {where}")
        message["tool_calls"] = read_calls(calls, where) if calls else []
    if "content" not in message and not calls_of(message):
        raise DataError(f"{where} has no 'content' (or 'value'), only {list(message)}.")
    if _is_parts(content := message.get("content", ""), is_result=message["role"] == "tool"):
        message["content"] = [_read_part(part, where) for part in content]
    elif message["role"] != "tool" and not isinstance(content, str):
        raise DataError(f"{where} should hold text or a list of parts, but holds {reprlib.repr(content)}.")
    weight = weight_of(message)
    is_number = isinstance(weight, int | float | np.number | np.bool_)
    if weight is not None and (not is_number or (is_assistant(message) and weight not in (0, 1))):
        raise DataError(
            f"{where} should have a weight of 0 or 1, true or false, but has {reprlib.repr(weight)}. "
            "A turn is either trained in full or context only."
        )
    return _with_parts_as_fields(message, where) if is_assistant(message) else message


def _with_parts_as_fields(answer: Message, where: str) -> Message:
    """Moves parts of the types `reasoning` and `tool_call` to the fields in which templates look for them."""
    parts = answer.get("content")
    if not isinstance(parts, list) or not any(part["type"] in ("reasoning", "tool_call") for part in parts):
        return answer
    moved, rest = dict(answer), []
    for part in parts:
        if part["type"] == "reasoning":
            moved["reasoning_content"] = moved.get("reasoning_content", "") + _text_in(part, where)
        elif part["type"] == "tool_call":
            call = parse_json(part.get("value") or part.get("tool_call") or part, f"a tool call in {where}")
            moved["tool_calls"] = [*calls_of(moved), *read_calls(call, where)]
        else:
            rest.append(part)
    return {**moved, "content": rest or ""}


def _is_parts(content: Any, *, is_result: bool) -> bool:
    """A tool's result may be any list, so it is taken for parts only if they are text."""
    return isinstance(content, list) and all(
        isinstance(part, Mapping) and "type" in part and (not is_result or part["type"] in _TEXT_TYPES)
        for part in content
    )


def _read_part(part: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    return {**part, "type": "text", "text": _text_in(part, where)} if part["type"] in _TEXT_TYPES else part


def _text_in(part: Mapping[str, Any], where: str) -> str:
    text = next((part[key] for key in ("text", "value", "content") if part.get(key) is not None), None)
    if not isinstance(text, str):
        raise DataError(f"{where} has a {part['type']} part with no 'text': {reprlib.repr(part)}.")
    return text


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the common prefix."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
