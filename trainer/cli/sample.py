"""`python -m trainer sample RUN "prompt" ...`"""

import dataclasses

import numpy as np

from trainer.cli.flags import Parser
from trainer.summaries.answers import Answers
from trainer.system import console, runtime
from trainer.tokens.layout import sequence_layout
from trainer.train.saved_run import SavedRun


def run(argv: list[str]) -> None:
    parser = Parser(prog="python -m trainer sample", description="Shows a model's answers before and after training.")
    parser.add_argument("run", metavar="RUN", help="a run's directory")
    parser.add_argument("prompts", metavar="PROMPT", nargs="+")
    parser.add_argument("--step", type=int, help="by default the newest")
    parser.add_argument("--plain", action="store_true", help="continue the text, instead of using the chat template")
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument("--top_p", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    flags, overrides = parser.parse(argv)
    runtime.enable_compilation_cache()
    saved = SavedRun(flags.run, overrides)
    step = saved.choose_step(flags.step)
    with saved.where_launched():
        trainstep = dataclasses.replace(saved.trainer.trainstep, sharding=saved.sharding)
        options = {name: getattr(flags, name) for name in ("plain", "max_new_tokens", "temperature", "top_p", "seed")}
        answers = Answers(prompts=flags.prompts, model=trainstep.model, train_ds=saved.trainer.train_ds, **options)
        after = answers.decode(answers.generate(saved.params(step)))
        row = sequence_layout([0, 0]) | {"segment_ids": np.ones(2, np.int32)}
        initial = trainstep.init({name: column[None] for name, column in row.items()}, skip_optimizer=True)
        before = answers.decode(answers.generate(initial.all_params))
    for texts in zip(flags.prompts, before, after, strict=True):
        for title, text in zip(("prompt", "before training", f"after {step:,} updates"), texts, strict=True):
            console.say(console.quoted(title, text))
        console.say("")
