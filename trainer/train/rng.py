"""Stateless randomness: a key is a function of seed, stream name, mode and step."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax

from trainer.core.from_root import from_root

__all__ = ["RngStream", "RngStreams"]

Mode = Literal["init", "train", "eval"]


@dataclasses.dataclass(frozen=True)
class RngStream:
    """A named source of keys for `make_rng`, and the modes in which the model gets it.

    Attributes:
        per_step: A new key for each update and microbatch, or else the same key throughout a mode.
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
    """The streams `params`, `dropout` and `default`, and any that `streams` adds or replaces."""

    streams: Sequence[RngStream] = ()
    _: dataclasses.KW_ONLY
    seed: int = from_root("seed", 0)

    def keys(self, mode: Mode, step: Any = 0, microbatch: Any = 0) -> dict[str, jax.Array]:
        streams = {stream.name: stream for stream in (*_DEFAULT_STREAMS, *self.streams)}
        keys = {}
        for name, stream in streams.items():
            if getattr(stream, mode):
                keys[name] = jax.random.key(self.seed)
                moment = (step, microbatch) if stream.per_step else ()
                for part in (zlib.crc32(name.encode()), get_args(Mode).index(mode), *moment):
                    keys[name] = jax.random.fold_in(keys[name], part)
        return keys
