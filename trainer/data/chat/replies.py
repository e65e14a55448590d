"""The tokens that lie between two turns of the model: the end of the first, the reply, and the start of the second.

A sampled turn is never rendered, since that could change its tokens. So these are cut from a short stand-in chat.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.data.chat.messages import map_strings, shared_length
from trainer.data.chat.rows import Placeholder
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.chat.tool_calls import Message, wrapped
from trainer.errors import ConfigError, DataError

KEY, VALUE = "stand_in_key", "stand-in words"

_QUESTION = {"role": "user", "content": "a question"}
_ANSWER = {"role": "assistant", "content": VALUE}
_CUT = "\n[The rest was cut.]"
_RESULT = "a stand-in result"
_MOST_CHARACTERS_IN_A_TOKEN = 100  # So a huge text need not be tokenized to see that it is too long.


@dataclasses.dataclass(frozen=True)
class Replies:
    """Tokenizes replies for one tokenizer.

    Attributes:
        as_text: Whether a marker's text in a reply is spelled out, so that it marks nothing.
    """

    tokenizer: Tokenizer
    as_text: bool = True

    def ids(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        *,
        is_closed: bool,
        images: Sequence[Placeholder] = (),
    ) -> list[int]:
        """What follows a turn, which `is_closed` if the model wrote its end token. `variables` go to the template."""
        tokenizer = self._guarded
        if self.as_text:
            messages = map_strings(tokenizer.as_text, list(messages))
        # Some templates repeat the tools before a user's message.
        variables = {name: value for name, value in variables.items() if name not in ("tools", "documents")}
        is_call = messages[0]["role"] == "tool" and self._shows_calls
        turn = _call({"name": messages[0].get("name", "unknown"), "arguments": {KEY: VALUE}}) if is_call else _ANSWER
        text = tokenizer.render([_QUESTION, turn, *messages], add_generation_prompt=True, **variables)
        said = text[: text.index(VALUE) + len(VALUE)]
        if images:
            first, *others = self._guarded.split_at(text, images[0].text)
            if len(others) != len(images):
                raise DataError(f"the chat template doesn't show an image in a {messages[0]['role']}'s message.")
            text = first + "".join(image.expansion + after for image, after in zip(images, others, strict=True))
        ids = tokenizer.encode_rendered(text)[len(tokenizer.encode_rendered(said)) :]
        end = next((place for place, token in enumerate(ids) if token in self._ends), None)
        if end is None:
            return ids
        return ids[end + 1 :] if is_closed else ids[end if is_call else 0 :]

    def shortened(self, text: str, most_tokens: int) -> str:
        """The text if it has up to so many tokens, and otherwise that many and a remark."""
        start = text[: _MOST_CHARACTERS_IN_A_TOKEN * (most_tokens + 1)]
        ids = self._guarded.encode_rendered(self._guarded.as_text(start) if self.as_text else start)
        if len(ids) <= most_tokens and start == text:
            return text
        return text[: len(self.tokenizer.decode(ids[:most_tokens]).rstrip("\ufffd"))] + _CUT

    @functools.cached_property
    def _ends(self) -> set[int | None]:
        """The tokens that end a turn. gpt-oss and OLMo 3 have another in the middle of a chat than at its end."""
        tokenizer, between = self.tokenizer, self.tokenizer.template.before_next_question
        ends, first = {*tokenizer.turn_end_ids, tokenizer.eos_id}, tokenizer.encode_rendered(between)[:1]
        markers = tokenizer.markers_in(between)
        return ends | set(first) if first == markers[:1] and ends.isdisjoint(markers) else ends

    @functools.cached_property
    def _shows_calls(self) -> bool:
        return bool(self.tokenizer.template.before_result)

    @functools.cached_property
    def _guarded(self) -> Tokenizer:
        return dataclasses.replace(self.tokenizer, guards_all_markers=True)


def asked(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> str:
    """A short prompt."""
    return tokenizer.render([_QUESTION], add_generation_prompt=True, **variables)


def check_shows_tools(tokenizer: Tokenizer, schema: Message) -> None:
    """Raises unless the chat template shows the model this tool, and its result."""
    name = schema["function"]["name"]
    chat = [_QUESTION, _call({"name": name, "arguments": {}}), {"role": "tool", "name": name, "content": _RESULT}]
    try:
        shows_schema = asked(tokenizer, {"tools": [schema]}) != asked(tokenizer, {})
        shows_result = _RESULT in tokenizer.render(chat, add_generation_prompt=True)
    except DataError as error:
        raise ConfigError(f"{tokenizer.name} can't use the tool {name!r}: {error}") from None
    if not (shows_schema and shows_result):
        raise ConfigError(
            f"the chat template of {tokenizer.name} doesn't show {'results' if shows_schema else 'tools'}. Choose a "
            "model that can call tools, give another train_ds.chat_template, or use a step_environment."
        )


def written_call(tokenizer: Tokenizer, function: Message, schema: Message) -> tuple[list[int], list[int]] | None:
    """A prompt, and the turn with which the model would call this function, if the chat template writes calls."""
    text = tokenizer.render([_QUESTION, _call(function)], tools=[schema])
    if VALUE not in text:
        return None
    ids, prompt = tokenizer.encode_rendered(text), tokenizer.encode_rendered(asked(tokenizer, {"tools": [schema]}))
    start, said = shared_length(prompt, ids), len(tokenizer.encode_rendered(text[: text.index(VALUE)]))
    ends = {*tokenizer.turn_end_ids, tokenizer.eos_id}
    end = next((place for place in range(said, len(ids)) if ids[place] in ends), len(ids))
    return ids[:start], ids[start:end]


def drops_reasoning(tokenizer: Tokenizer) -> bool:
    """Whether the chat template shows the thought of an answer only until the user speaks again."""
    chat = [_QUESTION, {**_ANSWER, "reasoning_content": _RESULT}]
    return _RESULT in tokenizer.render(chat) and _RESULT not in tokenizer.render([*chat, _QUESTION])


def _call(function: Message) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [wrapped(function)]}
