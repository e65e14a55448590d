"""The sizes of what a layer may have in place of attention. `recurrent.py` has what they compute.

Each kind says how many features its input projections give (`projected`), how many of them it convolves (`channels`)
and how many its output projection takes (`output`), and the shape of the `memory` that it keeps of a sequence, if any.
`multiplications` counts those that a token needs between the projections.
"""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShortConv:
    """A convolution between two multiplicative gates."""

    channels: int
    taps: int
    bias: bool
    memory = None

    @property
    def projected(self) -> int:
        return 3 * self.channels

    @property
    def output(self) -> int:
        return self.channels

    @property
    def multiplications(self) -> int:
        return self.channels * self.taps


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """A convolution, and then the gated delta rule. Each key head serves several consecutive heads."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    fused: bool = False
    """Whether there are two input projections, whose outputs are ordered by key head, and not four."""

    @property
    def projected(self) -> int:
        return self.channels + self.output + 2 * self.heads

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.output

    @property
    def output(self) -> int:
        return self.heads * self.value_size

    @property
    def memory(self) -> tuple[int, int, int]:
        return self.heads, self.key_size, self.value_size

    @property
    def multiplications(self) -> int:
        """The memory is read at the key, written, and read at the query."""
        return self.channels * self.taps + 3 * self.key_size * self.output


Mixer = ShortConv | DeltaNet
