"""Stateless randomness: a key is a function of seed, stream name, mode and step."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Literal, get_args

import jax
from jax.typing import ArrayLike

from trainer.core.from_root import from_root

__all__ = ["RngStream", "RngStreams"]

Mode = Literal["init", "train", "eval"]


@dataclasses.dataclass(frozen=True)
class RngStream:
    """A named source of random keys, for linen's `make_rng(name)` or NNX's `rngs.name`.

    Attributes:
        name: The name under which the model asks for it.
        init: Whether the model gets it during initialization.
        train: Whether the model gets it in training.
        eval: Whether the model gets it in evaluation.
        per_step: Whether each update and microbatch has a new key. If not, the key depends on the mode alone.
    """

    name: str
    _: dataclasses.KW_ONLY
    init: bool = False
    train: bool = True
    eval: bool = False
    per_step: bool = True


_DEFAULT_STREAMS = (
    RngStream("params", init=True, train=False),
    RngStream("dropout", init=True),
    RngStream("default", init=True, eval=True),
)


@dataclasses.dataclass(frozen=True)
class RngStreams:
    """The random keys that a model gets. A key depends only on the seed, stream, mode, step and microbatch.

    There are always the streams `params`, `dropout` and `default`.

    Attributes:
        streams: More streams. One with the name of a default stream replaces it.
        seed: By default, the `Trainer`'s.

    Example:
        >>> sorted(trainer.RngStreams([trainer.RngStream("noise", eval=True)]).keys("eval"))
        ['default', 'noise']
    """

    streams: Sequence[RngStream] = ()
    _: dataclasses.KW_ONLY
    seed: int = from_root("seed", 0)

    def keys(self, mode: Mode, step: ArrayLike = 0, microbatch: ArrayLike = 0) -> dict[str, jax.Array]:
        """Returns the key of each stream that is on in this mode, by name.

        Args:
            mode: `"init"`, `"train"` or `"eval"`.
            step: The number of updates done.
            microbatch: The number of the microbatch in its update or evaluation.
        """
        streams = {stream.name: stream for stream in (*_DEFAULT_STREAMS, *self.streams)}
        keys = {}
        for name, stream in streams.items():
            if getattr(stream, mode):
                keys[name] = jax.random.key(self.seed)
                moment = (step, microbatch) if stream.per_step else ()
                for part in (zlib.crc32(name.encode()), get_args(Mode).index(mode), *moment):
                    keys[name] = jax.random.fold_in(keys[name], part)
        return keys
