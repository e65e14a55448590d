"""What every cross-entropy needs to know of a row of logits, so that the logits themselves need not be kept."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

IGNORE_INDEX = -100
"""The label of a position that does not count in a loss."""


class TokenScores(struct.PyTreeNode):
    """A few numbers for each label, in the shape of the labels. All are 0 where a label does not count.

    Attributes:
        log_prob: The log-probability of the label.
        logsumexp: The log of the softmax's denominator.
        mean_logit: The mean of the logits.
        argmax: The most likely token or class.
        vocab_size: The number of logits for each label.
        entropy: The entropy in nats, which has no gradient. A decoder gives it if the batch has a `temperature`.
        trained_entropy: The same, with its gradient.
    """

    log_prob: jax.Array
    logsumexp: jax.Array
    mean_logit: jax.Array
    argmax: jax.Array
    vocab_size: int = struct.field(pytree_node=False)
    entropy: jax.Array | None = None
    trained_entropy: jax.Array | None = None

    @classmethod
    def from_logits(cls, logits: jax.Array, labels: jax.Array, counted: jax.Array) -> Self:
        """Scores `labels` in float32. Where `counted` is false, the logits may be NaN and get no gradient."""
        logits = jnp.where(counted[..., None], logits.astype(jnp.float32), 0)
        logsumexp = jax.nn.logsumexp(logits, axis=-1)
        # A label outside the vocabulary gives NaN, never the score of some other class.
        is_label = labels[..., None] == jnp.arange(logits.shape[-1])
        label_logit = jnp.where(is_label, logits, 0).sum(-1)
        label_logit += jnp.where(counted & ((labels < 0) | (labels >= logits.shape[-1])), jnp.nan, 0)
        return cls(
            log_prob=jnp.where(counted, label_logit - logsumexp, 0),
            logsumexp=jnp.where(counted, logsumexp, 0),
            mean_logit=logits.mean(-1),
            argmax=logits.argmax(-1),
            vocab_size=logits.shape[-1],
        )
