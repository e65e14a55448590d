"""Losses on preference pairs: DPO and its relatives, and a reward model's."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from trainer.core.keys import Key
from trainer.core.states import Average, State
from trainer.errors import ConfigError
from trainer.losses.base import Columns, Loss, SumOfParts, check_choice, check_positive, spread, zero_unless
from trainer.losses.preference.pair_losses import PAIR_LOSSES, PairLoss
from trainer.losses.preference.pairs import Pairs

_OPTIONS = {option: name for name, rule in PAIR_LOSSES.items() for option in rule.options}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DPO(Loss):
    """A preference loss, averaged over all pairs of the update.

    Attributes:
        beta: The factor of the log-ratios. A larger one keeps the policy closer to the reference.
        loss_type: A name in `PAIR_LOSSES`, or a function of `Pairs`, which `pair_loss` can mark.
        label_smoothing: The probability that a pair is labelled the wrong way round.
        reference_free: Whether to take the reference's log-probabilities to be 0, so that no reference is scored.
        ipo_per_token: Whether `ipo` divides each log-ratio by the completion's length.
        discopop_tau: The temperature with which `discopop` blends its two terms.
        simpo_gamma: The margin that `simpo` aims for.
        preds: The key of a decoder's output with `scores`, or of logits, bare or under the name `logits`.
        batch: The key of packed pairs, or of the result of `concatenated_inputs`.
        reference: The key of the reference's log-probabilities `[..., 2]`, with the chosen one first.
        mask: The key of a weight for each pair, such as `"batch.extras/weight"`. Padding never counts.

    Example:
        >>> trainer.losses.DPO(beta=0.1).needs_reference, trainer.losses.DPO(loss_type="simpo").needs_reference
        (True, False)
    """

    takes_trees = True

    beta: float = 0.1
    loss_type: str | Callable[..., Any] = "sigmoid"
    label_smoothing: float = 0.0
    reference_free: bool = False
    ipo_per_token: bool = True
    discopop_tau: float = 0.05
    simpo_gamma: float = 0.5
    preds: Key = "preds"
    batch: Key = "batch"
    reference: Key = "batch.reference_log_probs"

    def __post_init__(self) -> None:
        rule, smoothing = self.rule, self.label_smoothing
        check_positive(self, "beta", "discopop_tau")
        if not 0 <= smoothing < 0.5:
            raise ConfigError(f"label_smoothing must be at least 0 and below 0.5, not {smoothing}.")
        if self.loss_type == "exo_pair" and not smoothing:
            raise ConfigError("loss_type 'exo_pair' needs a label_smoothing above 0, such as 0.001.")
        if smoothing and not rule.smoothed:
            smoothed = ", ".join(name for name, other in PAIR_LOSSES.items() if other.smoothed)
            raise ConfigError(f"loss_type {self.loss_type!r} has no label_smoothing. These do: {smoothed}.")
        for option, owner in _OPTIONS.items():
            if option not in rule.options and getattr(self, option) != getattr(DPO, option):
                raise ConfigError(f"{option} belongs to loss_type {owner!r}, and would do nothing here.")

    @property
    def rule(self) -> PairLoss:
        """The `PairLoss` that `loss_type` stands for."""
        if callable(self.loss_type):
            return self.loss_type if isinstance(self.loss_type, PairLoss) else PairLoss(self.loss_type)
        check_choice("loss_type", self.loss_type, PAIR_LOSSES)
        return PAIR_LOSSES[self.loss_type]

    @property
    def needs_reference(self) -> bool:
        """Whether the loss reads a reference model's log-probabilities."""
        return not (self.reference_free or self.rule.reference_free)

    @property
    def has_users_code(self) -> bool:
        return callable(self.loss_type) or super().has_users_code

    def keys(self) -> dict[str, str]:
        """Names the reference only if it is needed: that is how a pipeline knows whether to score one."""
        return {name: path for name, path in super().keys().items() if name != "reference" or self.needs_reference}

    def get_state(self, **inputs: Any) -> State:
        pairs = self._pairs(**inputs)
        coupled = self._is_coupled(pairs)
        state = AllPairs.of(pairs, self) if coupled else Average.of(self.apply(pairs)[0], pairs.weights)
        if not self.rule.adds_sft:
            return state
        chosen = pairs.chosen
        return SumOfParts((state, Average.of(-chosen.per_token(chosen.log_prob), pairs.weights * chosen.length)))

    def get_metrics(self, **inputs: Any) -> dict[str, State]:
        pairs = jax.lax.stop_gradient(self._pairs(**inputs))
        chosen, rejected = pairs.chosen, pairs.rejected
        values = _reward_metrics(self.beta * chosen.log_ratio, self.beta * rejected.log_ratio)
        values["logps/chosen"] = chosen.log_prob
        values["logps/rejected"] = rejected.log_prob
        values["prefers_chosen/after"] = chosen.log_prob > rejected.log_prob
        if self.needs_reference:
            values["prefers_chosen/before"] = chosen.reference_log_prob > rejected.reference_log_prob
        states: dict[str, State] = {name: Average.of(value, pairs.weights) for name, value in values.items()}
        coupled = self._is_coupled(pairs)
        for name, value in self.apply(pairs)[1].items():
            states[name] = AllPairs.of(pairs, self, name) if coupled else Average.of(value, pairs.weights)
        return states

    def apply(self, pairs: Pairs) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns the loss of each pair, `[N]`, and the function's own metrics for each pair."""
        result = self.rule(pairs, **{option: getattr(self, option) for option in self.rule.options})
        losses, metrics = result if isinstance(result, tuple) else (result, {})
        if jnp.shape(losses) != pairs.weights.shape:
            raise ConfigError(
                f"loss_type must return one loss for each pair, shape {pairs.weights.shape}, not {jnp.shape(losses)}."
            )
        return losses, {name: jnp.broadcast_to(value, losses.shape) for name, value in metrics.items()}

    def _pairs(
        self, preds: object, batch: Columns, reference: jax.Array | None = None, mask: jax.Array | None = None
    ) -> Pairs:
        if self.needs_reference and reference is None:
            raise ConfigError(f"DPO found no reference log-probabilities at {self.reference!r}.")
        pairs = Pairs.from_batch(preds, batch, reference=reference if self.needs_reference else None, mask=mask)
        return pairs.replace(beta=self.beta, label_smoothing=self.label_smoothing)

    def _is_coupled(self, pairs: Pairs) -> bool:
        """Whether the function is marked as coupled, or asks for something that only all pairs can tell."""
        if self.rule.coupled or not callable(self.loss_type):
            return self.rule.coupled
        try:
            jax.eval_shape(self.apply, _SomePairs(**vars(pairs)))
        except _NeedsAllPairs:
            return True
        return False


