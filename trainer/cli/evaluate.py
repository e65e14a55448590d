"""`python -m trainer eval RUN [FILE ...]`"""

import dataclasses
import json
import math

from trainer.checkpoints.checkpointer import Checkpointer
from trainer.cli.flags import Parser
from trainer.data.held_out import HeldOut
from trainer.errors import ConfigError
from trainer.system import console, files, runtime
from trainer.train.evaluator import Evaluator
from trainer.train.saved_run import SavedRun


def run(argv: list[str]) -> None:
    parser = Parser(prog="python -m trainer eval", description="Evaluates a run. --cfg.PATH=VALUE changes its config.")
    parser.add_argument("run", metavar="RUN", help="a run's directory")
    parser.add_argument("paths", metavar="FILE", nargs="*", help="the data; by default the run's own evaluation data")
    parser.add_argument("--step", type=int, help="by default the newest; 0 is the model before training")
    parser.add_argument("--output", metavar="JSON", help="also write the values to this file")
    flags, overrides = parser.parse(argv)
    runtime.enable_compilation_cache()
    saved = SavedRun(flags.run, overrides)
    step = 0 if flags.step == 0 else saved.choose_step(flags.step)
    paths = [str(files.absolute(path)) for path in flags.paths]
    with saved.where_launched():
        trainer = saved.trainer
        if paths:
            evaluator = dataclasses.replace(trainer.evals.get("eval", Evaluator()), ds=HeldOut(path=paths))
            # The run's choice of a best step may rest on an evaluator that is left out here.
            trainer = dataclasses.replace(
                trainer, evals={"eval": evaluator}, checkpointer=Checkpointer(), early_stopping_patience=None
            )
        if not trainer.datasets.evals:
            raise ConfigError(f"{flags.run} had no evaluation data. Name a file: python -m trainer eval RUN FILE")
        trained_on = saved.record["data"]
        if trainer.datasets.fingerprint != trainer.datasets.former_hashes.get(trained_on, trained_on):
            if any(
                dataset.fingerprint == trainer.datasets.train.fingerprint for dataset in trainer.datasets.evals.values()
            ):
                raise ConfigError(
                    "the training data has changed, so the run's held-out rows are not known. Name a FILE."
                )
            console.say("The training data is no longer what the run was trained on.")
        results = trainer.evaluate(step)
    numbers = {
        split: {name: value if math.isfinite(value) else None for name, value in values.items() if type(value) is float}
        for split, values in results.items()
    }
    for split, values in numbers.items():
        console.say(f"{split} after {step:,} updates:\n{console.table(values)}")
    if flags.output:
        files.write_atomically(files.absolute(flags.output), json.dumps({"step": step, **numbers}, indent=2).encode())
