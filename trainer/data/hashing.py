"""Hashes of data: `describe` for cache keys, and `contents_digest` for the fingerprints that runs store.

Neither looks at code. A user's function is known by what it gives.
"""

import dataclasses
import datetime
import decimal
import enum
import functools
import hashlib
import importlib.metadata
import os
import pathlib
from collections.abc import Callable, Mapping

import jax
import numpy as np
from PIL import Image

from trainer.data.example import Example
from trainer.errors import DataError
from trainer.system import files

_PACKAGE = pathlib.Path(__file__).parents[1]
_LIBRARIES = ("jinja2", "pillow", "tokenizers", "transformers")
_TIME = datetime.date | datetime.time | datetime.timedelta
_DESCRIBED_BY_REPR = str | bytes | bytearray | int | float | decimal.Decimal | enum.Enum | DataError | _TIME | None


class NotDataError(Exception):
    """A value is code, or an object that may hold anything, so nothing that depends on it can be reused."""


def describe(value: object) -> str:
    """Returns text that differs whenever the value does, or raises a `NotDataError`."""
    if isinstance(value, _DESCRIBED_BY_REPR):
        return repr(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {describe(child)}" for key, child in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, set | frozenset):
        return f"set({', '.join(sorted(map(describe, value)))})"
    if isinstance(value, os.PathLike):
        return repr((os.fspath(value), files.stamp(value)))
    if isinstance(value, Image.Image):
        return _describe_image(value)
    if isinstance(value, np.ndarray | np.generic):
        contents = describe(value.tolist()) if value.dtype == object else hashlib.sha256(value.tobytes()).hexdigest()
        return repr((value.shape, value.dtype, contents))
    if dataclasses.is_dataclass(value) and is_ours(type(value)):
        return type(value).__name__ + describe([getattr(value, field.name) for field in dataclasses.fields(value)])
    raise NotDataError(type(value).__name__)


def is_ours(code: type | Callable[..., object]) -> bool:
    """Whether this class or function is of this package, whose code `package_digest` covers."""
    return code.__module__.startswith("trainer.")


@functools.cache
def package_digest() -> str:
    """A hash of this package and of the libraries that make examples, so that an upgrade leaves no stale cache."""
    sources = [source.read_bytes() for source in sorted(_PACKAGE.rglob("*.py"))]
    return files.digest(sources, [importlib.metadata.version(name) for name in _LIBRARIES])


def contents_digest(value: object) -> str:
    """A hash of the numbers, text and images in a record or an example. Other objects are left out.

    Stored runs know their data by it, so it must never change. Unlike `describe`, it ignores names and types.
    """
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(_contents(value)):
        if (array := np.asarray(leaf)).dtype != object:
            digest.update(repr(array.shape).encode() + array.tobytes())
    return digest.hexdigest()


def _contents(value: object) -> object:
    if isinstance(value, Example):  # Of its `info`, only the images' hashes count. The rest may hold paths.
        hashes = [image.get("digest") for image in value.info.get("images", ()) if isinstance(image, dict)]
        return [dict(value.tokens), dict(value.values), hashes]
    if isinstance(value, list | tuple):
        return [_contents(item) for item in value]
    return [_contents(item) for item in value.values()] if isinstance(value, dict) else value


def _describe_image(image: Image.Image) -> str:
    try:
        pixels = hashlib.sha256(image.tobytes()).hexdigest()
        return repr((image.mode, image.size, pixels, image.getpalette(None), image.info, dict(image.getexif())))
    except Exception:  # A damaged image is reported later, with its row.
        return "a damaged image"
