"""Reads a sampled turn as a message, with its thought and its tool calls. transformers does the parsing.

Few tokenizers bring the *response template* that the parser needs, so there is one here for each way of writing a call.
The right one is that which reads back what the chat template writes.
"""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

from trainer.data.chat import replies
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.chat.tool_calls import Message, calls_of, wrapped
from trainer.errors import ConfigError

ResponseTemplate = Mapping[str, Any]

_NAME = r"(?P<name>[\w.-]+)"
_CALL_OF_NAME = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_EACH_OF_A_LIST = {
    "transform_each": True,
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
}
_STRING = r'"(?:\\.|[^"\\])*"'
_JSON_VALUE = rf"{_STRING}|(?P<nested>[\[{{](?:{_STRING}|[^\"\[\]{{}}]|(?&nested))*+[\]}}])|[^,\s]+"


def _template(calls: Mapping[str, Any], thought: tuple[str, str] = ("<think>", "</think>"), **others: Any) -> Any:
    """It has no anchor, so it is given only what the prompt has of the model's turn."""
    fields = {
        "reasoning_content": {"open": thought[0], "close": thought[1]},
        "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
        "tool_calls": {"content": "json", "repeats": "transform_each" not in calls, **calls},
    }
    fields = {name: field for name, field in (fields | others).items() if field}
    return {"defaults": {"role": "assistant"}, "start_anchor_pattern": r"\A", "fields": fields}


TEMPLATES: Mapping[str, ResponseTemplate] = {
    "Qwen2.5, Qwen3, SmolLM3, Granite 4": _template(
        {"open": "<tool_call>", "close": "</tool_call>", "transform": {"type": "function", "function": "{content}"}}
    ),
    "Qwen3.5, Qwen3-Coder": _template(
        {
            # The name is optional, so that a call without one is malformed and not just text.
            "open_pattern": rf"<tool_call>\s*(?:<function={_NAME}>)?",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": _CALL_OF_NAME,
        }
    ),
    "Llama 3.1 to 3.3": _template(
        {
            "open_pattern": r'\A\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)"))',
            "transform": {
                "type": "function",
                "function": {"name": "{content.name}", "arguments": "{content.parameters}"},
            },
        }
    ),
    "gpt-oss": _template(
        {"open_pattern": rf"to=(?:functions\.)?{_NAME}[^{{]*?<\|message\|>", "transform": _CALL_OF_NAME},
        reasoning_content=None,
        thinking={"open": "<|channel|>analysis<|message|>", "close": "<|end|>", "repeats": True, "join": "\n"},
        content={"open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>", "close": "<|end|>"},
    ),
    "Gemma 4": _template(
        {
            "open_pattern": rf"<\|tool_call>(?:call:{_NAME})?",
            "close": "<tool_call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _CALL_OF_NAME,
        },
        thought=("<|channel>thought", "<channel|>"),
    ),
    "Mistral since 2025": _template(
        {
            "open_pattern": rf"\[TOOL_CALLS\](?:{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\])?",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "transform": _CALL_OF_NAME,
        },
        thought=("[THINK]", "[/THINK]"),
    ),
    "Mistral until 2024": _template({"open": "[TOOL_CALLS]", **_EACH_OF_A_LIST}),
    "Granite 3, Phi-4": _template({"open": "<|tool_call|>", "close": "<|/tool_call|>", **_EACH_OF_A_LIST}),
    "LFM2": _template(
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list", **_EACH_OF_A_LIST}
    ),
    "OLMo 3": _template(
        {
            "open_pattern": rf"<function_calls>\s*(?:{_NAME}\()?|(?<=<function_calls>.*\))\n{_NAME}\(",
            "close_pattern": r"\)\s*</function_calls>|\)(?=\n)",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": rf"(?P<key>\w+)=(?P<value>{_JSON_VALUE})",
                "value_parser": {"name": "json"},
            },
            "transform": _CALL_OF_NAME,
        }
    ),
}


class Malformed(Exception):
    """The model began a call, or something else with a structure, and didn't write it as it must."""


