"""Dataclass fields that default to a field of the `Trainer`."""

import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from trainer.core.keys import lookup
from trainer.errors import ConfigError

__all__ = ["from_root"]

NO_FALLBACK: Any = object()
_INHERITED = "_inherited"  # The attribute in which an object keeps the values that it got from the root.
_LONGEST_LIST_SEARCHED = 1000  # A longer list is data, and would be slow to search.

Copies = dict[int, tuple[object, Any]]
"""By the identity of an object: that object, which keeps its identity from being used again, and its latest copy."""


def from_root(path: str, fallback: Any = NO_FALLBACK) -> Any:
    """Makes a dataclass field follow a field of the `Trainer`, unless it is given a value of its own.

    A `Trainer` holds copies of the objects that it is given, and in the copies such fields are filled in. It finds them
    inside dataclasses, dicts, lists and tuples. After `dataclasses.replace`, a field that was unset still follows.

    Args:
        path: A dotted path in the `Trainer`, such as `"seed"` or `"model.pretrained"`.
        fallback: The value outside a `Trainer`, and where the path leads to `None` or to nothing. Without a fallback,
            reading the field there raises a `ConfigError`.

    Returns:
        The default to declare the field with.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Noise:
        ...     seed: int = trainer.config.from_root("seed", 0)
        >>> Noise(), Noise().seed, Noise(seed=3).seed
        (Noise(seed=<the trainer's seed>), 0, 3)
    """
    return FromRoot(path, fallback)


@dataclasses.dataclass(frozen=True)
class _Unset:
    """What `dataclasses.replace` passes on for an unset field: the root's value, if there is a root yet."""

    inherited: Mapping[str, object]


class FromRoot:
    """A field that reads as its own value, or else the root's, or else its fallback."""

    def __init__(self, path: str, fallback: Any) -> None:
        self.path = path
        self.fallback = fallback

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, obj: object, value: object) -> None:
        if isinstance(value, _Unset):
            if value.inherited:
                vars(obj)[_INHERITED] = {**vars(obj).get(_INHERITED, {}), **value.inherited}
        elif value is not self:
            vars(obj)[self.name] = value

    def __get__(self, obj: object, owner: type | None = None) -> Any:
        if obj is None:
            return self
        if is_given(obj, self.name):
            return vars(obj)[self.name]
        inherited = vars(obj).get(_INHERITED, {})
        # `replace` and the generated methods read fields as any other code does, and offer no hook. Only the caller
        # tells them apart: comparing values instead would mistake `replace(pipeline, seed=0)` for an unset seed.
        caller = sys._getframe(1)
        module, function = caller.f_globals.get("__name__"), caller.f_code.co_name
        if module == "dataclasses" and function.endswith("replace"):
            return _Unset({self.name: inherited[self.name]} if self.name in inherited else {})
        if self.name in inherited:
            return inherited[self.name]
        is_generated = caller.f_code.co_filename == "<string>" and function in ("__repr__", "__eq__", "__hash__")
        if is_generated or module == "pprint":
            return self
        if self.fallback is NO_FALLBACK:
            raise ConfigError(f"{type(obj).__name__} has no {self.name}: pass it, or set {self.path} on the Trainer.")
        return self.fallback

    def __repr__(self) -> str:
        return f"<the trainer's {self.path}>"


def is_given(obj: object, name: str) -> bool:
    """Whether a `from_root` field has a value of its own."""
    return name in vars(obj)


@dataclasses.dataclass(frozen=True)
class Deferred:
    """What a config gives the root for a field that depends on the root itself. The root calls `make(self)`."""

    make: Callable[[Any], Any]


def inherit(obj: Any, root: object, copies: Copies | None = None) -> Any:
    """Returns a copy of `obj` whose `from_root` fields, at any depth, read from `root`; or `obj` if it has none.

    Calls that are given the same `copies` make one copy of an object, as long as it would get the same values.
    """
    copies = {} if copies is None else copies
    if isinstance(obj, FromRoot):
        raise ConfigError(
            f"from_root({obj.path!r}) works only as the default of a field in a dataclass without slots. "
            f"To pass that value in a config, write cfg.ref.{obj.path}."
        )
    if type(obj) is dict:
        if changed := _inherit_each(obj, root, copies):
            return obj | changed
    elif type(obj) in (list, tuple) and len(obj) <= _LONGEST_LIST_SEARCHED:
        if changed := _inherit_each(dict(enumerate(obj)), root, copies):
            return type(obj)(changed.get(index, item) for index, item in enumerate(obj))
    elif dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        return _inherit_fields(obj, root, copies)
    return obj


def _inherit_each(children: Mapping[Any, object], root: object, copies: Copies) -> dict[Any, object]:
    return {key: new for key, child in children.items() if (new := inherit(child, root, copies)) is not child}


def _inherit_fields(obj: Any, root: object, copies: Copies) -> Any:
    given, inherited, follows = {}, {}, False
    for field in dataclasses.fields(obj):
        default = inspect.getattr_static(type(obj), field.name, None)
        if field.name in getattr(obj, "__dict__", ()):
            given[field.name] = vars(obj)[field.name]
        elif isinstance(default, FromRoot):
            follows = True
            if (value := _value_in(root, default)) is not NO_FALLBACK:
                inherited[field.name] = value
    changed = _inherit_each(given, root, copies)
    if not follows and not changed:
        return obj
    updates = {**changed, _INHERITED: inherited}
    if id(obj) in copies:
        _, earlier = copies[id(obj)]
        if all(_is_same(vars(earlier)[name], value) for name, value in updates.items()):
            return earlier
    bound = copy.copy(obj)
    for name in vars(obj).keys() - given.keys():
        if isinstance(inspect.getattr_static(type(obj), name, None), functools.cached_property):
            vars(bound).pop(name, None)  # It may rest on what an earlier root gave.
    vars(bound).update(updates)
    copies[id(obj)] = obj, bound
    return bound


def _value_in(root: object, default: FromRoot) -> object:
    try:
        value = lookup(root, default.path)
    except ConfigError:
        value = None
    return default.fallback if value is None else value


def _is_same(a: Any, b: Any) -> bool:
    """Compares by identity, except for scalars and for the containers that `inherit` makes anew each time."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is dict:
        return a.keys() == b.keys() and all(_is_same(a[key], b[key]) for key in a)
    if type(a) in (list, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return isinstance(a, int | float | str) and a == b
