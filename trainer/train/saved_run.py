"""Builds a trainer for the commands that use its weights and don't train: a saved run's, or any config's."""

import contextlib
import functools
import glob
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from trainer import config
from trainer.checkpoints.reading import FROZEN_PREFIX, Checkpoint
from trainer.checkpoints.steps import reading_step
from trainer.config.listing import missing_secrets
from trainer.core import trees
from trainer.core.quantized import regrouped
from trainer.core.trees import Tree
from trainer.data.inputs import Inputs
from trainer.errors import ConfigError, ModelError
from trainer.models.hooks import INITIAL_WEIGHTS
from trainer.runs.directory import RunDirectory
from trainer.runs.record import changed
from trainer.system import console, files
from trainer.train.predicting import Predicting
from trainer.train.results import Results, Step
from trainer.train.runner import StepRunner
from trainer.train.sharding import ShardingStrategy, placed_shapes, sharding_for_inference
from trainer.train.trainer import Trainer, build_trainer


class Opened:
    """A config with its overrides, and the weights that go with it. Here those are the initial ones."""

    directory: RunDirectory | None = None

    def __init__(self, overrides: Sequence[str]) -> None:
        self.overrides = list(map(_with_absolute_path, overrides))

    def config_with(self, overrides: Sequence[str]) -> config.Node:
        """A new copy of the config, with these overrides after its own."""
        raise NotImplementedError

    @functools.cached_property
    @console.doing("Opening the model")
    def trainer(self) -> Trainer:
        return build_trainer(self.config_with([]))

    def where_launched(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def check_secrets(self) -> None:
        """Raises if evaluating may need a password or an API key that is not known."""

    def choose_step(self, step: Step) -> int:
        if step not in (None, 0):
            raise ConfigError("--step goes with a run. A model has only one set of weights.")
        return 0

    def predictions(self, inputs: Inputs, step: int, sampling: Mapping[str, Any]) -> Iterator[Any]:
        """Gives what `Trainer.predict` does, one row at a time."""
        return self._predicting.start(inputs, step, None, sampling)[1]

    def runner(self, step: int) -> StepRunner:
        """Runs the model after `step` updates, on the devices that are here."""
        return self._predicting.runner(step)

    @functools.cached_property
    def _predicting(self) -> Predicting:
        trainer, fields = self.trainer, [override.partition("=")[0] for override in self.overrides]
        keep = [field.removeprefix("train_ds.") for field in fields if field.startswith("train_ds.")]
        return Predicting(trainer.trainstep, trainer.train_ds, Results(self.directory, trainer.checkpointer), keep)

    @property
    def sharding(self) -> ShardingStrategy:
        """A mesh that fits the devices here, whichever mesh the run had."""
        return sharding_for_inference(self.trainer.sharding)


class SavedRun(Opened):
    """Opening a run executes the code that its config names, so trust it as you would trust a Python file."""

    directory: RunDirectory

    def __init__(self, folder: str, overrides: Sequence[str] = (), *, without_data: bool = False) -> None:
        """With `without_data`, the pipeline is given what it learned in training, so it need not read its files."""
        super().__init__(overrides)
        self.directory = RunDirectory(folder)
        self.record = self.directory.read_record()
        self._learned = self.record.get("learned", {}) if without_data else {}
        self._steps_in_use = contextlib.ExitStack()
        weakref.finalize(self, self._steps_in_use.close)

    @contextlib.contextmanager
    def where_launched(self) -> Iterator[None]:
        """Changes to the directory that the run was launched from, so that the config's relative paths work."""
        there = self.record["launched_in"]
        with contextlib.chdir(there if os.path.isdir(there) else "."):
            try:
                yield
            except ModelError as error:
                base = config.flatten(self.record["config"]).get("model.pretrained")
                if not base or os.path.isdir(os.path.expanduser(base)):
                    raise
                raise ModelError(f"{error}\nIf {base} has moved, add --cfg.model.pretrained=FOLDER.") from None

    def config_with(self, overrides: Sequence[str]) -> config.Node:
        if self.record["config"] is None:
            raise ConfigError(f"{self.directory} was trained without a config, so this command can't build it.")
        cfg = config.from_json(self.record["config"], self.record["module_files"])
        cfg.workdir, cfg.num_train_steps = str(self.directory), self.record["total_steps"]
        for name, value in self._learned.items():
            with contextlib.suppress(ConfigError):  # The pipeline may be made by a function with other arguments.
                setattr(cfg.train_ds, name, value)
        return config.override(cfg, [*self.overrides, *overrides])

    @functools.cached_property
    def trainer(self) -> Trainer:
        for name, file in self.record["module_files"].items():
            if os.path.isfile(file) and files.file_digest(files.absolute(file)) != self.record["modules"][name]:
                console.say(f"{file} has been edited since the run used it.")
        with console.doing("Opening the run"):
            trainer = build_trainer(self.config_with([]))
        for name in changed(self.record["model"], trainer.trainstep.bound_model.weights.fingerprints()):
            if not name.startswith(INITIAL_WEIGHTS):
                raise ConfigError(
                    f"the {name} of the model are no longer those that {self.directory} was trained with."
                )
            console.say("The model's initial weights have changed since the run. Its own checkpoints are not affected.")
        return trainer

    def check_secrets(self) -> None:
        hidden = missing_secrets(self.config_with([]))
        if missing := [path for path in hidden if not path.startswith(("writers", "callbacks"))]:
            flags = " ".join(f"--cfg.{path}=..." for path in missing)
            raise ConfigError(f"a run stores no secrets, so give them again: {flags}")

    def choose_step(self, step: Step) -> int:
        """Returns the number of a saved step. A live run does not prune it for as long as this object exists."""
        with self.where_launched():
            number = Results(self.directory, self.trainer.checkpointer).choose(step)
        return self._steps_in_use.enter_context(reading_step(self.directory.checkpoints, number))

    @console.doing("Loading the weights")
    def params(self, step: int) -> Tree:
        """All weights after `step` updates, averaged if the run averaged them, and spread over the devices."""
        checkpoint = Checkpoint(self.directory.checkpoints, step)
        saved = checkpoint.arrays
        trained = "ema." if any(name.startswith("ema.") for name in saved) else "params."
        paths = {
            name: name.removeprefix(top) for top in (trained, FROZEN_PREFIX) for name in saved if name.startswith(top)
        }
        shapes = {name: jax.ShapeDtypeStruct(saved[name]["shape"], saved[name]["dtype"]) for name in paths}
        arrays = checkpoint.load(placed_shapes(shapes, self.sharding))
        return regrouped(trees.unflatten({paths[name]: array for name, array in arrays.items()}))


def _with_absolute_path(override: str) -> str:
    """A path in an override is relative to the current directory, and not to where the run was launched."""
    field, _, value = override.partition("=")
    is_path = field.endswith(("path", "pretrained", "tokenizer")) and glob.glob(value)
    return f"{field}={os.path.abspath(value)!r}" if is_path else override
