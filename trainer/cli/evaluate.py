"""`python -m trainer eval RUN [FILE ...] [--follow]`"""

import argparse
import dataclasses
import json
import re

from trainer import config
from trainer.checkpoints.checkpointer import Checkpointer
from trainer.cli.baseline import Baseline, add_model_arguments, open_model
from trainer.cli.data_files import check_output, named_inputs
from trainer.cli.flags import Parser, step_or_best
from trainer.data.readers.hub_datasets import with_unseen_split
from trainer.errors import ConfigError
from trainer.runs.directory import RunDirectory
from trainer.runs.following import Results, Watch, follow
from trainer.runs.history import numbers_in
from trainer.summaries.base import CountsValue
from trainer.system import console, files, runtime
from trainer.train.evaluator import Evaluator
from trainer.train.saved_run import Opened, SavedRun
from trainer.train.trainer import Trainer

_READING = re.compile(r"(train|eval)_ds\.(columns|format)\b")
_ANY_ROW = {"prompt": "2 + 2 =", "completion": " 4", "anchor": "2 + 2", "positive": "4"}


def run(argv: list[str]) -> None:
    flags, overrides = _parse(argv)
    runtime.enable_compilation_cache()
    paths, overrides = named_inputs(flags.paths, overrides)
    output = flags.output and files.absolute(flags.output)
    # These say how to read the files to evaluate on. The training data is still read as it was.
    reading = [re.sub("^eval_ds", "train_ds", each) for each in overrides if paths and _READING.match(each)]
    others = [each for each in overrides if not (paths and _READING.match(each))]
    watch = Watch(RunDirectory(flags.run), flags.wait)
    if flags.follow:
        watch.wait_for_the_run()
    saved = open_model(flags, others)
    if output:
        check_output(output, paths, saved, own_start=b'{\n  "step": ')
    if isinstance(saved, Baseline):
        if flags.follow:
            raise ConfigError("--follow goes with a run.")
        paths = list(map(with_unseen_split, paths))
        saved = _with_data(saved, paths, reading)

    def show(step: int, results: Results) -> None:
        numbers = {split: numbers_in(values) for split, values in results.items()}
        for split, values in numbers.items():
            weights = f"of {flags.run}" if isinstance(saved, Baseline) else f"after {step:,} updates"
            console.say(f"{split} {weights}:\n{console.table(values)}")
            for name, value in results[split].items():
                if isinstance(value, CountsValue):
                    console.say(console.quoted(f"{split}/{name}", value.texts[0]))
        if output:
            files.write_atomically(output, json.dumps({"step": step, **numbers}, indent=2).encode())

    with saved.where_launched():
        saved.check_secrets()
        if flags.follow:
            trainer = _trainer(saved, paths, reading)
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
            show(step, _trainer(saved, paths, reading).evaluate(step))


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(
        prog="python -m trainer eval", description="Evaluates a run or a model. --cfg.PATH=VALUE changes its config."
    )
    add_model_arguments(parser)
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


def _with_data(model: Baseline, paths: list[str], reading: list[str]) -> Baseline:
    """A trainer takes its shapes from its training data, so something must stand in for that."""
    if paths:
        return model.with_overrides([f"train_ds.path={paths!r}", "eval_ds=None", *reading])
    if model.has_data:  # What a run would hold out of it is evaluated.
        return model
    if _evaluators_named_in(model.overrides):  # They bring their own data, as a HarnessEvaluator does.
        return model.answering_chats().with_overrides([f"train_ds.source={[_ANY_ROW]!r}", "eval_ds=None"])
    raise ConfigError(f"name the data to evaluate on: python -m trainer eval {model.name} FILE")


def _evaluators_named_in(overrides: list[str]) -> set[str]:
    return {match[1] for each in overrides if (match := re.match(r"evals\.(\w+)", each))}


def _trainer(saved: Opened, paths: list[str], reading: list[str]) -> Trainer:
    """The trainer, set to evaluate on `paths` if there are any."""
    trainer = saved.trainer
    try:
        _ = trainer.trainstep.sharding.mesh
    except ConfigError:
        if any(override.startswith("sharding") for override in saved.overrides):
            raise
        console.say("The run's mesh does not fit the devices here, so its weights are spread over all of them.")
        trainer = dataclasses.replace(trainer, sharding=saved.sharding)
    if paths:
        fields = {match[2] for match in map(_READING.match, reading) if match}
        how = {field: config.build(saved.config_with(reading), f"train_ds.{field}") for field in fields}
        evals = {"eval": trainer.evals.get("eval", Evaluator()).on_files(paths, **how)}
        for name in sorted(_evaluators_named_in(saved.overrides) & trainer.evals.keys() - {"eval"}):
            named = trainer.evals[name]
            evals[name] = named.on_files(paths, **how) if named.data() is trainer.eval_ds else named
        # The run's best_metric may name an evaluator that is left out here.
        trainer = dataclasses.replace(trainer, evals=evals, checkpointer=Checkpointer(), early_stopping_patience=None)
    datasets = trainer.datasets
    if not datasets.evals:
        if saved.directory is None:
            raise ConfigError("there is no data to evaluate the model on. Name a FILE after it.")
        raise ConfigError(f"{saved.directory} had no evaluation data. Name a file: python -m trainer eval RUN FILE")
    if isinstance(saved, SavedRun) and datasets.fingerprint != datasets.with_todays_hashes(saved.record)["data"]:
        train = datasets.by_split.get("train")
        if train and any(dataset.fingerprint == train.fingerprint for dataset in datasets.evals.values()):
            raise ConfigError("the training data has changed, so the run's held-out rows are not known. Name a FILE.")
        console.say("The training data is no longer what the run was trained on.")
    return trainer
