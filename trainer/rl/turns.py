"""The model's whole turn, as rewards and metrics see it."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.core.trees import Tree
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.tasks.prompts import Prompt
from trainer.sampling.sampler import Completion, Sampler

THOUGHT_START = r"(<[\w:]*think(ing)?>|\[THINK\]|<\|channel>thought)"
_OPEN_THOUGHT = re.compile(rf"{THOUGHT_START}\s*\Z")


@dataclasses.dataclass(frozen=True)
class Turn:
    """What the model said after a prompt.

    Attributes:
        row: The prompt, with the rest of its row.
        ids: The sampled tokens.
        text: The whole turn as text.
        parsed: The turn as a message, if the tokenizer's `response_template` could read it.
        is_cut: Whether it reached `max_new_tokens` before it ended.
    """

    row: Prompt
    ids: list[int]
    text: str
    parsed: Mapping[str, object] | None = None
    is_cut: bool = False

    @property
    def completion(self) -> str | list[Mapping[str, object]]:
        """The turn in the form of its prompt: a string, or for a chat a list of one message."""
        if isinstance(self.row.prompt, str):
            return self.text
        return [self.parsed or {"role": "assistant", "content": self.text}]


def sample_turns(
    tokenizer: Tokenizer, sampler: Sampler, params: Tree, rows: Sequence[Prompt], n: int, **options: Any
) -> list[Turn]:
    """`n` turns for the first row, then `n` for the second, and so on. `options` are those of calling the sampler."""
    completions = sampler(params, [row.ids for row in rows], n=n, **options)
    return [turn_of(tokenizer, sampler, rows[index // n], sampled) for index, sampled in enumerate(completions)]


def turn_of(tokenizer: Tokenizer, sampler: Sampler, row: Prompt, completion: Completion) -> Turn:
    """What the prompt opened, and all that was sampled up to what ended it.

    Special tokens stay in the text. They are trained like any other, and some templates mark a thought with them.
    """
    before = sampler.text(row.ids, skip_special_tokens=False)
    sampled = sampler.answer_text(completion.ids, skip_special_tokens=False)
    parsed = _parsed(tokenizer, row, before, sampled)
    return Turn(row, completion.ids, _opening(row, before) + sampled, parsed, is_cut=not completion.ended)


def stand_in_turns(tokenizer: Tokenizer, row: Prompt, n: int, text: str) -> list[Turn]:
    """A row's `n` turns in the trial before training."""
    return [Turn(row, tokenizer.encode(text, add_special_tokens=False), text) for _ in range(n)]


def last_text(text_or_chat: str | Sequence[Mapping]) -> str:
    if isinstance(text_or_chat, str):
        return text_or_chat
    content = text_or_chat[-1].get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _opening(prompt: Prompt, text: str) -> str:
    """The end of the prompt's `text` that belongs to the model's turn: an open thought, or the start of an answer."""
    start = len(text)
    if not isinstance(prompt.prompt, str) and prompt.prompt[-1]["role"] == "assistant":
        answer = last_text(prompt.prompt).strip()  # A template may have trimmed it.
        if text.rstrip().endswith(answer):
            start = text.rindex(answer)
    thought = _OPEN_THOUGHT.search(text, 0, start)
    return text[thought.start() if thought else start :]


def _parsed(tokenizer: Tokenizer, prompt: Prompt, before: str, sampled: str) -> dict[str, object] | None:
    """The message as the tokenizer's `response_template` reads it, if there is one that can."""
    if isinstance(prompt.prompt, str) or not _describes(tokenizer.hf.response_template, before):
        return None
    tools = prompt.columns.get("tools")  # Their schemas give the arguments of a call their types.
    try:
        message = tokenizer.hf.parse_response(sampled, prefix=before, tools=tools if isinstance(tools, list) else None)
    except (ValueError, TypeError):  # The model wrote something malformed, such as half of a tool call.
        return None
    return message | {"content": message.get("content") or ""}


def _describes(response_template: Mapping | None, prompt: str) -> bool:
    """Whether it finds where the answer starts. With another chat template, it would take the prompt for the answer."""
    if not response_template:
        return False
    if pattern := response_template.get("start_anchor_pattern"):
        return re.search(pattern, prompt) is not None
    anchors = response_template["start_anchor"]
    return any(anchor in prompt for anchor in ([anchors] if isinstance(anchors, str) else anchors))
