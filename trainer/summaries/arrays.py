"""Summaries of arrays: their distribution, or the first few examples as images or text."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from trainer.core.keys import Key
from trainer.core.states import Collected, Sums, expand_mask
from trainer.core.trees import Tree
from trainer.errors import ConfigError
from trainer.summaries.base import HistogramValue, ImagesValue, Summary, TextValue
from trainer.tokens.batch import TokenBatch, slot_mask

__all__ = ["FirstRows", "Histogram", "Images", "PredictedImages", "Text"]

# Fixed buckets can be added across microbatches. These grow by a fifth each, from 2^-40 to 2^40 on both sides of 0.
_OCTAVES, _PER_OCTAVE = 40, 4
_POSITIVE_EDGES = 2.0 ** (np.arange(-_OCTAVES * _PER_OCTAVE, _OCTAVES * _PER_OCTAVE + 1) / _PER_OCTAVE)
_EDGES = np.concatenate([-_POSITIVE_EDGES[::-1], _POSITIVE_EDGES])

_EXAMPLES_PER_IMAGE = 32  # Neighbouring examples often share their image.
_LEAST_SIDE = 128
_GAP = 4


class _Buckets(Sums):
    def compute(self) -> HistogramValue:
        counts = np.asarray(self.sums["counts"])
        used = np.flatnonzero(counts)
        first, end = (used[0], used[-1] + 1) if len(used) else (0, 0)
        total, squares = float(self.sums["total"]), float(self.sums["squares"])
        return HistogramValue(_EDGES[first : end + 1], counts[first:end], total, squares)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Histogram(Summary):
    """The distribution of some values. Those that are not finite are left out.

    Attributes:
        values: An array, or a tree of arrays such as `"grads"`.
        mask: Nonzero at the values to count. It covers their leading axes.

    Example:
        >>> train_summaries = {"gradients": trainer.summaries.Histogram(values="grads")}
    """

    values: Key
    mask: Key | None = None

    def get_state(self, values: Tree, mask: jax.Array | None = None) -> Sums:
        return functools.reduce(Sums.merge, (_count(leaf, mask) for leaf in jax.tree.leaves(values)))


def _count(values: jax.Array, mask: jax.Array | None) -> Sums:
    counted = jnp.isfinite(values) & (expand_mask(1 if mask is None else mask, values.shape) != 0)
    values = jnp.where(counted, values.astype(jnp.float32), 0)
    middle = len(_POSITIVE_EDGES) - 1
    steps = jnp.clip(jnp.floor((jnp.log2(jnp.abs(values)) + _OCTAVES) * _PER_OCTAVE) + 1, 0, middle)
    buckets = middle + (jnp.sign(values) * steps).astype(jnp.int32)
    counts = jnp.zeros(len(_EDGES) - 1, jnp.int32).at[buckets.ravel()].add(counted.ravel().astype(jnp.int32))
    return _Buckets({"counts": counts.astype(jnp.float32), "total": values.sum(), "squares": (values**2).sum()})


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictedImages(Summary):
    """Shows side by side an image, its true tokens, and each token as predicted from the true ones before it.

    Pre-tokenized examples can't be drawn, and are left out.

    Attributes:
        predictions: The most likely token at each position, `[R, W]`.
        batch: A batch of `trainer.data.VisionText`.
        count: The number of images to show.
    """

    predictions: Key = "preds.scores.argmax"
    batch: Key = "batch"
    count: int = 4

    def __post_init__(self) -> None:
        if self.count < 1:
            raise ConfigError(f"count must be at least 1, not {self.count}.")

    def get_state(self, predictions: jax.Array, batch: TokenBatch) -> FirstRows:
        in_image = slot_mask(batch) & batch["label_vision_mask"][:, None]
        return FirstRows.take(
            self.count * _EXAMPLES_PER_IMAGE,
            batch["example_mask"],
            fill=-1,
            number=batch["example_ids"],
            predicted=jnp.where(in_image, predictions[:, None], -1),
        )

    def compute(self, state: FirstRows, examples: Sequence[Any]) -> ImagesValue:
        rows = state.rows()
        pictures: dict[bytes, np.ndarray] = {}
        for number, predicted in zip(rows["number"], rows["predicted"], strict=True):
            example = examples[number]
            if len(pictures) == self.count or "draw" not in example.info:
                break
            pixels, draw = example.info["pixels"], example.info["draw"]
            true = example.tokens["labels"][example.tokens["label_vision_mask"]]
            pictures[pixels.tobytes()] = _side_by_side([pixels, draw(true), draw(predicted[predicted >= 0])])
        return ImagesValue(np.array(list(pictures.values()), np.uint8))


def _side_by_side(images: Sequence[np.ndarray]) -> np.ndarray:
    zoom = -(-_LEAST_SIDE // len(images[0]))
    enlarged = (image.repeat(zoom, 0).repeat(zoom, 1) for image in images)
    return np.hstack([np.pad(image, [(_GAP, _GAP), (_GAP, _GAP), (0, 0)], constant_values=255) for image in enlarged])
