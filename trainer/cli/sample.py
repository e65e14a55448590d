"""`python -m trainer sample RUN "prompt" ...`"""

import argparse
import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from trainer.cli.baseline import Baseline, add_model_arguments, open_model
from trainer.cli.flags import Parser, step_or_best
from trainer.core.trees import Tree
from trainer.data.example import Tally
from trainer.data.predictors import language_model_params
from trainer.data.readers import Record
from trainer.data.tasks.chat_pipeline import encode_question, reads_chats
from trainer.data.token_pipeline import tokenizer_of
from trainer.errors import ConfigError
from trainer.rl.episodes import Episode, last_text
from trainer.rl.rollouts import Rollouts
from trainer.sampling.sampler import Completion, Sampler
from trainer.sampling.settings import SamplingSettings
from trainer.system import console, files, runtime
from trainer.train.saved_run import Opened, SavedRun

Answer = Callable[[Tree], list[Completion]]
"""Answers the prompts with some weights."""

_FLAGS: dict[str, dict[str, Any]] = {
    "max_new_tokens": {
        "type": int,
        "help": f"an answer is cut after so many; {SamplingSettings.max_new_tokens} by default",
    },
    "temperature": {"type": float, "help": "0, the default, is greedy"},
    "top_k": {"type": int, "help": "draw only from this many of the most likely tokens"},
    "top_p": {"type": float, "help": "draw only from the best tokens with this total mass"},
    "min_p": {"type": float, "help": "leave out tokens under this share of the best's mass"},
    "stop": {"action": "append", "help": "a string that ends an answer; may be repeated"},
    "seed": {"type": int, "help": "the seed of the random draws"},
}


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling from a language model")
    for name, options in _FLAGS.items():
        group.add_argument(f"--{name}", **options)


def sampling_options(flags: argparse.Namespace) -> dict[str, Any]:
    """The sampling flags that were given, as `Trainer.predict` takes them."""
    return {name: value for name in _FLAGS if (value := getattr(flags, name)) is not None}


def run(argv: list[str]) -> None:
    parser = Parser(
        prog="python -m trainer sample", description="Shows a model's answers, or a run's before and after training."
    )
    add_model_arguments(parser)
    parser.add_argument("prompts", metavar="PROMPT", nargs="+", help="for an agent, also a whole row as JSON")
    parser.add_argument("--image", action="append", default=[], help="an image for every prompt; may be repeated")
    parser.add_argument("--step", type=step_or_best, help="a number, best or last; by default as in the export")
    parser.add_argument("--plain", action="store_true", help="continue the text, even if the run was trained on chats")
    add_sampling_flags(parser)
    flags, overrides = parser.parse(argv)
    runtime.enable_compilation_cache()
    saved = open_model(flags, overrides)
    if isinstance(saved, Baseline):
        saved = saved.answering_chats()
    step = saved.choose_step(flags.step)
    images = [str(files.absolute(os.path.expanduser(path))) for path in flags.image]
    with saved.where_launched():
        pipeline, options = saved.trainer.train_ds, sampling_options(flags)
        if images and not getattr(pipeline, "images", None):
            raise ConfigError("--image needs a model that reads images.")
        if missing := [path for path in images if not epath.Path(path).exists()]:
            raise ConfigError(f"--image: {missing[0]} doesn't exist.")
        seed = options.pop("seed", 0)
        agent = pipeline if isinstance(pipeline, Rollouts) and pipeline._is_agent and not flags.plain else None
        if agent:
            options = agent._episode_limits | options
        sampler = saved.runner(step).sampler(tokenizer_of(pipeline), SamplingSettings(**options))
        if agent:
            answer = _episodes(agent, sampler, flags.prompts, images, seed)
        else:
            as_chat = _was_trained_on_chats(saved) and not flags.plain
            prompts = [encode_question(pipeline, prompt, as_chat=as_chat, images=images) for prompt in flags.prompts]
            answer = functools.partial(sampler, prompts=prompts, seed=seed)
        steps = (
            {"answer": 0} if isinstance(saved, Baseline) else {"before training": 0, f"after {step:,} updates": step}
        )
        with console.doing("Sampling"):
            answers = {title: answer(language_model_params(saved.runner(each))) for title, each in steps.items()}
    for number, prompt in enumerate(flags.prompts):
        console.say(console.quoted("prompt", prompt))
        for title, completions in answers.items():
            console.say(console.quoted(title, completions[number].text))
        console.say("")
    every = [completion for completions in answers.values() for completion in completions]
    if cut := sum(not completion.ended for completion in every):
        console.say(f"{cut} of {len(every)} answers were cut at --max_new_tokens={sampler.max_new_tokens}.")


def _episodes(pipeline: Rollouts, sampler: Sampler, prompts: Sequence[str], images: list[str], seed: int) -> Answer:
    """Shows each episode from its last prompt message, which the environment may have written, to its ending."""
    rows = []
    for number, prompt in enumerate(prompts, 1):
        row: dict[str, Any] = {"prompt": prompt}
        try:
            row = json.loads(prompt) if prompt.lstrip().startswith("{") else row
        except ValueError as error:
            raise ConfigError(f"prompt {number} starts like a row, but is not JSON: {error}.") from None
        rows.append(
            pipeline._prompt_of(
                Record({**row, "images": images} if images else row, origin=f"prompt {number}"), Tally()
            )
        )

    def shown(episode: Episode) -> Completion:
        rewards = "".join(f", {name} gave {value:g}" for name, value in episode.rewards.items())
        text = f"[user] {last_text(episode.row.prompt)}\n{episode.transcript}\n({episode.ending}{rewards})"
        return Completion(episode.ids, text, ended=not episode.is_cut)

    return lambda params: list(map(shown, pipeline._agent.play(sampler, params, rows, 1, seed=seed)))


def _was_trained_on_chats(saved: Opened) -> bool:
    """A run stores the form of its data, which may be gone by now. Only the oldest runs need it read again."""
    pipeline = saved.trainer.train_ds
    learned = saved.record.get("learned") if isinstance(saved, SavedRun) else None
    if learned is None:
        return reads_chats(pipeline)
    return learned.get("use_chat_template", False) or getattr(pipeline, "use_chat_template", False)
