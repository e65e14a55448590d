"""What a preference loss sees of a batch, whichever layout the batch has."""

from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from trainer.core.states import Average
from trainer.errors import ConfigError
from trainer.losses.base import Columns, column, entry, spread, zero_unless
from trainer.losses.cross_entropy import has_predecessor, score_next_tokens
from trainer.losses.language import scores_of, scores_or_logits, targets_of
from trainer.tokens.batch import TokenBatch, completion_mask
from trainer.tokens.scores import IGNORE_INDEX, TokenScores

_EXTRAS = "extras/"


class Completions(struct.PyTreeNode):
    """One side of N pairs. Log-probabilities are summed over a completion's tokens.

    Attributes:
        log_prob: `[N]`, under the policy.
        reference_log_prob: `[N]`, 0 if the loss uses no reference.
        length: `[N]`, the number of tokens.
        token_log_probs: `[N, T]`, the policy's for each token from the completion's first on, then zeros.
            `None` in a coupled loss, whose microbatches differ in `T`.
    """

    log_prob: jax.Array
    reference_log_prob: jax.Array
    length: jax.Array
    token_log_probs: jax.Array | None = None

    @property
    def log_ratio(self) -> jax.Array:
        """`[N]`, the policy's log-probability minus the reference's."""
        return self.log_prob - self.reference_log_prob

    @property
    def token_mask(self) -> jax.Array:
        """`[N, T]`, which of `token_log_probs` are tokens."""
        if self.token_log_probs is None:
            raise ConfigError("a preference loss that couples pairs, as `pairs.mean` does, has no per-token values.")
        return jnp.arange(self.token_log_probs.shape[-1]) < self.length[:, None]

    def per_token(self, values: jax.Array) -> jax.Array:
        """`values` divided by the length. An empty completion counts as one token."""
        return values / jnp.maximum(self.length, 1)


class Pairs(struct.PyTreeNode):
    """N slots for preference pairs. Some are padding: they hold zeros, and their losses are left out.

    Attributes:
        chosen: The preferred completions.
        rejected: The other completions.
        weights: `[N]`. It is 0 for padding, and otherwise 1 or what the loss's `mask` gives.
        extras: The other numeric columns of the data's rows, `[N]` each.
        beta: The loss's `beta`.
        label_smoothing: The loss's `label_smoothing`.
    """

    chosen: Completions
    rejected: Completions
    weights: jax.Array
    extras: Mapping[str, jax.Array] = struct.field(default_factory=dict)
    beta: float = struct.field(pytree_node=False, default=0.1)
    label_smoothing: float = struct.field(pytree_node=False, default=0.0)

    @classmethod
    def from_batch(
        cls, preds: object, batch: Columns, *, reference: jax.Array | None = None, mask: jax.Array | None = None
    ) -> Self:
        """The pairs of a packed or padded microbatch. `reference` is `[..., 2]`; `mask` weighs the pairs."""
        log_probs, counted = _token_log_probs(preds, batch)
        slots = counted.shape[:-2]
        weights = (spread(entry(batch, "example_mask"), slots) * spread(mask, slots)).reshape(-1)
        if reference is None:
            reference = jnp.zeros((*slots, 2))
        if reference.shape != (*slots, 2):
            raise ConfigError(f"reference log-probabilities must have shape {(*slots, 2)}, not {reference.shape}.")

        def rows(values: jax.Array) -> jax.Array:
            values = jnp.reshape(values, (len(weights), *values.shape[len(slots) :]))
            return jnp.where(spread(weights, values.shape) != 0, values, jnp.zeros_like(values))

        # Under `jit` this sort is dropped unless the loss reads per-token values.
        to_front = jnp.argsort(~counted, axis=-1, stable=True)
        both = Completions(
            log_prob=rows(log_probs.sum(-1)),
            reference_log_prob=rows(jnp.asarray(reference, jnp.float32)),
            length=rows(counted.sum(-1, dtype=jnp.float32)),
            token_log_probs=rows(jnp.take_along_axis(log_probs, to_front, axis=-1)),
        )
        return cls(
            chosen=jax.tree.map(lambda values: values[:, 0], both),
            rejected=jax.tree.map(lambda values: values[:, 1], both),
            weights=weights,
            extras={name.removeprefix(_EXTRAS): rows(batch[name]) for name in batch if name.startswith(_EXTRAS)},
        )

    @property
    def mask(self) -> jax.Array:
        """Which slots hold a pair."""
        return self.weights != 0

    @property
    def margin(self) -> jax.Array:
        """`[N]`, the chosen completion's reward minus the rejected one's. A reward is `beta` times the log-ratio."""
        return self.beta * (self.chosen.log_ratio - self.rejected.log_ratio)

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean over the update's pairs. A loss that uses it is coupled."""
        return Average.of(values, self.weights).compute()

    def same_rank(self, values: jax.Array, *, as_in: jax.Array) -> jax.Array:
        """Reorders `values` so that the k-th smallest is where `as_in` has its k-th smallest. This couples a loss."""
        order, other_order = (jnp.argsort(jnp.where(self.mask, key, jnp.inf)) for key in (values, as_in))
        return jnp.asarray(values)[order[jnp.argsort(other_order)]]


