"""`python -m trainer eval RUN [FILE ...] [--follow]`"""

import argparse
import dataclasses
import json
import re

from trainer.checkpoints.checkpointer import Checkpointer
from trainer.cli.flags import Parser, step_or_best
from trainer.data.readers.hub_datasets import absolute_unless_hub_name
from trainer.errors import ConfigError
from trainer.runs.directory import RunDirectory
from trainer.runs.following import Results, Watch, follow
from trainer.runs.history import numbers_in
from trainer.system import console, files, runtime
from trainer.train.evaluator import Evaluator
from trainer.train.saved_run import SavedRun
from trainer.train.trainer import Trainer


def run(argv: list[str]) -> None:
    flags, overrides = _parse(argv)
    runtime.enable_compilation_cache()
    paths = [str(absolute_unless_hub_name(path)) for path in flags.paths]
    output = flags.output and files.absolute(flags.output)
    watch = Watch(RunDirectory(flags.run), flags.wait)
    if flags.follow:
        watch.wait_for_the_run()
    saved = SavedRun(flags.run, overrides)

    def show(step: int, results: Results) -> None:
        numbers = {split: numbers_in(values) for split, values in results.items()}
        for split, values in numbers.items():
            console.say(f"{split} after {step:,} updates:\n{console.table(values)}")
        if output:
            files.write_atomically(output, json.dumps({"step": step, **numbers}, indent=2).encode())

    with saved.where_launched():
        saved.check_secrets()
        if flags.follow:
            trainer = _trainer(saved, paths)
            for step, results in follow(
                watch,
                trainer.evaluate,
                name=flags.name or "follow",
                evaluation_data={name: dataset.selection for name, dataset in trainer.datasets.evals.items()},
                overrides=overrides,
                save_interval=saved.trainer.checkpointer.save_interval_steps,
            ):
                show(step, results)
        else:
            step = 0 if flags.step == 0 else saved.choose_step(flags.step)
            show(step, _trainer(saved, paths).evaluate(step))


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(prog="python -m trainer eval", description="Evaluates a run. --cfg.PATH=VALUE changes its config.")
    parser.add_argument("run", metavar="RUN", help="a run's directory")
    parser.add_argument("paths", metavar="FILE", nargs="*", help="the data; by default the run's own evaluation data")
    parser.add_argument("--step", type=step_or_best, help="a number, best or last; by default as in the export")
    parser.add_argument("--output", metavar="JSON", help="also write the values to this file")
    parser.add_argument("--follow", action="store_true", help="evaluate each checkpoint until the run ends")
    parser.add_argument("--name", help="with --follow: log the results as eval.NAME (default: follow)")
    parser.add_argument(
        "--wait", type=float, metavar="SECONDS", help="with --follow: how long to wait for a launch (default: 60)"
    )
    flags, overrides = parser.parse(argv)
    if flags.follow and flags.step is not None:
        raise ConfigError("--follow evaluates every checkpoint, so it takes no --step.")
    for flag in ("name", "wait"):
        if not flags.follow and getattr(flags, flag) is not None:
            raise ConfigError(f"--{flag} goes with --follow.")
    if flags.name is not None and not re.fullmatch(r"[\w-]{1,80}", flags.name):
        raise ConfigError(f"--name may hold only letters, digits, _ and -, and at most 80, not {flags.name!r}.")
    if flags.wait is not None and not flags.wait >= 0:
        raise ConfigError(f"--wait must be 0 or more, not {flags.wait}.")
    return flags, overrides


def _trainer(saved: SavedRun, paths: list[str]) -> Trainer:
    """The run's trainer, set to evaluate on `paths` if there are any."""
    trainer = saved.trainer
    try:
        _ = trainer.trainstep.sharding.mesh
    except ConfigError:
        if any(override.startswith("sharding") for override in saved.overrides):
            raise
        console.say("The run's mesh does not fit the devices here, so its weights are spread over all of them.")
        trainer = dataclasses.replace(trainer, sharding=saved.sharding)
    if paths:
        evaluator = trainer.evals.get("eval", Evaluator()).on_files(paths)
        # The run's best_metric may name an evaluator that is left out here.
        trainer = dataclasses.replace(
            trainer, evals={"eval": evaluator}, checkpointer=Checkpointer(), early_stopping_patience=None
        )
    datasets = trainer.datasets
    if not datasets.evals:
        raise ConfigError(f"{saved.directory} had no evaluation data. Name a file: python -m trainer eval RUN FILE")
    if datasets.fingerprint != datasets.with_todays_hashes(saved.record)["data"]:
        train = datasets.by_split.get("train")
        if train and any(dataset.fingerprint == train.fingerprint for dataset in datasets.evals.values()):
            raise ConfigError("the training data has changed, so the run's held-out rows are not known. Name a FILE.")
        console.say("The training data is no longer what the run was trained on.")
    return trainer
