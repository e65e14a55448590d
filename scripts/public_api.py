"""Lists the public names of `trainer`, and finds where their docstrings and the code disagree.

`python -m scripts.public_api [PACKAGE ...]` prints what is missing, in all packages or in those named.
"""

import ast
import dataclasses
import importlib
import inspect
import itertools
import pathlib
import re
import sys
import types
from collections.abc import Iterator

import flax.linen as nn

import trainer
from trainer.config.constructors import field_meanings, section

_FLAX_FIELDS = ("parent", "name")  # Flax adds these to every module.


def public_modules() -> list[types.ModuleType]:
    """Returns `trainer`, the modules that it exports, and every other package that has an `__all__`."""
    root = pathlib.Path(trainer.__file__).parent
    exported = [value for name in trainer.__all__ if inspect.ismodule(value := getattr(trainer, name))]
    packages = [
        importlib.import_module(".".join(file.parent.relative_to(root.parent).parts))
        for file in root.rglob("__init__.py")
        if re.search(r"^__all__", file.read_text(encoding="utf-8"), re.MULTILINE)
    ]
    return sorted({*exported, *packages}, key=lambda module: module.__name__)


def public_names() -> dict[str, object]:
    """Maps each public dotted name to its object. What two packages export is listed under the outer one."""
    found: dict[tuple[str, int], tuple[str, object]] = {}
    for module in sorted(public_modules(), key=lambda module: module.__name__.count(".")):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                found.setdefault((name, id(value)), (f"{module.__name__}.{name}", value))
    return dict(found.values())


def own_classes(cls: type) -> list[type]:
    """Returns a class and those of its bases that belong to the same project, nearest first."""
    project = cls.__module__.partition(".")[0]
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] == project]


def fields(cls: type) -> dict[str, str]:
    """Maps each field of a dataclass or named tuple, inherited ones too, to its description or to ""."""
    if dataclasses.is_dataclass(cls):
        hidden = _FLAX_FIELDS if issubclass(cls, nn.Module) else ()
        names = [field.name for field in dataclasses.fields(cls) if field.init and field.name not in hidden]
    else:
        names = list(getattr(cls, "_fields", ()))
    described = field_meanings(cls)
    return {name: described.get(name, "") for name in names if not name.startswith("_")}


def problems(name: str, value: object) -> Iterator[str]:
    """Yields a line for each thing that is undocumented, or documented and gone, about one public name."""
    is_ours = getattr(value, "__module__", "").partition(".")[0] == name.partition(".")[0]
    if inspect.isclass(value) and is_ours:
        yield from _class_problems(value)
    elif callable(value) and is_ours and inspect.isfunction(inspect.unwrap(value)):
        path = f"{value.__module__}.{value.__name__}"
        if not value.__doc__:
            yield f"{path} has no docstring"
        described = section(value.__doc__, "Args")
        for argument in inspect.signature(value).parameters:
            if not described.get(argument):
                yield f"{path}: the argument {argument} is not under Args:"
        yield from _stale_arguments(path, value.__doc__, value)
    elif not _constant_is_documented(name, value):
        yield f"{name} has no docstring on the line after its assignment"


def _class_problems(cls: type) -> Iterator[str]:
    if not ast.get_docstring(ast.parse(inspect.cleandoc("\n" + inspect.getsource(cls))).body[0]):
        yield f"{_path(cls)} has no docstring"  # The source is read because dataclasses make up a `__doc__`.
    bases = own_classes(cls)
    for field, description in fields(cls).items():
        if not description:
            owner = next((base for base in reversed(bases) if field in inspect.get_annotations(base)), cls)
            yield f"{_path(owner)}: the field {field} is not under Attributes:"
    for base in bases:
        for attribute in section(base.__doc__, "Attributes"):
            if not _has_attribute(base, attribute):
                yield f"{_path(base)}: Attributes: lists {attribute}, which does not exist"
        yield from _stale_arguments(_path(base), base.__doc__, base.__init__)
        documented = {name for other in own_classes(base) for name, function in _methods(other) if function.__doc__}
        for name, function in _methods(base):
            if name not in documented:
                yield f"{_path(base)}.{name} has no docstring"
            yield from _stale_arguments(f"{_path(base)}.{name}", function.__doc__, function)


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _methods(cls: type) -> Iterator[tuple[str, types.FunctionType]]:
    """Yields the public methods and properties that are written in the body of a class."""
    for name, member in vars(cls).items():
        if (name.startswith("_") and name != "__call__") or (name == "setup" and issubclass(cls, nn.Module)):
            continue
        for holder in ("wrapped", "fget", "func", "__func__"):  # Flax's wrapper, properties and class methods.
            member = getattr(member, holder, member)
        function = inspect.unwrap(member) if callable(member) else None
        if inspect.isfunction(function) and function.__qualname__ == f"{cls.__qualname__}.{name}":
            yield name, function


def _has_attribute(cls: type, name: str) -> bool:
    return hasattr(cls, name) or any(
        name in inspect.get_annotations(base) or re.search(rf"\bself\.{re.escape(name)}\b", inspect.getsource(base))
        for base in own_classes(cls)
    )


def _stale_arguments(path: str, docstring: str | None, function: types.FunctionType) -> Iterator[str]:
    for argument in section(docstring, "Args"):
        if argument not in inspect.signature(function).parameters:
            yield f"{path}: Args: lists {argument}, which does not exist"


def _constant_is_documented(name: str, value: object) -> bool:
    """Whether a string follows the assignment of this constant or type alias, in any module that holds it."""
    project, short = name.partition(".")[0], name.rpartition(".")[2]
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == project and vars(module).get(short) is value:
            for statement, following in itertools.pairwise(ast.parse(inspect.getsource(module)).body):
                match statement, following:
                    case (
                        ast.Assign(targets=[ast.Name(id=target)]) | ast.AnnAssign(target=ast.Name(id=target)),
                        ast.Expr(ast.Constant(str())),
                    ) if target == short:
                        return True
    return False


def all_problems(*packages: str) -> list[str]:
    """Returns the problems of all public names, or of those that are exported or defined under `packages`."""
    prefixes = tuple(f"trainer.{package.removeprefix('trainer.')}." for package in packages) or ("trainer.",)
    return sorted(
        {
            line
            for name, value in public_names().items()
            for line in problems(name, value)
            if name.startswith(prefixes) or line.startswith(prefixes)
        }
    )


if __name__ == "__main__":
    lines = all_problems(*sys.argv[1:])
    print("\n".join(lines) or "Everything is documented.")
    sys.exit(bool(lines))
