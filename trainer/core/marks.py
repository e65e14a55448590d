"""Annotations with which a field says that it does not affect a run's results."""

import inspect
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Annotated, TypeVar

__all__ = ["Location", "MayChange"]

T = TypeVar("T")

MayChange = Annotated[T, "MayChange"]
"""Marks a field that affects a run's length, speed or reports, and not what the run learns.

Write `remat: MayChange[bool] = False`. The field, with everything inside it, may then differ when a run is resumed, and
has no part in the name of the default workdir. A subclass that declares the field again keeps the mark.
"""

Location = Annotated[T, "Location"]
"""Marks a field of the training pipeline or of the model that only says where its examples or weights are.

Write `path: Location[str]`. The field may then differ when a run is resumed, provided that the fingerprint of the
examples, or of the initial weights, is the same.
"""


def marked_fields(constructor: Callable[..., object], mark: object) -> set[str]:
    """The fields of a class, or the parameters of a function, that are annotated with `MayChange` or `Location`."""
    label = typing.get_args(mark)[1]
    if isinstance(constructor, type):
        owners = [*constructor.__mro__, *(vars(base).get("__init__") for base in constructor.__mro__)]
    else:
        owners = [inspect.unwrap(constructor)]
    return {
        name
        for owner in owners
        if isinstance(owner, type | types.FunctionType)
        for name, annotation in inspect.get_annotations(owner).items()
        if _has_label(annotation, label, owner.__module__)
    }


def _has_label(annotation: object, label: str, module: str) -> bool:
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, vars(sys.modules[module]))
        except Exception:  # A name in it exists only for type checkers, or only inside a function.
            return re.match(rf"(\w+\.)*{label}\[", str(annotation)) is not None
    if typing.get_origin(annotation) is Annotated:
        return label in typing.get_args(annotation)[1:]
    is_union = typing.get_origin(annotation) is typing.Union
    return is_union and any(_has_label(member, label, module) for member in typing.get_args(annotation))
