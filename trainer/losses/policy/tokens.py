"""The sampled tokens of one microbatch, as a policy loss sees them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp

from trainer.core.states import Average
from trainer.errors import ConfigError
from trainer.tokens.scores import IGNORE_INDEX, TokenScores


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampledTokens:
    """Arrays of R rows and W tokens, which are 0 outside the completions.

    Attributes:
        counted: Whether the token is in the loss.
        log_probs: Under the model that is being trained.
        old_log_probs: Under the model that sampled. They have no gradient.
        advantages: The advantage of the token's completion.
        batch: The microbatch, for its other columns.
    """

    counted: jax.Array
    log_probs: jax.Array
    old_log_probs: jax.Array
    advantages: jax.Array
    batch: Mapping[str, jax.Array]

    @classmethod
    def of(cls, scores: TokenScores, batch: Mapping[str, jax.Array], mask: jax.Array | None = None) -> Self:
        if "advantages" not in batch:
            raise ConfigError(
                "the batch has no advantages. Use trainer.rl.Rollouts as train_ds, and evaluate by generating."
            )
        counted = (batch["labels"] != IGNORE_INDEX) & (True if mask is None else mask != 0)
        log_probs = jnp.where(counted, scores.log_prob, 0)
        return cls(
            counted=counted,
            log_probs=log_probs,
            # A round that is used only once is trained on by the very model that sampled it.
            old_log_probs=jnp.where(counted, batch.get("old_log_probs", jax.lax.stop_gradient(log_probs)), 0),
            advantages=jnp.where(counted, batch["advantages"], 0),
            batch=batch,
        )

    @property
    def log_ratios(self) -> jax.Array:
        return self.log_probs - self.old_log_probs

    @functools.cached_property
    def lengths(self) -> jax.Array:
        """The number of tokens in each token's completion, and at least 1."""
        return jnp.maximum(self.completion_sums(jnp.ones_like(self.log_probs)), 1)

    def completion_sums(self, values: jax.Array) -> jax.Array:
        """Gives each token the sum of `values` over its completion."""
        changes = jnp.diff(jnp.stack([self.batch["segment_ids"], self.batch["branch_ids"]]), prepend=-1).any(0)
        runs, rows = changes.cumsum(1) - 1, jnp.arange(len(values))[:, None]
        sums = jnp.zeros(values.shape, jnp.float32).at[rows, runs].add(jnp.where(self.counted, values, 0))
        return jnp.where(self.counted, sums[rows, runs], 0)

    def token_mean(self, values: jax.Array) -> Average:
        """The mean over the update's tokens. Those that were left out of the batch count, with a value of 0."""
        average = Average.of(values, self.counted)
        return average.replace(count=average.count + self.batch["skipped_tokens"].sum())

    def completion_mean(self, values: jax.Array) -> Average:
        """The mean, over all of the update's completions, of each one's mean over its tokens."""
        average = Average.of(values, self.counted / self.lengths)
        return average.replace(count=average.count + self.batch["skipped_completions"].sum())