@dataclasses.dataclass(frozen=True)
class ResponseReader:
    tokenizer: Tokenizer
    template: ResponseTemplate

    @classmethod
    def of(cls, tokenizer: Tokenizer, given: ResponseTemplate | None) -> Self | None:
        """The reader with the given template, or else with the tokenizer's own if that is for its chat template."""
        if given:
            try:
                tokenizer.hf.get_response_parser(dict(given), prefix="")
            except ValueError as error:
                raise ConfigError(f"train_ds.response_template: {error}") from None
            return cls(tokenizer, given)
        own = tokenizer.hf.response_template  # If it misses the start of the answer, it takes the prompt for that.
        is_usable = own and tokenizer.has_chat_template and _has_anchor(own, replies.asked(tokenizer, {}))
        return cls(tokenizer, own) if is_usable else None

    @classmethod
    def for_calls(cls, tokenizer: Tokenizer, given: ResponseTemplate | None, schema: Message) -> Self:
        """A reader that finds calls of the tool with this schema. It raises if there is none."""
        replies.check_shows_tools(tokenizer, schema)
        first = cls.of(tokenizer, given)
        readers = [first] if first else []
        readers += [] if given else [cls(tokenizer, template) for template in TEMPLATES.values()]
        function = {"name": schema["function"]["name"], "arguments": {replies.KEY: replies.VALUE}}
        if (written := replies.written_call(tokenizer, function, schema)) is None:
            # The chat template leaves the calls to the model's own text, so only the vocabulary can tell.
            added = tokenizer.hf.get_added_vocab()
            readers = [r for r in readers if r is first or r.template["fields"]["tool_calls"].get("open") in added]
        else:
            readers = [reader for reader in readers if reader._reads_back(written, function, exactly=not given)]
        if not readers:
            subject = "train_ds.response_template doesn't read" if given else "no known response template reads"
            example = f", such as {tokenizer.decode(written[1])!r}" if written else ""
            raise ConfigError(
                f"{subject} the tool calls of {tokenizer.name}{example}. Give one that does as "
                "train_ds.response_template, in the form that transformers' `parse_response` takes."
            )
        return readers[0]

    def read(
        self, sampled: Sequence[int] | str, context: Sequence[int], opening: str, tools: Sequence[Message] | None
    ) -> dict[str, Any]:
        """Returns the message, or raises `Malformed`.

        Args:
            sampled: The turn, without what ended it. Among ids, a marker counts only if it was sampled as that token.
            context: All that came before.
            opening: The end of the context that belongs to the turn, such as an open thought.
            tools: The schemas, which give a call's arguments their types.
        """
        is_ours = any(self.template is template for template in TEMPLATES.values())
        prefix = opening if is_ours else self.tokenizer.decode(context) if isinstance(sampled, str) else list(context)
        try:
            message = self.tokenizer.hf.parse_response(sampled or "", dict(self.template), prefix=prefix, tools=tools)
            json.dumps(message, allow_nan=False)  # Python reads NaN and 1e999, which are no JSON.
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise Malformed from error
        content = message.get("content") or ""
        return message | {"content": content.strip("\n") if is_ours else content}

    def _reads_back(self, written: tuple[list[int], list[int]], function: Message, *, exactly: bool) -> bool:
        context, sampled = written
        try:
            calls = checked_calls(self.read(sampled, context, "", None))
        except Malformed:
            return False
        found = [call["function"] for call in calls]
        return found == [function] if exactly else [each["name"] for each in found] == [function["name"]]


def checked_calls(message: Message) -> list[Message]:
    """The message's calls, each with a name and with arguments. It raises `Malformed` for one that has no name."""
    calls = calls_of(message)
    checked: list[Message] = []
    for call in calls if isinstance(calls, list | tuple) else [calls]:
        function = wrapped(call)["function"] if isinstance(call, Mapping) else {}
        if not isinstance(function.get("name"), str):
            raise Malformed
        arguments = {} if function.get("arguments") is None else function["arguments"]
        checked.append({"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return checked


def _has_anchor(template: ResponseTemplate, text: str) -> bool:
    if pattern := template.get("start_anchor_pattern"):
        return re.search(pattern, text) is not None
    anchors = template["start_anchor"]
    return any(anchor in text for anchor in ([anchors] if isinstance(anchors, str) else anchors))
