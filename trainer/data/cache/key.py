"""The parts of a cache key: descriptions of data, settings and code that differ whenever those do."""

import ast
import dataclasses
import datetime
import decimal
import dis
import functools
import hashlib
import importlib.machinery
import importlib.util
import inspect
import os
import pathlib
import re
import sys
import types
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from trainer.system import files

_PACKAGE = pathlib.Path(__file__).parents[2]
_DESCRIBED_BY_REPR = (
    str | bytes | bytearray | int | float | decimal.Decimal | datetime.date | types.EllipsisType | slice | None
)


def describe(value: Any, _inside: tuple[int, ...] = ()) -> str:
    """Returns text that differs whenever the value does. For an object that can't be described, it never repeats."""
    if isinstance(value, _DESCRIBED_BY_REPR):
        return repr(value)
    if id(value) in _inside:  # A function that calls itself, for instance.
        return f"<enclosing {_inside.index(id(value))}>"
    inner = functools.partial(describe, _inside=(*_inside, id(value)))
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {inner(child)}" for key, child in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inner, value))}]"
    if isinstance(value, set | frozenset):
        return f"set({', '.join(sorted(map(inner, value)))})"
    if isinstance(value, os.PathLike) and not isinstance(value, type):
        return repr((os.fspath(value), files.stamp(value)))
    if isinstance(value, Image.Image):
        return _describe_image(value)
    if isinstance(value, np.ndarray | np.generic):
        contents = inner(value.tolist()) if value.dtype == object else hashlib.sha256(value.tobytes()).hexdigest()
        return repr((value.shape, value.dtype, contents))
    parts = _parts_of(value)
    return uuid.uuid4().hex if parts is None else f"{type(value).__name__}({files.digest(inner(parts))})"


def _parts_of(value: Any) -> object:
    """What decides how a function, class, module or object behaves, or None if that can't be told."""
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinMethodType) and not isinstance(value.__self__, types.ModuleType | None):
        return value.__name__, value.__self__
    if isinstance(value, property | functools.cached_property | classmethod | staticmethod):
        return getattr(value, "fget", None) or getattr(value, "func", None) or getattr(value, "__func__", None)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.ModuleType):
        return _describe_module(value.__name__)
    if isinstance(value, type | types.FunctionType):
        return _parts_of_definition(value)
    if isinstance(value, types.BuiltinFunctionType | np.ufunc):
        return value.__name__
    if hasattr(value, "__wrapped__"):  # Such as a function under `functools.cache`.
        return value.__wrapped__
    is_plain = dataclasses.is_dataclass(value) or not _is_library(type(value).__module__)
    return (type(value), vars(value)) if is_plain and hasattr(value, "__dict__") else None


def _parts_of_definition(value: Any) -> object:
    """A library's code is known by its name and version, and the user's by its bytecode and all that it refers to."""
    is_library = _is_library(value.__module__ or "__main__")
    name = (value.__qualname__, _describe_module(value.__module__) if is_library else None)
    if isinstance(value, type):
        members = {key: member for key, member in vars(value).items() if _is_behaviour(key)}
        return name if is_library else (name, members, value.__bases__)
    cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
    if is_library:
        return name, value.__code__, cells
    names = sorted({name for code in _codes_in(value.__code__) for name in code.co_names})
    used = {key: value.__globals__[key] for key in names if key in value.__globals__}
    imported = [_describe_module(key) for key in _imports_in(value.__code__)]
    return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used, imported


def _is_behaviour(member: str) -> bool:
    return member in ("__call__", "__getitem__") or not member.startswith(("__", "_abc_"))


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _imports_in(code: types.CodeType) -> list[str]:
    steps = (step for each in _codes_in(code) for step in dis.get_instructions(each))
    return [step.argval for step in steps if step.opname == "IMPORT_NAME"]


def _describe_module(name: str) -> str:
    """A library's version, or a hash of the user's module and of their other modules that it imports."""
    if name and _is_library(name):
        return f"{name} {getattr(sys.modules.get(name.partition('.')[0]), '__version__', '')}"
    specs = list(_specs(name)) if name else []
    starts = [(pathlib.Path(str(spec.origin)), spec.parent) for spec in specs if str(spec.origin).endswith(".py")]
    return _sources_digest(starts, set()) if starts else uuid.uuid4().hex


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
        starts = [(pathlib.Path(inspect.getfile(base)), _package_of(base)) for base in bases]
    except (OSError, TypeError):  # It is defined in a notebook, say.
        return uuid.uuid4().hex
    return files.digest(cls.__qualname__, _sources_digest(starts, sources))


def _sources_digest(waiting: list[tuple[pathlib.Path, str | None]], sources: set[pathlib.Path]) -> str:
    """A hash of `sources`, of the files in `waiting`, and of the user's modules that the latter import."""
    try:
        while waiting:
            source, package = waiting.pop()
            if source not in sources:
                sources.add(source)
                waiting += _own_imports(source, package)
        return files.digest([source.read_bytes() for source in sorted(sources)])
    except (OSError, SyntaxError, ImportError):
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
    if top == "__main__":  # A script or a notebook, whatever has launched it.
        return False
    if top == "trainer" or top in sys.stdlib_module_names:
        return True
    spec = next(_specs(top), None)
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any({"site-packages", "dist-packages"} & set(pathlib.Path(place).parts) for place in places)
