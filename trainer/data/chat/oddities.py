"""Counts things in a row that affect training and that its author may not have intended."""

import dataclasses
import functools
from typing import Any

from trainer.data.chat.messages import Chat, is_assistant, map_strings, strings_in, weight_of
from trainer.data.chat.rows import Row
from trainer.data.chat.splitting import Split
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.chat.tool_calls import Message, calls_of
from trainer.data.example import Tally

__all__ = ["count_odd_turns", "count_unknown_characters", "is_empty", "with_typed_tokens"]


def count_unknown_characters(tokenizer: Tokenizer, tokens: Split, tally: Tally) -> None:
    hf = tokenizer.hf
    unknown = hf.unk_token_id  # A tokenizer that can encode any text reuses another special token here.
    if any(unknown in ids for ids in (tokens.prompt, *tokens.completions)) and "unk" in hf.unk_token.lower():
        tally.count(f"have characters that the tokenizer turns into {hf.unk_token}")


def count_odd_turns(row: Row, tally: Tally, *, assistant_turns_only: bool) -> None:
    """Counts empty turns, weighted turns, and turns in a completion that are not the assistant's."""
    answers = [message for chat in row.chats for message in chat[len(row.prompt) :]]
    if any(is_empty((message,)) for message in (*row.messages, *(answers if len(answers) > 2 else ()))):
        tally.count("have an empty message")
    weights = [(weight_of(message), is_assistant(message)) for message in (*row.messages, *answers)]
    if any(weight == 0 and is_answer for weight, is_answer in weights):
        tally.count("have an answer that is marked not to be trained, and is context only")
    if any(weight not in (None, 0, 1) and is_answer for weight, is_answer in weights):
        tally.count("have an answer with a weight other than 0 or 1, which is taken as 1")
    if any(weight_of(message) and not is_assistant(message) for message in row.messages):
        tally.count("have a weight on a turn that is not the assistant's, which is not trained")
    if others := [message for message in answers if not is_assistant(message)]:
        if assistant_turns_only or any(weight_of(message) == 0 for message in others):
            tally.count("have tool or user turns in a completion, which are context only")
        else:
            tally.count("have tool or user turns in a completion, which are trained unless assistant_turns_only=True")


def with_typed_tokens(tokenizer: Tokenizer, row: Row, tally: Tally, *, as_text: bool) -> Row:
    """Counts special tokens typed in messages. It keeps them as text, or else removes a duplicate end of turn."""
    typed = {
        token for text in strings_in([row.chats, row.variables]) for token in tokenizer.special_tokens.findall(text)
    }
    expected = {placeholder.text for placeholder in row.placeholders}
    if typed <= expected:
        return row
    if as_text:
        tally.count("have special tokens typed in a message, which are spelled out as text")
        spell = functools.partial(map_strings, functools.partial(tokenizer.as_text, but=expected))
        spelled = row.with_messages(spell)
        return dataclasses.replace(spelled, variables=spell(row.variables))
    tally.count("have special tokens typed in a message, which act as such unless special_tokens_as_text=True")
    ends = [tokenizer.decode([token]) for token in tokenizer.turn_end_ids]

    def without_own_end(message: Message) -> Message:
        text = message["content"].rstrip() if isinstance(message.get("content"), str) else ""
        end = next(filter(text.endswith, ends), None) if is_assistant(message) else None
        return {**message, "content": text.removesuffix(end)} if end else message

    return row.with_messages(without_own_end)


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
