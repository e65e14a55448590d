"""The loss of embeddings with in-batch negatives. Shapes: N examples, T texts in each, D features."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from trainer.core.from_root import from_root
from trainer.core.keys import Key
from trainer.core.states import Average, Collected
from trainer.errors import ConfigError
from trainer.losses.base import Loss, check_positive

ANCHOR, POSITIVE = 0, 1
"""The places of an example's first texts. Its negatives follow."""

_ANCHORS_AT_ONCE = 512  # So that the scores take memory in proportion to the batch, and not to its square.


def normalized(vectors: jax.Array) -> jax.Array:
    """Scales each vector to length 1, in float32. One of zeros stays as it is, with a finite gradient."""
    vectors = jnp.asarray(vectors, jnp.float32)
    squares = (vectors**2).sum(-1, keepdims=True)
    return vectors / jnp.sqrt(jnp.where(squares == 0, 1, squares))


@dataclasses.dataclass(frozen=True, kw_only=True)
class InBatchNegatives(Loss):
    """The cross-entropy of each anchor's own positive among all the positives and negatives of the update.

    This is sentence-transformers' `MultipleNegativesRankingLoss`. It is exact in microbatches and over devices, for one
    more forward pass. An evaluator computes it over all its examples at once.

    Attributes:
        embeddings: The key of the vectors `[..., T, D]` of each example's anchor, positive and then negatives.
        text_ids: The key of a hash of each text, `[..., T, 2]`, which is 0 where there is no text.
        mask: The key that marks the real examples, `[...]`.
        scale: The factor of the cosine similarities, which is the inverse of a temperature.
        skip_duplicates: Whether to leave out an anchor's false negatives: the copies of its positive, and the positives
            of other examples with the same anchor.
        batch_size: The most examples in an update. By default that of `train_ds`.

    Example:
        >>> vectors, ids = np.eye(2)[[[0, 0], [1, 1]]], np.arange(1, 9).reshape(2, 2, 2)
        >>> state = trainer.losses.InBatchNegatives(scale=1.0).get_state(vectors, ids)
        >>> round(float(state.compute()), 4)  # log(1 + 1 / e)
        0.3133
    """

    embeddings: Key = "preds.embeddings"
    text_ids: Key = "batch.text_ids"
    mask: Key | None = "batch.example_mask"
    scale: float = 20.0
    skip_duplicates: bool = False
    batch_size: int | None = from_root("train_ds.batch_size", None)

    def __post_init__(self) -> None:
        check_positive(self, "scale")

    def get_state(self, embeddings: jax.Array, text_ids: jax.Array, mask: jax.Array | None = None) -> Collected:
        if embeddings.ndim < 3 or embeddings.shape[-2] < 2:
            raise ConfigError(f"the embeddings must be [..., 2 or more texts, features], not {embeddings.shape}.")
        real = jnp.ones(embeddings.shape[:-2]) if mask is None else mask
        state = _CrossEntropy.of(real, vectors=normalized(embeddings), ids=text_ids)
        return state.replace(scale=self.scale, skip_duplicates=self.skip_duplicates, batch_size=self.batch_size)


class EmbeddedTexts(Collected):
    """The `vectors` [N, T, D] and the `ids` [N, T, 2] of every example so far."""

    def merge(self, other: Self) -> Self:
        merged = super().merge(other)
        if not isinstance(merged.mask, np.ndarray):
            return merged
        return jax.tree.map(lambda rows: rows[merged.mask], merged)  # Most slots are empty, and the host can drop them.


class _CrossEntropy(EmbeddedTexts):
    scale: float = struct.field(pytree_node=False, default=1.0)
    skip_duplicates: bool = struct.field(pytree_node=False, default=False)
    batch_size: int | None = struct.field(pytree_node=False, default=None)

    def most_rows(self) -> int | None:
        return self.batch_size

    def compute(self) -> jax.Array:
        vectors, ids, mask = map(jnp.asarray, (self.columns["vectors"], self.columns["ids"], self.mask))
        candidates, candidate_ids = vectors[:, POSITIVE:], ids[:, POSITIVE:]
        present = mask[:, None] & candidate_ids.any(-1)
        is_positive = jnp.arange(candidates.shape[1]) == 0

        def loss_of(example: jax.Array) -> jax.Array:
            scores = self.scale * candidates @ vectors[example, ANCHOR]
            rivals = present
            if self.skip_duplicates:
                same_anchor = (ids[:, ANCHOR] == ids[example, ANCHOR]).all(-1)
                is_copy = (candidate_ids == ids[example, POSITIVE]).all(-1)
                rivals &= ~is_copy & ~(same_anchor[:, None] & is_positive)
            is_own = (jnp.arange(len(vectors)) == example)[:, None] & is_positive
            return jax.nn.logsumexp(scores, where=rivals | is_own) - scores[example, 0]

        losses = jax.lax.map(jax.checkpoint(loss_of), jnp.arange(len(vectors)), batch_size=_ANCHORS_AT_ONCE)
        return Average.of(losses, mask).compute()
