"""From objects to importable names and back, and whose code an object is."""

import ast
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import pathlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.errors import suggest


def attribute(owner: Any, name: str) -> Any:
    """`owner.name`, imported first if it is a submodule."""
    try:
        return getattr(owner, name)
    except AttributeError:
        if inspect.ismodule(owner) and hasattr(owner, "__path__"):
            try:
                return importlib.import_module(f"{owner.__name__}.{name}")
            except ModuleNotFoundError as error:
                if error.name != f"{owner.__name__}.{name}":
                    raise
    choices = [choice for choice in dir(owner) if not choice.startswith("_")]
    raise AttributeError(
        f"{getattr(owner, '__name__', type(owner).__name__)} has no {name!r}. {suggest(name, choices)}"
    )


def import_name(name: str) -> Any:
    module, *rest = name.split(".")
    return functools.reduce(attribute, rest, sys.modules.get(module) or importlib.import_module(module))


def public_name(obj: Any) -> str | None:
    """The shortest name that imports `obj`, such as `optax.adamw`. Lambdas and local definitions have none."""
    if inspect.ismodule(obj):
        return obj.__name__
    module, name = getattr(obj, "__module__", None), getattr(obj, "__qualname__", getattr(obj, "__name__", None))
    if not isinstance(module, str) or not isinstance(name, str):
        return None
    packages = module.split(".")
    for depth in range(1, len(packages) + 1):
        package = ".".join(packages[:depth])
        found: Any = sys.modules.get(package)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is obj or (inspect.ismethod(found) and found == obj):
            return f"{package}.{name}"
    return None


def module_of(obj: Any) -> str:
    return obj.__name__ if inspect.ismodule(obj) else str(getattr(obj, "__module__", ""))


def package_of(obj: Any) -> str:
    return module_of(obj).partition(".")[0]


def user_file(module: str) -> pathlib.Path | None:
    """The source of a module, unless that is part of Python, of an installed library or of this package."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or module.partition(".")[0] == "trainer":
        return None
    path = pathlib.Path(file).resolve()
    return path if is_users_path(path) else None


def with_their_imports(modules: Iterable[str]) -> dict[str, str]:
    """The source files of the user's modules among these, and of the user's modules that those import, by name."""
    found = {name: file for name in modules if (file := user_file(name))}
    waiting = list(found)
    while waiting:
        importer = waiting.pop()
        for imported in _imported_by(importer, found[importer]):
            for name, file in _user_sources(imported):
                if name not in found:
                    found[name] = file
                    waiting.append(name)
    return {name: str(found[name]) for name in sorted(found)}


def _imported_by(module: str, file: pathlib.Path) -> Iterator[str]:
    """The dotted names in a module's import statements, those inside its functions too."""
    if file.suffix != ".py" or not file.is_file():
        return
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    for statement in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and (package or not statement.level):
            source = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in statement.names)


def _user_sources(dotted: str) -> Iterator[tuple[str, pathlib.Path]]:
    """The user's packages and module along a dotted name. Nothing is imported to find them."""
    name, *rest = dotted.split(".")
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    while spec is not None and name != "trainer":
        if spec.has_location and spec.origin:
            if not is_users_path(pathlib.Path(spec.origin)):
                return
            yield name, pathlib.Path(spec.origin).resolve()
        if not rest or spec.submodule_search_locations is None:
            return
        # Asked by its last part alone, the finder doesn't need the parent package to be imported.
        spec = importlib.machinery.PathFinder.find_spec(rest[0], list(spec.submodule_search_locations))
        name = f"{name}.{rest.pop(0)}"


def is_users_path(path: pathlib.Path) -> bool:
    """Whether a path lies outside Python's own library and the installed ones."""
    path, standard = path.resolve(), pathlib.Path(sysconfig.get_path("stdlib")).resolve()
    return not _is_installed(path) and not path.is_relative_to(standard)


def is_from_library(obj: Any) -> bool:
    """Whether `obj` is defined in an installed library other than this one."""
    file = getattr(sys.modules.get(module_of(obj)), "__file__", None)
    return file is not None and package_of(obj) != "trainer" and _is_installed(pathlib.Path(file))


def _is_installed(path: pathlib.Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
