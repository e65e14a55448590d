"""Tools, environments and scripted turns, shared by the tests of agents."""

import asyncio
import json
from unittest import mock

from tests import rl_runs
from trainer.sampling.sampler import Completion, Sampler

TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n"
    "{% for tool in tools %}{{ tool.function.name }}: {{ tool.function.description }}{% endfor %}<|im_end|>\n"
    "{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
EVERY_TURN_CALLS = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "repeats": True,
            "content_args": {"strip": False},
            "transform": {"type": "function", "function": {"name": "echo", "arguments": {"text": "{content}"}}},
        }
    },
}
"""With this response template even a random model uses a tool."""


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


def echo(text: str) -> str:
    """Repeats.

    Args:
        text: What to repeat.
    """
    return text


def broken() -> str:
    """Fails."""
    raise RuntimeError("out of order")


async def later(text: str) -> dict:
    """Answers after a while.

    Args:
        text: Any.
    """
    await asyncio.sleep(0.01)
    return {"said": text}


class Counter:
    def reset(self, start=0, **row):
        self.count = start
        return f" It is {start}."

    def increase(self, by: int) -> int:
        """Counts up.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    def get_reward(self):
        return self.count / 10


class Parity:
    """Rewards each turn whose length is even, and is done after an empty one."""

    def reset(self, kind, **row):
        return f"It is {kind}."

    def step(self, text):
        return f"is {len(text)}", float(len(text) % 2 == 0), not text, {}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def turn_ids(tokenizer, text):
    """A token for each character, which is not how the tokenizer would split the text."""
    return [token for character in text for token in tokenizer.encode(character, add_special_tokens=False)] + [2]


def scripted(scripts):
    """In this context, job `i` says the turns of `scripts[i]`, as far as the limits let it."""

    def run_jobs(sampler, params, prompts, jobs, *, partner, **options):
        used, waiting = [0] * len(jobs), list(range(len(jobs)))
        turns = [iter(scripts[job % len(scripts)]) for job in waiting]
        while waiting:
            listening = []
            for job in waiting:
                ids = turn_ids(sampler.tokenizer, next(turns[job]))
                ids = ids[: sampler.max_new_tokens - used[job]][: partner.max_turn_tokens]
                used[job] += len(ids)
                if partner.hear(job, Completion(ids, "", ids[-1] == 2, [0.0] * len(ids))):
                    listening.append(job)
            replies = dict(zip(listening, partner.replies(listening), strict=True))
            waiting = [job for job in listening if replies[job]]
            for job in waiting:
                used[job] += len(replies[job])

    return mock.patch.object(Sampler, "run_jobs", run_jobs)


def agent_run(model, workdir, data, loss=None, **changes):
    settings = {"chat_template": TOOL_TEMPLATE, "max_new_tokens": 60, "microbatch_tokens": 256, "max_length": 64}
    return rl_runs.make_run(model, workdir, loss, settings | {"reward_weights": {}} | data, **changes)
