"""Flat views of a config: for comparing runs, for `--help`, and for knowing whose code it uses."""

import fnmatch
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainer.config.constructors import REQUIRED, field_meanings, is_linen
from trainer.config.names import module_of, public_name, with_their_imports
from trainer.config.nodes import (
    Node,
    Recorder,
    children_of,
    constructor_of,
    editable,
    fields_of,
    is_container,
    target_of,
    walk,
)
from trainer.config.refs import Ref
from trainer.config.serializing import decode_config, encode_leaf, to_json
from trainer.core import secrets
from trainer.core.from_root import FromRoot
from trainer.core.keys import Path, format_path
from trainer.core.marks import marked_fields

_ROOT = "(root)"
_WIDEST_VALUE = 100
_MOST_ITEMS_LISTED = 8


class _Symbol(str):
    """Text that names a value, as opposed to being one."""

    def __repr__(self) -> str:
        return str(self)


class _CallSymbol(_Symbol):
    """Text that stands for a call of `function`."""

    function: Callable[..., Any]


def flatten(data: Mapping[str, Any]) -> dict[str, Any]:
    """Lists every field of a saved config, defaults included, so that two configs can be compared.

    Args:
        data: The result of `to_json`.

    Returns:
        JSON values by dotted path. A node's own path holds the name of its constructor.
    """
    leaves = _leaves(decode_config(data), ())
    return {format_path(path) or _ROOT: json.loads(json.dumps(value)) for path, value in leaves}


def marked_paths(data: Mapping[str, Any], mark: object) -> set[str]:
    """The paths in `flatten(data)` that are, or lie inside, a field annotated with `MayChange` or `Location`."""
    leaves = list(_leaves(decode_config(data), ()))
    marked = {
        (*path, name)
        for path, value in leaves
        if isinstance(value, _CallSymbol)
        for name in marked_fields(value.function, mark)
    }
    return {format_path(path) for path, _ in leaves if any(path[: end + 1] in marked for end in range(len(path)))}


def describe(cfg: Node) -> list[str]:
    """Lists every field that an override can set.

    Args:
        cfg: The config.

    Returns:
        A line `path = value` for each field. A long list shows only its first items.

    Example:
        >>> "train_losses.dpo.beta = 0.1" in trainer.config.describe(trainer.config.load("dpo"))
        True
    """
    return [
        line_for(path, value)
        for path, value in values_by_path(cfg).items()
        if path and not any(isinstance(part, int) and part >= _MOST_ITEMS_LISTED for part in path)
    ]


def values_by_path(cfg: Node) -> dict[Path, Any]:
    """Every field, with the defaults too, as a saved config shows it: a secret is hidden, and a call is its name."""
    return dict(_leaves(decode_config(to_json(cfg)), ()))


def line_for(path: Path, value: Any) -> str:
    text = repr(value)
    return f"{format_path(path)} = {text if len(text) <= _WIDEST_VALUE else text[:_WIDEST_VALUE] + '...'}"


def matching(values: Mapping[Path, Any], pattern: str) -> list[Path]:
    """The paths that match a pattern such as `train_losses.*.beta`. A dictionary stands for its entries."""
    return [path for path in values if fnmatch.fnmatchcase(format_path(path), pattern)] or [
        path for path in values if fnmatch.fnmatchcase(format_path(path[:-1]), pattern)
    ]


def meaning_at(values: Mapping[Path, Any], path: Path) -> str:
    """What the documentation of the nearest call around `path` says about it."""
    depth = max(depth for depth in range(len(path)) if isinstance(values.get(path[:depth]), _CallSymbol))
    return field_meanings(values[path[:depth]].function).get(str(path[depth]), "")


def missing_secrets(cfg: Node) -> list[str]:
    """The paths of the fields of a restored config whose secret was not saved, and is not in the environment."""
    return [format_path(path) for path, value in walk(cfg) if isinstance(value, str) and secrets.has_hidden(value)]


def user_modules(cfg: Node) -> dict[str, str]:
    """Finds your own modules that define something in a config, and those of yours that they import.

    Args:
        cfg: The config.

    Returns:
        Each module's source file, by the module's name. Installed libraries are left out.
    """
    names = set()
    for _, value in walk(cfg):
        target = constructor_of(value).function if isinstance(value, Node) else target_of(value)
        if isinstance(target, Ref) or is_container(target):
            continue
        names.add(module_of(target))
        names.update(map(module_of, getattr(target, "__mro__", type(target).__mro__)))
        if isinstance(value, Node | Recorder):  # The module that it was imported from may only pass it on.
            names.add((constructor_of(value).name if isinstance(value, Node) else repr(value)).rpartition(".")[0])
    return with_their_imports(names)


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    value = value if is_container(value) else editable(value)
    children = children_of(value)
    if isinstance(value, Node):
        constructor = constructor_of(value)
        symbol = _CallSymbol(f"{public_name(constructor.function) or constructor.name}(...)")
        symbol.function = constructor.function
        yield path, symbol
        names = [name for name in constructor.parameters if not (name == "name" and is_linen(constructor.function))]
        children = {**{name: constructor.default(name) for name in names}, **fields_of(value)}
    elif not children or (not isinstance(value, dict) and not any(map(_has_fields, children.values()))):
        yield path, _plain(value)
        return
    for part, child in children.items():
        yield from _leaves(child, (*path, part if isinstance(part, str | int) else str(_plain(part))))


def _has_fields(value: Any) -> bool:
    if is_container(value) and not isinstance(value, dict):
        return any(map(_has_fields, value))
    return isinstance(editable(value), Node | dict)


def _plain(value: Any) -> Any:
    if is_container(value):
        items = [_plain(item) for item in value]
        return (
            {} if isinstance(value, dict) else sorted(items, key=repr) if isinstance(value, set | frozenset) else items
        )
    if value is REQUIRED:
        return _Symbol("<required>")
    if isinstance(value, Ref | FromRoot):
        return _Symbol(repr(value))
    if name := public_name(target_of(value)):
        return _Symbol(name)
    match encode_leaf(value):
        case {"$opaque": text}:
            return _Symbol(f"<{text}>")
        case {"$name": text} | {"$float": text}:
            return _Symbol(text)
        case {"$path": text}:
            return text
        case plain:
            return plain
