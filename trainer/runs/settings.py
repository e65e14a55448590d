"""Describes a built trainer, so that a launch without a config can be compared with the one before."""

import contextlib
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from trainer.config.names import module_of, with_their_imports
from trainer.config.serializing import encode_leaf
from trainer.core import secrets
from trainer.core.marks import Location, MayChange, marked_fields
from trainer.system import files

# The examples have a hash of their own, and `aux` repeats the trainer's fields.
_KNOWN_OTHERWISE = ("train_ds.data", "train_ds.source", "trainstep.aux")


class Settings:
    """What a trainer's results depend on, apart from its examples and its initial weights.

    Attributes:
        values: The fields by path, each as a plain value or as a hash.
        module_files: The source files of the user's modules that define a value, or that those import.
    """

    def __init__(self, trainer: Any) -> None:
        self.values: dict[str, Any] = {}
        self._modules: set[str] = set()
        self._hide = secrets.Hider()
        self._roots = {field.name: getattr(trainer, field.name) for field in dataclasses.fields(trainer)}
        for name, value in _defining_fields(trainer).items():
            self._visit(name, value)
        self.module_files = with_their_imports(self._modules)
        # The script also holds what may change, such as the run's length. So only its definitions are compared.
        self.module_files.pop("__main__", None)

    def _visit(self, path: str, value: Any) -> None:
        if path in _KNOWN_OTHERWISE:
            return
        self._note_code(path, value)
        if isinstance(value, Mapping):
            children = {str(name): child for name, child in value.items()}
            self.values[path] = sorted(children)
        elif type(value) in (list, tuple):
            children = {str(index): child for index, child in enumerate(value)}
            self.values[path] = f"{len(children)} items"
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            children = _defining_fields(value)
            self.values[path] = type(value).__name__
        elif path == "train_ds":  # A feed has a fingerprint, and its attributes change as it is read.
            children = {}
        else:
            children, saved = {}, encode_leaf(value)
            plain = next(iter(saved.values())) if isinstance(saved, dict) else saved
            self.values[path] = secrets.without_origins(self._hide(plain, path.rpartition(".")[2]))
        for name, child in children.items():
            is_inherited = name in self._roots and child is self._roots[name]
            if not is_inherited:
                self._visit(f"{path}.{name}", child)

    def _note_code(self, path: str, value: Any) -> None:
        if inspect.isfunction(value):
            owners: tuple[Any, ...] = (value,)
        else:
            owners = (value if isinstance(value, type) else type(value)).__mro__
        self._modules.update(map(module_of, owners))
        if sources := [source for owner in owners if module_of(owner) == "__main__" for source in _sources(owner)]:
            self.values[f"the code of {path}"] = files.digest(sources)[:8]


def _defining_fields(value: Any) -> dict[str, Any]:
    free = marked_fields(type(value), MayChange) | marked_fields(type(value), Location)
    names = [field.name for field in dataclasses.fields(value) if field.name not in free]
    return {name: getattr(value, name, None) for name in names}


def _sources(owner: Any) -> list[str]:
    """The text of a function, or of each method of a class. In a notebook, Python can't find that of a whole class."""
    sources = []
    for member in vars(owner).values() if isinstance(owner, type) else [owner]:
        if inspect.isfunction(member):
            with contextlib.suppress(OSError):  # A dataclass generates some methods, which have no text.
                sources.append(inspect.getsource(member))
    return sources
