"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from trainer.errors import ModelError
from trainer.models.kernels import Heads
from trainer.system import devices

Settings = Mapping[str, Any]
_ORIGINAL = "original_max_position_embeddings"


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per position, for each pair of features that turns. Features beyond those pairs are left alone."""
    magnitude: float = 1.0
    switch: int | None = None
    """If set, all positions of a sequence that is longer than this use the `long_frequencies` instead."""
    long_frequencies: tuple[float, ...] = ()
    axes: tuple[int, ...] = ()
    """If a position has several axes, such as an image's row and column, the one that each frequency turns with."""

    @classmethod
    def from_settings(cls, settings: Settings, head_size: int, *, partial: bool = False) -> Self:
        """Reads the `rope_parameters` of a transformers config.

        Args:
            settings: The parameters of one kind of layer.
            head_size: The number of features in a head.
            partial: Whether the family rotates only the first `partial_rotary_factor` of each head's features.
        """
        kind, share = settings.get("rope_type", "default"), settings.get("partial_rotary_factor")
        if kind not in _SCALINGS:
            raise ModelError(f"rope_type={kind!r} is not implemented. These are: {', '.join(_SCALINGS)}.")
        size = head_size
        if share not in (None, 1) and kind != "proportional":
            if not partial:
                raise ModelError(f"partial_rotary_factor={share} is not implemented for this type of model.")
            size = int(head_size * share)
        if not 0 < size <= head_size - head_size % 2:
            raise ModelError(f"head_dim={head_size} can't be rotated in pairs with partial_rotary_factor={share or 1}.")
        plain = float(settings["rope_theta"]) ** -(np.arange(0, size, 2) / size)
        frequencies, magnitude = _SCALINGS[kind](plain, settings)
        if kind != "longrope":
            return cls(tuple(frequencies.tolist()), magnitude)
        long = _each_slowed(plain, settings, "long_factor")
        return cls(tuple(frequencies.tolist()), magnitude, settings[_ORIGINAL], tuple(long.tolist()))

    def stopped(self) -> Self:
        """Returns an embedding of the same shape that changes nothing, for a layer that ignores positions."""
        return type(self)((0.0,) * len(self.frequencies))

    def table(self, positions: jax.Array, lengths: jax.Array | int = 0) -> jax.Array:
        """Returns the cosines and sines [2, R, W, 1, pairs] for positions [R, W], in sequences of these lengths.

        With `axes`, the positions may be [R, W, axes].
        """
        frequencies: np.ndarray | jax.Array = np.asarray(self.frequencies, np.float32)
        if self.switch:
            is_long = jnp.asarray(lengths)[..., None, None] > self.switch
            frequencies = jnp.where(is_long, np.asarray(self.long_frequencies, np.float32), frequencies)
        by_pair = positions[..., None] if positions.ndim == 2 else positions[..., np.array(self.axes)]
        angles = by_pair[:, :, None] * frequencies
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * self.magnitude


def rotate(x: Heads, table: jax.Array) -> Heads:
    """Rotates the first 2P features of each head by a table of P pairs, pairing feature i with i + P."""
    cos, sin = table
    if (size := 2 * cos.shape[-1]) < x.shape[-1]:
        return jnp.concatenate([rotate(x[..., :size], table), x[..., size:]], axis=-1)
    if devices.current().permutes_by_product:
        swapped = x @ jnp.roll(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape[-1] // 2, axis=0)
        return (x * jnp.concatenate([cos, cos], -1) + swapped * jnp.concatenate([-sin, sin], -1)).astype(x.dtype)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def _slowed(frequencies: np.ndarray, settings: Settings, how_fully: np.ndarray | float = 1.0) -> np.ndarray:
    """Divides the frequencies by `factor` where `how_fully` is 1, and leaves them where it is 0."""
    return frequencies * (1 - how_fully + how_fully / (settings.get("factor") or 1))


def _proportional(frequencies: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    """Pairs the features of the whole head, and stops the slowest pairs."""
    turning = int(settings.get("partial_rotary_factor", 1) * len(frequencies))
    return _slowed(frequencies, settings) * (np.arange(len(frequencies)) < turning), 1.0


def _llama3(frequencies: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    turns = settings[_ORIGINAL] * frequencies / (2 * math.pi)
    how_fully = np.interp(turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [1, 0])
    return _slowed(frequencies, settings, how_fully), 1.0


def _yarn(frequencies: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    if settings.get("factor") is None:
        raise ModelError("rope_type='yarn' without a factor is not implemented.")
    pairs = len(frequencies)

    def pair_that_makes(turns: float) -> float:
        radians = 2 * math.pi * turns / settings[_ORIGINAL]
        return -pairs * math.log(radians, settings["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(settings["factor"], 1))

    first, last = pair_that_makes(settings.get("beta_fast") or 32), pair_that_makes(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    how_fully = np.clip((np.arange(pairs) - first) / ((last - first) or 1e-3), 0, 1)
    if (magnitude := settings.get("attention_factor")) is None:
        strengths = settings.get("mscale"), settings.get("mscale_all_dim")
        magnitude = gain(strengths[0]) / gain(strengths[1]) if strengths[0] and strengths[1] else gain(1)
    return _slowed(frequencies, settings, how_fully), magnitude


def _each_slowed(frequencies: np.ndarray, settings: Settings, name: str) -> np.ndarray:
    if len(factors := settings.get(name) or ()) != len(frequencies):
        raise ModelError(f"rope_type='longrope' needs {len(frequencies)} numbers in {name}, not {len(factors)}.")
    return frequencies / np.asarray(factors)


def _longrope(frequencies: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    if (magnitude := settings.get("attention_factor")) is None:
        stretch = settings.get("factor") or settings["max_position_embeddings"] / settings[_ORIGINAL]
        magnitude = math.sqrt(1 + math.log(max(stretch, 1), settings[_ORIGINAL]))
    return _each_slowed(frequencies, settings, "short_factor"), magnitude


# Each function takes the plain frequencies, and returns its own and a scale for the rotated features.
_SCALINGS: dict[str, Callable[[np.ndarray, Settings], tuple[np.ndarray, float]]] = {
    "default": lambda frequencies, settings: (frequencies, 1.0),
    "linear": lambda frequencies, settings: (_slowed(frequencies, settings), 1.0),
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
