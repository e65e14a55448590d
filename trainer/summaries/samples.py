"""Summaries that show the first few examples."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from trainer.core.keys import Key
from trainer.core.states import Collected
from trainer.errors import ConfigError
from trainer.summaries.base import ImagesValue, Summary, TextValue

__all__ = ["FirstRows", "Images", "Text"]


class FirstRows(Collected):
    """The state of a summary that shows the first few rows that are not masked.

    Attributes:
        count: The number of rows to keep.
        fill: The value with which rows of unequal length are padded.
    """

    count: int = struct.field(pytree_node=False, default=1)
    fill: int = struct.field(pytree_node=False, default=0)

    @classmethod
    def take(cls, count: int, mask: Any, *, fill: int = 0, **columns: Any) -> Self:
        """Returns the state of one microbatch.

        Args:
            count: The number of rows to keep.
            mask: Nonzero at the rows that may be kept. It covers the leading axes of every column.
            fill: The value with which rows of unequal length are padded.
            **columns: The arrays, by name.
        """
        return cls.of(mask, **columns).replace(count=count, fill=fill)._trimmed()

    def merge(self, other: Self) -> Self:
        return Collected.merge(self._padded_like(other), other._padded_like(self))._trimmed()

    def _padded_like(self, other: Self) -> Self:
        def pad(ours: Any, theirs: Any) -> Any:
            missing = [(0, max(0, b - a)) for a, b in zip(ours.shape[1:], theirs.shape[1:], strict=True)]
            return _module(ours).pad(ours, [(0, 0), *missing], constant_values=self.fill)

        return self.replace(columns=jax.tree.map(pad, self.columns, other.columns))

    def _trimmed(self) -> Self:
        order = _module(self.mask).argsort(~self.mask, stable=True)[: self.count]
        return jax.tree.map(lambda column: column[order], self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Images(Summary):
    """Shows the first few images.

    Attributes:
        images: `[batch, height, width]`, or with a last axis of 1 or 3 channels. Integers run from 0 to 255.
        count: The number of images to show.
        in_range: For floats, the values that stand for black and for white.

    Example:
        >>> train_summaries = {"inputs": trainer.summaries.Images(images="batch.image", in_range=(-1, 1))}
    """

    images: Key
    count: int = 4
    in_range: tuple[float, float] = (0.0, 1.0)

    def get_state(self, images: jax.Array) -> FirstRows:
        images = images[..., None] if images.ndim == 3 else images
        if images.ndim != 4 or images.shape[-1] not in (1, 3):
            raise ConfigError(f"images must be [batch, height, width, 1 or 3], not {list(images.shape)}.")
        if jnp.issubdtype(images.dtype, jnp.floating):
            low, high = self.in_range
            images = jnp.round((images.astype(jnp.float32) - low) / (high - low) * 255)
        return FirstRows.take(self.count, jnp.ones(len(images)), pixels=jnp.clip(images, 0, 255).astype(jnp.uint8))

    def compute(self, state: FirstRows, examples: Sequence[Any]) -> ImagesValue:
        pixels = state.rows()["pixels"]
        return ImagesValue(np.broadcast_to(pixels, (*pixels.shape[:3], 3)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text(Summary):
    """Shows the first few rows of integers as text.

    Attributes:
        ids: `[batch, length]`. Negative entries are left out.
        mask: Nonzero at the entries to show, in the same shape.
        decode: Turns a list of ids into text, as a tokenizer's `decode` does. By default the ids are UTF-8 bytes.
        count: The number of rows to show.
    """

    ids: Key
    mask: Key | None = None
    decode: Callable[[list[int]], str] | None = None
    count: int = 4

    def get_state(self, ids: jax.Array, mask: jax.Array | None = None) -> FirstRows:
        ids = jnp.where(True if mask is None else mask != 0, ids.astype(jnp.int32), -1).reshape(len(ids), -1)
        return FirstRows.take(self.count, (ids >= 0).any(-1), fill=-1, ids=ids)

    def compute(self, state: FirstRows, examples: Sequence[Any]) -> TextValue:
        return TextValue([(self.decode or _as_utf8)(row[row >= 0].tolist()) for row in state.rows()["ids"]])


def _as_utf8(ids: list[int]) -> str:
    return b"".join(bytes([n]) if n < 256 else f"<{n}>".encode() for n in ids).decode(errors="replace")


def _module(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else jnp
