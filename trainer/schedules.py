"""Learning-rate schedules. Any function of the step, such as one of optax's, serves as well."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp

from trainer.errors import ConfigError

__all__ = ["WarmupDecay"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WarmupDecay:
    """A rate that rises in a straight line to `peak`, and then falls until the end of the run.

    Attributes:
        peak: The highest rate.
        total_steps: The run's length. In a config, pass `cfg.ref.num_train_steps`, which follows `num_epochs` too.
        warmup_share: The share of the run that is spent rising. The first update already has a rate above 0.
        decay: The shape of the fall. With `"constant"` the rate stays at `peak`.
        final_share: The rate at the end of the run, as a share of `peak`.

    Example:
        >>> schedule = trainer.schedules.WarmupDecay(peak=1.0, total_steps=10, warmup_share=0.2, decay="linear")
        >>> float(schedule(2)), float(schedule(6))
        (1.0, 0.5)
    """

    peak: float
    total_steps: int
    warmup_share: float = 0.1
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    final_share: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.peak < math.inf:
            raise ConfigError(f"peak must be a finite number of at least 0, not {self.peak}.")
        for name in ("warmup_share", "final_share"):
            if not 0 <= getattr(self, name) <= 1:
                raise ConfigError(f"{name} must lie between 0 and 1, not {getattr(self, name)}.")

    def __call__(self, step: Any) -> jax.Array:
        """Returns the rate of the update that follows `step` earlier ones."""
        warmup = round(self.warmup_share * self.total_steps)
        done = jnp.clip((step - warmup) / max(1, self.total_steps - warmup), 0, 1)
        left: Any = {"cosine": (1 + jnp.cos(jnp.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[self.decay]
        falling = self.final_share + (1 - self.final_share) * left
        return self.peak * jnp.where(step < warmup, (step + 1) / (warmup + 1), falling)
