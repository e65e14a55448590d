"""The settings of a cross-entropy, and what the loss functions return."""

import dataclasses
import enum
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from flax import struct

from trainer.errors import ConfigError, suggest
from trainer.tokens.scores import IGNORE_INDEX

__all__ = [
    "LossConfig",
    "LossMetrics",
    "SpecialLossNormalizingFactor",
    "convert_special_loss_normalizing_factor_to_enum",
]

REDUCTIONS = ("mean", "sum", "none")
_PROBLEM_TYPES = ("regression", "single_label_classification", "multi_label_classification")
_ALIASES = {"num_labels": "num_classification_labels", "problem_type": "classification_problem_type"}


class SpecialLossNormalizingFactor(enum.Enum):
    """Divisors that depend on the batch. Not an `IntEnum`, since a number as the factor means "divide by it"."""

    NO_WEIGHT_NUM_REAL_TARGET_TOKENS = 0
    NUM_REAL_TARGET_TOKENS = 1
    NUM_TOTAL_TARGET_TOKENS = 2
    AVERAGE_PER_SEQUENCE = 3


def convert_special_loss_normalizing_factor_to_enum(
    x: str | SpecialLossNormalizingFactor,
) -> SpecialLossNormalizingFactor:
    """The member with this name, in any letter case."""
    members = SpecialLossNormalizingFactor.__members__
    if isinstance(x, SpecialLossNormalizingFactor):
        return x
    if isinstance(x, str) and x.upper() in members:
        return members[x.upper()]
    raise ConfigError(f"unknown loss_normalizing_factor {x!r}. Choose from {', '.join(members)}.")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LossConfig:
    """How a loss is smoothed and normalized. It can be passed to a jitted function as it is.

    Attributes:
        loss_normalizing_factor: A `SpecialLossNormalizingFactor` or its name, a number to divide by, or `None`
            for the sum.
        divide_weight_sum: Divides once more, by the sum of the weights.
        break_on_nan: Stops a run at a NaN loss.
        reduction: "mean", "sum" or "none". If set, it replaces the factor, and smoothing is PyTorch's, not T5X's.
        num_classification_labels: An alias of `num_labels`.
        classification_problem_type: An alias of `problem_type`.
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
        factor = self.loss_normalizing_factor
        if isinstance(factor, str):
            convert_special_loss_normalizing_factor_to_enum(factor)
        elif isinstance(factor, numbers.Real) and not 0 < float(factor) < math.inf:
            raise ConfigError(f"a number as loss_normalizing_factor is a divisor and must be above 0, not {factor}.")

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. A field's alias follows it."""
        cleared = {field: None for pair in _ALIASES.items() if changes.keys() & pair for field in pair}
        return self.from_dict(self.to_dict() | cleared | changes)

    def to_dict(self) -> dict[str, Any]:
        return _fields_of(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**_known(cls, values))

    def to_json(self) -> str:
        values = self.to_dict()
        if isinstance(self.loss_normalizing_factor, SpecialLossNormalizingFactor):
            values["loss_normalizing_factor"] = {"member": self.loss_normalizing_factor.name}
        return json.dumps(values, default=_to_lists)

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        if isinstance(factor := values.get("loss_normalizing_factor"), dict):
            values["loss_normalizing_factor"] = convert_special_loss_normalizing_factor_to_enum(factor["member"])
        return cls.from_dict(values)


class LossMetrics(struct.PyTreeNode):
    """A loss and its by-products. `ModelLoss` and `FunctionLoss` log every field that is set."""

    loss: Any = None
    z_loss: Any = None
    weight_sum: Any = None
    accuracy: Any = None
    learning_rate: Any = None
    max_grad_norm: Any = None
    mean_grad_norm: Any = None
    grad_norms: Any = None
    chosen_rewards: Any = None
    rejected_rewards: Any = None
    other_metrics: Mapping[str, Any] | None = None
    execution_time: Any = None

    def to_dict(self) -> dict[str, Any]:
        return _fields_of(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**_known(cls, values))

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), default=_to_lists)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Scalars come back as Python numbers, and other arrays as NumPy arrays."""
        return cls.from_dict(_to_arrays(json.loads(text)))


def check_smoothing(label_smoothing: float) -> None:
    if not 0 <= label_smoothing <= 1:
        raise ConfigError(f"label_smoothing must be between 0 and 1, not {label_smoothing}.")


def _fields_of(obj: Any) -> dict[str, Any]:
    return {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj)}


def _known(cls: type, values: Mapping[str, Any]) -> Mapping[str, Any]:
    names = [field.name for field in dataclasses.fields(cls)]
    for name in values:
        if name not in names:
            raise ConfigError(f"{cls.__name__} has no field {name!r}. {suggest(name, names)}")
    return values


def _to_lists(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else np.asarray(value).tolist()


def _to_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_arrays(child) for name, child in value.items()}
    return np.asarray(value) if isinstance(value, list) else value