def completion_log_probs(preds: object, batch: Columns) -> jax.Array:
    """Sums the log-probabilities of each completion's tokens.

    The policy and the reference are both scored by this arithmetic, so equal models give equal numbers.

    Args:
        preds: A decoder's output with `scores`, or logits.
        batch: A microbatch of packed pairs, or the result of `concatenated_inputs`.

    Returns:
        `[R, E, 2]` if the batch is packed and `[B, 2]` if it is padded, with the chosen completion first.
    """
    return _token_log_probs(preds, batch)[0].sum(-1)


def _token_log_probs(preds: object, batch: Columns) -> tuple[jax.Array, jax.Array]:
    """`[..., 2, T]`: the log-probabilities of each completion's tokens, zeros elsewhere, and where the tokens are."""
    output = scores_or_logits(preds)
    if entry(batch, "concatenated_labels") is None:
        return _from_packed(output, batch)
    if isinstance(output, TokenScores):
        raise ConfigError("a batch with `concatenated_labels` needs a model that returns logits, not scores.")
    return _from_padded(output, batch)


def _from_packed(output: TokenScores | jax.Array, batch: Columns) -> tuple[jax.Array, jax.Array]:
    if entry(batch, "branch_ids") is None:
        raise ConfigError(
            "the batch holds no preference pairs: it has neither `branch_ids` (packed) nor `concatenated_labels` "
            "(padded). Is `train_ds` a preference pipeline?"
        )
    labels, segment_ids = column(batch, "labels"), column(batch, "segment_ids")
    targets = targets_of(output, labels, batch) & (segment_ids != 0)
    log_probs = scores_of(output, labels, targets, batch).log_prob
    packed = TokenBatch(
        segment_ids=segment_ids, branch_ids=column(batch, "branch_ids"), example_mask=column(batch, "example_mask")
    )
    # A masked sum: a matrix product loses precision on accelerators, and a scatter-add is not repeatable there.
    counted = completion_mask(packed) & targets[..., None, None, :]
    return zero_unless(counted, log_probs[..., None, None, :]), counted


def _from_padded(logits: jax.Array, batch: Columns) -> tuple[jax.Array, jax.Array]:
    labels = column(batch, "concatenated_labels")
    if labels.ndim != 2 or len(labels) % 2:
        raise ConfigError(f"concatenated_labels must have shape [2 * pairs, length], not {labels.shape}.")
    is_real = jnp.tile(spread(entry(batch, "example_mask"), (len(labels) // 2,)), 2)[:, None] != 0
    attended = spread(entry(batch, "concatenated_attention_mask"), labels.shape) != 0
    counted = (labels != IGNORE_INDEX) & attended & is_real & has_predecessor(labels.shape)
    log_probs = score_next_tokens(logits, labels, counted).log_prob
    return jnp.stack(jnp.split(log_probs, 2), axis=1), jnp.stack(jnp.split(counted, 2), axis=1)
