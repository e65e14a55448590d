"""What a class or function accepts, read from its signature."""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from trainer.errors import ConfigError, suggest

REQUIRED: Any = Parameter.empty

Field = str | int
"""A parameter's name, or an index into `*args`."""

_UNKNOWN_SIGNATURE = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Constructor:
    """A class or function, with the name by which the config knows it."""

    function: Callable[..., Any]
    name: str

    @functools.cached_property
    def parameters(self) -> dict[str, Parameter]:
        """The parameters that have a name of their own."""
        return {p.name: p for p in self._signature if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    def accepts(self, field: Field) -> bool:
        return self._parameter(field) is not None

    def default(self, field: Field) -> Any:
        if field not in self.parameters:
            return REQUIRED
        default = self.parameters[str(field)].default
        declared = getattr(self.function, "__dataclass_fields__", {}).get(field)
        if declared and declared.default_factory is not dataclasses.MISSING and repr(default) == "<factory>":
            return declared.default_factory()
        return default

    def annotation(self, field: Field) -> Any:
        parameter = self._parameter(field)
        if parameter is None or parameter.annotation is Parameter.empty:
            return Any
        annotation = parameter.annotation
        try:
            if isinstance(annotation, str):
                annotation = eval(annotation, self._namespace(parameter.name))
            return annotation | None if parameter.default is None else annotation
        except Exception:  # The name exists only for type checkers, or the annotation is no type.
            return Any

    def unknown(self, field: Field, others: Any = (), hint: str = "") -> str:
        """The message for a field that isn't there. Without a `hint`, it suggests the nearest name."""
        hint = hint or suggest(field, dict.fromkeys([*self.parameters, *others]))
        return f"{self.name} has no field {field!r}. {hint}"

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[Field, Any]:
        """The arguments of a call, by field."""
        names = [p.name for p in self._positional]
        if len(args) > len(names) and not self.accepts(0):
            raise ConfigError(f"{self.name} takes {len(names)} positional arguments, but got {len(args)}.")
        fields: dict[Field, Any] = dict(zip([*names, *range(len(args))], args, strict=False))
        if repeated := [name for name in kwargs if name in fields]:
            raise ConfigError(f"{self.name} got two values for {repeated[0]!r}.")
        fields.update(kwargs.items())
        return fields

    def call(self, fields: Mapping[Field, Any]) -> Any:
        kwargs = {field: value for field, value in fields.items() if isinstance(field, str)}
        extra = [fields[index] for index in sorted(field for field in fields if isinstance(field, int))]
        leading = [p for p in self._positional if extra or p.kind is p.POSITIONAL_ONLY]
        while not extra and leading and leading[-1].name not in kwargs:
            leading.pop()
        args = [kwargs.pop(p.name, p.default) for p in leading]
        return self.function(*args, *extra, **kwargs)

    @functools.cached_property
    def _signature(self) -> list[Parameter]:
        try:
            parameters = list(inspect.signature(self.function).parameters.values())
        except (TypeError, ValueError):
            return _UNKNOWN_SIGNATURE
        return [p for p in parameters if not (p.name == "parent" and is_linen(self.function))]

    @property
    def _positional(self) -> list[Parameter]:
        return [p for p in self._signature if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def _parameter(self, field: Field) -> Parameter | None:
        if field in self.parameters:
            return self.parameters[str(field)]
        kind = Parameter.VAR_POSITIONAL if isinstance(field, int) else Parameter.VAR_KEYWORD
        return next((p for p in self._signature if p.kind is kind), None)

    def _namespace(self, name: str) -> dict[str, Any]:
        """The globals of the module in which a parameter's annotation was written."""
        function: Any = self.function
        if isinstance(function, type):
            if dataclasses.is_dataclass(function):
                owner = next(base for base in function.__mro__ if name in inspect.get_annotations(base))
                return vars(sys.modules[owner.__module__])
            function = inspect.getattr_static(function, "__init__")
        return inspect.unwrap(function).__globals__


def is_linen(cls: Any) -> bool:
    return isinstance(cls, type) and any(base.__module__ == "flax.linen.module" for base in cls.__mro__)


def field_meanings(function: Callable[..., Any]) -> dict[str, str]:
    """What the docstrings of a function, or of a class and its bases, say about each field."""
    meanings = section(function.__doc__, "Args")
    for base in reversed(getattr(function, "__mro__", ())):
        meanings |= section(base.__doc__, "Attributes")
    return meanings


def section(docstring: str | None, title: str) -> dict[str, str]:
    """Returns the entries of a Google-style section, such as `Args:`, by name."""
    body = re.search(rf"^{title}:\n((?: +.*\n|\n)*)", inspect.cleandoc(docstring or "") + "\n", re.MULTILINE)
    entries = re.findall(r"^ {4}\**(\S[^:(\n]*?)(?: \(.*?\))?:(.*(?:\n {5,}.*)*)", body[1] if body else "", re.M)
    return {name: " ".join(text.split()) for name, text in entries}
