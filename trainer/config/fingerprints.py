"""Descriptions of values that JSON can't hold. They change with the content, and not from process to process.

They leave out secrets, so that an object with a new API key is the same object.
"""

import hashlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer.config.names import module_of, public_name, user_file
from trainer.config.recording import outer_names
from trainer.core import secrets

_DEEPEST = 24


def fingerprint(value: Any) -> str:
    if _is_array(value):
        kind = f"{value.dtype}{list(value.shape)}"
    else:
        kind = value.__name__ if inspect.isfunction(value) else type(value).__name__
    return f"{kind} #{_digest(value, (), secrets.Hider())[:16]}"


def _digest(value: Any, outer: tuple[int, ...], hide: secrets.Hider) -> str:
    if type(value) is str:
        return repr(secrets.without_origins(hide(value)))
    if value is None or type(value) in (bool, int, float, complex):
        return repr(value)
    if id(value) in outer or len(outer) > _DEEPEST:
        return "..."
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    parts = [_digest(part, (*outer, id(value)), hide) for part in _parts(value, hide)]
    if isinstance(value, set | frozenset):
        parts.sort()
    return hashlib.sha256(repr([type(value).__name__, parts]).encode()).hexdigest()


def _parts(value: Any, hide: secrets.Hider) -> Any:
    """What makes the value what it is."""
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, dict):
        return [(key, hide(item, str(key)) if type(item) is str else item) for key, item in value.items()]
    if callable(value) or inspect.ismodule(value):
        if name := public_name(value):
            return [name]
        if inspect.isfunction(value):
            # A library's globals may be caches, so of its functions only the enclosed variables count.
            is_users = user_file(module_of(value)) is not None
            outer = {k: v for k, v in outer_names(value).items() if is_users or k in value.__code__.co_freevars}
            return [value.__code__, value.__defaults__, value.__kwdefaults__, outer]
        if isinstance(value, type):
            return [value.__qualname__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    try:
        if _is_array(value) and not (array := np.asarray(value)).dtype.hasobject:
            return [str(array.dtype), array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()]
        reduced = value.__reduce_ex__(4)
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]
    except Exception:  # It can't be pickled, like a lock or an open file.
        return [getattr(value, "__dict__", None)]


def _is_array(value: Any) -> bool:
    return all(hasattr(type(value), name) for name in ("__array__", "dtype", "shape"))
