"""Finds out whether a loss that the user wrote changes when its examples are split into microbatches.

Two microbatches are run apart and as one. Merging their states must give what the one gives.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.keys import gather
from trainer.core.microbatches import each_microbatch
from trainer.core.states import State
from trainer.core.trees import Tree
from trainer.errors import ConfigError
from trainer.losses.base import Loss
from trainer.train.computing import compiler_options, computing
from trainer.train.state import TrainState
from trainer.train.step import TrainStep

TRIALS = 4
"""How many pairs of microbatches are compared. Twice as many batches are enough to find them in."""

_DRAWS = 8  # Of the random keys, to tell a real difference from the noise of a model such as a GAN.
_ROUNDING, _ROUNDING_IN_16_BITS = 1e-4, 2e-2

_Observed = tuple[dict[str, State], bool]
"""The state of each loss, and whether the model computes in a 16-bit type of its own."""


def refuse_coupled_losses(trainstep: TrainStep, state: TrainState, batches: Iterable[Tree], remedy: str) -> None:
    """Raises for a loss that depends on how the examples in `batches` are split. Our own losses are not tried."""
    losses = {name: loss for name, loss in trainstep.aux.all_losses.items() if loss.has_users_code}
    if not losses:
        return
    trial = _Trial(trainstep, losses, state)
    for first, second in _pairs_of_microbatches(batches):
        for name, (together, apart) in trial.differences(first, second).items():
            raise ConfigError(
                f"{trainstep.aux.field_prefix}losses.{name} depends on how its examples are split: two microbatches "
                f"give {apart:.5g} apart and {together:.5g} together.\n"
                "If it is a mean over tokens, or a sum, return the values and a mask, or give ModelLoss a `count`.\n"
                f"If it compares examples with each other, as in-batch negatives do, {remedy}, or collect them in "
                "`get_state` (see docs/losses.md). A function for DPO can use `pairs.mean`."
            )


def _pairs_of_microbatches(batches: Iterable[Tree]) -> list[tuple[Tree, Tree]]:
    """Microbatches that can be joined: all their arrays start with the rows, and have the same shapes after that."""
    by_shape = collections.defaultdict(list)
    for batch in batches:
        for microbatch in each_microbatch(batch):
            shapes = [np.shape(leaf) for leaf in jax.tree.leaves(microbatch)]
            if all(shapes) and len({shape[0] for shape in shapes}) == 1:
                finite = jax.tree.map(np.nan_to_num, microbatch)  # A model column is NaN until it has been computed.
                by_shape[tuple(shape[1:] for shape in shapes)].append(finite)
    alike = max(by_shape.values(), key=len, default=[])
    return list(zip(alike[::2], alike[1::2], strict=False))[:TRIALS]


class _Trial:
    """Runs the model in float32, so that rounding hides little."""

    def __init__(self, trainstep: TrainStep, losses: Mapping[str, Loss], state: TrainState) -> None:
        self._trainstep = dataclasses.replace(trainstep, precision="float32")
        self._losses, self._state = losses, state.replace(opt_state=None)
        options = compiler_options(deterministic=trainstep.deterministic)
        self._states = jax.jit(self._loss_states, compiler_options=options)

    def differences(self, first: Tree, second: Tree) -> dict[str, tuple[float, float]]:
        """The values together and apart of each loss for which they differ by more than rounding and chance."""
        values = functools.cache(lambda draw: self._values(first, second, draw))
        found = {}
        for name in self._losses:
            together, apart, rounding = values(0)[name]
            if abs(together - apart) > rounding:
                gaps = [values(draw)[name][0] - values(draw)[name][1] for draw in range(_DRAWS)]
                if abs(np.mean(gaps)) > rounding + 4 * np.std(gaps):
                    found[name] = together, apart
        return found

    def _values(self, first: Tree, second: Tree, draw: int) -> dict[str, tuple[float, float, float]]:
        """Each loss together and apart, and how far rounding can have moved them."""

        def run(microbatch: Tree, number: int) -> _Observed:
            placed = self._trainstep.sharding.put_batch(microbatch)
            return jax.device_get(self._states(self._state, placed, np.int32(3 * draw + number)))

        whole, is_16_bit = run(jax.tree.map(lambda *rows: np.concatenate(rows), first, second), 0)
        one, other = run(first, 1)[0], run(second, 2)[0]
        rounding = _ROUNDING_IN_16_BITS if is_16_bit else _ROUNDING
        values = {}
        for name in self._losses:
            states = whole[name], one[name].merge(other[name]), one[name], other[name]
            together, apart, *pieces = (float(state.compute()) for state in states)
            values[name] = together, apart, rounding * max(map(abs, [together, *pieces])) + 1e-6
        return values

    def _loss_states(self, state: TrainState, microbatch: Tree, number: jax.Array) -> _Observed:
        state = state.replace(params=jax.tree.map(_without_zeros, state.params))
        try:
            return self._observe(state, microbatch, number, train=False)  # Dropout and batch statistics are off.
        except ConfigError:  # The model gives what the losses read only in training.
            return self._observe(state, microbatch, number, train=True)

    def _observe(self, state: TrainState, microbatch: Tree, number: jax.Array, *, train: bool) -> _Observed:
        step = self._trainstep
        context = step.forward(state, microbatch, train=train, microbatch=number)
        is_16_bit = any(jnp.result_type(leaf) in (jnp.bfloat16, jnp.float16) for leaf in jax.tree.leaves(context.preds))
        with computing(step.sharding, step.precision, state):
            states = {name: loss.get_state(**gather(context, loss.keys(), name)) for name, loss in self._losses.items()}
        return jax.lax.with_sharding_constraint(states, step.sharding.replicated), is_16_bit


def _without_zeros(weights: jax.Array) -> jax.Array:
    """A layer that starts at zero gives every example the same output, which would hide what is looked for."""
    return jnp.where(weights == 0, 0.1 * jax.random.normal(jax.random.key(0), weights.shape, weights.dtype), weights)
