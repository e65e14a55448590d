"""Renders chats with a chat template, after converting the messages to the form that the template expects.

Templates differ in many ways, and this module knows none of them by name. It learns how a template behaves by rendering
small test chats (probes) once. Messages are rewritten only where the template would otherwise fail on them.
"""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.data.chat import tool_calls
from trainer.data.chat.messages import REASONING_FIELDS, shared_length
from trainer.data.chat.tool_calls import Message, Rewrite
from trainer.errors import ConfigError, DataError

TEMPLATE_DATE = datetime.date(2025, 1, 1)
"""The date that a chat template gets in place of today's, so that every launch sees the same tokens."""

_DATE_FORMS = {"%-d": str(TEMPLATE_DATE.day), "%-m": str(TEMPLATE_DATE.month)} | {
    f"%{letter}": TEMPLATE_DATE.strftime(f"%{letter}") for letter in "aAbBcdDeFHIjmMpSTUwWxXyYzZ"
}
# A macro hides the function of the same name that transformers gives to templates.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace({code!r}, {text!r})" for code, text in _DATE_FORMS.items())
    + " }}{% endmacro %}\n"
)
_GENERATION_TAG = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")
_LEADING_MARKER = re.compile(r"\s*(<[^<>]+>|\[[^\[\]]+\])?\s*")
_NEAREST_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}

