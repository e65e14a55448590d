"""The model as it is trained, for feeds to compute with between updates."""

from collections.abc import Callable, Mapping

import jax

from trainer.core.context import Context
from trainer.core.trees import Tree
from trainer.losses.base import Loss
from trainer.train.computing import compiler_options, resolve_precision
from trainer.train.state import TrainState
from trainer.train.step import TrainStep


class StepModel:
    """Implements `trainer.data.CurrentModel` with the forward pass of a step."""

    def __init__(self, trainstep: TrainStep) -> None:
        self.module: object = trainstep.model
        self.precision: str = resolve_precision(trainstep.precision)
        self._trainstep = trainstep
        self._compiled = jax.jit(
            self._read, static_argnums=0, compiler_options=compiler_options(deterministic=trainstep.deterministic)
        )

    @property
    def losses(self) -> Mapping[str, Loss]:
        return self._trainstep.aux.all_losses

    def apply(self, read: Callable[[Context], Tree], state: TrainState, microbatch: Tree) -> Tree:
        return jax.device_get(self._compiled(read, state, self._trainstep.sharding.put_batch(microbatch)))

    def _read(self, read: Callable[[Context], Tree], state: TrainState, microbatch: Tree) -> Tree:
        result = read(self._trainstep.forward(state, microbatch, train=False))
        return jax.lax.with_sharding_constraint(result, self._trainstep.sharding.replicated)
