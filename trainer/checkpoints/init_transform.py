"""Init transforms: where the weights come from before the first step."""

import dataclasses
from collections.abc import Sequence
from typing import Any

__all__ = ["Chain", "InitTransform"]

Variables = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class InitTransform:
    """Changes a model's initial variables, `{"params": ..., "batch_stats": ...}`. This base class changes nothing.

    It runs before weights are frozen and before the optimizer is initialized. Give one to the trainer as
    `init_transform`.

    Example:
        >>> class Halve(trainer.checkpoints.InitTransform):
        ...     def transform(self, variables):
        ...         return jax.tree.map(lambda weight: weight / 2, variables)
        >>> Halve().transform({"params": {"scale": 3.0}})
        {'params': {'scale': 1.5}}
    """

    def overwrites(self, variables: Variables) -> set[str]:
        """Names the variables that `transform` replaces without reading them, so that no random values are made.

        Those variables reach `transform` as `jax.ShapeDtypeStruct`s with a sharding.

        Args:
            variables: The shapes of the model's variables.

        Returns:
            Dotted paths, such as `params.head.kernel`.
        """
        return set()

    def transform(self, variables: Variables) -> Variables:
        """Gives the variables that training starts from.

        Args:
            variables: The model's variables by collection, random or as the transform before left them.

        Returns:
            Variables with the same paths and shapes.
        """
        return variables


@dataclasses.dataclass(frozen=True)
class Chain(InitTransform):
    """Applies several transforms in turn.

    Attributes:
        transforms: Each one receives the variables that the one before it returned.

    Example:
        >>> encoder = trainer.checkpoints.FromRun(workdir="runs/a", paths={"params.encoder": "params.encoder"})
        >>> head = trainer.checkpoints.FromRun(workdir="runs/b", paths={"params.head": "params.head"})
        >>> init_transform = trainer.checkpoints.Chain([encoder, head])
    """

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
