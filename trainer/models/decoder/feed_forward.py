"""The half of a layer that works on each token alone: an MLP, a mixture of experts, or both.

Shapes: R rows of W tokens, D width, E experts, k choices per token.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from trainer.models.decoder import remat
from trainer.models.decoder.architecture import Architecture, Mixture
from trainer.models.decoder.experts import Experts
from trainer.models.layers.basic import Hidden, Linear, activation, parameter


def feed_forward(arch: Architecture, x: Hidden, residual: Hidden) -> tuple[Hidden, jax.Array | None]:
    """Adds its modules to the calling layer. `x` is `residual` after its norm.

    Returns the output and, with experts, the router's float32 logits [R, W, E].
    """
    if (mixture := arch.experts) is None:
        return Mlp(arch, name="mlp")(x), None
    if not mixture.beside_mlp:
        return MixtureOfExperts(arch, mixture, name=mixture.name)(x)
    logits, choices, shares = ScaledRouter(mixture, arch.epsilon, name="router")(residual)
    normed = arch.norm("pre_feedforward_layernorm_2")(residual)
    mixed = Experts(mixture, arch.activation, name="experts")(normed, choices, shares)
    dense = arch.norm("post_feedforward_layernorm_1")(Mlp(arch, name="mlp")(x))
    return dense + arch.norm("post_feedforward_layernorm_2")(mixed), logits


class Mlp(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: Hidden) -> Hidden:
        arch, activate = self.architecture, activation(self.architecture.activation)
        gate: Hidden | None
        if arch.fused_gate:
            gate, up = jnp.split(Linear(2 * arch.mlp_width, arch.mlp_bias, name="gate_up_proj")(x), 2, axis=-1)
        else:
            up = Linear(arch.mlp_width, arch.mlp_bias, name="up_proj")(x)
            gate = Linear(arch.mlp_width, arch.mlp_bias, name="gate_proj")(x) if arch.gated_mlp else None
        up = checkpoint_name(up, remat.UP)
        inner = activate(up) if gate is None else up * activate(checkpoint_name(gate, remat.GATE))
        return checkpoint_name(Linear(arch.width, arch.mlp_bias, name="down_proj")(inner), remat.DOWN)


class MixtureOfExperts(nn.Module):
    """A linear router and its experts. If the architecture has an MLP too, that is an expert for all tokens."""

    architecture: Architecture
    mixture: Mixture

    @nn.compact
    def __call__(self, x: Hidden) -> tuple[Hidden, jax.Array]:
        arch, mixture = self.architecture, self.mixture
        logits = _scores(self, "gate", mixture.count, x)
        if mixture.biased:
            logits += parameter(self, "gate_bias", (mixture.count,), nn.initializers.zeros)
        y = Experts(mixture, arch.activation, name="experts")(x, *_choose(mixture, logits))
        if arch.mlp_width:
            share = jax.nn.sigmoid(_scores(self, "shared_expert_gate", 1, x))
            y += share.astype(x.dtype) * Mlp(arch, name="shared_expert")(x)
        return y, logits


class ScaledRouter(nn.Module):
    """Gemma 4's router. It normalizes its input, and has a factor for each feature and one for each expert."""

    mixture: Mixture
    epsilon: float

    @nn.compact
    def __call__(self, x: Hidden) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the logits, the choices and their shares."""
        count, width = self.mixture.count, x.shape[-1]
        x = x.astype(jnp.float32)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * width**-0.5
        logits = _scores(self, "proj", count, x * parameter(self, "scale", (width,), nn.initializers.ones))
        choices, shares = _choose(self.mixture, logits)
        factors = parameter(self, "per_expert_scale", (count,), nn.initializers.ones).astype(jnp.float32)
        return logits, choices, shares * factors[choices]


def _scores(module: nn.Module, name: str, count: int, x: Hidden) -> jax.Array:
    """A product in float32. It is not a `Linear`, so that its matrix gets no adapter and is never quantized."""
    matrix = parameter(module, name, (count, x.shape[-1]))
    return jnp.einsum("rwd,ed->rwe", x.astype(jnp.float32), matrix.astype(jnp.float32))


def _choose(mixture: Mixture, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each token's experts [R, W, k], and the share of each in its output."""
    top_logits, choices = jax.lax.top_k(logits, mixture.top_k)
    if mixture.shares_sum_to_one:
        return choices, jax.nn.softmax(top_logits)
    return choices, jnp.exp(top_logits - jax.nn.logsumexp(logits, -1, keepdims=True))
