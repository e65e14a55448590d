"""Bases of the losses that take a `LossConfig`."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from trainer.core.from_root import from_root
from trainer.core.keys import Key
from trainer.core.states import State
from trainer.errors import ConfigError
from trainer.losses.base import Columns, Loss, entry, spread
from trainer.losses.cross_entropy import Factor, LossConfig, Weighting, factor_of, number_sequences, parse_factor


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfiguredLoss(Loss):
    """A loss that follows a `LossConfig`, and refuses the settings that it can't follow.

    Attributes:
        config: How the loss is smoothed and normalized.
    """

    config: LossConfig = LossConfig()

    def __post_init__(self) -> None:
        if self.config.reduction == "none":
            self.refuse("reduction", "a run needs one number to minimize")
        given = parse_factor(self.config.loss_normalizing_factor)
        if self.config.reduction and given not in (Factor.NUM_REAL_TARGET_TOKENS, factor_of(self.config)):
            self.refuse("loss_normalizing_factor", f"reduction={self.config.reduction!r} takes its place")

    def get_state(self, *args: Any, **inputs: Any) -> State:
        return self._states(*args, **inputs)["loss"]

    def get_metrics(self, *args: Any, **inputs: Any) -> dict[str, State]:
        # Accuracy is left to the task's own metrics.
        return {"z_loss": self._states(*args, **inputs)["z_loss"]} if self.config.z_loss else {}

    def _states(self, *args: Any, **inputs: Any) -> dict[str, State]:
        """The states of the `loss` and of its by-products."""
        raise NotImplementedError

    @property
    def breaks_on_nan(self) -> bool:
        return self.config.break_on_nan

    def refuse(self, field: str, reason: str) -> None:
        """Raises an error unless this field of the config has its default value."""
        if (value := getattr(self.config, field)) != getattr(LossConfig, field):
            raise ConfigError(f"{type(self).__name__} can't use config.{field}={value!r}: {reason}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenLoss(ConfiguredLoss):
    """A loss with a label at each token, on a packed or a padded batch.

    Attributes:
        labels: The key of the labels, `[R, W]`.
        batch: The key of the batch. A packed one has `segment_ids`; a padded one may have `attention_mask` and
            `example_mask`.
        max_length: The number of positions that a packed example counts as under `NUM_TOTAL_TARGET_TOKENS`.
    """

    labels: Key = "batch.labels"
    batch: Key = "batch"
    max_length: int | None = from_root("train_ds.max_length", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.config.problem_type != "single_label_classification":
            self.refuse("problem_type", "each token has a single label")

    def weigh(self, counted: jax.Array, batch: Columns, mask: jax.Array | None, *, shifted: bool = False) -> Weighting:
        """Weighs the positions of `counted` that are no padding. If `shifted`, a padded row has one label less."""
        rows = ExamplesInRows.of(batch, counted.shape)
        length = self.max_length
        if rows.sequences is None:
            length = counted.shape[-1] - 1 if shifted else counted.shape[-1]
        factor = factor_of(self.config)
        if length is None and factor is Factor.NUM_TOTAL_TARGET_TOKENS:
            self.refuse("loss_normalizing_factor", "on a packed batch it needs this loss's max_length")
        weights = spread(mask, counted.shape)
        return Weighting.of(
            counted & rows.real & (weights != 0),
            factor,
            weights=weights,
            sequences=rows.sequences,
            num_positions=rows.num_examples * (length or 0),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExamplesInRows:
    """Where the examples are in rows of tokens. `sequences` numbers them in a packed row, and is otherwise `None`."""

    real: jax.Array
    sequences: jax.Array | None
    num_examples: jax.Array

    @classmethod
    def of(cls, batch: Columns, shape: tuple[int, ...]) -> Self:
        segment_ids, example_mask = entry(batch, "segment_ids"), entry(batch, "example_mask")
        if segment_ids is None:
            examples = spread(example_mask, shape[:-1]) != 0
            real = examples[..., None] & (spread(entry(batch, "attention_mask"), shape) != 0)
            return cls(real=real, sequences=None, num_examples=examples.sum())
        real = segment_ids != 0
        sequences = number_sequences(jnp.asarray(segment_ids))
        starts = jnp.diff(sequences, axis=-1, prepend=-1) != 0
        return cls(real=real, sequences=sequences, num_examples=(starts & real).sum())