_PROBE = "a probe"
_QUESTION, _ANSWER = {"role": "user", "content": "a question"}, {"role": "assistant", "content": "an answer"}
_FUNCTION = {"name": "probed", "arguments": {"key": "an argument"}}
_CALL = {"role": "assistant", "tool_calls": [tool_calls.wrapped(_FUNCTION)]}
_RESULT = {"role": "tool", "content": "a result"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOL = {"name": "probed", "description": "A tool.", "parameters": _SCHEMA}
_CALL_CHATS: tuple[list[Message], ...] = (
    [_QUESTION, _CALL, _RESULT],
    [
        _QUESTION,
        {**_CALL, "content": "", "tool_calls": [tool_calls.wrapped({"id": "1", **_FUNCTION})]},
        {**_RESULT, "tool_call_id": "1"},
    ],
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ChatTemplate:
    """The chat template of the transformers tokenizer `hf`. Error messages refer to the tokenizer as `name`."""

    hf: Any
    name: str

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], *, add_generation_prompt: bool) -> str:
        text = self._run(
            self._adapted(messages), variables, tokenize=False, add_generation_prompt=add_generation_prompt
        )
        return text if add_generation_prompt else text.removesuffix(self._forced_generation_prompt)

    def render_unfinished(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Renders a chat up to the end of its last message's text, for a model to go on from there."""
        return self._run(self._adapted(messages), variables, tokenize=False, continue_final_message=True)

    def has_generation_tags(self, variables: Mapping[str, Any]) -> bool:
        return bool(self.hf.is_fast and _GENERATION_TAG.search(self._text(variables)))

    def generation_mask(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[bool]:
        encoded = self._run(
            self._adapted(messages),
            variables,
            return_dict=True,
            return_assistant_tokens_mask=True,
            tokenizer_kwargs={"verbose": False, "split_special_tokens": False},
        )
        return [bool(flag) for flag in encoded["assistant_masks"]]

    @functools.cached_property
    def frame(self) -> str:
        """A short rendered chat, which shows the markers that start and end turns."""
        return self._probe(self._adapted([_QUESTION, _ANSWER, _QUESTION]))

    @functools.cached_property
    def answer_endings(self) -> tuple[str, str]:
        """The text after an answer that ends the chat, and the part of it that also precedes a next question."""
        last = self._after(_ANSWER["content"], [_QUESTION, _ANSWER]).removesuffix(self._forced_generation_prompt)
        return last, last[: shared_length(last, self.before_next_question)]

    @functools.cached_property
    def before_next_question(self) -> str:
        """The text between an answer and the next question."""
        return self.frame.partition(_ANSWER["content"])[2].partition(_QUESTION["content"])[0]

    @functools.cached_property
    def call_ending(self) -> str:
        """The text after the arguments of a call that ends the chat."""
        return self._after("an argument", [_QUESTION, _CALL]).removesuffix(self._forced_generation_prompt)

    @functools.cached_property
    def before_result(self) -> str:
        """The text between the arguments of a call and its result."""
        return self._after("an argument", [_QUESTION, _CALL, _RESULT]).partition(_RESULT["content"])[0]

    @functools.cached_property
    def _forced_generation_prompt(self) -> str:
        """The generation prompt, if the template adds one to every chat without being asked."""
        ending = self._after(_ANSWER["content"], [_QUESTION, _ANSWER])
        header = _LEADING_MARKER.sub("", ending, count=1)
        before_the_answer = self._after(_QUESTION["content"], [_QUESTION, _ANSWER]).partition(_ANSWER["content"])[0]
        is_header = before_the_answer.rstrip().endswith(header.rstrip())
        return header if is_header and self._after(_QUESTION["content"], [_QUESTION]).endswith(header) else ""

    def _adapted(self, messages: Sequence[Message]) -> list[Message]:
        adapted = [self._with_known_reasoning(self._with_known_role(_without_blanks(message))) for message in messages]
        if any(map(tool_calls.calls_of, adapted)):
            adapted = _rewritten(adapted, self._call_rewrites)
        return [self._with_readable_content(self._with_some_content(message)) for message in adapted]

    def _with_some_content(self, message: Message) -> Message:
        """A prompt to sample from is given an empty answer, which some templates refuse."""
        is_empty = message["role"] == "assistant" and message.get("content") == "" and not tool_calls.calls_of(message)
        return {**message, "content": " "} if is_empty and self._refuses_empty_answers else message

    @functools.cached_property
    def _refuses_empty_answers(self) -> bool:
        return not self._probe([self._with_readable_content(each) for each in (_QUESTION, {**_ANSWER, "content": ""})])

    def _with_known_role(self, message: Message) -> Message:
        role = message["role"]
        if role in _NEAREST_ROLES and not self._content_types(role) and self._content_types(_NEAREST_ROLES[role]):
            return {**message, "role": _NEAREST_ROLES[role]}
        return message

    def _with_known_reasoning(self, message: Message) -> Message:
        given = [field for field in REASONING_FIELDS if message.get(field)]
        if given and self._reasoning_fields and set(given).isdisjoint(self._reasoning_fields):
            return {**message, self._reasoning_fields[0]: message[given[0]]}
        return message

    @functools.cached_property
    def _reasoning_fields(self) -> list[str]:
        """The fields of an answer that the template shows as its reasoning."""
        question, answer = map(self._with_readable_content, (_QUESTION, _ANSWER))
        return [field for field in REASONING_FIELDS if _PROBE in self._probe([question, {**answer, field: _PROBE}])]

    def _with_readable_content(self, message: Message) -> Message:
        if (content := message.get("content")) is None:
            return message
        kinds = self._content_types(message["role"])
        if (
            message["role"] == "tool" and not _is_text(content) and not _has_image(content)
        ):  # A result can be any value.
            if isinstance(content, Mapping | list) and dict in kinds:
                return message
            content = json.dumps(content, ensure_ascii=False, default=str)
        kinds = kinds - {dict} if len(kinds - {dict}) == 1 else self._content_types("user") - {dict}
        if kinds == {list} and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        elif kinds == {str} and isinstance(content, list):
            if others := [part["type"] for part in content if "text" not in part or part["type"] != "text"]:
                raise DataError(f"a message has a part of type {others[0]!r}, but the chat template shows only text.")
            content = "".join(part["text"] for part in content)
        return {**message, "content": content}

    @functools.cache  # noqa: B019  A template lives as long as the process.
    def _content_types(self, role: str) -> frozenset[type]:
        """Returns the types of content that the template shows for a role. Many templates drop or garble the others."""

        def shows(content: Any) -> bool:
            message = {"role": role, "content": content}
            if role in ("user", "assistant"):
                chat = [message] if role == "user" else [self._with_readable_content(_QUESTION), message]
            elif role in ("system", "developer"):
                chat = [message, self._with_readable_content(_QUESTION)]
            else:
                *start, result = _rewritten(_CALL_CHATS[0], self._call_rewrites)
                chat = [*map(self._with_readable_content, start), {**result, **message}]
            text = self._probe(chat)
            return _PROBE in text and repr(_PROBE) not in text and '"type": "text"' not in text

        contents = (_PROBE, [{"type": "text", "text": _PROBE}], {"key": _PROBE})
        return frozenset(type(content) for content in contents if shows(content))

    @functools.cached_property
    def _call_rewrites(self) -> Sequence[Rewrite]:
        """The fewest rewrites with which the template shows a call and its result as well as it can."""

        def render(rewrites: Sequence[Rewrite]) -> list[str]:
            chats = [_rewritten(chat, rewrites) for chat in _CALL_CHATS]
            chats = [[m if m["role"] == "tool" else self._with_readable_content(m) for m in chat] for chat in chats]
            return [self._probe(chat, tools=[tool_calls.wrapped(_TOOL)]) for chat in chats]

        def quality(rewrites: Sequence[Rewrite]) -> tuple[int, ...]:
            text = "".join(render(rewrites))
            shown = text.count("an argument") - text.count(repr(_FUNCTION["arguments"]))
            return shown, text.count(_RESULT["content"]), -text.count("None") - text.count("unknown")

        links = (tool_calls.with_ids, tool_calls.with_nine_character_ids, tool_calls.with_result_names)
        candidates: list[list[Rewrite]] = [
            [arguments, content, *links]
            for arguments in (tool_calls.arguments_as_objects, tool_calls.arguments_as_text)
            for content in (tool_calls.with_empty_content, tool_calls.without_empty_content)
        ]
        needed = max(candidates, key=quality)
        if not quality(needed)[0]:  # It shows no call, in any form.
            return [tool_calls.with_empty_content]
        for rewrite in needed[:0:-1]:
            if quality(fewer := [other for other in needed if other is not rewrite]) >= quality(needed):
                needed = fewer
        reads_both = render([tool_calls.arguments_as_text, *needed[1:]]) == render(needed[1:])
        return needed[1:] if reads_both else needed

    @functools.cached_property
    def _wants_wrapped_tools(self) -> bool:
        chat = self._adapted([_QUESTION])
        bare, wrapped = (self._probe(chat, tools=[tool]) for tool in (_TOOL, tool_calls.wrapped(_TOOL)))
        return "A tool." in wrapped and "A tool." not in bare

    def _after(self, said: str, messages: Sequence[Message]) -> str:
        return self._probe(self._adapted(messages)).partition(said)[2]

    def _probe(self, messages: Sequence[Message], **variables: Any) -> str:
        """Returns the rendered chat, or an empty string if the template raises an error."""
        try:
            return self._apply(messages, variables, tokenize=False)
        except DataError:
            return ""

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any], **options: Any) -> Any:
        if variables.get("tools") and self._wants_wrapped_tools:
            tools = [tool_calls.wrapped(tool) if isinstance(tool, Mapping) else tool for tool in variables["tools"]]
            variables = {**variables, "tools": tools}
        return self._apply(messages, variables, **options)

    def _apply(self, messages: Sequence[Message], variables: Mapping[str, Any], **options: Any) -> Any:
        import jinja2

        template = self._text(variables)
        try:
            return self.hf.apply_chat_template(list(messages), chat_template=template, **variables, **options)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"The chat template is not valid Jinja: {error.message}") from error
        except Exception as error:  # A template is a program, and can raise anything.
            raise DataError(f"the chat template refused these messages: {error}") from error

    def _text(self, variables: Mapping[str, Any]) -> str:
        if not self.hf.chat_template:
            raise ConfigError(
                f"The data holds chats or instructions, but {self.name} has no chat template. "
                "Set the pipeline's chat_template to Jinja text or a file, or use a chat model."
            )
        template = self.hf.get_chat_template(tools=variables.get("tools"))
        return _FIXED_CLOCK + template if "strftime_now" in template else template


def _rewritten(messages: Sequence[Message], rewrites: Sequence[Rewrite]) -> list[Message]:
    return functools.reduce(lambda chat, rewrite: rewrite(chat), rewrites, list(messages))


def _without_blanks(message: Message) -> Message:
    """Removes empty fields, because templates would take an empty list for a call, and a null for an image."""
    if isinstance(parts := message.get("content"), list) and (message["role"] != "tool" or _is_text(parts)):
        message = {**message, "content": [{k: v for k, v in part.items() if v is not None} for part in parts]}
    return {field: value for field, value in message.items() if field != "tool_calls" or value}


def _has_image(content: object) -> bool:
    """Whether it is parts among which a pipeline has marked an image."""
    return isinstance(content, list) and {"type": "image"} in content


def _is_text(content: Any) -> bool:
    if isinstance(content, list) and content:
        return all(isinstance(part, Mapping) and part.get("type") == "text" for part in content)
    return isinstance(content, str)
