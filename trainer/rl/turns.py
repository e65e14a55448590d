"""The model's whole turn, as rewards and metrics see it."""

import re
from collections.abc import Mapping, Sequence

from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.tasks.prompts import Prompt
from trainer.rl.scoring import Turn
from trainer.sampling.sampler import Completion, Sampler

_OPEN_THOUGHT = re.compile(r"(<[\w:]*think(ing)?>|\[THINK\]|<\|channel>thought)\s*\Z")


def sampled_turn(tokenizer: Tokenizer, sampler: Sampler, prompt: Prompt, completion: Completion) -> Turn:
    """What the prompt opened, and all that was sampled up to what ended it.

    Special tokens stay in the text. They are trained like any other, and some templates mark a thought with them.
    """
    before = sampler.text(prompt.ids, skip_special_tokens=False)
    sampled = sampler.answer_text(completion.ids, skip_special_tokens=False)
    text = _opening(prompt, before) + sampled
    message = None
    if not isinstance(prompt.prompt, str):
        message = _parsed(tokenizer, prompt, before, sampled) or {"role": "assistant", "content": text}
    return Turn(completion.ids, text, message, is_cut=not completion.ended)


def stand_in_turn(tokenizer: Tokenizer, prompt: Prompt, text: str) -> Turn:
    """A turn for the trial before training."""
    message = None if isinstance(prompt.prompt, str) else {"role": "assistant", "content": text}
    return Turn(tokenizer.encode(text, add_special_tokens=False), text, message)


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
    if not _describes(tokenizer.hf.response_template, before):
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
