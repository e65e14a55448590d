"""An episode, as rewards, metrics and logs see it. A single completion is the shortest one."""

import collections
import dataclasses
import enum
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainer.data.chat.tool_calls import Message
from trainer.data.images.packing import ImageInfo
from trainer.data.images.reading import thumbnail
from trainer.data.tasks.prompts import Prompt

THOUGHT_START = r"(<[\w:]*think(ing)?>|\[THINK\]|<\|channel>thought)"
_OPEN_THOUGHT = re.compile(rf"{THOUGHT_START}\s*\Z")
_SHARES_OF_CALLS = ("failure", "malformed", "unknown_name", "timeout")


class Ending(enum.StrEnum):
    """Why an episode ended."""

    ANSWERED = "answered"
    DONE = "done"
    TURN_LIMIT = "turn_limit"
    TOKEN_LIMIT = "token_limit"
    RESULT_TOO_LONG = "result_too_long"


@dataclasses.dataclass(eq=False)
class Episode:
    """All that followed a prompt: the model's turns, and the replies between them.

    Attributes:
        row: The prompt as the model saw it, with the rest of its row.
        ids: The tokens of the turns, as they were sampled, and of the replies.
        mask: 1 for each sampled token, and 0 for the others.
        log_probs: The sampler's log-probability of each sampled token.
        messages: The turns and the replies.
        texts: Each of those as text. A turn's is all of it, thoughts and calls included.
        images: The images in the replies.
        environment: The environment's object. Only the first host has it.
        rewards: What the environment gave, under the name of its class.
        counts: The numbers of its turns, of its calls, and of what went wrong with them.
    """

    row: Prompt
    ids: list[int] = dataclasses.field(default_factory=list)
    mask: list[int] = dataclasses.field(default_factory=list)
    log_probs: list[float] = dataclasses.field(default_factory=list)
    messages: list[Message] = dataclasses.field(default_factory=list)
    texts: list[str] = dataclasses.field(default_factory=list)
    images: list[ImageInfo] = dataclasses.field(default_factory=list)
    ending: Ending = Ending.ANSWERED
    environment: Any = None
    rewards: dict[str, float] = dataclasses.field(default_factory=dict)
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add(self, ids: Sequence[int], messages: Sequence[Message], texts: Sequence[str], *, sampled: bool) -> None:
        self.ids += ids
        self.mask += [int(sampled)] * len(ids)
        self.messages += messages
        self.texts += texts

    @property
    def completion(self) -> str | list[Message]:
        """The episode in the form of its prompt: a string, or for a chat its messages."""
        return self.text if isinstance(self.row.prompt, str) else self.messages

    @property
    def text(self) -> str:
        """The one turn as it is, or else the transcript."""
        return self.texts[0] if len(self.texts) == 1 else self.transcript

    @property
    def transcript(self) -> str:
        speakers = (" ".join(filter(None, [message["role"], message.get("name")])) for message in self.messages)
        return "\n".join(f"[{speaker}] {text}" for speaker, text in zip(speakers, self.texts, strict=True))

    @property
    def all_images(self) -> list[ImageInfo]:
        """Those of the prompt, and then those of the replies."""
        return [*self.row.images, *self.images]

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return sum(self.mask)

    @property
    def is_cut(self) -> bool:
        return self.ending == Ending.TOKEN_LIMIT


def distinct_prompts(episodes: Sequence[Episode], group_size: int) -> tuple[list[Prompt], list[int]]:
    """Each group's prompts, and each episode's index among them. An environment may start a group in several ways."""
    found: dict[tuple[object, ...], tuple[int, Prompt]] = {}
    prompt_of = []
    for index, row in enumerate(episode.row for episode in episodes):
        key = index // group_size, *row.ids, *(image["digest"] for image in row.images)
        prompt_of.append(found.setdefault(key, (len(found), row))[0])
    return [row for _, row in found.values()], prompt_of


def thumbnails(images: Sequence[Sequence[ImageInfo]]) -> list[list[str]]:
    """Small copies for a report, in the same arrangement. Each distinct image is read once."""
    distinct = {image["digest"]: image["reference"] for each in images for image in each}
    small = {digest: thumbnail(reference) for digest, reference in distinct.items()}
    return [[small[image["digest"]] for image in each] for each in images]


def agent_metrics(episodes: Sequence[Episode], *, with_tools: bool) -> dict[str, float]:
    """How long an agent's episodes were, how they ended, and what became of their calls."""
    counts = sum((episode.counts for episode in episodes), collections.Counter[str]())
    metrics = {"episodes/mean_turns": counts["turns"] / len(episodes)}
    for ending in Ending:
        metrics[f"episodes/{ending}_ratio"] = float(np.mean([episode.ending == ending for episode in episodes]))
    metrics["episodes/cut_turn_ratio"] = counts["cut_turns"] / max(1, counts["turns"])
    metrics["episodes/cut_reply_ratio"] = counts["cut_replies"] / max(1, counts["replies"])
    if with_tools:
        metrics["tools/call_frequency"] = counts["calls"] / len(episodes)
        metrics |= {f"tools/{name}_frequency": counts[name] / max(1, counts["calls"]) for name in _SHARES_OF_CALLS}
    return metrics


def last_turn(completion: str | Sequence[Message]) -> Message:
    """The model's last message. An episode may end with a reply that left no room for another turn."""
    if isinstance(completion, str):
        return {"content": completion}
    return next((message for message in completion[::-1] if message.get("role") == "assistant"), completion[-1])


def last_text(text_or_chat: str | Sequence[Mapping]) -> str:
    if isinstance(text_or_chat, str):
        return text_or_chat
    content = text_or_chat[-1].get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def opening(text: str, prompt: str | Sequence[Message] = "") -> str:
    """The end of `text` that belongs to the model's turn: an open thought, or the start of an answer in `prompt`."""
    start = len(text)
    if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        answer = last_text(prompt).strip()  # A template may have trimmed it.
        if text.rstrip().endswith(answer):
            start = text.rindex(answer)
    thought = _OPEN_THOUGHT.search(text, 0, start)
    return text[thought.start() if thought else start :]
