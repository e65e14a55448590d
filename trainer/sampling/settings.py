"""The settings of sampling, and how they draw a token from logits."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from trainer.errors import ConfigError, check_at_least_one

__all__ = ["SamplingSettings"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """How a completion is sampled. Whatever samples has these fields, and may give them other defaults.

    Attributes:
        max_new_tokens: A completion is cut after so many tokens.
        temperature: Divides the logits. At 0 the most likely token is taken, and the three filters have no effect.
        top_k: Draws only from this many of the most likely tokens. With 0 or `None` there is no limit.
        top_p: Draws only from the fewest most likely tokens whose probabilities add up to this.
        min_p: Draws only from tokens that are at least this many times as likely as the best.
        stop: Strings that end a completion.
    """

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    stop: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        check_at_least_one(self, "max_new_tokens")
        if not 0 <= self.temperature < math.inf:
            raise ConfigError(f"temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 0:
            raise ConfigError(f"top_k must be 0 or more, not {self.top_k}. With 0 or None, all tokens are kept.")
        if not 0 < self.top_p <= 1:
            raise ConfigError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 <= self.min_p <= 1:
            raise ConfigError(f"min_p must lie between 0 and 1, not {self.min_p}.")
        if not all(isinstance(string, str) and string for string in self._stop_strings):
            raise ConfigError(f"stop must be a list of strings that are not empty, not {self.stop!r}.")

    @property
    def _stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


SETTING_NAMES = tuple(field.name for field in dataclasses.fields(SamplingSettings))


def settings_of(owner: SamplingSettings) -> dict[str, Any]:
    """The sampling settings among the fields of a pipeline, an evaluator or a summary, as keywords for a sampler."""
    return {name: getattr(owner, name) for name in SETTING_NAMES}


def draw(settings: SamplingSettings, keys: jax.Array, logits: jax.Array) -> jax.Array:
    """One token for each row of float32 logits [R, V], from that row's random key."""
    if settings.temperature == 0:
        return logits.argmax(-1)
    return jax.vmap(_categorical)(keys, filtered(settings, logits))


def log_probs(settings: SamplingSettings, logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """The log-probability of each row's token at the temperature, or at 1 if that is 0, before any filter."""
    scaled = logits / (settings.temperature or 1)
    return jnp.take_along_axis(scaled, tokens[:, None], -1)[:, 0] - jax.nn.logsumexp(scaled, -1)


def filtered(settings: SamplingSettings, logits: jax.Array) -> jax.Array:
    """The logits over the temperature and less their maximum, with -inf for the tokens that are ruled out.

    The filters come in the order that transformers uses.
    """
    gaps = (logits.max(-1, keepdims=True) - logits) / settings.temperature
    if settings.top_k:
        gaps = _keep_best(gaps, jnp.ones_like(gaps), settings.top_k)
    if settings.top_p < 1:
        gaps = _keep_best(gaps, jax.nn.softmax(-gaps), settings.top_p)
    if settings.min_p > 0:
        gaps = jnp.where(gaps <= -math.log(settings.min_p), gaps, jnp.inf)
    return -gaps


def _categorical(key: jax.Array, logits: jax.Array) -> jax.Array:
    """Draws a block of tokens by its total probability, and then a token of that block.

    That has the same distribution as one draw, but needs a few hundred random numbers instead of one for each token.
    """
    size = 1 << (len(logits).bit_length() // 2)
    blocks = jnp.pad(logits, (0, -len(logits) % size), constant_values=-jnp.inf).reshape(-1, size)
    first, second = jax.random.split(key)
    block = jax.random.categorical(first, jnp.log(jnp.exp(blocks).sum(-1)))  # The largest logit is 0.
    return block * size + jax.random.categorical(second, blocks[block])


def _keep_best(gaps: jax.Array, weights: jax.Array, wanted: float) -> jax.Array:
    """Keeps the fewest smallest gaps in each row whose weights add up to `wanted`, and any that tie with them.

    Sorting a vocabulary is slow on CPUs and TPUs, so the limit is found one bit at a time. That works because floats
    that are not negative are in the same order as their bits.
    """
    bits = jax.lax.bitcast_convert_type(gaps, jnp.int32)

    def lower(step: jax.Array, limit: jax.Array) -> jax.Array:
        trial = limit - (1 << (30 - step))
        return jnp.where(jnp.where(bits <= trial, weights, 0).sum(-1, keepdims=True) >= wanted, trial, limit)

    limit = jax.lax.fori_loop(0, 31, lower, jnp.full((len(gaps), 1), 2**31 - 1, jnp.int32))
    return jnp.where(bits <= limit, gaps, jnp.inf)
