"""A generative adversarial network (Goodfellow et al. 2014, arXiv 1406.2661) for points in the plane."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import trainer

CENTERS = 2 * np.stack([np.cos(np.arange(8) * np.pi / 4), np.sin(np.arange(8) * np.pi / 4)], axis=1)
SPREAD = 0.2


def make_ring(count: int, seed: int):
    """Points from eight Gaussians on a circle."""
    random = np.random.default_rng(seed)
    return {"point": CENTERS[random.integers(len(CENTERS), size=count)] + random.normal(0, SPREAD, (count, 2))}


class Mlp(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.leaky_relu(nn.Dense(self.width)(x), 0.2)
        return nn.Dense(self.outputs)(x)


class Gan(nn.Module):
    """Draws a point for each real one, and returns the discriminator's logits for both."""

    real: trainer.Key = "batch.point"
    width: int = 64

    @nn.compact
    def __call__(self, real):
        noise = jax.random.normal(self.make_rng("default"), (len(real), 8), real.dtype)
        points = Mlp(self.width, 2, name="generator")(noise)
        discriminator = Mlp(self.width, 1, name="discriminator")
        return {"points": points, "real": discriminator(real), "fake": discriminator(points)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict(trainer.losses.Loss):
    """The cross-entropy of the discriminator's logits against one answer for all of them."""

    logits: trainer.Key
    is_real: bool

    def get_values(self, logits):
        return optax.sigmoid_binary_cross_entropy(logits.astype(jnp.float32), float(self.is_real))


class GanStep(trainer.TrainStep):
    """Updates the discriminator, and then the generator against the updated discriminator."""

    def _step(self, state, batch):
        first = self.compute_gradients(state, batch, losses=["real", "fake"], wrt=["discriminator"])
        state, first = self.apply_gradients(state, first)

        second = self.compute_gradients(state, batch, losses=["fool"], wrt=["generator"])
        state, second = self.apply_gradients(state, second)

        return state, second.log(
            discriminator_loss=first.loss_total,
            discriminator_grad_norm=optax.tree.norm(first.grads),
        )


class _Hits(trainer.metrics.Sums):
    def compute(self):
        shares = self.sums["hits"] / self.sums["points"]
        return {"near_a_mode": shares.sum(), "rarest_mode": shares.min()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Coverage(trainer.metrics.Metric):
    """The share of points within two standard deviations of any mode, and of the mode that gets the fewest.

    For the real data these are about 0.865 and 0.108.
    """

    points: trainer.Key = "preds.points"

    def get_state(self, points):
        near = jnp.linalg.norm(points[:, None] - CENTERS, axis=-1) < 2 * SPREAD
        return _Hits({"hits": near.sum(0, dtype=jnp.float32), "points": jnp.float32(len(points))})