class _NeedsAllPairs(Exception):
    pass


class _SomePairs(Pairs):
    """The pairs of one microbatch, which can say nothing of the whole update."""

    def mean(self, values: jax.Array) -> jax.Array:
        raise _NeedsAllPairs

    def same_rank(self, values: jax.Array, *, as_in: jax.Array) -> jax.Array:
        raise _NeedsAllPairs


class AllPairs(State):
    """Every pair so far. Its value is the mean of a coupled loss over them, or of one of that loss's metrics."""

    pairs: Pairs
    loss: DPO = struct.field(pytree_node=False)
    metric: str | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def of(cls, pairs: Pairs, loss: DPO, metric: str | None = None) -> Self:
        chosen, rejected = (side.replace(token_log_probs=None) for side in (pairs.chosen, pairs.rejected))
        return cls(pairs.replace(chosen=chosen, rejected=rejected), loss, metric)

    def merge(self, other: Self) -> Self:
        return jax.tree.map(lambda a, b: (np if isinstance(a, np.ndarray) else jnp).concatenate([a, b]), self, other)

    def compute(self) -> jax.Array:
        pairs = jax.tree.map(jnp.asarray, self.pairs)
        losses, metrics = self.loss.apply(pairs)
        return pairs.mean(losses if self.metric is None else metrics[self.metric])


@dataclasses.dataclass(frozen=True, kw_only=True)
class BradleyTerry(Loss):
    """A reward model's loss, `-log σ(chosen - rejected)`.

    Attributes:
        rewards: The key of the rewards `[..., 2]`, with the chosen one first.
        mask: The key of a weight for each pair.
    """

    takes_trees = True

    rewards: Key = "preds.rewards"
    mask: Key | None = "batch.example_mask"

    def get_state(self, rewards: jax.Array, mask: jax.Array | None = None) -> Average:
        chosen, rejected = self._sides(rewards, mask)
        return Average.of(-jax.nn.log_sigmoid(chosen - rejected), mask)

    def get_metrics(self, rewards: jax.Array, mask: jax.Array | None = None) -> dict[str, State]:
        return {name: Average.of(value, mask) for name, value in _reward_metrics(*self._sides(rewards, mask)).items()}

    def _sides(self, rewards: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        if rewards.shape[-1:] != (2,):
            raise ConfigError(f"BradleyTerry needs rewards of shape [..., 2]; {self.rewards} has {rewards.shape}.")
        rewards = zero_unless(spread(mask, rewards.shape[:-1])[..., None] != 0, rewards)
        return rewards[..., 0], rewards[..., 1]


def _reward_metrics(chosen: jax.Array, rejected: jax.Array) -> dict[str, jax.Array]:
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margin": chosen - rejected,
        "rewards/accuracy": chosen > rejected,
    }
