"""Runs a trainer's model on new inputs. It needs neither the training data nor the optimizer's state."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax

from trainer.core.trees import Tree
from trainer.data.feed import Feed
from trainer.data.inputs import Inputs, predictions
from trainer.data.pipeline import Pipeline
from trainer.data.predictors import Predictor, array_predictor
from trainer.data.readers import FileFormat
from trainer.errors import ConfigError, suggest
from trainer.sampling.settings import SETTING_NAMES
from trainer.system import console, files
from trainer.train.results import Results, Step
from trainer.train.runner import StepRunner
from trainer.train.sharding import placed_shapes, sharding_for_inference
from trainer.train.sharing import sharing_for
from trainer.train.state import TrainState
from trainer.train.step import TrainStep

_SAMPLING_OPTIONS = (*SETTING_NAMES, "seed")


class Predicting:
    """Keeps the compiled model, and the weights that were used last, from one call to the next."""

    def __init__(
        self, trainstep: TrainStep, train_ds: Pipeline | Feed, results: Results, keep: Collection[str] = ()
    ) -> None:
        """`keep` names the fields of `train_ds` that stay as they are, whatever the run learned for them."""
        self._keep = keep
        wanted_keys = trainstep.aux.wanted_keys
        if trainstep._frozen.models:  # They may read inputs that only the training data has, such as the labels.
            losses = {name: loss for name, loss in trainstep.aux.losses.items() if not loss.frozen_models()}
            aux = dataclasses.replace(trainstep.aux, losses=losses)
            trainstep = dataclasses.replace(trainstep, aux=aux, frozen_models={}, step_columns={})
        trainstep = dataclasses.replace(trainstep, sharding=sharding_for_inference(trainstep.sharding))
        runner = StepRunner(trainstep, wanted_keys=wanted_keys)
        self._runner = runner.with_fields(sharing=sharing_for(runner, "train_ds", train_ds))
        self._train_ds, self._results = train_ds, results
        self._pipeline: tuple[Mapping[str, Any], Pipeline] | None = None
        self._weights: tuple[object, TrainState] | None = None

    @console.doing("Preparing the model")
    def start(
        self, inputs: Inputs, step: Step | TrainState, format: FileFormat | None, options: Mapping[str, Any]
    ) -> tuple[Predictor, Iterator[Any]]:
        """Returns the pipeline's predictor, and its predictions, which are computed as they are asked for."""
        for name in options:
            if name not in _SAMPLING_OPTIONS:
                raise ConfigError(f"predict has no option {name!r}. {suggest(name, _SAMPLING_OPTIONS)}")
        model = self.runner(step).with_fields(sampling_options=options)
        if isinstance(pipeline := self._train_ds, Pipeline):
            pipeline = self._as_trained(pipeline)
            predictor = pipeline.predictor(model)
        else:
            predictor = array_predictor(model, pipeline.batch_size)
        if options and not predictor.generates:
            raise ConfigError(f"{next(iter(options))} is an option for generating text, which this model doesn't do.")
        return predictor, predictions(pipeline, predictor, inputs, format)

    def runner(self, step: Step | TrainState) -> StepRunner:
        """Runs the model with the weights of a step, which are not loaded yet."""
        chosen = step if isinstance(step, TrainState) else self._results.choose(step)
        return self._runner.with_fields(load=functools.partial(self._load, chosen))

    @console.doing("Loading the weights")
    def _load(self, step: int | TrainState, microbatch: Tree) -> TrainState:
        """The state to predict with. The shapes to load are those that the model has for this microbatch."""
        if isinstance(step, TrainState):
            return self._for_inference(step)
        directory, trainstep = self._results.directory, self._runner.trainstep
        # Another process may have started the run afresh, and saved other weights under the same number.
        identity = step, directory and files.stamp(directory.checkpoints / str(step))
        if self._weights is None or self._weights[0] != identity:
            self._weights = None

            def shapes() -> TrainState:
                whole = jax.eval_shape(functools.partial(trainstep.init, microbatch, skip_transforms=True))
                return placed_shapes(_without_training_state(whole), trainstep.sharding)

            state, _ = self._results.state(step, shapes, lambda: trainstep.init(microbatch, skip_optimizer=True))
            self._weights = identity, self._for_inference(state)
        return self._weights[1]

    def _for_inference(self, state: TrainState) -> TrainState:
        state = _without_training_state(state.for_inference).replace(ema=None, frozen_models={})
        return jax.device_put(state, self._runner.trainstep.sharding.of_state(state))

    def _as_trained(self, pipeline: Pipeline) -> Pipeline:
        """The pipeline with what it learned from the training data, such as the labels."""
        learned = self._results.learned_fields()
        learned = pipeline.learned_fields() if learned is None else learned
        learned = {name: value for name, value in learned.items() if name not in self._keep}
        if self._pipeline is None or self._pipeline[0] != learned:
            self._pipeline = learned, dataclasses.replace(pipeline, **learned)
        return self._pipeline[1]


def _without_training_state(state: TrainState) -> TrainState:
    return state.replace(opt_state=None, frozen_models=None)
