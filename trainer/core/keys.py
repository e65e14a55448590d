"""Keys: paths such as `"batch.labels"` that say where a model, loss or metric finds its inputs."""

import dataclasses
import functools
import inspect
import re
import sys
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from trainer.errors import ConfigError, suggest

__all__ = ["Key"]


class _IsKey:
    """Marks an annotation as a key."""


Key = Annotated[str, _IsKey]
"""The type of a dataclass field that holds a path into the `Context`. Write `Key | None` for an optional input."""

Path = tuple[str | int, ...]

_PART = re.compile(
    r"""\.(?P<name>[^.\[\]\s'"]+)|\[(?P<index>-?[0-9]{1,18})\]|\[(?P<quote>['"])(?P<text>.*?)(?P=quote)\]"""
)


def parse_path(text: str) -> Path:
    """Splits `a.b[0]["c.d"]` into `("a", "b", 0, "c.d")`."""
    source = text if text.startswith("[") else f".{text}"
    parts: list[str | int] = []
    position = 0
    while position < len(source):
        match = _PART.match(source, position)
        if match is None:
            raise ConfigError(f"{text!r} is not a path. Paths look like 'batch.labels' or 'preds[0]'.")
        parts.append(int(match["index"]) if match["index"] else match["name"] or match["text"])
        position = match.end()
    return tuple(parts)


def format_path(path: Sequence[str | int]) -> str:
    """The inverse of `parse_path`."""
    plain = re.compile(r"""[^.\[\]\s'"]+""")
    pieces = (f".{part}" if isinstance(part, str) and plain.fullmatch(part) else f"[{part!r}]" for part in path)
    return "".join(pieces).removeprefix(".")


def lookup(root: Any, key: str) -> Any:
    """Returns the value at `key`, looking through mappings, sequences and attributes."""
    path = parse_path(key)
    value = root
    for depth, part in enumerate(path):
        try:
            value = _child(value, part)
        except (LookupError, AttributeError, TypeError):
            parent = format_path(path[:depth]) or "the context"
            raise ConfigError(f"key {key!r}: {parent} has no {part!r}. {_describe_choices(value, part)}") from None
    # Flax keeps what a module sows in a tuple, one entry for each call.
    if path[0] == "interms" and type(value) is tuple and len(value) == 1:
        return value[0]
    return value


def keys_of(obj: Any) -> dict[str, str]:
    """Returns the paths in the `Key` fields of a dataclass, by field name. Fields set to `None` are left out."""
    paths = {name: getattr(obj, name) for name in key_fields(type(obj))}  # type: ignore[arg-type]
    return {name: path for name, path in paths.items() if path is not None}


def gather(root: Any, keys: Mapping[str, str], owner: str) -> dict[str, Any]:
    """Looks up every key. `owner` names the config field that an error should point to."""
    values = {}
    for name, key in keys.items():
        try:
            values[name] = lookup(root, key)
        except ConfigError as error:
            raise ConfigError(f"{owner}.{name}: {error}") from None
    return values


@functools.cache
def key_fields(cls: type) -> tuple[str, ...]:
    """Returns the names of the fields of `cls` that are typed `Key`."""
    if not dataclasses.is_dataclass(cls):
        return ()
    declared_in = {name: base for base in reversed(cls.__mro__) for name in inspect.get_annotations(base)}
    keys = {name for name, base in declared_in.items() if name in annotated_keys(base)}
    return tuple(field.name for field in dataclasses.fields(cls) if field.name in keys)


@functools.cache
def annotated_keys(owner: Any) -> tuple[str, ...]:
    """The names that a class body or a function's signature annotates as `Key`."""
    return tuple(name for name, annotation in inspect.get_annotations(owner).items() if _is_key(annotation, owner))


def _is_key(annotation: Any, owner: type) -> bool:
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, vars(sys.modules[owner.__module__]))
        except Exception:  # The name exists only for type checkers, or only inside a function.
            return re.match(r"(Optional\[)?(\w+\.)*Key\b", annotation) is not None
    if typing.get_origin(annotation) is Annotated:
        return _IsKey in annotation.__metadata__
    return any(arg == Key for arg in typing.get_args(annotation)) and typing.get_origin(annotation) is typing.Union


def _child(value: Any, part: str | int) -> Any:
    if isinstance(value, Mapping) or isinstance(part, int):
        return value[part]
    if isinstance(value, list | tuple) and part.isdecimal():
        return value[int(part)]
    return getattr(value, part)


def _describe_choices(value: Any, part: str | int) -> str:
    if isinstance(value, Mapping):
        return suggest(part, value)
    if dataclasses.is_dataclass(value):
        return suggest(part, [field.name for field in dataclasses.fields(value)])
    if hasattr(value, "_fields"):
        return suggest(part, value._fields)
    if isinstance(value, list | tuple):
        return f"It is a sequence of {len(value)}; index it like [0]."
    if value is None:
        return "It has no value at this point of the step."
    return "It is an array." if hasattr(value, "shape") else suggest(part, getattr(value, "__dict__", ()))
