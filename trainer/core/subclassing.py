"""The base of the dataclasses that users subclass, and what a subclass doesn't inherit."""

import dataclasses
from typing import Any


class Subclassable:
    """Lets a subclass give a field a new default by plain assignment, as in `deterministic = True`.

    A dataclass heeds that only with both an annotation and the decorator. Without them, its constructor overwrites the
    value with the old default. So the new defaults are declared in a dataclass between the subclass and its bases.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("trainer.") or not dataclasses.is_dataclass(cls):
            return
        declared = [
            (field.name, field.type, _with_default(vars(cls)[field.name]))
            for field in dataclasses.fields(cls)
            if field.name in vars(cls) and not isinstance(vars(cls)[field.name], dataclasses.Field)
        ]
        if declared:
            defaults = dataclasses.make_dataclass(
                f"{cls.__name__}Defaults",
                declared,
                bases=cls.__bases__,
                frozen=True,
                kw_only=True,
                eq=False,
                repr=False,
            )
            cls.__bases__ = (defaults,)


def takes_trees(reader: object) -> bool:
    """Only what a class itself says counts, since a subclass may read the batch in another way than its base."""
    return "takes_trees" in vars(type(reader)) and bool(reader.takes_trees)  # type: ignore[attr-defined]


def _with_default(value: object) -> Any:
    if type(value).__hash__ is None:  # A dataclass takes a list or a dictionary only from a factory.
        return dataclasses.field(default_factory=lambda: value)
    return dataclasses.field(default=value)
