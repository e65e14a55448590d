"""Counts things in a row that affect training and that its author may not have intended."""

import dataclasses
import functools
import re
from typing import Any

from trainer.data.chat.messages import Chat, is_assistant, map_strings, strings_in, weight_of
from trainer.data.chat.rows import Row
from trainer.data.chat.splitting import Split
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.chat.tool_calls import Message, calls_of
from trainer.data.example import Tally

# A user's message is where a data set marks an image or a sound, and a model that can't read one says so.
_MEDIA_MARKER = re.compile("image|img|vision|audio|video", re.IGNORECASE)


def count_unknown_characters(tokenizer: Tokenizer, tokens: Split, tally: Tally) -> None:
    hf = tokenizer.hf
    unknown = hf.unk_token_id  # A tokenizer that can encode any text reuses another special token here.
    if any(unknown in ids for ids in (tokens.prompt, *tokens.completions)) and "unk" in hf.unk_token.lower():
        tally.count(f"have characters that the tokenizer turns into {hf.unk_token}")


def count_odd_turns(row: Row, tally: Tally, *, assistant_turns_only: bool) -> None:
    """Counts empty turns, weighted turns, and turns in a completion that are not the assistant's."""
    answers = [message for chat in row.chats for message in chat[len(row.prompt) :]]
    if len(answers) > 2 and any(is_empty((message,)) for message in answers):
        tally.count("have an empty message in a completion")
    weights = [(weight_of(message), is_assistant(message)) for message in (*row.messages, *answers)]
    if any(weight == 0 and is_answer for weight, is_answer in weights):
        tally.count("have an answer that is marked not to be trained, and is context only")
    if any(weight_of(message) and not is_assistant(message) for message in row.messages):
        tally.count("have a weight on a turn that is not the assistant's, which is not trained")
    others = [message for message in answers if not is_assistant(message)]
    if others and not assistant_turns_only and all(weight_of(message) != 0 for message in others):
        tally.count("have tool or user turns in a completion, which are trained since assistant_turns_only=False")


def with_typed_tokens(tokenizer: Tokenizer, row: Row, tally: Tally, *, as_text: bool | None) -> Row:
    """Keeps special tokens typed in messages as text: in all of them, in none, or (None) in all but the assistant's."""
    expected = {placeholder.text for placeholder in row.placeholders}

    def typed_in(value: object) -> set[str]:
        return {token for text in strings_in(value) for token in tokenizer.special_tokens.findall(text)} - expected

    if not (typed := typed_in([row.chats, row.variables])):
        return row
    markers = set(filter(_MEDIA_MARKER.search, typed)) if as_text is None else set()
    spell = functools.partial(map_strings, functools.partial(tokenizer.as_text, but=expected | markers))
    outcomes = set()

    def kept(message: Message) -> Message:
        if not typed_in(message):
            return message
        if as_text or (as_text is None and not is_assistant(message) and typed_in(message) - markers):
            outcomes.add("are spelled out as text")
            return spell(message)
        outcomes.add("act as such")
        return _without_own_end(tokenizer, message)

    row = row.with_messages(kept)
    if as_text is not False and typed_in(row.variables) - markers:
        outcomes.add("are spelled out as text")
        row = dataclasses.replace(row, variables=spell(row.variables))
    for outcome in sorted(outcomes):
        tally.count(f"have special tokens typed in a message, which {outcome}")
    return row


def _without_own_end(tokenizer: Tokenizer, message: Message) -> Message:
    """Removes an end of turn from the end of an answer, since the template adds one."""
    ends = [tokenizer.decode([token]) for token in tokenizer.turn_end_ids]
    text = message["content"].rstrip() if isinstance(message.get("content"), str) else ""
    end = next(filter(text.endswith, ends), None) if is_assistant(message) else None
    return {**message, "content": text.removesuffix(end)} if end else message


def is_empty(completion: str | Chat) -> bool:
    if isinstance(completion, str):
        return not completion.strip()
    return not any(calls_of(message) or not _is_blank(message.get("content", "")) for message in completion)


def _is_blank(content: Any) -> bool:
    if isinstance(content, list):
        return all(
            isinstance(part, dict) and part.get("type") == "text" and not part["text"].strip() for part in content
        )
    return not str(content).strip()
