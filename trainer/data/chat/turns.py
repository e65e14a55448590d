"""Finds each answer of a chat among its tokens, by rendering the chat as it stood at that answer."""

import dataclasses
import itertools

from trainer.data.chat.messages import Chat, is_assistant, is_system, is_trained, shared_length, weight_of
from trainer.data.chat.rows import Row
from trainer.data.chat.splitting import Split, probe, prompt_frame, split
from trainer.data.chat.tokenizer import Tokenizer
from trainer.errors import DataError

_SHORT_CHAT = 8  # For a chat of up to this many messages, an excerpt would save no time.


def ending_at(row: Row, chat: Chat, answer: int) -> Row:
    """Returns the row with the message at index `answer` as its completion, and without the later messages."""
    is_started = row.answer_start is not None and any(chat[answer] is side[0] for side in row.completions)
    start = row.answer_start if is_started else None
    return dataclasses.replace(row, prompt=chat[:answer], completions=(chat[answer : answer + 1],), answer_start=start)


def excerpt(row: Row, chat: Chat, answer: int, last: int) -> Row:
    """Returns a short row with the system messages, the question, the latest call, and `answer` up to `last`."""
    question = next((i for i in reversed(range(answer)) if chat[i]["role"] == "user"), None)
    if question is None:
        return ending_at(row, chat, last)
    start = next((i for i in reversed(range(question, answer)) if is_assistant(chat[i])), question + 1)
    messages = (*itertools.takewhile(is_system, chat), chat[question], *chat[start : last + 1])
    return ending_at(row, messages, len(messages) - 1)


def check_start(tokenizer: Tokenizer, turn: Row, tokens: Split) -> None:
    if tokens.unmatched and prompt_frame(tokenizer, turn, tokens)[1] < 0:
        raise DataError(
            f"can't tell where the assistant's turn after message {len(turn.prompt)} starts: the chat template "
            "changes the messages before it when it is added. Set chat_template to one with {% generation %} tags."
        )


def earlier_answers(tokenizer: Tokenizer, row: Row, tokens: Split) -> tuple[list[range], tuple[Row, Split] | None]:
    """Returns the positions of the trained answers in a whole chat's prompt, from the last to the first.

    The search stops at an answer that the template rewrites once later turns follow. That answer is the second result,
    as a row of its own with its original tokens.
    """
    (chat,), ids = row.chats, tokens.prompt + tokens.completions[0]
    spans: list[range] = []
    later, later_start = len(row.prompt), len(tokens.prompt)
    for answer in reversed([i for i, message in enumerate(row.messages) if is_trained(message)]):
        span = None
        if answer > _SHORT_CHAT and not row.placeholders:
            near = excerpt(row, chat, answer, answer), excerpt(row, chat, answer, later)
            span = _span_from_excerpts(tokenizer, *near, ids, later_start)
        if span is None:
            turn = ending_at(row, chat, answer)
            own = split(tokenizer, turn)
            if (end := _end(tokenizer, own.prompt + own.completions[0], ids)) is None:
                return spans, (turn, own)
            check_start(tokenizer, turn, own)
            span = range(len(own.prompt), end)
        spans.append(span)
        later, later_start = answer, span.start
    return spans, None


def has_context(completion: str | Chat, assistant_turns_only: bool) -> bool:
    """Whether some of a completion's turns are left out of the loss."""
    return not isinstance(completion, str) and any(
        weight_of(message) == 0 or (assistant_turns_only and not is_assistant(message)) for message in completion
    )


def completion_masks(tokenizer: Tokenizer, row: Row, tokens: Split, assistant_turns_only: bool) -> list[list[bool]]:
    """Returns a mask of the target tokens for each completion."""
    masks = []
    for side, (completion, own_ids) in enumerate(zip(row.completions, tokens.completions, strict=True)):
        mask = [True] * len(own_ids)
        if has_context(completion, assistant_turns_only):
            chat, ids = row.chats[side], tokens.prompt + own_ids
            others = tuple(message for message in chat[len(row.prompt) :] if not is_assistant(message))
            whole = [not has_context(others, assistant_turns_only)] * len(ids)
            for answer in range(len(row.prompt), len(chat)):
                if is_assistant(chat[answer]):
                    span = _span(tokenizer, row, chat, answer, ids)
                    start = len(tokens.prompt) if answer == len(row.prompt) else span.start
                    whole[start : span.stop] = [is_trained(chat[answer])] * (span.stop - start)
            mask = whole[len(tokens.prompt) :]
        masks.append(mask)
    return masks


def _span_from_excerpts(tokenizer: Tokenizer, turn: Row, later: Row, ids: list[int], later_start: int) -> range | None:
    """Finds an answer by counting back from a later one, in constant time. It returns `None` if that is unsure."""
    try:
        own, lead_up = split(tokenizer, turn), split(tokenizer, later).prompt
        check_start(tokenizer, turn, own)
    except DataError:
        return None
    end = _end(tokenizer, own.prompt + own.completions[0], lead_up)
    shift = later_start - len(lead_up)
    start = len(own.prompt) + shift
    if end is None or start < 0 or ids[start:later_start] != lead_up[len(own.prompt) :]:
        return None
    return range(start, end + shift)


def _span(tokenizer: Tokenizer, row: Row, chat: Chat, answer: int, ids: list[int]) -> range:
    """Returns an answer's positions. If later turns rewrote it, it ends at the last end token before the next turn."""
    turn = ending_at(row, chat, answer)
    own = split(tokenizer, turn)
    start, end = shared_length(own.prompt, ids), _end(tokenizer, own.prompt + own.completions[0], ids)
    if end is None and len(own.prompt) - start <= prompt_frame(tokenizer, turn, own)[1]:
        changed = (*chat[: answer + 1], probe(chat[answer + 1]), *chat[answer + 2 :])
        other = split(tokenizer, ending_at(row, changed, len(chat) - 1))
        next_text = shared_length(other.prompt + other.completions[0], ids)
        ends = {*tokenizer.turn_end_ids, *tokenizer.markers_in(tokenizer.template.before_next_question)[:1]}
        if next_text < len(ids):
            end = next((i + 1 for i in reversed(range(start, next_text)) if ids[i] in ends), None)
    if end is None:
        raise DataError(
            f"can't leave turns out of the loss: the chat template rewrites message {answer + 1}, or those "
            "before it, as the completion goes on. Move the earlier turns into the prompt."
        )
    return range(start, end)


def _end(tokenizer: Tokenizer, own_ids: list[int], ids: list[int]) -> int | None:
    """Returns where `own_ids` end in `ids`, or `None` if they are not a prefix. Trailing whitespace may differ."""
    end = shared_length(own_ids, ids)
    rest = tokenizer.decode(own_ids[end:]).strip()
    return end if not rest or tokenizer.is_closing(rest) else None
