"""A pipeline's `transforms`: functions from a record to a record, some of which may be random."""

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, TypeAlias

import grain
import numpy as np

from trainer.config.loading import raised_at
from trainer.data.example import Tally
from trainer.data.hashing import contents_digest
from trainer.errors import ConfigError, DataError

Transform: TypeAlias = grain.transforms.Map | grain.transforms.RandomMap | grain.transforms.Filter | Callable[..., Any]
"""One of grain's transforms, a function `f(record)`, or a random function `f(record, rng)`."""

_RECORDS_TRIED_TWICE = 32


@dataclasses.dataclass(frozen=True)
class Step:
    """One transform, with its name for messages."""

    name: str
    kind: Literal["map", "random", "filter"]
    function: Callable[..., Any]
    given: Transform


@dataclasses.dataclass(frozen=True)
class Transforms:
    """A checked list of transforms."""

    steps: tuple[Step, ...] = ()

    @classmethod
    def of(cls, transforms: Sequence[Transform]) -> Self:
        """Works out the kind of each transform, and raises a `ConfigError` for one that can't be applied."""
        if not isinstance(transforms, list | tuple):
            raise ConfigError(f"transforms must be a list, not a {type(transforms).__name__}.")
        result = cls(tuple(_step(index, transform) for index, transform in enumerate(transforms)))
        for step in result.split()[1].steps:
            if step.kind == "filter":
                raise ConfigError(
                    f"{step.name} is a filter after a random transform, so it would keep other examples in each "
                    "epoch. Put filters first."
                )
        return result

    def __bool__(self) -> bool:
        return bool(self.steps)

    def has(self, kind: str) -> bool:
        """Whether any step is of this kind."""
        return any(step.kind == kind for step in self.steps)

    def without_random(self) -> list[Transform]:
        """The transforms that evaluation uses, as the user gave them."""
        return [step.given for step in self.steps if step.kind != "random"]

    def split(self) -> tuple[Self, Self]:
        """The steps before the first random one, and the rest."""
        fixed = tuple(itertools.takewhile(lambda step: step.kind != "random", self.steps))
        return type(self)(fixed), type(self)(self.steps[len(fixed) :])

    def apply(
        self, record: Any, origin: str, rng: np.random.Generator | None = None, tally: Tally | None = None
    ) -> Any:
        """Returns the transformed record, or None if a filter drops it.

        Args:
            record: It is copied first, so a transform may change its argument.
            origin: Where the record is, for messages.
            rng: What the random transforms draw from. Without it they are left out.
            tally: Where to count a record that is dropped.
        """
        record = copy.deepcopy(record) if self.steps else record
        for step in self.steps:
            if step.kind == "random" and rng is None:
                continue
            try:
                result = step.function(record, rng) if step.kind == "random" else step.function(record)
            except Exception as error:
                skipped = rng is None and Transforms(self.steps[: self.steps.index(step)]).has("random")
                advice = " It must also work without the random transforms before it." if skipped else ""
                raise DataError(
                    f"{origin}: {step.name} raised {type(error).__name__}: {error} ({raised_at(error)}).{advice}"
                ) from error
            if step.kind != "filter":
                if (record := result) is None:
                    raise DataError(
                        f"{origin}: {step.name} returned None. Return the record, or drop it with a "
                        "grain.transforms.Filter."
                    )
            elif not result:
                if tally is not None:
                    tally.origin = origin
                    tally.count(f"dropped by {step.name}")
                return None
        return record

    def check(self, records: Iterable[tuple[Any, str]]) -> None:
        """Tries the transforms twice on the first records, which come with their origins, and compares the results."""
        for number, (record, origin) in enumerate(itertools.islice(records, _RECORDS_TRIED_TWICE if self else 0)):
            for step in self.steps:
                one, other = (Transforms((step,)).apply(record, origin, generator(0, 0, number)) for _ in range(2))
                if contents_digest(one) != contents_digest(other):
                    raise ConfigError(
                        f"{step.name} gave two different results for {origin}, so a run could not be repeated or "
                        "resumed. Write it as f(record, rng), and draw from rng only."
                    )
                if isinstance(one, bool | np.bool_) and not isinstance(record, bool | np.bool_):
                    raise ConfigError(f"{step.name} returned {one}. To drop records, use a grain.transforms.Filter.")
                if (record := one) is None:
                    break


def generator(seed: int, epoch: int, number: int) -> np.random.Generator:
    """The random numbers of one record in one epoch. They depend on nothing else."""
    return np.random.default_rng([seed % 2**32, epoch, number])


def _step(index: int, transform: Any) -> Step:
    name = f"transforms[{index}] ({getattr(transform, '__name__', type(transform).__name__)})"
    if isinstance(transform, type):
        raise ConfigError(f"{name} is a class. Give an instance: {transform.__name__}().")
    if isinstance(transform, grain.transforms.RandomMap):
        return Step(name, "random", transform.random_map, transform)
    if isinstance(transform, grain.transforms.Map):
        return Step(name, "map", transform.map, transform)
    if isinstance(transform, grain.transforms.Filter):
        return Step(name, "filter", transform.filter, transform)
    if callable(transform) and (kind := _kind_of_function(transform)):
        by_name = kind == "random" and "rng" in list(inspect.signature(transform).parameters)[1:]
        function = (lambda record, rng: transform(record, rng=rng)) if by_name else transform
        return Step(name, kind, function, transform)
    raise ConfigError(f"{name} must be f(record), f(record, rng), or one of grain's Map, RandomMap and Filter.")


def _kind_of_function(function: Callable[..., Any]) -> Literal["map", "random"] | None:
    """A function is random if it has a parameter named `rng`, or if it needs a second argument."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have no signature.
        return "map"

    def accepts(*args: None, **kwargs: None) -> bool:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    if "rng" in signature.parameters:
        return "random" if accepts(None, rng=None) else None
    return "map" if accepts(None) else "random" if accepts(None, None) else None
