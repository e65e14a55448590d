"""What the trainer needs from a model. `linen.py` and `nnx.py` implement it for Flax's two kinds of module."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import flax.linen as nn
import jax

from trainer.core.trees import Params, Tree

Variables = dict[str, Params]
"""Nested dictionaries of arrays by collection, such as `{"params": ..., "batch_stats": ...}`."""
Rngs = Mapping[str, jax.Array]
"""A random key for each stream."""

# The names under which modules take their mode, and the value of each in training.
_MODE_ARGUMENTS = {"train": True, "training": True, "is_training": True, "deterministic": False}


class Inputs(NamedTuple):
    """The arguments of a forward pass: the batch alone, or the value of each of the model's keys by name."""

    args: tuple[Tree, ...]
    kwargs: Mapping[str, Tree]


@runtime_checkable
class Model(Protocol):
    """A model as two pure functions: one makes its variables, and the other runs it."""

    def input_keys(self) -> Mapping[str, str]:
        """The path in the `Context` of each input, by argument name. A model with none is given the batch."""

    def create_variables(self, inputs: Inputs, rngs: Rngs, method: str | None) -> Variables:
        """Returns random variables. `method` names the method to initialize through, in place of `__call__`."""

    def call(
        self, variables: Variables, inputs: Inputs, *, train: bool, rngs: Rngs, interms: Collection[str]
    ) -> tuple[Tree, Variables]:
        """Returns the predictions, and every collection but `params` as it is after the call.

        Values that the model sows are in collections that `variables` lacks. `interms` has the keys by which some
        of them will be read.
        """


AnyModel = nn.Module | Model
"""What a user may give as a model."""


def mode_arguments(function: Callable[..., Any], train: bool) -> dict[str, bool]:
    """The keyword arguments that tell `function` whether it is training."""
    parameters = inspect.signature(function).parameters
    return {name: value == train for name, value in _MODE_ARGUMENTS.items() if name in parameters}


def wants_outputs(interms: Collection[str]) -> bool:
    """Whether one of the keys reads the output of a submodule, which has to be captured."""
    return any("__call__" in key for key in interms)
