"""A small classifier with batch normalization and dropout, and a toy problem for it."""

import flax.linen as nn
import numpy as np

import trainer


class Mlp(nn.Module):
    inputs: trainer.Key
    width: int = 64
    classes: int = 3

    @nn.compact
    def __call__(self, inputs, train):
        x = inputs
        for _ in range(3):
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(self.width)(x)))
        self.sow("intermediates", "features", x)
        return {"logits": nn.Dense(self.classes)(nn.Dropout(0.1, deterministic=not train)(x))}


def make_spirals(count: int, seed: int, arms: int = 3):
    """Points on interleaved spiral arms, labelled by arm."""
    random = np.random.default_rng(seed)
    arm, radius = random.integers(arms, size=count), random.uniform(0.1, 1, count)
    angle = 2 * np.pi * (arm / arms + radius) + random.normal(0, 0.2, count)
    return {"point": radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1), "labels": arm}
