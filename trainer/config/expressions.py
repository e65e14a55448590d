"""Reads a flag's value such as `optax.sgd(0.01)` as a recorded call. The text is parsed, and never run."""

import ast
import importlib.util
import inspect
import pathlib
import re
import warnings
from typing import Any

from trainer.config.loading import make_importable
from trainer.config.names import attribute, import_name, is_users_path, module_of, package_of, user_file
from trainer.config.nodes import Node, Recorder, record
from trainer.config.refs import Formula, Place, Ref
from trainer.errors import ConfigError, suggest

_LIBRARIES = ("trainer", "optax", "flax.linen", "flax.nnx", "jax.nn", "jax.sharding", "jax.numpy")
_WHAT_IS_ALLOWED = (
    "A flag may name what is public in trainer (but not trainer.config), optax, flax.linen, flax.nnx, jax.nn and "
    "jax.sharding, the dtypes of jax.numpy, and what your own modules define. For anything else, use a config file."
)
_START = re.compile(r"\s*(?P<name>[^\W\d]\w*(\.[^\W\d]\w*)*)\s*(?P<call>\(.*\)\s*$)?", re.DOTALL)
_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%"}


def is_call(text: str) -> bool:
    """Whether the text has the form `name(...)`."""
    return bool((start := _START.match(text)) and start["call"])


def starts_with_known_name(text: str) -> bool:
    """Whether the text starts with `cfg.ref`, or with a name inside a package that a flag may use."""
    start = _START.match(text)
    package, _, rest = start["name"].partition(".") if start else ("", "", "")
    return bool(rest) and (f"{package}.{rest}.".startswith("cfg.ref.") or _is_allowed_package(package))


def parse_expression(text: str) -> Any:
    """Returns the node, reference or name that the text spells in Python's syntax."""
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape, as in a pattern, stays as it is.
            return _read(ast.parse(text.strip(), mode="eval").body)
    except ConfigError:
        raise
    except SyntaxError as error:
        raise ConfigError(f"can't read {text!r} as a Python call: {error.msg}.") from None
    except (ValueError, TypeError, RecursionError, MemoryError) as error:
        raise ConfigError(f"can't read {text[:100]!r} as a Python call: {error}.") from None


def _read(tree: ast.expr) -> Any:
    match tree:
        case ast.Constant(value=None | bool() | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub()) if isinstance(operand := _read(tree.operand), int | float | Ref):
            return -operand
        case ast.BinOp() if type(tree.op) in _SYMBOLS:
            return Ref(Formula(symbol=_SYMBOLS[type(tree.op)], left=_read(tree.left), right=_read(tree.right)))
        case ast.List() | ast.Tuple() | ast.Set():
            return {ast.List: list, ast.Tuple: tuple, ast.Set: set}[type(tree)](map(_read, tree.elts))
        case ast.Dict() if None not in tree.keys:
            return {_read(key): _read(value) for key, value in zip(tree.keys, tree.values, strict=True) if key}
        case ast.Call() if all(keyword.arg for keyword in tree.keywords):
            return _read_call(tree)
        case ast.Name() | ast.Attribute() | ast.Subscript():
            match _parts(tree):
                case ["cfg", "ref", *path]:
                    return Ref(Place(path=tuple(path)))
                case [_, *_] if "[" not in (name := ast.unparse(tree)):
                    return record(_look_up(name), name)
    raise ConfigError(f"a flag may hold calls, names, literals and cfg.ref, but not {ast.unparse(tree)!r}.")


def _read_call(tree: ast.Call) -> Node:
    function = _read(tree.func)
    if not isinstance(function, Recorder | Node):
        raise ConfigError(f"{ast.unparse(tree.func)} can't be called.")
    keywords = {str(keyword.arg): _read(keyword.value) for keyword in tree.keywords}
    if len(keywords) < len(tree.keywords):
        raise ConfigError(f"{ast.unparse(tree.func)} is given the same keyword twice.")
    return function(*map(_read, tree.args), **keywords)


def _parts(tree: ast.expr) -> list[str | int]:
    """The parts of a path such as `a.b["c"][0]`. There are none if the expression is no such path."""
    match tree:
        case ast.Name():
            return [tree.id]
        case ast.Attribute(attr=part) | ast.Subscript(slice=ast.Constant(value=str() | int() as part)):
            start = _parts(tree.value)
            return [*start, part] if start and not str(part).startswith("_") else []
    return []


def _look_up(name: str) -> Any:
    """The object with this name. A name can pass through what a module merely imports, so every step is checked."""
    package, *parts = name.split(".")
    if not parts:
        raise ConfigError(f"{name} is not known. Put text in quotes, and write a name with its module: optax.sgd.")
    refusal = ConfigError(f"{name} is not allowed. {_WHAT_IS_ALLOWED}")
    library = next((each for each in _LIBRARIES if f"{name}.".startswith(f"{each}.")), None)
    if name.startswith("trainer.config.") or not (library or _is_users_package(package)):
        raise refusal
    try:
        found = import_name(library or package)
        for part in name.split(".")[len((library or package).split(".")) :]:
            if library == "trainer" and inspect.ismodule(found) and part not in _public_names(found):
                raise ConfigError(f"{found.__name__} has no public {part!r}. {suggest(part, _public_names(found))}")
            if not (inspect.ismodule(found) or isinstance(found, type)):
                raise refusal
            if not _belongs_to(found := attribute(found, part), library):
                raise refusal
    except (AttributeError, ImportError) as error:
        raise ConfigError(f"{name}: {error}") from None
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"importing {name} failed: {type(error).__name__}: {error}") from None
    if library == "jax.numpy" and not hasattr(found, "dtype"):
        raise refusal
    return found


def _public_names(module: object) -> list[str]:
    return getattr(module, "__all__", [])


def _belongs_to(value: object, library: str | None) -> bool:
    """Whether the library, or with none the user, defines this value. A constant belongs wherever it is found."""
    if inspect.ismodule(value):
        return value.__name__.startswith(f"{library}.") if library else _is_users_package(package_of(value))
    if not callable(value):
        return True
    if library is None:
        return user_file(module_of(value)) is not None
    return package_of(value) in (library.partition(".")[0], "jax", "jaxlib")  # Flax passes on some of JAX's functions.


def _is_allowed_package(package: str) -> bool:
    return any(package == library.partition(".")[0] for library in _LIBRARIES) or _is_users_package(package)


def _is_users_package(package: str) -> bool:
    """Finds the package without importing it."""
    if package.startswith("_") or package == "trainer":
        return False
    make_importable()
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # The module was made by hand.
        return False
    places = [] if spec is None else [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return bool(places) and all(is_users_path(pathlib.Path(str(place))) for place in places)
