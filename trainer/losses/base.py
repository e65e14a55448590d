"""The base class of losses."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from trainer.core.keys import Key, keys_of
from trainer.core.states import Average, State
from trainer.core.subclassing import Subclassable

__all__ = ["Loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loss(Subclassable):
    """The base class of losses.

    Declare the inputs as `Key` fields and write `get_values`. For anything but a masked mean, write `get_state`.

    Attributes:
        mask: The key of weights over the leading axes of the values. Where a weight is 0, the value does not count.
        weight: The factor of this loss in the total, or a function of the step that gives it.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True, kw_only=True)
        ... class Small(trainer.losses.Loss):
        ...     values: trainer.Key = "preds"
        ...     def get_values(self, values):
        ...         return values**2
        >>> float(Small().get_state(values=np.array([1.0, 3.0])).compute())
        5.0
    """

    mask: Key | None = None
    weight: float | Callable[[Any], Any] = 1.0

    def get_values(self, *args: Any, **inputs: Any) -> jax.Array:
        """The loss of each element, given the value of every key but `mask`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_values or get_state")

    def get_state(self, *args: Any, **inputs: Any) -> State:
        """The unweighted loss of one microbatch, given the value of every key."""
        mask = inputs.pop("mask", None)
        return Average.of(self.get_values(**inputs), mask)

    def get_metrics(self, *args: Any, **inputs: Any) -> Mapping[str, State]:
        """By-products to log under `metrics/`, given the same inputs as `get_state`."""
        return {}

    def keys(self) -> dict[str, str]:
        """The path of each input, by argument name."""
        return keys_of(self)

    def frozen_models(self) -> Mapping[str, Any]:
        """The models whose output this loss reads at `frozen_preds.NAME`: each a `FrozenModel`, or its `model`."""
        return {}

    def weight_at(self, step: Any) -> Any:
        """Returns the factor of this loss in the total at a step."""
        return self.weight(step) if callable(self.weight) else self.weight

    @property
    def breaks_on_nan(self) -> bool:
        """Whether a NaN value of this loss stops the run at once."""
        return False

    @property
    def has_users_code(self) -> bool:
        """Whether a launch has to find out if this loss can be computed in microbatches."""
        return not type(self).__module__.startswith("trainer.")
