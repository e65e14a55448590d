"""`python -m trainer sample RUN "prompt" ...`"""

import argparse
from typing import Any

from trainer.cli.flags import Parser, step_or_best
from trainer.data.predictors import language_model_params
from trainer.data.tasks.chat_pipeline import encode_question, reads_chats
from trainer.data.token_pipeline import tokenizer_of
from trainer.models.decoder.model import as_decoder
from trainer.sampling.settings import SamplingSettings
from trainer.system import console, runtime
from trainer.train.saved_run import SavedRun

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
    parser = Parser(prog="python -m trainer sample", description="Shows a model's answers before and after training.")
    parser.add_argument("run", metavar="RUN", help="a run's directory")
    parser.add_argument("prompts", metavar="PROMPT", nargs="+")
    parser.add_argument("--step", type=step_or_best, help="a number, best or last; by default as in the export")
    parser.add_argument("--plain", action="store_true", help="continue the text, even if the run was trained on chats")
    add_sampling_flags(parser)
    flags, overrides = parser.parse(argv)
    runtime.enable_compilation_cache()
    saved = SavedRun(flags.run, overrides)
    step = saved.choose_step(flags.step)
    with saved.where_launched():
        as_decoder(saved.trainer.trainstep.model)
        pipeline, options = saved.trainer.train_ds, sampling_options(flags)
        seed = options.pop("seed", 0)
        sampler = saved.runner(step).sampler(tokenizer_of(pipeline), SamplingSettings(**options))
        as_chat = _was_trained_on_chats(saved) and not flags.plain
        prompts = [encode_question(pipeline, prompt, as_chat=as_chat) for prompt in flags.prompts]
        after = sampler(language_model_params(saved.runner(step)), prompts, seed=seed)
        before = sampler(language_model_params(saved.runner(0)), prompts, seed=seed)
    for prompt, *answers in zip(flags.prompts, before, after, strict=True):
        console.say(console.quoted("prompt", prompt))
        for title, answer in zip(("before training", f"after {step:,} updates"), answers, strict=True):
            console.say(console.quoted(title, answer.text))
        console.say("")
    if cut := sum(not answer.ended for answer in (*before, *after)):
        console.say(f"{cut} of {2 * len(prompts)} answers were cut at --max_new_tokens={sampler.max_new_tokens}.")


def _was_trained_on_chats(saved: SavedRun) -> bool:
    """A run stores the form of its data, which may be gone by now. Only the oldest runs need it read again."""
    pipeline, learned = saved.trainer.train_ds, saved.record.get("learned")
    if learned is None:
        return reads_chats(pipeline)
    return learned.get("use_chat_template", False) or getattr(pipeline, "use_chat_template", False)
