"""Dataclass fields that default to a field of the `Trainer`."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from trainer.core.keys import lookup
from trainer.errors import ConfigError

__all__ = ["from_root"]

NO_FALLBACK: Any = object()


class FromRoot:
    """A field that reads as its explicit value, else the root's, else its fallback."""

    def __init__(self, path: str, fallback: Any) -> None:
        self.path = path
        self.fallback = fallback

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, obj: Any, value: Any) -> None:
        if value is not self:
            vars(obj)[self.name] = value

    def __get__(self, obj: Any, owner: type | None = None) -> Any:
        if obj is None:
            return self
        value = vars(obj).get(self.name, vars(obj).get("_inherited", {}).get(self.name, self.fallback))
        if value is NO_FALLBACK:
            raise ConfigError(f"{type(obj).__name__} has no {self.name}: pass it, or set {self.path} on the Trainer.")
        return value

    def __repr__(self) -> str:
        return f"<the trainer's {self.path}>"


def from_root(path: str, fallback: Any = NO_FALLBACK) -> Any:
    """A default for a dataclass field: the value at `path` in the `Trainer`, or `fallback` where there is none."""
    return FromRoot(path, fallback)


def inherit(obj: Any, root: Any) -> Any:
    """A copy of `obj` whose `from_root` fields, at any depth, read from `root`. Without such fields, `obj` itself."""
    if type(obj) is dict:
        children = {name: inherit(child, root) for name, child in obj.items()}
        return obj if all(children[name] is obj[name] for name in obj) else children
    if not dataclasses.is_dataclass(obj) or isinstance(obj, type):
        return obj
    inherited, changed = {}, {}
    explicit: Mapping[str, Any] = getattr(obj, "__dict__", {})
    for field in dataclasses.fields(obj):
        default = inspect.getattr_static(type(obj), field.name, None)
        if field.name in explicit:
            if (child := inherit(explicit[field.name], root)) is not explicit[field.name]:
                changed[field.name] = child
        elif isinstance(default, FromRoot):
            try:
                value = lookup(root, default.path)
            except ConfigError:
                value = None
            inherited[field.name] = default.fallback if value is None else value
    if not inherited and not changed:
        return obj
    bound = copy.copy(obj)
    # Only fields are kept: cached properties may rest on what an earlier root gave.
    vars(bound).clear()
    vars(bound).update({f.name: explicit[f.name] for f in dataclasses.fields(obj) if f.name in explicit})
    vars(bound).update(changed, _inherited=inherited)
    return bound
