"""The ways of computing attention, the grouped product and the delta rule. `choice` finds a device's best."""

from typing import Annotated, Protocol

import jax

from trainer.core.trees import Tree
from trainer.tokens.mask import CausalMask

Heads = Annotated[jax.Array, "rows tokens heads head_size"]
Sinks = Annotated[jax.Array, "heads"]

PreparedMask = Tree
"""The arrays that one kernel needs of a mask. Only that kernel can read them."""


class AttentionKernel(Protocol):
    """What each of the modules `*_attention` has."""

    def prepare(self, mask: CausalMask, window: int, /) -> PreparedMask:
        """Runs once for all layers with this window."""

    def attend(
        self, query: Heads, key: Heads, value: Heads, mask: PreparedMask, /, sinks: Sinks | None, cap: float | None
    ) -> Heads:
        """Takes scaled queries, float32 sinks and a soft cap for the scores. At padding the result is only finite."""
