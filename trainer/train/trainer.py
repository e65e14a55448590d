"""The root of every experiment."""

import contextlib
import dataclasses
import errno
import functools
from collections.abc import Iterator
from typing import Any

import jax
import optax

from trainer.config import Node, build
from trainer.data.dataset import Dataset
from trainer.data.inputs import Inputs
from trainer.data.pipeline import Pipeline
from trainer.data.readers import FileFormat
from trainer.errors import ConfigError, TrainingError
from trainer.runs.claim import as_begun, claim
from trainer.runs.directory import RunDirectory
from trainer.runs.record import describe
from trainer.runs.settings import Settings
from trainer.system import devices, hosts
from trainer.train.auxiliaries import AuxiliariesState
from trainer.train.experiment import Experiment
from trainer.train.loop import Run
from trainer.train.plan import Plan
from trainer.train.predicting import Predicting
from trainer.train.results import Results, Step
from trainer.train.state import TrainState
from trainer.train.unused_schedules import check_schedules_are_used

__all__ = ["Trainer"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Trainer(Experiment):
    """A data pipeline, a model, losses and an optimizer, joined by keys. It is the root of every config.

    Example:
        >>> import flax.linen as nn
        >>> class Line(nn.Module):
        ...     x: trainer.Key = "batch.x"
        ...
        ...     @nn.compact
        ...     def __call__(self, x):
        ...         return nn.Dense(1)(x)
        >>> run = trainer.Trainer(
        ...     model=Line(),
        ...     train_ds=trainer.data.InMemory(data={"x": np.ones((64, 1)), "y": np.ones((64, 1))}, batch_size=8),
        ...     train_losses={"l2": trainer.losses.L2(preds="preds", targets="batch.y")},
        ...     optimizer=optax.sgd(0.1),
        ...     num_epochs=2,
        ... )
        >>> run.total_steps
        16
    """

    def train(
        self, *, config: Node | None = None, fresh: bool = False, allow_changes: bool = False
    ) -> tuple[TrainState, AuxiliariesState]:
        """Trains to the end, going on from the newest checkpoint in `workdir`. Returns the last update's results.

        Args:
            config: What this trainer was built from, to record in `workdir` and to compare with what is there.
            fresh: Move a run that is in `workdir` aside and start again.
            allow_changes: Go on from a run in `workdir` even if its settings, data or code differ.
        """
        results, directory = self._results, self._results.directory
        if config and directory and not fresh and (begun := as_begun(config, directory)) is not config:
            trainer = dataclasses.replace(build_trainer(begun), workdir=self.workdir)
            return trainer.train(config=begun, allow_changes=allow_changes)
        settings = self._settings if directory else None  # Before the check, which may call a reward with a memory.
        self.check()
        learned = self.train_ds.learned_fields() if isinstance(self.train_ds, Pipeline) else {}
        # This frees the devices' memory for the new run.
        results.run_in_memory, results.learned_in_memory = None, learned
        vars(self).pop("_predicting", None)
        with _explaining_exhaustion():
            if directory is None or settings is None:
                results.run_in_memory = Run(self._plan, None, {})
                return results.run_in_memory.train()
            data = self.datasets.record | {"learned": learned}
            record = describe(config, settings, self._plan.trainstep.bound_model, data, self.total_steps)
            former = self.datasets.former_hashes
            with hosts.entered_on_first(
                claim(directory, record, fresh=fresh, allow_changes=allow_changes, former_hashes=former)
            ):
                return Run(self._plan, directory, record).train()

    def history(self) -> list[dict[str, Any]]:
        """Returns the numbers that the run has logged, in a form that `pandas.DataFrame(...)` takes.

        They are read from `workdir`, so they cover every launch and the results of `eval --follow`. Without a
        `workdir`, they are those of the last call of `train`.

        Returns:
            A dictionary for each step and split, in order of step. It has `step`, `split`, and values such as
            `losses/total`. A value that is not finite is `None`.
        """
        return self._results.history()

    def restore(self, step: Step = None) -> TrainState:
        """Loads the state at a step. It changes neither the run nor the step that other methods use by default.

        Args:
            step: The number of a saved step, 0 for the state before training, `"last"`, or `"best"` by
                `checkpointer.best_metric`. By default it is the best if that is set, and otherwise the last. Without a
                `workdir`, only the last step is kept.

        Returns:
            The whole state. `state.for_inference.all_params` are the weights that are evaluated and exported.
        """
        with _explaining_exhaustion():
            return self._results.state(self._results.choose(step), lambda: self._plan.state_shapes, self.init_state)[0]

    def evaluate(self, step: Step = None) -> dict[str, dict[str, Any]]:
        """Runs every evaluator at a step. Nothing is logged, and a second call compiles nothing again.

        Args:
            step: As for `restore`.

        Returns:
            The values of each evaluator, by its name.
        """
        step, plan, data = self._results.choose(step), self._plan, self._evaluation_data
        if not data:
            self._check_data_and_keys()
        with _explaining_exhaustion():
            shapes = plan.state_shapes.replace(opt_state=None)
            state, note = self._results.state(step, lambda: shapes, self.init_state)
            if not data:
                model = plan.initial_model(state, note.get("initial_weights", {}))
                data.update(plan.evaluation_data(plan.evaluations, model))
                model.unload()
            state = state.replace(opt_state=None)
            return {name: each.run(state, data[name], lambda: None) for name, each in plan.evaluations.items()}

    def predict(
        self, inputs: Inputs, *, step: Step | TrainState = None, format: FileFormat | None = None, **sampling: Any
    ) -> Any:
        """Runs the trained model on rows that need no labels. The training files need not exist any more.

        Args:
            inputs: The path of files that `train_ds` could read; a list of dictionaries, or of bare values such as
                strings; or a dictionary of columns, a data frame or an array. Each line of a text file is a row.
            step: As for `restore`, or a state to predict with.
            format: How to read the files, if that differs from `train_ds.format`.
            **sampling: For a language model: `max_new_tokens` (128), `temperature` (0, which is greedy), `top_k`,
                `top_p`, `min_p`, `stop` and `seed`.

        Returns:
            A dictionary for each row, in order, such as `{"label": "positive", "score": 0.9, "scores": {...}}`. A row
            that was cut has `notes`. For a pipeline of arrays, it is the model's own `preds`, stacked over the rows.
        """
        with _explaining_exhaustion():
            predictor, predictions = self._predicting.start(inputs, step, format, sampling)
            return predictor.collect(list(predictions))

    def check(self) -> None:
        """Reads the data and resolves every key against the real shapes, with no weights loaded."""
        check_schedules_are_used(self)
        self._check_data_and_keys()

    def _check_data_and_keys(self) -> None:
        self.datasets.describe()
        self._plan.check()
        self._plan.describe()

    def init_state(self) -> TrainState:
        """The state before the first update."""
        return self._plan.init_state()

    @classmethod
    def derive_num_train_steps(cls, model: Any, train_ds: Any, eval_ds: Any, seed: int, num_epochs: Any) -> int:
        """What `cfg.ref.num_train_steps` stands for while that field is unset."""
        fields = {"model": model, "train_ds": train_ds, "eval_ds": eval_ds, "seed": seed, "num_epochs": num_epochs}
        return Trainer(**fields, optimizer=optax.identity()).total_steps

    @functools.cached_property
    def _plan(self) -> Plan:
        return Plan.fitting(self)

    @functools.cached_property
    def _settings(self) -> Settings:
        return Settings(self)

    @functools.cached_property
    def _results(self) -> Results:
        return Results(None if self.workdir is None else RunDirectory(self.workdir), self.checkpointer)

    @functools.cached_property
    def _predicting(self) -> Predicting:
        return Predicting(self.trainstep, self.train_ds, self._results)

    @functools.cached_property
    def _evaluation_data(self) -> dict[str, Dataset]:
        """Filled by the first call of `evaluate`. Its model columns come from the initial model, so they stay valid."""
        return {}


def build_trainer(cfg: Node) -> Trainer:
    if not isinstance(trainer := build(cfg), Trainer):
        raise ConfigError(f"get_config() must return a trainer.Trainer, not a {type(trainer).__name__}.")
    return trainer


@contextlib.contextmanager
def _explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not devices.is_out_of_memory(error):
            raise
        raise TrainingError(
            "out of memory. Lower train_ds.microbatch_tokens (or microbatch_size), which leaves the results as they "
            "are, or train_ds.max_length; or set model.remat, sharding.fsdp, model.lora_rank or model.quantize. With "
            "--check, the same command looks for the smallest change that fits."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise TrainingError("the disk is full. The last checkpoint is intact: make room and launch again.") from error
