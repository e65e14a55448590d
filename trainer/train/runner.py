"""The one way to run a model outside the step: for feeds, model columns, rewards, evaluators and predictions."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
from etils import epath

from trainer.checkpoints.checksums import digest_of
from trainer.checkpoints.init_transform import Chain, InitTransform
from trainer.core import trees
from trainer.core.context import FROZEN, Context
from trainer.core.keys import lookup
from trainer.core.trees import Tree
from trainer.data.sharing import Sharing
from trainer.errors import ConfigError, DataError
from trainer.losses.base import Loss
from trainer.models.binding import as_model
from trainer.models.frozen import FrozenModel
from trainer.models.protocol import AnyModel
from trainer.sampling.sampler import Detokenizer, Sampler
from trainer.sampling.settings import SamplingSettings, settings_of
from trainer.system import files
from trainer.train.auxiliaries import Auxiliaries
from trainer.train.computing import compiler_options, resolve_precision
from trainer.train.sharding import ShardingStrategy
from trainer.train.state import TrainState
from trainer.train.step import TrainStep

Read = str | Callable[[Context], Tree]


@dataclasses.dataclass(eq=False)
class StepRunner:
    """Implements `trainer.data.Runner` with the `init` and the `forward` of a step.

    Attributes:
        load: Gives the state, for a microbatch of the model's. By default that is the step's initial state.
        state: The state, if it is at hand. Then nothing is loaded.
        digests: In a launch, hashes of the initial weights that the run has used, by `label`. They are checkpointed,
            so that a later launch finds its saved columns without loading the weights, and notices other weights.
    """

    trainstep: TrainStep
    _: dataclasses.KW_ONLY
    load: Callable[[Tree], TrainState] | None = None
    state: TrainState | None = None
    wanted_keys: frozenset[str] = frozenset()
    sharing: Sharing = Sharing()
    sampling_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    folder: epath.Path | None = None
    digests: dict[str, str] | None = None
    label: str = "the model"

    def __post_init__(self) -> None:
        options = compiler_options(deterministic=self.trainstep.deterministic)
        forward = functools.partial(_forward, self.trainstep)
        self._forward = jax.jit(forward, static_argnames="key", compiler_options=options)
        self._is_checked = False
        self._others: list[tuple[FrozenModel, StepRunner]] = []

    @classmethod
    def of_frozen(
        cls, module: AnyModel, sharding: ShardingStrategy, precision: Any, deterministic: bool = False
    ) -> Self:
        """The runner of a module that loads its own weights, and holds them in the type of the computation."""
        sharding = dataclasses.replace(sharding, model=module)
        step = TrainStep(
            model=module, sharding=sharding, precision=precision, deterministic=deterministic, freeze=["*"]
        )

        def load(microbatch: Tree) -> TrainState:
            state = step.init(microbatch, skip_optimizer=True)
            frozen = trees.cast_floats(state.collections[FROZEN], resolve_precision(precision))
            return state.replace(collections={**state.collections, FROZEN: frozen})

        return cls(step, load=load)

    @property
    def module(self) -> AnyModel:
        return self.trainstep.model

    @property
    def losses(self) -> Mapping[str, Loss]:
        return self.trainstep.aux.all_losses

    @property
    def input_keys(self) -> Sequence[str]:
        return list(as_model(self.module).input_keys().values())

    @property
    def step_columns(self) -> Collection[str]:
        return self.trainstep._frozen.columns.keys()

    @property
    def shards(self) -> int:
        return self.trainstep.sharding.batch_shards

    @property
    def identity(self) -> str:
        if self.digests is None:
            raise ConfigError("only the initial model of a launch has an identity.")
        if self.label not in self.digests:
            self._loaded(None)
        return files.digest(self.digests[self.label], resolve_precision(self.trainstep.precision))

    def apply(self, microbatch: Tree, key: Read = "preds") -> Tree:
        state = self._loaded(microbatch)
        return jax.device_get(self._forward(state, self.trainstep.sharding.put_batch(microbatch), key=key))

    def sampler(self, tokenizer: Detokenizer, settings: SamplingSettings, batch_size: int | None = None) -> Sampler:
        if not inspect.ismethod(make := getattr(self.module, "sampler", None)):
            name = type(self.module).__name__
            raise ConfigError(f"text can be generated only with a language model, and the model is a {name}.")
        precision = resolve_precision(self.trainstep.precision)
        options = compiler_options(deterministic=self.trainstep.deterministic, sampling=True)
        return make(
            tokenizer, precision=precision, batch_size=batch_size, compiler_options=options, **settings_of(settings)
        )

    def params(self, microbatch: Tree) -> Tree:
        return self._loaded(microbatch).all_params

    def at(self, state: TrainState) -> Self:
        return self.with_fields(state=state, digests=None)

    def with_fields(self, **changes: Any) -> Self:
        """A runner of the same step, which shares the compiled programs of this one."""
        runner = dataclasses.replace(self, **changes)
        runner._forward = self._forward
        return runner

    def replaced_by(self, model: Any) -> "StepRunner":
        frozen = FrozenModel.of(model)
        if frozen.is_initial_model:
            return self
        for known, runner in self._others:
            if known == frozen:
                return runner
        step = _step_of(frozen, self.trainstep)
        label = frozen.model if isinstance(frozen.model, str) else f"a {type(step.model).__name__}"
        namesakes = [other for _, other in self._others if other.label.startswith(label)]
        label += " (another)" * len(namesakes)
        runner = dataclasses.replace(self, trainstep=step, load=None, state=None, label=label)
        self._others.append((frozen, runner))
        return runner

    def beside(self, module: AnyModel, precision: str | None) -> "StepRunner":
        return StepRunner.of_frozen(module, self.trainstep.sharding, precision, self.trainstep.deterministic)

    def unload(self) -> None:
        """Frees the weights, which may be the arrays that the first update overwrites. They can be loaded again."""
        self.state, self._is_checked = None, False
        for _, other in self._others:
            other.unload()

    def _loaded(self, microbatch: Tree) -> TrainState:
        if self.state is None:
            if self.trainstep.bound_model.microbatch is not None:
                microbatch = self.trainstep.bound_model.microbatch
            load = self.load or functools.partial(self.trainstep.init, skip_optimizer=True)
            with _naming_missing_input():
                self.state = load(microbatch)
        if self.digests is not None and not self._is_checked:
            _check_unchanged(self.trainstep, self.state, self.label, self.digests)
            self._is_checked = True
        return self.state


def _step_of(frozen: FrozenModel, beside: TrainStep) -> TrainStep:
    """A step whose `init` and `forward` load and run a frozen model, on the mesh and in the precision of another."""
    placed = beside._model.replaced_by(frozen)
    return TrainStep(
        model=placed.model.module,
        aux=Auxiliaries(model=placed.model),
        sharding=placed.sharding,
        rng_streams=placed.rng_streams,
        precision=placed.precision,
        init_transform=placed.init_transform,
        deterministic=beside.deterministic,
    )


def _forward(trainstep: TrainStep, state: TrainState, microbatch: Tree, key: Read) -> Tree:
    with _naming_missing_input():
        context = trainstep.forward(state, microbatch, train=False)
    value = lookup(context, key) if isinstance(key, str) else key(context)
    return jax.lax.with_sharding_constraint(value, trainstep.sharding.replicated)


@contextlib.contextmanager
def _naming_missing_input() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise DataError(f"the model reads {error}, which the inputs don't have.") from error


def _check_unchanged(trainstep: TrainStep, state: TrainState, label: str, digests: dict[str, str]) -> None:
    """Adds the hashes of these initial weights to `digests`, and raises if the run began with others."""
    narrow = filter(trainstep._model.narrow_dtype, trees.flatten(state.collections.get(FROZEN, {})))
    digest = digest_of(trees.named_leaves((state.params, state.collections)), [f"1.{FROZEN}.{x}" for x in narrow])
    digests.setdefault(label, digest)
    compared = label
    if (loaded := _without_random(trainstep, state.variables)) is not None:
        compared, digest = f"{label}, without its random weights", digest_of(loaded, as_float32=loaded)
    if digests.setdefault(compared, digest) != digest:
        raise ConfigError(
            f"the initial weights of {label} have changed since this run began, and the run needs them again. "
            "Put them back, or pass --fresh to start again."
        )


def _without_random(trainstep: TrainStep, variables: Tree) -> dict[str, jax.Array] | None:
    """The variables that were loaded, if there are others too, such as adapters or a new head.

    Those follow from the seed, but their last bits differ from one machine or compiler to the next.
    """
    transform = trainstep.init_transform
    if transform != InitTransform() and not transform.overwrites(variables):  # It may have put anything anywhere.
        return None
    loaded = Chain([trainstep.bound_model.weights.initial_weights(), transform]).overwrites(variables)
    leaves = trees.named_leaves(variables)
    return None if leaves.keys() <= loaded else {name: leaves[name] for name in loaded}
