"""`LossConfig`, and how its settings reach the plain cross-entropy and its weighting."""

import dataclasses
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from trainer.core.states import State
from trainer.errors import ConfigError, suggest
from trainer.losses.cross_entropy import check_smoothing, cross_entropy, score_labels
from trainer.losses.normalization import Factor, SpecialLossNormalizingFactor, Weighting, parse_factor
from trainer.tokens.scores import IGNORE_INDEX, TokenScores

__all__ = ["LossConfig"]

REDUCTIONS = ("mean", "sum", "none")
_PROBLEM_TYPES = ("regression", "single_label_classification", "multi_label_classification")
_ALIASES = {"num_labels": "num_classification_labels", "problem_type": "classification_problem_type"}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LossConfig:
    """How a cross-entropy is smoothed and normalized. It can be passed to a jitted function as it is.

    Attributes:
        ignore_index: The label of positions that don't count.
        label_smoothing: The probability ε that is moved from the label to the other classes, as in T5X.
        z_loss: The factor of the squared `logsumexp` of the logits, which is added at each position.
        loss_normalizing_factor: A `SpecialLossNormalizingFactor` or its name, a number to divide by, or `None`
            for the sum.
        num_labels: The number of classes. If it is set, the logits are checked against it.
        problem_type: `"regression"`, `"single_label_classification"` or `"multi_label_classification"`. By default
            it is inferred from the logits and the labels.
        divide_weight_sum: Whether to divide once more, by the sum of the weights.
        shift_tokens: Whether a causal loss compares each position's logits with the next label.
        break_on_nan: Whether a NaN loss stops the run.
        reduction: `"mean"`, `"sum"` or `"none"`. If it is set, it replaces the factor, and smoothing is PyTorch's,
            which spreads ε over all classes.
        num_classification_labels: An alias of `num_labels`.
        classification_problem_type: An alias of `problem_type`.

    Example:
        >>> loss = trainer.losses.CausalLM(config=trainer.losses.LossConfig(label_smoothing=0.1, z_loss=1e-4))
    """

    ignore_index: int = IGNORE_INDEX
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    loss_normalizing_factor: SpecialLossNormalizingFactor | str | float | None = "NUM_REAL_TARGET_TOKENS"
    num_labels: int | None = None
    problem_type: str | None = None
    divide_weight_sum: bool = False
    shift_tokens: bool = True
    break_on_nan: bool = True
    reduction: str | None = None
    num_classification_labels: int | None = None
    classification_problem_type: str | None = None

    def __post_init__(self) -> None:
        for name, alias in _ALIASES.items():
            value, other = getattr(self, name), getattr(self, alias)
            if None not in (value, other) and value != other:
                raise ConfigError(f"{name}={value!r} conflicts with its alias {alias}={other!r}. Set only one.")
            for field in (name, alias):
                object.__setattr__(self, field, other if value is None else value)
        for name, choices in (("reduction", REDUCTIONS), ("problem_type", _PROBLEM_TYPES)):
            if (value := getattr(self, name)) not in (None, *choices):
                raise ConfigError(f"unknown {name} {value!r}. {suggest(value, choices)}")
        check_smoothing(self.label_smoothing)
        if not 0 <= self.z_loss < math.inf:
            raise ConfigError(f"z_loss must be 0 or more, not {self.z_loss}.")
        if self.num_labels is not None and self.num_labels < 1:
            raise ConfigError(f"num_labels must be 1 or more, not {self.num_labels}.")
        factor = parse_factor(self.loss_normalizing_factor)
        if isinstance(factor, numbers.Real) and not 0 < float(factor) < math.inf:
            raise ConfigError(f"a number as loss_normalizing_factor is a divisor and must be above 0, not {factor}.")

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed. A field's alias changes with it."""
        cleared = {field: None for pair in _ALIASES.items() if changes.keys() & pair for field in pair}
        return self.from_dict(self.to_dict() | cleared | changes)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields by name."""
        return dict(vars(self))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Returns the config with these fields. An unknown name is an error."""
        return cls(**known_fields(cls, values))

    def to_json(self) -> str:
        """Returns the fields as JSON text."""
        values = self.to_dict()
        if isinstance(self.loss_normalizing_factor, SpecialLossNormalizingFactor):
            values["loss_normalizing_factor"] = {"member": self.loss_normalizing_factor.name}
        return json.dumps(values, default=to_lists)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Returns the config that `to_json` wrote."""
        values = json.loads(text)
        if isinstance(factor := values.get("loss_normalizing_factor"), dict):
            values["loss_normalizing_factor"] = parse_factor(factor["member"])
        return cls.from_dict(values)


def factor_of(config: LossConfig) -> Any:
    """The factor in force: a `reduction` takes the place of `loss_normalizing_factor`."""
    if config.reduction is None:
        return parse_factor(config.loss_normalizing_factor)
    return Factor.NUM_REAL_TARGET_TOKENS if config.reduction == "mean" else None


def weighting_for(config: LossConfig, counted: jax.Array, **layout: Any) -> Weighting:
    """`Weighting.of` under a config's factor, `reduction` and `divide_weight_sum`."""
    weighting = Weighting.of(counted, factor_of(config), **layout)
    divisors = (*weighting.divisors, weighting.weights.sum()) if config.divide_weight_sum else weighting.divisors
    return dataclasses.replace(weighting, divisors=divisors, keeps_positions=config.reduction == "none")


def cross_entropy_for(
    config: LossConfig, output: Any, labels: Any, weighting: Weighting, num_classes: jax.Array | None = None
) -> dict[str, State]:
    """`cross_entropy` under a config's smoothing and z-loss. `output` is scores, or logits at the labels' positions."""
    return cross_entropy(
        output if isinstance(output, TokenScores) else score_labels(output, labels, weighting.counted),
        labels,
        weighting,
        smoothing=config.label_smoothing,
        smooth_like_torch=config.reduction is not None,
        z_loss=config.z_loss,
        num_classes=num_classes,
    )


def known_fields(cls: type, values: Mapping[str, Any]) -> Mapping[str, Any]:
    names = [field.name for field in dataclasses.fields(cls)]
    for name in values:
        if name not in names:
            raise ConfigError(f"{cls.__name__} has no field {name!r}. {suggest(name, names)}")
    return values


def to_lists(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else np.asarray(value).tolist()
