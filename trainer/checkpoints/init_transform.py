"""Init transforms: where the weights come from before the first step."""

import dataclasses
from collections.abc import Sequence
from typing import Any

__all__ = ["Chain", "InitTransform"]

Variables = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class InitTransform:
    """Changes a model's initial variables, `{"params": ..., "batch_stats": ...}`. This base class changes nothing.

    It runs before weights are frozen and before the optimizer is initialized.
    """

    def overwrites(self, variables: Variables) -> set[str]:
        """The dotted paths (`params.head.kernel`) that `transform` replaces without reading, given shapes only.

        No random values are made for them: they reach `transform` as `jax.ShapeDtypeStruct`s with a sharding.
        """
        return set()

    def transform(self, variables: Variables) -> Variables:
        return variables


@dataclasses.dataclass(frozen=True)
class Chain(InitTransform):
    """Several transforms in turn."""

    transforms: Sequence[InitTransform]

    def overwrites(self, variables: Variables) -> set[str]:
        paths: set[str] = set()
        for transform in self.transforms:
            overwritten = transform.overwrites(variables)
            if not overwritten and transform != InitTransform():
                break  # This one may read any value, so whatever comes later has to exist by now.
            paths |= overwritten
        return paths

    def transform(self, variables: Variables) -> Variables:
        for transform in self.transforms:
            variables = transform.transform(variables)
        return variables
