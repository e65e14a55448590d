"""KTO: a loss on single completions that are marked as desirable or not."""

import dataclasses
import typing
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import struct

from trainer.core.keys import Key
from trainer.core.states import Average, Collected, MeanOrNan, State
from trainer.losses.base import Columns, Loss, check_choice, check_not_negative, check_positive
from trainer.losses.preference.pairs import Pairs

LossType = Literal["kto", "apo_zero_unpaired"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class KTO(Loss):
    """Kahneman-Tversky optimization, on the batches of `trainer.data.Unpaired`.

    Let h be a completion's log-probability less the reference's. A desirable example costs `σ(β(z - h))` and an
    undesirable one `σ(β(h - z))`. The baseline z estimates the KL divergence from the reference: it is the mean of h
    over the update's mismatched completions, at least 0, and has no gradient.

    Attributes:
        beta: The factor of the log-ratios. A larger one keeps the policy closer to the reference.
        loss_type: `"kto"`, or `"apo_zero_unpaired"`, which takes z to be 0 and so needs no mismatched completions.
        desirable_weight: The factor of a desirable example's loss.
        undesirable_weight: The factor of an undesirable example's loss.
        preds: The key of a decoder's output with `scores`, or of logits, bare or under the name `logits`.
        batch: The key of the packed examples.
        desirable: The key of each example's boolean label.
        reference: The key of the reference's log-probabilities `[..., 2]`, of the own and the mismatched completion.
        partners: The key of the number of the example that each mismatched completion is from, or -1 if there is none.
        mask: The key of a weight for each example. Padding never counts.

    Example:
        >>> train_losses = {"kto": trainer.losses.KTO(beta=0.1, undesirable_weight=1.5)}
    """

    takes_trees = True

    beta: float = 0.1
    loss_type: LossType = "kto"
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    preds: Key = "preds"
    batch: Key = "batch"
    desirable: Key = "batch.desirable"
    reference: Key = "batch.reference_log_probs"
    partners: Key = "batch.partner_ids"

    def __post_init__(self) -> None:
        check_choice("loss_type", self.loss_type, typing.get_args(LossType))
        check_positive(self, "beta")
        check_not_negative(self, "desirable_weight", "undesirable_weight")

    def keys(self) -> dict[str, str]:
        """Names the partners only if they are needed: that is how a pipeline knows whether to choose any."""
        return {name: path for name, path in super().keys().items() if name != "partners" or self.loss_type == "kto"}

    def get_state(self, **inputs: Any) -> State:
        pairs, desirable, mismatched = self._read(**inputs)
        if self.loss_type != "kto":
            return Average.of(self._losses(pairs.chosen.log_ratio, desirable), pairs.weights)
        columns = {
            "log_ratio": pairs.chosen.log_ratio,
            "desirable": desirable,
            "weights": pairs.weights,
            "mismatched_log_ratio": jax.lax.stop_gradient(pairs.rejected.log_ratio),
            "mismatched_weights": mismatched,
        }
        return _AllExamples(columns, pairs.mask, self)

    def get_metrics(self, **inputs: Any) -> dict[str, State]:
        pairs, desirable, mismatched = jax.lax.stop_gradient(self._read(**inputs))
        states: dict[str, State] = {}
        for side, weights in (("chosen", pairs.weights * desirable), ("rejected", pairs.weights * ~desirable)):
            states[f"rewards/{side}"] = MeanOrNan.of(self.beta * pairs.chosen.log_ratio, weights)
            states[f"logps/{side}"] = MeanOrNan.of(pairs.chosen.log_prob, weights)
        states["rewards/margin"] = _Difference(states["rewards/chosen"], states["rewards/rejected"])
        if self.loss_type == "kto":
            states["kl"] = _Baseline.of(pairs.rejected.log_ratio, mismatched)
        return states

    def _read(
        self,
        preds: object,
        batch: Columns,
        desirable: jax.Array,
        reference: jax.Array,
        partners: jax.Array | int = -1,
        mask: jax.Array | None = None,
    ) -> tuple[Pairs, jax.Array, jax.Array]:
        """Pairs of each example's own completion and its mismatched one, the labels, and the latter's weights."""
        pairs = Pairs.from_batch(preds, batch, reference=reference, mask=mask)
        return pairs, jnp.ravel(desirable) != 0, pairs.weights * (jnp.ravel(jnp.asarray(partners)) >= 0)

    def _losses(self, gains: jax.Array, desirable: jax.Array) -> jax.Array:
        """The loss of each example, given by how much its log-ratio is above the baseline."""
        weights = jnp.where(desirable, self.desirable_weight, self.undesirable_weight)
        return weights * jax.nn.sigmoid(self.beta * jnp.where(desirable, -gains, gains))


class _Baseline(Average):
    def compute(self) -> jax.Array:
        return jnp.maximum(super().compute(), 0)


class _Difference(State):
    first: State
    second: State

    def compute(self) -> jax.Array:
        return self.first.compute() - self.second.compute()


class _AllExamples(Collected):
    """Every example so far, since no loss can be computed until the baseline of the whole update is known."""

    loss: KTO = struct.field(pytree_node=False)

    def compute(self) -> jax.Array:
        columns = self.columns
        baseline = _Baseline.of(columns["mismatched_log_ratio"], columns["mismatched_weights"]).compute()
        losses = self.loss._losses(columns["log_ratio"] - baseline, columns["desirable"])
        return Average.of(losses, columns["weights"]).compute()
