"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from trainer.errors import ModelError
from trainer.system import devices

Settings = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per position, for each pair of features."""
    magnitude: float = 1.0

    @classmethod
    def from_settings(cls, settings: Settings, head_size: int) -> Self:
        """Reads the `rope_parameters` of a transformers config."""
        kind = settings.get("rope_type", "default")
        if kind not in _SCALINGS:
            raise ModelError(f"rope_type={kind!r} is not implemented. These are: {', '.join(_SCALINGS)}.")
        if (share := settings.get("partial_rotary_factor")) not in (None, 1):
            raise ModelError(f"partial_rotary_factor={share} is not implemented.")
        plain = float(settings["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
        slowed, magnitude = _SCALINGS[kind](plain, settings)
        frequencies = plain * (1 - slowed + slowed / (settings.get("factor") or 1))
        return cls(tuple(frequencies.tolist()), magnitude)

    def table(self, positions: jax.Array) -> jax.Array:
        """Returns the cosines and sines [2, R, W, 1, D / 2] for positions [R, W]."""
        angles = positions[..., None, None] * np.asarray(self.frequencies, np.float32)
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * self.magnitude


def rotate(x: jax.Array, table: jax.Array) -> jax.Array:
    """Rotates the heads [R, W, H, D], pairing feature i with feature i + D / 2."""
    cos, sin = table
    if devices.current().permutes_by_product:
        swapped = x @ jnp.roll(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape[-1] // 2, axis=0)
        return (x * jnp.concatenate([cos, cos], -1) + swapped * jnp.concatenate([-sin, sin], -1)).astype(x.dtype)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def _llama3(frequencies: np.ndarray, settings: Settings) -> tuple[Any, float]:
    turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    return np.interp(turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [1, 0]), 1.0


def _yarn(frequencies: np.ndarray, settings: Settings) -> tuple[Any, float]:
    if settings.get("factor") is None:
        raise ModelError("rope_type='yarn' without a factor is not implemented.")
    pairs = len(frequencies)

    def pair_that_makes(turns: float) -> float:
        radians = 2 * math.pi * turns / settings["original_max_position_embeddings"]
        return -pairs * math.log(radians, settings["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(settings["factor"], 1))

    first, last = pair_that_makes(settings.get("beta_fast") or 32), pair_that_makes(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / ((last - first) or 1e-3), 0, 1)
    if (magnitude := settings.get("attention_factor")) is None:
        strengths = settings.get("mscale"), settings.get("mscale_all_dim")
        magnitude = gain(strengths[0]) / gain(strengths[1]) if strengths[0] and strengths[1] else gain(1)
    return slowed, magnitude


# Each function returns how fully, from 0 to 1, `factor` slows each frequency, and a scale for the rotated vectors.
_SCALINGS: dict[str, Callable[[np.ndarray, Settings], tuple[Any, float]]] = {
    "default": lambda frequencies, settings: (0.0, 1.0),
    "linear": lambda frequencies, settings: (1.0, 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
