"""Checks a config against its constructors' signatures, and makes the calls."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainer.config.annotations import field_type, mismatch
from trainer.config.constructors import REQUIRED, Field
from trainer.config.names import module_of, user_file
from trainer.config.nodes import Node, is_container, label, map_container, walk
from trainer.config.recording import recorder_used_by
from trainer.config.refs import Place, Ref
from trainer.config.resolving import Call, OfRoot, Resolver
from trainer.config.synonyms import field_meant_by
from trainer.core.from_root import Deferred
from trainer.core.keys import format_path, parse_path
from trainer.errors import ConfigError, UserError

_MOST_PROBLEMS_SHOWN = 5


def check(cfg: Node) -> None:
    """Checks a config against its constructors' signatures, without constructing anything.

    Args:
        cfg: The config.

    Raises:
        ConfigError: A field is unknown, missing or of the wrong type, or a reference is broken.
    """
    _check(Resolver(cfg).resolve(cfg), cfg)


def build(cfg: Node, path: str = "") -> Any:
    """Checks a config and makes its calls. A node that is used in several places is built once.

    Args:
        cfg: The config.
        path: A field to build alone, together with whatever it refers to. By default everything is built.

    Returns:
        The built object, which for a whole config is usually a `Trainer`.

    Example:
        >>> trainer.config.build(trainer.config.load("dpo"), "train_losses.dpo").beta
        0.1
    """
    resolver = Resolver(cfg)
    graph = resolver.resolve(cfg)
    _check(graph, cfg)
    wanted = resolver.resolve(Ref(Place(path=parse_path(path)))) if path else graph
    return _Builder(graph).build(wanted)


def _check(graph: Call, cfg: Node) -> None:
    problems = [problem for call in _calls_in(graph, set()) if call.written for problem in _problems_of(call, cfg)]
    if len(problems) > _MOST_PROBLEMS_SHOWN:
        problems[_MOST_PROBLEMS_SHOWN:] = [f"... and {len(problems) - _MOST_PROBLEMS_SHOWN} more."]
    if problems:
        raise ConfigError("\n".join(problems))


def _calls_in(value: Any, seen: set[Call]) -> Iterator[Call]:
    for _, call in walk(value):
        if isinstance(call, Call) and call not in seen:
            seen.add(call)
            yield call
            yield from _calls_in(call.fields, seen)


def _problems_of(call: Call, cfg: Node) -> Iterator[str]:
    constructor = call.constructor
    for field, value in call.fields.items():
        path = (*call.path, field)
        if not constructor.accepts(field):
            yield f"{label(path)}: {constructor.unknown(field, hint=field_meant_by(path, cfg))}"
        elif problem := mismatch(value, field_type(constructor, field), path):
            yield problem
    for name, parameter in constructor.parameters.items():
        if name not in call.fields and parameter.default is REQUIRED:
            yield f"{label((*call.path, name))}: {constructor.name} needs this field, and it is not set."
    for path, value in [(call.path, constructor.function), *walk(call.fields, call.path)]:
        code = value if isinstance(value, type) or hasattr(value, "__code__") else type(value)
        if user_file(module_of(code)) and (used := recorder_used_by(code)):
            yield (
                f"{label(path)}: {code.__name__} uses {used}, whose calls are only recorded. "
                f"Import {used} outside config.imports() under another name, or move {code.__name__} to a module."
            )


class _Builder:
    """Makes each call once. The root's fields that read the root itself are left for it to ask for."""

    def __init__(self, root: Call) -> None:
        self._root = root
        self._built: dict[Call, Any] = {}

    def build(self, value: Any) -> Any:
        if is_container(value):
            return map_container(lambda _, item: self.build(item), value)
        if not isinstance(value, Call):
            return value
        if isinstance(reader := value.constructor.function, OfRoot):
            return reader(self.build(self._root))
        if value not in self._built:
            build_field = self._build_or_defer if value is self._root else self.build
            self._built[value] = _call(value, {name: build_field(field) for name, field in value.fields.items()})
        return self._built[value]

    def _build_or_defer(self, field: Any) -> Any:
        def make(root: object) -> Any:
            self._built[self._root] = root
            return self.build(field)

        reads_root = any(isinstance(call.constructor.function, OfRoot) for call in _calls_in(field, set()))
        return Deferred(make) if reads_root else self.build(field)


def _call(call: Call, fields: Mapping[Field, Any]) -> Any:
    prefix = f"{format_path(call.path)}: " if call.path else ""
    try:
        return call.constructor.call(fields)
    except UserError as error:
        if ".derive_" not in call.constructor.name:  # That reads other fields, and its errors name them.
            error.args = (prefix + str(error).removeprefix(prefix),)
        raise
    except (ValueError, TypeError, FileNotFoundError) as error:
        raise ConfigError(f"{prefix}{error}") from error
