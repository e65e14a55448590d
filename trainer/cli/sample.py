"""`python -m trainer sample RUN "prompt" ...`"""

import dataclasses

import numpy as np

from trainer.cli.flags import Parser, step_or_best
from trainer.data.chat.prompts import tokenizer_of
from trainer.data.tasks.chat_pipeline import encode_question, reads_chats
from trainer.models.decoder.model import as_decoder
from trainer.system import console, runtime
from trainer.tokens.layout import sequence_layout
from trainer.train.precision import resolve_precision
from trainer.train.saved_run import SavedRun

_SETTINGS = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "stop")


def run(argv: list[str]) -> None:
    parser = Parser(prog="python -m trainer sample", description="Shows a model's answers before and after training.")
    parser.add_argument("run", metavar="RUN", help="a run's directory")
    parser.add_argument("prompts", metavar="PROMPT", nargs="+")
    parser.add_argument("--step", type=step_or_best, help="a number, best or last; by default as in the export")
    parser.add_argument("--plain", action="store_true", help="continue the text, even if the run was trained on chats")
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument("--top_k", type=int, help="draw only from this many of the most likely tokens")
    parser.add_argument("--top_p", type=float, default=1.0, help="draw only from the best tokens with this total mass")
    parser.add_argument("--min_p", type=float, default=0.0, help="leave out tokens under this share of the best's mass")
    parser.add_argument("--stop", action="append", default=[], help="a string that ends an answer; may be repeated")
    parser.add_argument("--seed", type=int, default=0)
    flags, overrides = parser.parse(argv)
    runtime.enable_compilation_cache()
    saved = SavedRun(flags.run, overrides)
    step = saved.choose_step(flags.step)
    with saved.where_launched():
        trainstep = dataclasses.replace(saved.trainer.trainstep, sharding=saved.sharding)
        model, pipeline = as_decoder(trainstep.model), saved.trainer.train_ds
        settings = {name: getattr(flags, name) for name in _SETTINGS}
        sampler = model.sampler(tokenizer_of(pipeline), precision=resolve_precision(trainstep.precision), **settings)
        as_chat = _was_trained_on_chats(saved) and not flags.plain
        prompts = [encode_question(pipeline, prompt, as_chat=as_chat) for prompt in flags.prompts]
        after = sampler(saved.params(step), prompts, seed=flags.seed)
        row = sequence_layout([0, 0]) | {"segment_ids": np.ones(2, np.int32)}
        initial = trainstep.init({name: column[None] for name, column in row.items()}, skip_optimizer=True)
        before = sampler(initial.all_params, prompts, seed=flags.seed)
    for prompt, *answers in zip(flags.prompts, before, after, strict=True):
        console.say(console.quoted("prompt", prompt))
        for title, answer in zip(("before training", f"after {step:,} updates"), answers, strict=True):
            console.say(console.quoted(title, answer.text))
        console.say("")
    if cut := sum(not answer.ended for answer in (*before, *after)):
        console.say(f"{cut} of {2 * len(prompts)} answers were cut at --max_new_tokens={flags.max_new_tokens}.")


def _was_trained_on_chats(saved: SavedRun) -> bool:
    """A run stores the form of its data, which may be gone by now. Only the oldest runs need it read again."""
    pipeline, learned = saved.trainer.train_ds, saved.record.get("learned")
    if learned is None:
        return reads_chats(pipeline)
    return learned.get("use_chat_template", False) or getattr(pipeline, "use_chat_template", False)
