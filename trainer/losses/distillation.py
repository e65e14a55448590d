"""Distillation: the divergence between a student's and a teacher's distributions over the next token."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from trainer.core.keys import Key, parse_path
from trainer.core.states import Average
from trainer.errors import ConfigError
from trainer.losses.base import Columns, Loss, check_positive, column, entry, spread
from trainer.tokens.scores import IGNORE_INDEX


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distillation(Loss):
    """The divergence from a teacher over the whole vocabulary, averaged over the update's target tokens.

    With teacher p and student q, it is `KL(p ‖ q)` at `beta=0` and `KL(q ‖ p)` at `beta=1`. In between it is
    `β KL(p ‖ m) + (1 - β) KL(q ‖ m)`, where `m = β p + (1 - β) q`.

    Attributes:
        teacher: A hub name, folder, `Decoder` or `FrozenModel` with the student's tokens. Padding rows that only one
            of the two models has are left out of both distributions.
        beta: 0 is the forward KL divergence, 1 the reverse one, and 0.5 the Jensen-Shannon divergence.
        temperature: Divides both models' logits. The loss is not multiplied by its square.
        preds: The key of the student's output.
        teacher_preds: The key of the teacher's output. For a second teacher, put another name after `frozen_preds`.
        batch: The key of the packed tokens.
        mask: The key of weights over the labels.

    Example:
        >>> loss = trainer.losses.Distillation(teacher="HuggingFaceTB/SmolLM2-360M-Instruct", beta=0.0)
        >>> round(float(loss.divergence(np.log([0.25, 0.75]), np.log([0.5, 0.5]))), 4)
        0.1438
    """

    takes_trees = True

    teacher: str | object
    beta: float = 0.5
    temperature: float = 1.0
    preds: Key = "preds"
    teacher_preds: Key = "frozen_preds.teacher"
    batch: Key = "batch"

    def __post_init__(self) -> None:
        if self.teacher is None or self.teacher == "":
            raise ConfigError("teacher must be a hub name, a folder, a Decoder or a FrozenModel.")
        if not 0 <= self.beta <= 1:
            raise ConfigError(f"beta must be from 0 (forward KL) to 1 (reverse KL), not {self.beta}.")
        check_positive(self, "temperature")
        if len(path := parse_path(self.teacher_preds)) < 2 or path[0] != "frozen_preds":
            raise ConfigError(f"teacher_preds must look like 'frozen_preds.NAME', not {self.teacher_preds!r}.")

    def frozen_models(self) -> Mapping[str, Any]:
        return {str(parse_path(self.teacher_preds)[1]): self.teacher}

    def get_state(self, preds: object, teacher_preds: object, batch: Columns, mask: jax.Array | None = None) -> Average:
        student, teacher = _lazy_logits(preds, "student"), _lazy_logits(teacher_preds, "teacher")
        labels = column(batch, "labels")
        weights = spread(mask, labels.shape) * (labels != IGNORE_INDEX)
        return Average.of(student.compare(teacher, self.divergence, weights != 0, column(batch, "lookback")), weights)

    def divergence(self, student: jax.Array, teacher: jax.Array) -> jax.Array:
        """Compares the logits at some positions. Override it for a divergence of your own.

        Args:
            student: The student's logits, `[..., V]`.
            teacher: The teacher's logits, `[..., V]`.

        Returns:
            The divergence in nats, `[...]`.
        """
        log_q, log_p = (jax.nn.log_softmax(logits / self.temperature) for logits in (student, teacher))
        # The mixture's divergence goes to 0 at both ends.
        if self.beta == 0:
            return _kl(log_p, log_q)
        if self.beta == 1:
            return _kl(log_q, log_p)
        log_m = jnp.logaddexp(log_p + math.log(self.beta), log_q + math.log1p(-self.beta))
        return self.beta * _kl(log_p, log_m) + (1 - self.beta) * _kl(log_q, log_m)


def _kl(log_a: jax.Array, log_b: jax.Array) -> jax.Array:
    return (jnp.exp(log_a) * (log_a - log_b)).sum(-1)


def _lazy_logits(preds: object, role: str) -> Any:
    if (logits := entry(preds, "lazy_logits")) is None:
        raise ConfigError(f"the {role} must be a Decoder, but its {type(preds).__name__} has no `lazy_logits`.")
    return logits
