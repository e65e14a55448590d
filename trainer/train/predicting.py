"""Runs a trainer's model on new inputs. It needs neither the training data nor the optimizer's state."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax

from trainer.core.keys import lookup
from trainer.core.trees import Tree
from trainer.data.feed import Feed
from trainer.data.inputs import Inputs, predictions
from trainer.data.pipeline import Pipeline
from trainer.data.prediction import Predictor
from trainer.data.predictors import array_predictor
from trainer.data.readers import FileFormat
from trainer.errors import ConfigError, DataError, UserError, suggest
from trainer.models.binding import as_model
from trainer.sampling.settings import SETTING_NAMES, SamplingSettings
from trainer.system import files
from trainer.train.computing import compiler_options, resolve_precision
from trainer.train.initialize import placed_shapes
from trainer.train.results import Results, Step
from trainer.train.sharding import sharding_for_inference
from trainer.train.state import TrainState
from trainer.train.step import TrainStep, frozen_models_of

_SAMPLING_OPTIONS = (*SETTING_NAMES, "seed")


class Predicting:
    """Keeps the compiled model, and the weights that were used last, from one call to the next."""

    def __init__(
        self, trainstep: TrainStep, train_ds: Pipeline | Feed, results: Results, keep: Collection[str] = ()
    ) -> None:
        """`keep` names the fields of `train_ds` that stay as they are, whatever the run learned for them."""
        self._keep = keep
        self.wanted_keys = trainstep.aux.wanted_keys
        if frozen_models_of(trainstep):  # They may read inputs that only the training data has, such as the labels.
            losses = {name: loss for name, loss in trainstep.aux.losses.items() if not loss.frozen_models()}
            aux = dataclasses.replace(trainstep.aux, losses=losses)
            trainstep = dataclasses.replace(trainstep, aux=aux, frozen_models={})
        self.trainstep = dataclasses.replace(trainstep, sharding=sharding_for_inference(trainstep.sharding))
        self.forward = jax.jit(
            self._forward, static_argnums=2, compiler_options=compiler_options(deterministic=trainstep.deterministic)
        )
        self._train_ds, self._results = train_ds, results
        self._pipeline: tuple[Mapping[str, Any], Pipeline] | None = None
        self._weights: tuple[object, TrainState] | None = None

    def start(
        self, inputs: Inputs, step: Step | TrainState, format: FileFormat | None, options: Mapping[str, Any]
    ) -> tuple[Predictor, Iterator[Any]]:
        """Returns the pipeline's predictor, and its predictions, which are computed as they are asked for."""
        for name in options:
            if name not in _SAMPLING_OPTIONS:
                raise ConfigError(f"predict has no option {name!r}. {suggest(name, _SAMPLING_OPTIONS)}")
        model = _Model(self, step if isinstance(step, TrainState) else self._results.choose(step), options)
        if isinstance(pipeline := self._train_ds, Pipeline):
            pipeline = self._as_trained(pipeline)
            predictor = pipeline.predictor(model)
        else:
            predictor = array_predictor(model, pipeline.batch_size)
        if options and not model.generates:
            raise ConfigError(f"{next(iter(options))} is an option for generating text, which this model doesn't do.")
        return predictor, predictions(pipeline, predictor, inputs, format)

    def weights(self, step: int | TrainState, microbatch: Tree) -> TrainState:
        """The state to predict with. The shapes to load are those that the model has for this microbatch."""
        if isinstance(step, TrainState):
            return self._for_inference(step)
        directory, trainstep = self._results.directory, self.trainstep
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
        return jax.device_put(state, self.trainstep.sharding.of_state(state))

    def _as_trained(self, pipeline: Pipeline) -> Pipeline:
        """The pipeline with what it learned from the training data, such as the labels."""
        learned = self._results.learned_fields()
        learned = pipeline.learned_fields() if learned is None else learned
        learned = {name: value for name, value in learned.items() if name not in self._keep}
        if self._pipeline is None or self._pipeline[0] != learned:
            self._pipeline = learned, dataclasses.replace(pipeline, **learned)
        return self._pipeline[1]

    def _forward(self, state: TrainState, microbatch: Tree, key: str) -> Tree:
        value = lookup(self.trainstep.forward(state, microbatch, train=False), key)
        return jax.lax.with_sharding_constraint(value, self.trainstep.sharding.replicated)


class _Model:
    """Implements `trainer.data.TrainedModel` for one call of `predict`."""

    def __init__(self, predicting: Predicting, step: int | TrainState, options: Mapping[str, Any]) -> None:
        trainstep = self._trainstep = predicting.trainstep
        self.name = type(trainstep.model).__name__
        self.input_keys = list(as_model(trainstep.model).input_keys().values())
        self.wanted_keys, self.shards = predicting.wanted_keys, trainstep.sharding.batch_shards
        self.generates = False
        self._predicting, self._step, self._options = predicting, step, options
        self._state: TrainState | None = None

    def apply(self, microbatch: Tree, key: str = "preds") -> Tree:
        try:
            state = self.state(microbatch)
            return jax.device_get(self._predicting.forward(state, self._trainstep.sharding.put_batch(microbatch), key))
        except KeyError as error:
            raise DataError(f"the model reads {error}, which the inputs don't have.") from error

    def generator(self, tokenizer: Any, microbatch: Tree) -> "_Generator | None":
        if not inspect.ismethod(make_sampler := getattr(self._trainstep.model, "sampler", None)):
            return None
        self.generates, options = True, {"max_new_tokens": SamplingSettings.max_new_tokens, **self._options}
        seed = options.pop("seed", 0)
        sampler = make_sampler(tokenizer, precision=resolve_precision(self._trainstep.precision), **options)
        return _Generator(sampler, lambda: self.state(microbatch).all_params, seed)

    def state(self, microbatch: Tree) -> TrainState:
        if self._state is None:
            self._state = self._predicting.weights(self._step, microbatch)
        return self._state


@dataclasses.dataclass
class _Generator:
    sampler: Any
    params: Callable[[], Tree]
    seed: int
    done: int = 0

    def check(self, prompt: Sequence[int]) -> None:
        try:
            self.sampler.check([prompt])
        except UserError as error:
            raise DataError(str(error)) from None

    def __call__(self, prompts: Sequence[Sequence[int]]) -> list[tuple[str, bool]]:
        numbers = range(self.done, self.done + len(prompts))  # Each prompt has random draws of its own.
        self.done += len(prompts)
        return [
            (each.text, each.ended) for each in self.sampler(self.params(), prompts, seed=self.seed, numbers=numbers)
        ]


def _without_training_state(state: TrainState) -> TrainState:
    return state.replace(opt_state=None, frozen_models=None)
