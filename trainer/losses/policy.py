"""Policy-gradient losses on sampled completions: GRPO and RLOO, with TRL's arithmetic, defaults and metric names."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.keys import Key
from trainer.core.states import Average, MeanOrNan, State
from trainer.errors import ConfigError
from trainer.losses import advantages
from trainer.losses.base import Columns, Loss, check_choice, check_not_negative
from trainer.tokens.scores import IGNORE_INDEX, TokenScores

Advantages = tuple[np.ndarray, dict[str, float]]
Mean = Callable[[jax.Array], Average]

_CLIPPED = ("dapo", "grpo", "dr_grpo", "bnpo", "luspo")
_CHOICES = {
    "loss_type": (*_CLIPPED, "cispo", "sapo", "vespo"),
    "scale_rewards": ("group", "batch", "none"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "importance_sampling_level": ("token", "sequence"),
}
# The loss types that read each option.
_READERS = {
    "epsilon": _CLIPPED,
    "delta": _CLIPPED,
    "epsilon_high": (*_CLIPPED, "cispo"),
    "importance_sampling_level": (*_CLIPPED, "cispo", "sapo"),
    "sapo_temperature_pos": ("sapo",),
    "sapo_temperature_neg": ("sapo",),
}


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
    batch: Columns

    @classmethod
    def of(cls, scores: TokenScores, batch: Columns, mask: jax.Array | None = None) -> Self:
        if "advantages" not in batch:
            raise ConfigError(
                "the batch has no advantages. Use trainer.rl.Rollouts as train_ds, and evaluate by generating."
            )
        counted = batch["labels"] != IGNORE_INDEX
        if mask is not None:
            counted = counted & (mask != 0)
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
        runs = changes.cumsum(1) - 1
        rows = jnp.arange(len(values))[:, None]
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyLoss(Loss):
    """The base class of losses on the batches of `trainer.rl.Rollouts`, which asks its loss for the advantages.

    Attributes:
        beta: The weight of the KL divergence from the initial model. At 0 no reference model is kept.
        epsilon: A probability ratio is clipped below at `1 - epsilon`.
        epsilon_high: A ratio is clipped above at `1 + epsilon_high`. By default it is `epsilon`.
        scores: A decoder's scores of the sampled tokens.
        batch: The microbatch of completions.
    """

    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    scores: Key = "preds.scores"
    batch: Key = "batch"

    def __post_init__(self) -> None:
        check_not_negative(self, "beta", "epsilon", "epsilon_high")

    @property
    def has_kl_in_reward(self) -> bool:
        """Whether the KL divergence acts through the advantages, and not through a term of the loss."""
        return False

    @property
    def entropy_share(self) -> float:
        """The share of an update's tokens that the column `entropy_mask` marks. At 1 there is no such column."""
        return 1.0

    @property
    def reads_all_tokens(self) -> bool:
        """Whether a completion matters even if its advantage is 0."""
        return (self.beta > 0 and not self.has_kl_in_reward) or self.entropy_share < 1

    def advantages(self, rewards: np.ndarray, weights: np.ndarray, kl: np.ndarray) -> Advantages:
        """Computes the advantages of one round, on the host.

        Args:
            rewards: `[P, G, K]`, for P prompts, G completions of each, and K functions. NaN means no reward.
            weights: `[K]`, the weight of each function.
            kl: `[P, G]`, each completion's log-probability under the model less that under the reference. It is 0
                unless `has_kl_in_reward` is true.

        Returns:
            The advantages `[P, G]`, and metrics by name.
        """
        raise NotImplementedError

    def frozen_models(self) -> Mapping[str, Any]:
        return {"reference": None} if self.beta else {}

    def _clipped(self, ratios: jax.Array, tokens: SampledTokens, cap: float | None = None) -> jax.Array:
        """PPO's objective, negated."""
        capped = ratios if cap is None else jnp.minimum(ratios, cap)
        return -jnp.minimum(capped * tokens.advantages, ratios.clip(*self._bounds) * tokens.advantages)

    def _clip_metrics(self, ratios: jax.Array, tokens: SampledTokens, mean: Mean) -> dict[str, State]:
        low = (ratios < self._bounds[0]) & (tokens.advantages < 0)
        high = (ratios > self._bounds[1]) & (tokens.advantages > 0)
        shares = {"low_mean": mean(low), "high_mean": mean(high), "region_mean": mean(low | high)}
        return {f"clip_ratio/{name}": share for name, share in shares.items()}

    @property
    def _bounds(self) -> tuple[float, float]:
        return 1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRPO(PolicyLoss):
    """Group relative policy optimization: a completion's advantage is its reward relative to the others of its prompt.

    Attributes:
        loss_type: Five types clip as PPO does, and differ in what they divide the sum over tokens by: `"dapo"` and
            `"bnpo"` by the update's tokens, `"luspo"` by its completions, and `"dr_grpo"` by its completions times
            `max_new_tokens`, while `"grpo"` averages within each completion first. `"cispo"` caps the ratio at
            `epsilon_high`, by default 5. `"sapo"` and `"vespo"` weigh it smoothly.
        scale_rewards: Divides the advantages by the rewards' standard deviation in the `"group"`, in the whole
            `"batch"`, or by `"none"`. `True` stands for `"group"`, and `False` for `"none"`.
        multi_objective_aggregation: With `"normalize_then_sum"`, each function's rewards are standardized in their
            group, and their weighted sum is standardized over the batch. By default the rewards are summed first.
        importance_sampling_level: `"token"`, or `"sequence"` for the geometric mean of a completion's ratios (GSPO).
        delta: Caps the ratio for negative advantages too.
        use_bias_correction_kl: Whether the KL term is multiplied by the token's ratio, which makes its gradient
            unbiased.
        sapo_temperature_pos: How fast `"sapo"` fades out a token with a positive advantage as its ratio leaves 1.
        sapo_temperature_neg: The same for a negative advantage.
        entropy_coef: This times the tokens' mean entropy is subtracted from the loss, which keeps the model exploring.
        top_entropy_quantile: Only this share of an update's tokens, those with the highest entropy, count in the
            policy term and in the entropy bonus. Below 1 it costs a forward pass.

    Example:
        >>> rewards = np.array([[[1.0], [0.0], [0.0], [np.nan]]])
        >>> trainer.losses.GRPO().advantages(rewards, np.ones(1), kl=np.zeros((1, 4)))[0].round(3).tolist()
        [[1.155, -0.577, -0.577, 0.0]]
    """

    takes_trees = True

    loss_type: str = "dapo"
    scale_rewards: str | bool = "group"
    multi_objective_aggregation: str = "sum_then_normalize"
    importance_sampling_level: str = "token"
    delta: float | None = None
    use_bias_correction_kl: bool = True
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    entropy_coef: float = 0.0
    top_entropy_quantile: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.scale_rewards, bool):
            object.__setattr__(self, "scale_rewards", "group" if self.scale_rewards else "none")
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name in ("delta", "sapo_temperature_pos", "sapo_temperature_neg"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ConfigError(f"{name} must be above 0, not {value}.")
        if not 0 <= self.top_entropy_quantile <= 1:
            raise ConfigError(f"top_entropy_quantile must lie between 0 and 1, not {self.top_entropy_quantile}.")
        if not math.isfinite(self.entropy_coef):
            raise ConfigError(f"entropy_coef must be finite, not {self.entropy_coef}.")
        for name, readers in _READERS.items():
            if self.loss_type not in readers and getattr(self, name) != getattr(GRPO, name):
                raise ConfigError(f"{name} would do nothing with loss_type {self.loss_type!r}.")
        if self.multi_objective_aggregation == "normalize_then_sum" and self.scale_rewards != "group":
            raise ConfigError("scale_rewards would do nothing with multi_objective_aggregation 'normalize_then_sum'.")

    @property
    def entropy_share(self) -> float:
        return self.top_entropy_quantile

    @property
    def reads_all_tokens(self) -> bool:
        return super().reads_all_tokens or self.entropy_coef != 0

    def advantages(self, rewards: np.ndarray, weights: np.ndarray, kl: np.ndarray) -> Advantages:
        if self.multi_objective_aggregation == "normalize_then_sum":
            # A reward that is the only one in its group has no deviation, and counts as average.
            standardized = np.where(np.isnan(rewards), np.nan, np.nan_to_num(advantages.standardized(rewards, axis=1)))
            totals = advantages.total(standardized, weights)
            values = advantages.standardized(totals)
            spread = advantages.deviation(totals)
        else:
            totals = advantages.total(rewards, weights)
            values = totals - advantages.mean(totals, axis=1)
            spread = advantages.deviation(totals, axis=None if self.scale_rewards == "batch" else 1)
            if self.scale_rewards != "none":
                values = advantages.scaled(values, spread)
        return np.nan_to_num(values), {"frac_reward_zero_std": advantages.share_without_spread(spread)}

    def get_state(self, scores: TokenScores, batch: Columns, mask: jax.Array | None = None) -> State:
        tokens = SampledTokens.of(scores, batch, mask)
        losses, is_kept = self._policy_term(tokens), tokens.counted
        if self.top_entropy_quantile < 1:
            is_kept &= batch["entropy_mask"] != 0
            losses = jnp.where(is_kept, losses, 0)
        if self.beta:
            losses += self.beta * self._kl(tokens)
        if not self.entropy_coef:
            return self._mean(losses, tokens)
        if scores.trained_entropy is None:
            raise ConfigError("entropy_coef needs the scores of a Decoder, which have the entropy's gradient.")
        return _WithBonus(self._mean(losses, tokens), Average.of(self.entropy_coef * scores.trained_entropy, is_kept))

    def _mean(self, losses: jax.Array, tokens: SampledTokens) -> Average:
        batch = tokens.batch
        match self.loss_type:
            case "grpo" | "sapo":
                return tokens.completion_mean(losses)
            case "luspo":
                return tokens.completion_mean(losses * tokens.lengths)
            case "dr_grpo":
                return tokens.completion_mean(losses * tokens.lengths / batch["max_new_tokens"].max().clip(1))
        return tokens.token_mean(losses)

    def get_metrics(self, scores: TokenScores, batch: Columns, mask: jax.Array | None = None) -> dict[str, State]:
        tokens = SampledTokens.of(scores, batch, mask)
        ratios = self._ratios(tokens)
        mean = tokens.completion_mean if self.importance_sampling_level == "sequence" else tokens.token_mean
        metrics = _common_metrics(scores, tokens)
        if self.beta:
            metrics["kl"] = tokens.token_mean(self._kl(tokens))
        if self.loss_type in _CLIPPED:
            metrics |= self._clip_metrics(ratios.clip(max=self.delta), tokens, mean)
        elif self.loss_type == "cispo":
            metrics["cispo_clip_ratio"] = mean((ratios > self._cispo_cap) & (tokens.advantages > 0))
        return metrics

    def _ratios(self, tokens: SampledTokens) -> jax.Array:
        if self.importance_sampling_level == "sequence":
            return jnp.exp(tokens.completion_sums(tokens.log_ratios) / tokens.lengths)
        return jnp.exp(tokens.log_ratios)

    def _policy_term(self, tokens: SampledTokens) -> jax.Array:
        ratios, advantage = self._ratios(tokens), tokens.advantages
        match self.loss_type:
            case "cispo":
                return -jax.lax.stop_gradient(ratios.clip(max=self._cispo_cap)) * advantage * tokens.log_probs
            case "sapo":
                sharpness = jnp.where(advantage > 0, self.sapo_temperature_pos, self.sapo_temperature_neg)
                return -4 / sharpness * jax.nn.sigmoid(sharpness * (ratios - 1)) * advantage
            case "vespo":
                return -jax.lax.stop_gradient(_vespo_weights(tokens)) * advantage * tokens.log_probs
        return self._clipped(ratios, tokens, self.delta)

    def _kl(self, tokens: SampledTokens) -> jax.Array:
        gaps = jnp.where(tokens.counted, tokens.batch["reference_token_log_probs"] - tokens.log_probs, 0)
        kl = jnp.expm1(gaps) - gaps
        return kl * jnp.exp(tokens.log_ratios) if self.use_bias_correction_kl else kl

    @property
    def _cispo_cap(self) -> float:
        return 5.0 if self.epsilon_high is None else self.epsilon_high


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLOO(PolicyLoss):
    """REINFORCE leave-one-out: the baseline of a completion is the mean reward of the others of its prompt.

    A whole completion is one action, with one probability ratio. The KL divergence is subtracted from its reward.

    Attributes:
        beta: The weight of the KL divergence from the initial model. At 0 no reference model is kept.
        normalize_advantages: Whether the advantages are standardized over the batch.
        reward_clip_range: The least and the greatest reward, before the KL divergence is subtracted.

    Example:
        >>> rewards = np.array([[[1.0], [0.0], [0.0], [np.nan]]])
        >>> trainer.losses.RLOO().advantages(rewards, np.ones(1), kl=np.zeros((1, 4)))[0].round(3).tolist()
        [[1.0, -0.5, -0.5, 0.0]]
    """

    takes_trees = True

    beta: float = 0.05
    normalize_advantages: bool = False
    reward_clip_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (limits := self.reward_clip_range) is not None and not (len(limits) == 2 and limits[0] < limits[1]):
            raise ConfigError(f"reward_clip_range must be a lower and a higher number, not {limits}.")

    @property
    def has_kl_in_reward(self) -> bool:
        return self.beta != 0

    def advantages(self, rewards: np.ndarray, weights: np.ndarray, kl: np.ndarray) -> Advantages:
        totals = advantages.total(rewards, weights)
        if self.reward_clip_range is not None:
            totals = totals.clip(*np.array(self.reward_clip_range, np.float32))
        totals = totals - self.beta * kl
        values = advantages.leave_one_out(totals)
        if self.normalize_advantages:
            values = advantages.standardized(values)
        flat = advantages.share_without_spread(advantages.deviation(totals, axis=1))
        return np.nan_to_num(values), {"frac_reward_zero_std": flat}

    def get_state(self, scores: TokenScores, batch: Columns, mask: jax.Array | None = None) -> State:
        tokens = SampledTokens.of(scores, batch, mask)
        return tokens.completion_mean(self._clipped(self._ratios(tokens), tokens))

    def get_metrics(self, scores: TokenScores, batch: Columns, mask: jax.Array | None = None) -> dict[str, State]:
        tokens = SampledTokens.of(scores, batch, mask)
        return _common_metrics(scores, tokens) | self._clip_metrics(
            self._ratios(tokens), tokens, tokens.completion_mean
        )

    def _ratios(self, tokens: SampledTokens) -> jax.Array:
        return jnp.exp(tokens.completion_sums(tokens.log_ratios))


def _vespo_weights(tokens: SampledTokens) -> jax.Array:
    """A gamma-shaped function of the completion's ratio, which is 1 where the ratio is."""
    log_ratios = tokens.completion_sums(tokens.log_ratios.clip(-20, 20)).clip(math.log(1e-8), 20)
    power = jnp.where(tokens.advantages >= 0, 2, 3)
    decay = jnp.where(tokens.advantages >= 0, 3, 2)
    return jnp.exp(power * log_ratios - decay * jnp.expm1(log_ratios))


class _WithBonus(State):
    loss: Average
    bonus: Average

    def compute(self) -> jax.Array:
        return self.loss.compute() - self.bonus.compute()

    def coupling(self) -> Self:
        return self.replace(loss=self.loss.coupling(), bonus=self.bonus.coupling())


class _Largest(State):
    """The largest of some values that are not negative."""

    value: jax.Array

    def merge(self, other: Self) -> Self:
        return self.replace(value=jnp.maximum(self.value, other.value))

    def compute(self) -> jax.Array:
        return self.value


def _common_metrics(scores: TokenScores, tokens: SampledTokens) -> dict[str, State]:
    metrics: dict[str, State] = {}
    if scores.entropy is not None:
        metrics["entropy"] = MeanOrNan.of(scores.entropy, tokens.counted)
    if (sampled := tokens.batch.get("sampling_log_probs")) is not None:
        is_known = tokens.counted & (sampled <= 0)
        gaps = jnp.where(is_known, jnp.abs(tokens.old_log_probs - sampled), 0)
        metrics["sampling/sampling_logp_difference/mean"] = MeanOrNan.of(gaps, is_known)
        metrics["sampling/sampling_logp_difference/max"] = _Largest(gaps.max())
    return metrics
