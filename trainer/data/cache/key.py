"""What tokens are made from, as hashes and text that differ whenever it does."""

import ast
import dataclasses
import datetime
import decimal
import hashlib
import importlib.machinery
import importlib.util
import inspect
import os
import pathlib
import sys
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from trainer.system import files

_PACKAGE = pathlib.Path(__file__).parents[2]
_DESCRIBED_BY_REPR = str | bytes | bytearray | int | float | decimal.Decimal | datetime.date | None


def describe(value: Any) -> str:
    """Text that differs whenever the value does. For an object that can't be described, it is never the same."""
    if isinstance(value, Mapping):
        return repr([(key, describe(child)) for key, child in value.items()])
    if isinstance(value, list | tuple):
        return repr([describe(child) for child in value])
    if isinstance(value, set | frozenset):
        return repr(sorted(map(describe, value)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value).__name__ + describe(vars(value))
    if isinstance(value, os.PathLike):
        return repr((os.fspath(value), files.stamp(value)))
    if isinstance(value, Image.Image):
        return _describe_image(value)
    if isinstance(value, np.ndarray | np.generic):
        contents = describe(value.tolist()) if value.dtype == object else hashlib.sha256(value.tobytes()).hexdigest()
        return repr((value.shape, value.dtype, contents))
    return repr(value) if isinstance(value, _DESCRIBED_BY_REPR) else uuid.uuid4().hex


def _describe_image(image: Image.Image) -> str:
    try:
        pixels = hashlib.sha256(image.tobytes()).hexdigest()
        return repr((image.mode, image.size, pixels, image.getpalette(None), image.info, dict(image.getexif())))
    except Exception:  # A damaged image is reported later, with its row.
        return "a damaged image"


def code_digest(cls: type) -> str:
    """A hash of the code that makes the tokens, so that editing or upgrading it can't leave a stale cache.

    That is `data` and `tokens`, the files that define the class, and the user's own modules that those import.
    """
    sources = {file for name in ("data", "tokens") for file in (_PACKAGE / name).rglob("*.py")}
    try:
        bases = [base for base in cls.__mro__ if hasattr(base, "collator") or not _is_library(base.__module__)]
        waiting = [(pathlib.Path(inspect.getfile(base)), _package_of(base)) for base in bases]
        while waiting:
            source, package = waiting.pop()
            if source not in sources:
                sources.add(source)
                waiting += _own_imports(source, package)
        return files.digest(cls.__qualname__, [source.read_bytes() for source in sorted(sources)])
    except (OSError, TypeError, SyntaxError, ImportError):  # Defined in a notebook, say.
        return uuid.uuid4().hex


def _package_of(cls: type) -> str | None:
    return getattr(sys.modules.get(cls.__module__), "__package__", None)


def _own_imports(source: pathlib.Path, package: str | None) -> Iterator[tuple[pathlib.Path, str | None]]:
    """The file and package of each of the user's modules that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(source.read_bytes())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        for name in names:
            for spec in () if _is_library(name) else _specs(name):
                if spec.origin and spec.origin.endswith(".py"):
                    yield pathlib.Path(spec.origin), spec.parent


def _specs(name: str) -> Iterator[importlib.machinery.ModuleSpec]:
    """The modules along a dotted name, found without importing them."""
    top, *parts = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # A script, or a module that was made by hand.
        return
    while spec:
        yield spec
        if not parts or not spec.submodule_search_locations:
            return
        spec = importlib.machinery.PathFinder.find_spec(f"{spec.name}.{parts.pop(0)}", spec.submodule_search_locations)


def _is_library(name: str) -> bool:
    top = name.partition(".")[0]
    if top == "trainer" or top in sys.stdlib_module_names:
        return True
    spec = next(_specs(top), None)
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any({"site-packages", "dist-packages"} & set(pathlib.Path(place).parts) for place in places)
