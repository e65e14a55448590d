"""The base class of losses, and how they read what models return and what batches hold."""

import dataclasses
import enum
import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from trainer.core.keys import Key, keys_of
from trainer.core.states import Average, State, expand_mask
from trainer.core.subclassing import Subclassable
from trainer.errors import ConfigError, suggest

Columns = Mapping[str, jax.Array]
"""A microbatch."""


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
    weight: float | Callable[[jax.Array], ArrayLike] = 1.0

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

    def weight_at(self, step: jax.Array) -> ArrayLike:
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


class SumOfParts(State):
    """The sum of several states' values, times `scale`. Each part keeps its own denominator."""

    parts: tuple[State, ...]
    scale: float = struct.field(pytree_node=False, default=1.0)

    def merge(self, other: Self) -> Self:
        return self.replace(parts=tuple(a.merge(b) for a, b in zip(self.parts, other.parts, strict=True)))

    def compute(self) -> jax.Array | float:
        return self.scale * sum(part.compute() for part in self.parts)

    def coupling(self) -> Self:
        return self.replace(parts=tuple(part.coupling() for part in self.parts))


class Serializable:
    """A dataclass that converts to and from a dictionary and JSON."""

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields by name."""
        return dict(vars(self))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Returns the object with these fields. An unknown name is an error."""
        names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
        for name in values:
            if name not in names:
                raise ConfigError(f"{cls.__name__} has no field {name!r}. {suggest(name, names)}")
        return cls(**values)

    def to_json(self) -> str:
        """Returns the fields as JSON text, with arrays as lists."""
        return json.dumps(self.to_dict(), default=_for_json)


def _for_json(value: object) -> object:
    if isinstance(value, enum.Enum):
        return {"member": value.name}
    return dict(value) if isinstance(value, Mapping) else np.asarray(value).tolist()


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"unknown {name} {value!r}. {suggest(value, choices)}")


def check_positive(owner: object, *fields: str) -> None:
    for field in fields:
        if not 0 < (value := getattr(owner, field)) < math.inf:
            raise ConfigError(f"{field} must be above 0, not {value}.")


def check_not_negative(owner: object, *fields: str) -> None:
    """A field may be `None`."""
    for field in fields:
        if (value := getattr(owner, field)) is not None and not 0 <= value < math.inf:
            raise ConfigError(f"{field} must be 0 or more, not {value}.")


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def entry(holder: object, name: str) -> Any:
    """A mapping's item or an object's attribute, or `None`."""
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def column(batch: object, name: str) -> jax.Array:
    """A column that the batch must have."""
    if (values := entry(batch, name)) is None:
        raise ConfigError(f"the batch has no {name!r}. {suggest(name, batch if isinstance(batch, Mapping) else ())}")
    return jnp.asarray(values)


def spread(mask: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array:
    """A mask over the leading axes of `shape` as float32 weights of that shape. No mask gives ones."""
    try:
        return jnp.broadcast_to(expand_mask(1 if mask is None else mask, shape), shape).astype(jnp.float32)
    except ValueError as error:
        raise ConfigError(f"{error}.") from None


def zero_unless(counted: jax.Array, values: ArrayLike) -> jax.Array:
    """Float32 `values`, zeroed *before* any arithmetic, which keeps a masked NaN out of the gradient too."""
    return jnp.where(counted, jnp.asarray(values, jnp.float32), 0)
