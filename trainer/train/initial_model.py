"""The model before its first update, for feeds and pipelines to compute with."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
from etils import epath

from trainer.checkpoints.checksums import digest_of
from trainer.checkpoints.init_transform import Chain, InitTransform
from trainer.core import trees
from trainer.core.context import FROZEN
from trainer.core.trees import Tree
from trainer.errors import ConfigError
from trainer.models.frozen import FrozenModel
from trainer.system import files
from trainer.train.computing import compiler_options, resolve_precision
from trainer.train.state import TrainState
from trainer.train.step import TrainStep, frozen_step, initializer_of


@dataclasses.dataclass(kw_only=True, eq=False)
class InitialWeights:
    """Implements `trainer.data.InitialModel`. It loads the weights only if they are used.

    Attributes:
        loaded: The train state, as long as no update has been made.
        digests: Hashes of the weights used so far, by `label`. They are checkpointed, so that a later launch finds
            its cached columns without loading the weights, and notices if it would load other ones.
    """

    trainstep: TrainStep
    elem_spec: Callable[[], Tree]
    wanted_keys: frozenset[str]
    folder: epath.Path | None = None
    loaded: TrainState | None = None
    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    label: str = "the model"
    _compiled: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False)
    _others: list[tuple[FrozenModel, Self]] = dataclasses.field(default_factory=list, init=False)

    @property
    def shards(self) -> int:
        return self.trainstep.sharding.batch_shards

    @property
    def identity(self) -> str:
        if self.label not in self.digests:
            _ = self._state
        return files.digest(self.digests[self.label], resolve_precision(self.trainstep.precision))

    def apply(self, read: Callable[[Any, Tree], Tree], microbatch: Tree) -> Tree:
        trainstep = self.trainstep

        def forward(state: TrainState, microbatch: Tree) -> Tree:
            result = read(trainstep.forward(state, microbatch, train=False).preds, microbatch)
            return jax.lax.with_sharding_constraint(result, trainstep.sharding.replicated)

        compiled = self._compiled.setdefault(
            read, jax.jit(forward, compiler_options=compiler_options(deterministic=trainstep.deterministic))
        )
        return jax.device_get(compiled(self._state, trainstep.sharding.put_batch(microbatch)))

    def unload(self) -> None:
        """Frees the weights, which may be the arrays that the first update overwrites. They can be loaded again."""
        self.loaded = None
        vars(self).pop("_state", None)
        for _, other in self._others:
            other.unload()

    def replaced_by(self, model: Any) -> Self:
        if (frozen := FrozenModel.of(model)).is_initial_model:
            return self
        if (other := next((other for known, other in self._others if known == frozen), None)) is None:
            trainstep = frozen_step(self.trainstep, frozen)
            label = frozen.model if isinstance(frozen.model, str) else f"a {type(trainstep.model).__name__}"
            label += " (another)" * sum(other.label.startswith(label) for _, other in self._others)
            other = dataclasses.replace(self, trainstep=trainstep, loaded=None, label=label)
            self._others.append((frozen, other))
        return other

    @functools.cached_property
    def _state(self) -> TrainState:
        self.trainstep = self.trainstep.bind(self.elem_spec())
        state = self.trainstep.init(self.elem_spec(), skip_optimizer=True) if self.loaded is None else self.loaded
        narrow = filter(initializer_of(self.trainstep).holds_narrow, trees.flatten(state.collections.get(FROZEN, {})))
        digest = digest_of(trees.named_leaves((state.params, state.collections)), [f"1.{FROZEN}.{x}" for x in narrow])
        self.digests.setdefault(self.label, digest)
        label = self.label
        if (read := self._without_random(state)) is not None:
            label, digest = f"{label}, without its random weights", digest_of(read, as_float32=read)
        if self.digests.setdefault(label, digest) != digest:
            raise ConfigError(
                f"the initial weights of {self.label} have changed since this run began, and the run needs them again. "
                "Put them back, or pass --fresh to start again."
            )
        return state.replace(opt_state=None, ema=None, frozen_models={})

    def _without_random(self, state: TrainState) -> dict[str, jax.Array] | None:
        """The variables that were loaded, if there are others too, such as adapters or a new head.

        Those follow from the seed, but their last bits differ from one machine or compiler to the next.
        """
        own, variables = self.trainstep.init_transform, state.variables
        if own != InitTransform() and not own.overwrites(variables):  # It may have put anything anywhere.
            return None
        loaded = Chain([self.trainstep.bound_model.weights.initial_weights(), own]).overwrites(variables)
        leaves = trees.named_leaves(variables)
        return None if leaves.keys() <= loaded else {name: leaves[name] for name in loaded}
