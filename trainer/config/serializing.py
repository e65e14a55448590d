"""Configs as plain JSON data, and back. Whatever JSON lacks is an object with a key that starts with `$`."""

import enum
import json
import math
import os
import pathlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.config.constructors import Constructor, Field
from trainer.config.fingerprints import fingerprint
from trainer.config.loading import CONFIG_MODULE_PREFIX, make_importable, run_file
from trainer.config.names import import_name, public_name
from trainer.config.nodes import Node, Recorder, constructor_of, editable, fields_of, is_container, label, target_of
from trainer.config.refs import Formula, Place, Ref, meaning_of
from trainer.config.resolving import Resolver, Unavailable
from trainer.core import secrets
from trainer.core.keys import Path, format_path, parse_path
from trainer.errors import ConfigError

_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


def to_json(cfg: Node) -> dict[str, Any]:
    """Turns a config into data for `json.dump`, which is the same in every process.

    Args:
        cfg: The config.

    Returns:
        The data. References stay references, an object with no importable name is kept as a hash, and passwords and
        API keys are left out.

    Example:
        >>> trainer.config.to_json(trainer.config.load("dpo"))["train_losses"]
        {'dpo': {'$call': 'trainer.losses.DPO', 'beta': 0.1}}
    """
    return secrets.hide(_Encoder(cfg).encode(cfg, ()))


def from_json(data: Mapping[str, Any], modules: Mapping[str, str | os.PathLike[str]] | None = None) -> Node:
    """Restores a saved config. It imports whatever the data names, so trust the data as you would a Python file.

    Args:
        data: The result of `to_json`.
        modules: The result of `user_modules`, which says where to find your own code.

    Returns:
        The config. A value that could not be saved or imported raises an error only if it is built. A secret
        is read from the environment variable that it came from, or else is the text `"<secret>"`.
    """
    make_importable()
    # Config files come last, since they import the other modules.
    for name, source in sorted((modules or {}).items(), key=lambda item: item[0].startswith(CONFIG_MODULE_PREFIX)):
        file = pathlib.Path(source)
        if not file.is_file() or name in sys.modules:
            continue
        if name.startswith(CONFIG_MODULE_PREFIX):
            try:
                run_file(file, name)
            except Exception as error:
                raise ConfigError(f"{file} no longer runs: {type(error).__name__}: {error}") from None
        else:
            make_importable(file.parents[name.count(".") + (file.stem == "__init__")])
    return decode_config(secrets.reveal(data))


def decode_config(data: Any) -> Node:
    try:
        cfg = decode(data)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"the saved config is damaged: {type(error).__name__}: {error}") from None
    if not isinstance(cfg, Node):
        raise ConfigError('this is not a saved config: it has no "$call".')
    return cfg


def encode_leaf(value: Any) -> Any:
    """The JSON for anything but a node, a reference or a container."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if type(value) is float and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Unavailable):
        return value.saved
    if isinstance(value, Recorder):
        return {"$name": repr(value)}
    if isinstance(value, os.PathLike):
        return {"$path": os.fspath(value)}
    if isinstance(value, enum.Enum) and value.name in type(value).__members__ and public_name(type(value)):
        return {"$name": f"{public_name(type(value))}.{value.name}"}
    if name := public_name(value):
        return {"$name": name}
    return {"$opaque": fingerprint(value)}


class _Encoder:
    def __init__(self, root: Node) -> None:
        self._resolver = Resolver(root)
        self._first_seen: dict[int, tuple[Node, Path]] = {}

    def encode(self, value: Any, path: Path) -> Any:
        if not isinstance(value, Node | int | float | str) and not is_container(value):
            value = editable(value)
        if isinstance(value, Node):
            if id(value) in self._first_seen:  # One node in two places is still one object when built.
                return {"$ref": format_path(self._first_seen[id(value)][1])}
            self._first_seen[id(value)] = value, path
            fields = {str(field): self.encode(item, (*path, field)) for field, item in fields_of(value).items()}
            return {"$call": constructor_of(value).name, **fields}
        if isinstance(value, Ref):
            return self._encode_ref(meaning_of(value), path)
        if not is_container(value):
            return encode_leaf(value)
        if isinstance(value, dict):
            entries = {key: self.encode(item, (*path, key)) for key, item in value.items()}
            if all(type(key) is str and not key.startswith("$") for key in entries):
                return entries
            return {"$dict": [[self.encode(key, path), item] for key, item in entries.items()]}
        items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, set | frozenset):
            items.sort(key=json.dumps)
        return items if isinstance(value, list) else {f"${type(value).__name__}": items}

    def _encode_ref(self, meaning: Place | Formula, path: Path) -> Any:
        if isinstance(meaning, Formula):
            return {"$formula": [self.encode(meaning.left, path), meaning.symbol, self.encode(meaning.right, path)]}
        try:
            return {"$ref": format_path(self._resolver.absolute(meaning))}
        except ConfigError as error:
            raise ConfigError(f"{label(path)}: {meaning}: {error}") from None


def decode(data: Any) -> Any:
    """Any part of a saved config, as a config holds it."""
    match data:
        case list():
            return [decode(item) for item in data]
        case {"$call": name, **rest}:
            fields = {_decode_field(str(key)): decode(item) for key, item in rest.items()}
            return Node(Constructor(function=_import(name), name=name), fields)
        case {"$name": name}:
            target = _import(name)
            return target if isinstance(target, Unavailable) else Recorder(target, name)
        case {"$ref": path}:
            return Ref(Place(path=parse_path(path) if path else ()))
        case {"$formula": [left, symbol, right]}:
            return Ref(Formula(symbol=symbol, left=decode(left), right=decode(right)))
        case {"$dict": pairs}:
            return {target_of(decode(key)): decode(item) for key, item in pairs}
        case {"$float": text}:
            return float(text)
        case {"$path": text}:
            return text if "://" in text else pathlib.Path(text)
        case {"$opaque": text}:
            reason = f"only a description of this value was saved ({text}). Use the config file, or override the field."
            return Unavailable(data, reason)
        case dict():
            for tag, cls in _COLLECTIONS.items():
                if tag in data:
                    return cls(map(decode, data[tag]))
            return {key: decode(item) for key, item in data.items()}
    return data


def _decode_field(key: str) -> Field:
    return int(key) if key.isdecimal() else key


def _import(name: str) -> Any:
    try:
        return import_name(name)
    except Exception as error:
        return Unavailable({"$name": name}, f"{name} can't be imported: {error}")
