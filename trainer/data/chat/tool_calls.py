"""Reads tool calls in the forms that data sets use, and rewrites them into the forms that templates expect."""

import hashlib
import json
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainer.errors import DataError

Message = Mapping[str, Any]
Rewrite = Callable[[Sequence[Message]], list[Message]]


def read_calls(calls: Any, where: str) -> list[Mapping[str, Any]]:
    """Converts one call or several to the form `{"type": "function", "function": {"name": ..., "arguments": ...}}`."""
    read = []
    for call in calls if isinstance(calls, list | tuple) else [calls]:
        if isinstance(call, Mapping):
            call = wrapped({key: value for key, value in call.items() if value is not None})
        if not isinstance(call, Mapping) or not isinstance(call["function"].get("name"), str):
            raise DataError(f"{where} should be a function call with a 'name' and 'arguments'.")
        if call["function"].get("arguments") is None:
            call = with_function(call, arguments=call["function"].get("parameters") or {})
        read.append(call)
    return read


def read_tools(tools: Any) -> Any:
    """Reads tool descriptions, and removes the nulls that Arrow adds for fields that only other tools have."""
    if isinstance(tools, list):
        return [read_tools(item) for item in tools]
    if not isinstance(tools, Mapping):
        return tools
    return {key: read_tools(value) for key, value in tools.items() if value is not None or key in ("default", "const")}


def without_null_arguments(message: Message, tools: Sequence[Any]) -> Message:
    """Removes the nulls that Arrow adds for other calls' arguments. A null stays if the tool's schema asks for it."""

    def change(call: Mapping[str, Any]) -> Mapping[str, Any]:
        functions = (wrapped(tool)["function"] for tool in tools if isinstance(tool, Mapping))
        schema = next((f.get("parameters") for f in functions if f.get("name") == call["function"]["name"]), None)
        return with_function(call, arguments=_without_nulls(call["function"]["arguments"], schema))

    return with_calls(message, change)


def _without_nulls(value: Any, schema: Any) -> Any:
    schema = schema if isinstance(schema, Mapping) else {}
    if isinstance(value, list):
        return [_without_nulls(item, schema.get("items")) for item in value]
    if not isinstance(value, Mapping):
        return value
    fields = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
    required = schema["required"] if isinstance(schema.get("required"), list) else ()
    return {
        key: _without_nulls(item, fields.get(key))
        for key, item in value.items()
        if item is not None or key in required or re.search("'null'|'nullable': True", repr(fields.get(key)))
    }


def wrapped(call_or_tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Wraps a call, or a tool's description, in the object that OpenAI puts around it."""
    if isinstance(call_or_tool.get("function"), Mapping):
        return call_or_tool if "type" in call_or_tool else {"type": "function", **call_or_tool}
    inner = {key: value for key, value in call_or_tool.items() if key not in ("id", "type")}
    return {"type": "function", "function": inner} | ({"id": call_or_tool["id"]} if "id" in call_or_tool else {})


def calls_of(message: Message) -> Sequence[Mapping[str, Any]]:
    return message.get("tool_calls") or ()


def with_calls(message: Message, change: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> Message:
    return {**message, "tool_calls": [change(call) for call in calls_of(message)]} if calls_of(message) else message


def with_function(call: Mapping[str, Any], **changes: Any) -> Mapping[str, Any]:
    return {**call, "function": {**call["function"], **changes}}


def parsed_arguments(call: Mapping[str, Any]) -> Any:
    """Returns a call's arguments as a dictionary, or unchanged if they are not a JSON object."""
    arguments = call["function"]["arguments"]
    try:
        parsed = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, Mapping) else arguments


def arguments_as_objects(messages: Sequence[Message]) -> list[Message]:
    def change(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(arguments := parsed_arguments(call), Mapping):
            raise DataError(
                f"the chat template needs the arguments of the call to {call['function']['name']!r} as a JSON object, "
                f"but they are {reprlib.repr(arguments)}."
            )
        return with_function(call, arguments=arguments)

    return [with_calls(message, change) for message in messages]


def arguments_as_text(messages: Sequence[Message]) -> list[Message]:
    def change(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(arguments := call["function"]["arguments"], str):
            return call
        return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False, default=str))

    return [with_calls(message, change) for message in messages]


def with_empty_content(messages: Sequence[Message]) -> list[Message]:
    return [{"content": "", **message} for message in messages]


def without_empty_content(messages: Sequence[Message]) -> list[Message]:
    return [
        {key: value for key, value in message.items() if key != "content" or value or not calls_of(message)}
        for message in messages
    ]


def with_ids(messages: Sequence[Message]) -> list[Message]:
    """Numbers the calls that have no id, and gives each result without an id the id of its call."""
    numbers = (f"call{number:05}" for number in range(1, 10**9))
    numbered = [with_calls(m, lambda call: call if "id" in call else {"id": next(numbers), **call}) for m in messages]
    return _with_results(numbered, lambda call: {"tool_call_id": call["id"]})


def with_nine_character_ids(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates take ids of nine letters or digits only."""

    def change(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
        if key not in values or re.fullmatch("[a-zA-Z0-9]{9}", str(values[key])):
            return values
        return {**values, key: hashlib.sha256(str(values[key]).encode(errors="replace")).hexdigest()[:9]}

    return [with_calls(change(message, "tool_call_id"), lambda call: change(call, "id")) for message in messages]


def with_result_names(messages: Sequence[Message]) -> list[Message]:
    return _with_results(messages, lambda call: {"name": call["function"]["name"]})


def _with_results(messages: Sequence[Message], defaults: Callable[[Mapping[str, Any]], Message]) -> list[Message]:
    """Fills in each result from its call: the one with its id, or else the first that has no result yet."""
    filled: list[Message] = []
    waiting: list[Mapping[str, Any]] = []
    for message in messages:
        if calls_of(message):
            waiting = list(calls_of(message))
        elif message["role"] == "tool" and waiting:
            same_id = (i for i, call in enumerate(waiting) if call.get("id") == message.get("tool_call_id"))
            message = {**defaults(waiting.pop(next(same_id, 0))), **message}
        filled.append(message)
    return filled
