"""Tokenizes a row, and finds where its prompt ends."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any

from trainer.data.chat.messages import Chat, is_assistant, is_system, text_of
from trainer.data.chat.rows import Row, shared_length
from trainer.data.chat.tokenizer import Message, Tokenizer
from trainer.errors import ConfigError, DataError

# Private-use characters: put in a message's place, they show which text is the template's own.
_PROBES = ("\ue000", "\U000f0000")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Split:
    """A row's token ids.

    Attributes:
        prompt: The ids that the prompt alone shares with every prompt plus completion.
        completions: The ids that follow.
        unmatched: The rest of the prompt's ids when it is tokenized alone. Usually empty.
        has_emptied_turn: Whether the chat template shows nothing of an answer that would be trained.
    """

    prompt: list[int]
    completions: tuple[list[int], ...]
    unmatched: list[int]
    has_emptied_turn: bool = False

    @property
    def whole_prompt(self) -> list[int]:
        """The prompt's ids when it is tokenized alone, which are those that a model continues."""
        return self.prompt + self.unmatched

    @property
    def length(self) -> int:
        """The length of the prompt plus the longest completion, which is what `max_length` limits."""
        return len(self.prompt) + max(map(len, self.completions))


def split(tokenizer: Tokenizer, row: Row) -> Split:
    """Tokenizes prompt and completion together, since tokens can merge across the join."""
    prompt = _encode_prompt(tokenizer, row, _expand(render_prompt(tokenizer, row), row)[0])
    sequences = [_encode_whole(tokenizer, row, completion) for completion in row.completions]
    end = min((shared_length(prompt, sequence) for sequence in sequences), default=len(prompt))
    return Split(prompt=prompt[:end], completions=tuple(ids[end:] for ids in sequences), unmatched=prompt[end:])


def encode_with_eos(tokenizer: Tokenizer, text: str, *, even_if_present: bool = False) -> list[int]:
    """Encodes plain text with the tokenizer's special tokens, and adds EOS unless the text ends with it."""
    return list(stream_with_eos(tokenizer, text, even_if_present=even_if_present))


def stream_with_eos(tokenizer: Tokenizer, text: str, *, even_if_present: bool = False) -> Iterator[int]:
    """Yields the ids of `encode_with_eos` one by one. A text that ends in EOS and a newline gets no second EOS."""
    if tokenizer.eos_id is None:
        raise ConfigError(f"The tokenizer of {tokenizer.name} has no EOS token to end a text with.")
    is_ended = text[-200:].rstrip().endswith(tokenizer.hf.eos_token) and not tokenizer.hf.split_special_tokens
    end = [] if is_ended and not even_if_present else [tokenizer.eos_id]
    return itertools.chain(tokenizer.stream(text, append_eos=False), end)


def render_prompt(tokenizer: Tokenizer, row: Row) -> str:
    """Returns the text that the model continues, with placeholders not yet expanded."""
    if isinstance(row.prompt, str):
        return row.prompt
    if row.answer_start is not None:
        return _render_started_answer(tokenizer, row, row.answer_start)
    if row.prompt:
        return tokenizer.render(row.prompt, add_generation_prompt=True, **row.variables)
    # Templates can't render an empty chat, so take what they put before an opening answer.
    first, second = (tokenizer.render([{"role": "assistant", "content": text}], **row.variables) for text in _PROBES)
    return first[: shared_length(first, second)]


def prompt_frame(tokenizer: Tokenizer, row: Row, tokens: Split) -> tuple[int, int]:
    """Counts the tokens at the start and at the end of the prompt that are not part of the conversation itself.

    In a string, that is only BOS. In a chat, the start is the system message, the tools and the header after them, and
    the end is the generation prompt. The second count is negative if `tokens.unmatched` reaches back into a message.
    """
    if isinstance(row.prompt, str):
        return int(tokens.prompt[:1] == [tokenizer.bos_id]), 0
    said = [i for i, message in enumerate(row.prompt) if not is_system(message)]
    if not said:
        return len(tokens.prompt), 0
    messages = [probe(message) if i in (said[0], said[-1]) else message for i, message in enumerate(row.prompt)]
    probed = tokenizer.encode_rendered(render_prompt(tokenizer, dataclasses.replace(row, prompt=tuple(messages))))
    head = shared_length(tokens.prompt, probed)
    return head, shared_length(tokens.whole_prompt[head:][::-1], probed[::-1]) - len(tokens.unmatched)


def placeholder_spans(tokenizer: Tokenizer, row: Row) -> list[range]:
    """Returns the positions that each expanded placeholder takes in the prompt's tokens."""
    if not row.placeholders:
        return []
    text, spans = _expand(render_prompt(tokenizer, row), row)
    ids = _encode_prompt(tokenizer, row, text)

    def position(character: int) -> int:
        return shared_length(ids, _encode_prompt(tokenizer, row, text[:character]))

    return [range(position(span.start), position(span.stop)) for span in spans]


def _render_started_answer(tokenizer: Tokenizer, row: Row, start: Message) -> str:
    text = text_of(start)
    if text.lstrip().startswith("<think>") and "</think>" not in text:
        # A template would take an unfinished thought for the answer, and put an empty thought before it.
        header = render_prompt(tokenizer, dataclasses.replace(row, answer_start=None))
        return re.sub(r"<think>\s*(</think>\s*)?$", "", header) + text
    return tokenizer.template.render_unfinished((*row.messages, start), row.variables)


def _render_whole(tokenizer: Tokenizer, row: Row, chat: Chat) -> str:
    closing = tokenizer.closing(chat[-1]) if is_assistant(chat[-1]) else ""
    return tokenizer.render(chat, **row.variables) + closing


def _encode_prompt(tokenizer: Tokenizer, row: Row, text: str) -> list[int]:
    if isinstance(row.prompt, str):
        return list(tokenizer.stream(text, append_eos=False))
    return tokenizer.encode_rendered(text)


def _encode_whole(tokenizer: Tokenizer, row: Row, completion: Any) -> list[int]:
    whole = row.prompt + completion
    if isinstance(whole, str):
        return encode_with_eos(tokenizer, _expand(whole, row)[0], even_if_present=not completion)
    return tokenizer.encode_rendered(_expand(_render_whole(tokenizer, row, whole), row)[0]) if whole else []


def _expand(text: str, row: Row) -> tuple[str, list[range]]:
    """Expands as many of the placeholders as the text holds, and says which characters they became."""
    done, spans = "", []
    for placeholder in row.placeholders:
        before, found, text = text.partition(placeholder.text)
        done += before
        if not found:
            break
        spans.append(range(len(done), len(done) + len(placeholder.expansion)))
        done += placeholder.expansion
    if extra := next((placeholder.text for placeholder in row.placeholders if placeholder.text in text), None):
        raise DataError(f"the text holds {extra!r} more often than the {len(row.placeholders)} times expected.")
    return done + text, spans


def probe(message: Message) -> Message:
    """Replaces a message's text. Comparing the two rendered chats then shows where that text starts."""
    in_parts = isinstance(message.get("content"), list)
    return {**message, "content": [{"type": "text", "text": _PROBES[0]}] if in_parts else _PROBES[0]}
