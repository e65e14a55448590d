"""A run's directory, opened to use its weights and not to train on."""

import contextlib
import dataclasses
import functools
import glob
import os
import weakref
from collections.abc import Iterator, Sequence

import jax

from trainer import config
from trainer.checkpoints.reading import FROZEN_PREFIX, Checkpoint
from trainer.checkpoints.steps import reading_step
from trainer.core import trees
from trainer.core.trees import Tree
from trainer.errors import ConfigError, ModelError
from trainer.models.hooks import INITIAL_WEIGHTS, hooks_of
from trainer.runs import directory as workdir
from trainer.runs import record as experiment
from trainer.system import console, files
from trainer.train.initialize import placed_shapes
from trainer.train.sharding import ShardingStrategy
from trainer.train.trainer import Trainer, build_trainer


class SavedRun:
    """Opening one runs the code that its config names, so trust it as you would a Python file."""

    def __init__(self, folder: str, overrides: Sequence[str] = ()) -> None:
        self.folder = files.absolute(folder)
        self.record = workdir.read_record(self.folder)
        self._overrides = list(map(_with_absolute_path, overrides))
        self._steps_in_use = contextlib.ExitStack()
        weakref.finalize(self, self._steps_in_use.close)

    @contextlib.contextmanager
    def where_launched(self) -> Iterator[None]:
        """The config's relative paths mean what they meant then, if that directory is still there."""
        there = self.record["launched_in"]
        with contextlib.chdir(there if os.path.isdir(there) else "."):
            try:
                yield
            except ModelError as error:
                base = config.flatten(self.record["config"]).get("model.pretrained")
                if not base or os.path.isdir(os.path.expanduser(base)):
                    raise
                raise ModelError(f"{error}\nIf {base} has moved, add --cfg.model.pretrained=FOLDER.") from None

    @functools.cached_property
    def trainer(self) -> Trainer:
        if self.record["config"] is None:
            raise ConfigError(f"{self.folder} was trained without a config, so its model can't be built again from it.")
        cfg = config.from_json(self.record["config"], self.record["module_files"])
        for name, file in self.record["module_files"].items():
            if os.path.isfile(file) and files.file_digest(files.absolute(file)) != self.record["modules"][name]:
                console.say(f"{file} has been edited since the run used it.")
        cfg.workdir, cfg.num_train_steps = str(self.folder), self.record["total_steps"]
        trainer = build_trainer(config.override(cfg, self._overrides))
        for name in experiment.changed(self.record["model"], hooks_of(trainer.trainstep.model).fingerprints()):
            if name != INITIAL_WEIGHTS:
                raise ConfigError(f"the {name} of the model are no longer those that {self.folder} was trained with.")
            console.say("The model's initial weights have changed since the run. Its own checkpoints are not affected.")
        return trainer

    def choose_step(self, step: int | None) -> int:
        """`step`, or the newest. A live run does not prune it for as long as this object exists."""
        return self._steps_in_use.enter_context(reading_step(self.folder / "checkpoints", step))

    def params(self, step: int) -> Tree:
        """All weights after `step` updates, averaged if the run averaged them, and spread over the devices."""
        checkpoint = Checkpoint(self.folder / "checkpoints", step)
        saved = checkpoint.arrays
        trained = "ema." if any(name.startswith("ema.") for name in saved) else "params."
        paths = {
            name: name.removeprefix(top) for top in (trained, FROZEN_PREFIX) for name in saved if name.startswith(top)
        }
        shapes = {name: jax.ShapeDtypeStruct(saved[name]["shape"], saved[name]["dtype"]) for name in paths}
        arrays = checkpoint.load(placed_shapes(shapes, self.sharding))
        return trees.unflatten({paths[name]: array for name, array in arrays.items()})

    @property
    def sharding(self) -> ShardingStrategy:
        """Whatever mesh the run had, one that fits the devices here."""
        return dataclasses.replace(self.trainer.sharding, dp=1, fsdp=jax.device_count(), tp=1, sp=1)


def _with_absolute_path(override: str) -> str:
    """A path that is given now is meant from here, not from where the run was launched."""
    field, _, value = override.partition("=")
    is_path = field.endswith(("path", "pretrained", "tokenizer")) and glob.glob(value)
    return f"{field}={os.path.abspath(value)!r}" if is_path else override
