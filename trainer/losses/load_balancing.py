"""The Switch Transformer's load-balancing loss (arXiv 2101.03961), in transformers' convention."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from trainer.core.keys import Key
from trainer.core.states import State, divide
from trainer.core.subclassing import takes_trees
from trainer.errors import ConfigError
from trainer.losses.base import Loss, entry, zero_unless

RouterLogits = jax.Array | Sequence[jax.Array]
"""One array `[layers, ..., experts]`, or an array for each layer."""


class Routing(State):
    """For each layer and expert, the tokens sent there and the router's probabilities summed over tokens."""

    routed: jax.Array
    probabilities: jax.Array
    num_tokens: jax.Array

    @classmethod
    def of(cls, router_logits: RouterLogits, top_k: int, mask: jax.Array | None, uses: jax.Array | None = None) -> Self:
        logits = stack_layers(router_logits)
        num_experts = logits.shape[-1]
        if not 1 <= top_k <= num_experts:
            raise ConfigError(f"top_k must be between 1 and the {num_experts} experts, not {top_k}.")
        if mask is None:
            mask = jnp.ones(logits.shape[1:-1] if logits.ndim > 2 else logits.shape[0])
        real = jnp.reshape(jnp.asarray(mask) != 0, (-1, 1))
        is_layered = math.prod(logits.shape[1:-1]) == len(real)
        is_one_layer = math.prod(logits.shape[:-1]) == len(real)
        is_concatenated = logits.ndim == 2 and len(logits) % len(real) == 0
        if not (is_layered or is_one_layer or is_concatenated):
            raise ConfigError(f"a mask of shape {jnp.shape(mask)} does not fit router logits of shape {logits.shape}.")
        probabilities = jax.nn.softmax(zero_unless(real, logits.reshape(-1, len(real), num_experts)))
        is_chosen = jax.nn.one_hot(jax.lax.top_k(probabilities, top_k)[1], num_experts).sum(-2)
        counts = real if uses is None else real * jnp.reshape(uses, real.shape)
        return cls(
            routed=(is_chosen * counts).sum(1),
            probabilities=(probabilities * counts).sum(1),
            num_tokens=counts.sum(dtype=jnp.float32),
        )

    def compute(self) -> jax.Array:
        shares = divide(self.routed.mean(0), self.num_tokens)
        return len(shares) * (shares * divide(self.probabilities.mean(0), self.num_tokens)).sum()


class BusiestShare(State):
    """The share of a layer's assignments that its busiest expert gets, averaged over layers."""

    routed: jax.Array

    def compute(self) -> jax.Array:
        return divide(self.routed.max(-1), self.routed.sum(-1)).mean()


class EntropyShare(State):
    """The entropy of a layer's assignments as a share of the most possible, averaged over layers."""

    routed: jax.Array

    def compute(self) -> jax.Array:
        shares = divide(self.routed, self.routed.sum(-1, keepdims=True))
        return divide(jax.scipy.special.entr(shares).sum(-1).mean(), math.log(shares.shape[-1]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadBalancing(Loss):
    """Pushes routers to use their experts evenly over the whole update. Even routing gives `top_k`.

    Logs `experts/entropy_share` (1 when even) and `experts/busiest_share` (1 / experts when even).

    Attributes:
        top_k: The number of experts that each token is sent to.
        router_logits: The key of an array `[layers, ..., experts]`, or of one array for each layer.
        mask: The key of an array that is nonzero at real tokens.
        batch: The key of the batch. In a tree, a token counts once for each example that goes through it.
    """

    top_k: int
    router_logits: Key = "preds.router_logits"
    mask: Key | None = "batch.segment_ids"
    batch: Key = "batch"

    @property
    def takes_trees(self) -> bool:
        """Another mask could differ between the examples that share a token."""
        return self.mask == LoadBalancing.mask

    def keys(self) -> dict[str, str]:
        """Names the batch only if it can be a tree."""
        return {name: path for name, path in super().keys().items() if name != "batch" or takes_trees(self)}

    def get_state(
        self, router_logits: RouterLogits | None, mask: jax.Array | None = None, batch: object = None
    ) -> Routing:
        if router_logits is None:
            raise ConfigError(f"LoadBalancing found nothing at {self.router_logits!r}. Does the model have experts?")
        return Routing.of(router_logits, self.top_k, mask, entry(batch, "uses"))

    def get_metrics(self, **inputs: Any) -> dict[str, State]:
        routed = self.get_state(**inputs).routed
        return {"experts/entropy_share": EntropyShare(routed), "experts/busiest_share": BusiestShare(routed)}


def stack_layers(router_logits: RouterLogits) -> jax.Array:
    return jnp.stack(router_logits) if isinstance(router_logits, list | tuple) else jnp.asarray(router_logits)
