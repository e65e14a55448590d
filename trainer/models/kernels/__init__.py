"""The ways of computing attention, the grouped product and the delta rule. `choice` finds a device's best."""

from typing import Annotated, Generic, NamedTuple, Protocol, TypeVar

import jax

from trainer.core.trees import Tree
from trainer.tokens.mask import CausalMask

Heads = Annotated[jax.Array, "rows tokens heads head_size"]
Sinks = Annotated[jax.Array, "heads"]

PreparedMask = Tree
"""The arrays that one kernel needs of a mask. Only that kernel can read them."""

Mask = TypeVar("Mask")


class AttentionKernel(Protocol):
    """What each of the modules `*_attention` has."""

    def prepare(self, mask: CausalMask, window: int, /) -> PreparedMask:
        """Runs once for all layers with this window."""

    def attend(
        self, query: Heads, key: Heads, value: Heads, mask: PreparedMask, /, sinks: Sinks | None, cap: float | None
    ) -> Heads:
        """Takes scaled queries, float32 sinks and a soft cap for the scores. At padding the result is only finite."""


class Inputs(NamedTuple):
    """The arrays that a hand-written backward pass gives gradients to, each in its kernel's arrangement."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    sinks: jax.Array | None


class Saved(NamedTuple, Generic[Mask]):
    """What such a pass needs of the forward pass."""

    inputs: Inputs
    mask: Mask
    output: jax.Array
    logsumexp: jax.Array
