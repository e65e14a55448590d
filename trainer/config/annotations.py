"""Checks values against annotations. What can't be checked is accepted, so that no valid config is refused."""

import collections.abc
import enum
import inspect
import numbers
import os
import reprlib
import types
import typing
from typing import Annotated, Any, Literal

from trainer.config.constructors import REQUIRED, Constructor, Field
from trainer.config.names import is_from_library, package_of
from trainer.config.nodes import is_container, label
from trainer.config.resolving import Call
from trainer.core.keys import Path
from trainer.errors import suggest

_SCALARS = (bool, int, float, str, bytes, types.NoneType)
_ARRAY_PACKAGES = ("numpy", "jax", "jaxlib", "jaxtyping")


def field_type(constructor: Constructor, field: Field) -> Any:
    """The annotation that a field's value is checked against."""
    annotation = constructor.annotation(field)
    default = constructor.default(field)
    if default is not REQUIRED and isinstance(default, _SCALARS) and not fits(default, annotation):
        return annotation | type(default)
    # Libraries write `steps: int` for what may well be `0.1 * total`.
    if annotation is int and is_from_library(constructor.function) and not isinstance(constructor.function, type):
        return int | float
    return annotation


def options_of(annotation: Any) -> list[Any]:
    """The members of a union, without wrappers and aliases."""
    origin = typing.get_origin(annotation)
    if origin in (Annotated, typing.Final):
        return options_of(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return [option for member in typing.get_args(annotation) for option in options_of(member)]
    if isinstance(annotation, typing.NewType):
        return options_of(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":
        try:
            return options_of(annotation.__value__)
        except NameError:
            return [Any]
    if annotation is None:
        return [types.NoneType]
    return [annotation if origin is Literal or isinstance(origin or annotation, type) else Any]


def class_of(option: Any) -> Any:
    return typing.get_origin(option) or option


def item_type(annotation: Any, container: Any, index: Any) -> Any:
    """The annotation of one item of a container."""
    matching = [option for option in options_of(annotation) if _fits_class(container, class_of(option))]
    found = [_item_type(option, index) for option in matching] or [Any]
    return typing.Union[tuple(found)]  # noqa: UP007


def fits(value: Any, annotation: Any) -> bool:
    return mismatch(value, annotation, ()) is None


def mismatch(value: Any, annotation: Any, path: Path) -> str | None:
    """What is wrong with `value`, if anything. A `Call` is judged by the class that it will make."""
    options = options_of(annotation)
    choices = [choice for option in options if class_of(option) is Literal for choice in typing.get_args(option)]
    if any(type(value) is type(choice) and value == choice for choice in choices):
        return None
    if isinstance(value, Call) and not isinstance(value.constructor.function, type):
        return None
    inner = [_item_mismatch(value, option, path) for option in options if _fits_class(value, class_of(option))]
    if inner:
        return None if None in inner else inner[0]
    for option in options:
        if isinstance(option, enum.EnumMeta):
            choices.extend(option.__members__)
    hint = f" {suggest(value, choices)}" if choices and isinstance(value, str) and value not in choices else ""
    got = f"a {value.constructor.name}" if isinstance(value, Call) else _show(value)
    return f"{label(path)}: expected {_name(annotation)}, got {got}.{hint}"


def _item_type(option: Any, index: Any) -> Any:
    cls, args = class_of(option), typing.get_args(option)
    if not args or package_of(cls) not in ("builtins", "collections"):
        return Any
    if cls is tuple and args[-1] is not ...:
        return args[index] if index < len(args) else Any
    return args[-1] if issubclass(cls, collections.abc.Mapping) else args[0]


def _item_mismatch(value: Any, option: Any, path: Path) -> str | None:
    args = typing.get_args(option)
    if not args or not is_container(value):
        return None
    if class_of(option) is tuple and args[-1] is not ... and len(value) != len(args):
        return f"{label(path)}: expected {len(args)} items, got {len(value)}."
    for index, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(value, dict) and len(args) == 2 and not fits(index, args[0]):
            return f"{label(path)}: expected keys of type {_name(args[0])}, got {index!r}."
        if problem := mismatch(item, _item_type(option, index), (*path, index)):
            return problem
    return None


def _fits_class(value: Any, cls: Any) -> bool:
    if cls is Literal:
        return False
    if cls in (Any, object):
        return True
    actual: Any = value.constructor.function if isinstance(value, Call) else type(value)
    if package_of(cls) in _ARRAY_PACKAGES and ("array" in cls.__name__.lower() or package_of(cls) != "jax"):
        # Numbers and lists pass for arrays, and classes and names for dtypes.
        return cls.__name__ == "dtype" if actual is str else value is not None
    if cls in (int, float, complex):
        if package_of(actual) in _ARRAY_PACKAGES and not issubclass(actual, numbers.Number):
            return True
        kind = {int: numbers.Integral, float: numbers.Real, complex: numbers.Complex}[cls]
        return issubclass(actual, kind) and actual is not bool
    if cls is bool and package_of(actual) == "numpy":
        return actual.__name__.startswith("bool")
    if actual is str and package_of(cls) == "collections":  # Text is a Sequence[str] only by accident.
        return cls is collections.abc.Hashable
    if typing.is_typeddict(cls):
        return issubclass(actual, collections.abc.Mapping)
    if {actual, cls} <= {list, tuple} or {actual, cls} <= {set, frozenset}:
        return True
    is_plain = actual in _SCALARS or is_container(value)
    try:
        if issubclass(actual, cls):
            return True
    except TypeError:  # A protocol that can't be tested.
        return actual not in _SCALARS
    if is_plain:
        return False
    # Libraries rely on duck typing among their own classes: optax.MultiSteps is no GradientTransformation.
    return (
        getattr(cls, "_is_protocol", False)
        or (is_from_library(cls) and package_of(cls) == package_of(actual))
        or (cls is collections.abc.Sequence and hasattr(actual, "__len__") and hasattr(actual, "__getitem__"))
        or (issubclass(cls, os.PathLike) and issubclass(actual, os.PathLike))
    )


def _name(annotation: Any) -> str:
    names: list[str] = []
    for option in options_of(annotation):
        cls, args = class_of(option), typing.get_args(option)
        if cls is Literal:
            names.extend(map(repr, args))
        elif cls is collections.abc.Callable:
            names.append("a function")
        elif args:
            names.append(f"{cls.__name__}[{', '.join('...' if arg is ... else _name(arg) for arg in args)}]")
        else:
            names.append("None" if cls is types.NoneType else cls.__name__)
    return " or ".join(dict.fromkeys(names))


def _show(value: Any) -> str:
    if isinstance(value, type) or inspect.isroutine(value):
        return f"{value.__name__} itself. Call it to get an instance or a result"
    if isinstance(value, _SCALARS):
        return reprlib.repr(value) if value is None else f"the {type(value).__name__} {reprlib.repr(value)}"
    return f"a {type(value).__name__}"
