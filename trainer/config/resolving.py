"""Turns a config into a graph of calls with no references left in it. Nothing is constructed here."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from trainer.config.constructors import REQUIRED, Constructor, Field
from trainer.config.nodes import (
    Node,
    children_of,
    constructor_of,
    editable,
    fields_of,
    is_container,
    label,
    map_container,
    target_of,
    walk,
)
from trainer.config.refs import OPERATORS, Formula, Place, Ref, meaning_of
from trainer.core.from_root import NO_FALLBACK, FromRoot
from trainer.core.keys import Path
from trainer.errors import ConfigError, suggest


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Call:
    """A node whose fields hold only plain values, containers and other calls."""

    constructor: Constructor
    fields: Mapping[Field, Any]
    path: Path
    written: bool = True  # False for what a reference has to compute from built objects.


class Unavailable:
    """Stands for something in a saved config that can't be restored. It fails only if it is built."""

    def __init__(self, saved: Any, reason: str) -> None:
        self.saved = saved
        self.reason = reason

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise ConfigError(self.reason)


@dataclasses.dataclass(frozen=True)
class OfRoot:
    """As the function of a call: reads an attribute of the built root, such as the run's length."""

    attribute: str

    def __call__(self, root: object) -> Any:
        return getattr(root, self.attribute)


class _Missing(ConfigError):
    """A path leads nowhere."""


class Resolver:
    def __init__(self, root: Node) -> None:
        self._root = root
        self._nodes = {id(value): path for path, value in walk(root) if isinstance(value, Node)}
        self._calls: dict[int, tuple[Node, Call]] = {}  # Holding the node keeps its id from being used again.
        self._derived: dict[Path, Node] = {}
        self._open: dict[int, Path] = {}

    def resolve(self, value: Any, path: Path = ()) -> Any:
        if isinstance(value, Unavailable):
            return _later(value, path)
        if not isinstance(value, Node | Ref) and not is_container(value):
            return target_of(value)
        if id(value) in self._calls:
            return self._calls[id(value)][1]
        path = self._nodes.get(id(value), path)
        if id(value) in self._open:
            raise _cycle([*self._open.values()][[*self._open].index(id(value)) :])
        self._open[id(value)] = path
        try:
            if isinstance(value, Node):
                return self._call(value, path)
            if isinstance(value, Ref):
                return self._follow(value, path)
            return map_container(lambda part, item: self.resolve(item, (*path, part)), value)
        finally:
            del self._open[id(value)]

    def absolute(self, place: Place) -> Path:
        """The path of a reference from the root."""
        if place.anchor is None or id(place.anchor) in self._nodes:
            return (*self._nodes.get(id(place.anchor), ()), *place.path)
        # A part taken from another config of the same kind follows this one.
        theirs, ours = constructor_of(place.anchor), constructor_of(self._root)
        if theirs.function not in getattr(ours.function, "__mro__", [ours.function]):
            raise _Missing(f"it was taken from a {theirs.name} that is not part of this config.")
        return place.path

    def _call(self, node: Node, path: Path) -> Call:
        fields = {field: self.resolve(value, (*path, field)) for field, value in fields_of(node).items()}
        call = Call(constructor=constructor_of(node), fields=fields, path=path, written=id(node) in self._nodes)
        self._calls[id(node)] = node, call
        return call

    def _follow(self, ref: Ref, path: Path) -> Any:
        meaning = meaning_of(ref)
        if isinstance(meaning, Formula):
            operands = self.resolve(meaning.left, path), self.resolve(meaning.right, path)
            return _now_or_later(functools.partial(_compute, meaning), path, *operands)
        try:
            value, where, rest = self._locate(self.absolute(meaning), (path,))
        except _Missing as error:
            raise ConfigError(f"{label(path)}: {ref!r}: {error}") from None
        value = self.resolve(value, where)
        return _now_or_later(functools.partial(_read, meaning, where, rest), path, value) if rest else value

    def _locate(self, path: Path, trail: tuple[Path, ...]) -> tuple[Any, Path, Path]:
        """Follows `path` as far as the config goes: the value there, its own path, and what is left to follow."""
        value: Any = self._root
        where: Path = ()
        for depth, part in enumerate(path):
            parent = value if isinstance(value, Node) or is_container(value) else editable(value)
            value = _child(parent, part, where)
            if value is REQUIRED:
                return parent, where, path[depth:]
            where = here = (*where, part)
            rest: Path = ()
            if here in trail[1:]:
                raise _cycle(list(trail[trail.index(here, 1) :]))
            if isinstance(value, FromRoot):
                value, where, rest = self._inherited(value, here, (*trail, here))
            elif isinstance(value, Ref) and isinstance(place := meaning_of(value), Place):
                value, where, rest = self._locate(self.absolute(place), (*trail, here))
            if rest:
                return value, where, (*rest, *path[depth + 1 :])
            if value is None and isinstance(parent, Node) and (derived := self._derive(parent, here)):
                value, where = derived, here
                if path[depth + 1 :]:
                    return value, where, path[depth + 1 :]
        return value, where, ()

    def _inherited(self, default: FromRoot, here: Path, trail: tuple[Path, ...]) -> tuple[Any, Path, Path]:
        try:
            found = self._locate(tuple(default.path.split(".")), trail)
        except _Missing:
            found = None, here, ()
        if found[0] is not None:
            return found
        if default.fallback is NO_FALLBACK:
            raise _Missing(f"neither {label(here)} nor {default.path} is set.")
        return default.fallback, here, ()

    def _derive(self, node: Node, path: Path) -> Node | None:
        """The call that gives references a value for a field which is None.

        It reads the attribute that the root's `WHEN_UNSET` names for the field, or else it is `derive_<field>`.
        """
        owner = constructor_of(node)
        if node is self._root and (attribute := getattr(owner.function, "WHEN_UNSET", {}).get(path[-1])):
            reader = Constructor(function=OfRoot(attribute), name=f"{owner.name}.{attribute}")
            return self._derived.setdefault(path, Node(reader, {}))
        method = getattr(owner.function, f"derive_{path[-1]}", None)
        if method is not None and path not in self._derived:
            deriver = Constructor(function=method, name=f"{owner.name}.derive_{path[-1]}")
            fields: dict[Field, Any] = {}
            for name in deriver.parameters:
                if name in node:
                    fields[name] = node[name]
                elif deriver.default(name) is REQUIRED and owner.default(name) is not REQUIRED:
                    fields[name] = owner.default(name)
            self._derived[path] = Node(deriver, fields)
        return self._derived.get(path)


def _child(parent: Any, part: Field, where: Path) -> Any:
    """The value under `parent`, or REQUIRED if only the built object can tell."""
    children = children_of(parent)
    if isinstance(parent, list | tuple) and isinstance(part, int) and part < 0:
        part += len(parent)
    if part in children:
        return children[part]
    if parent is None:
        raise _Missing(f"{label(where)} is None, so it has no {part!r}.")
    if is_container(parent):
        raise _Missing(f"{label(where)} has no entry {part!r}. {suggest(part, children)}")
    if not isinstance(parent, Node):
        return REQUIRED
    constructor = constructor_of(parent)
    if part in constructor.parameters:
        if (default := constructor.default(part)) is REQUIRED:
            raise _Missing(f"{label((*where, part))} is not set, and has no default.")
        return default
    cls = constructor.function
    has_known_attributes = dataclasses.is_dataclass(cls) and not hasattr(cls, "__post_init__")
    attributes = [name for name in (*dir(cls), *getattr(cls, "__dataclass_fields__", ())) if name[0] != "_"]
    if not where or (has_known_attributes and isinstance(part, str) and part not in attributes):
        raise _Missing(constructor.unknown(part, attributes if where else ()))
    return REQUIRED


def _compute(formula: Formula, left: Any, right: Any) -> Any:
    try:
        return OPERATORS[formula.symbol](left, right)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ConfigError(f"can't compute {formula}: {error}") from None


def _read(place: Place, where: Path, rest: Path, value: Any) -> Any:
    for part in rest:
        try:
            value = value[part] if isinstance(part, int) or isinstance(value, Mapping) else getattr(value, part)
        except (LookupError, AttributeError, TypeError):
            names = list(value) if isinstance(value, Mapping) else [name for name in dir(value) if name[0] != "_"]
            if part in names:  # A property that failed inside.
                raise
            hint = f"It is {value!r}." if isinstance(value, int | float | str | None) else suggest(part, names)
            raise ConfigError(f"{place}: {label(where)} has no {part!r}. {hint}") from None
        where = (*where, part)
    return value


def _later(function: Callable[..., Any], path: Path, *args: Any) -> Call:
    constructor = Constructor(function=lambda *values: function(*values), name="cfg.ref")
    return Call(constructor=constructor, fields=dict(enumerate(args)), path=path, written=False)


def _now_or_later(function: Callable[..., Any], path: Path, *args: Any) -> Any:
    if any(isinstance(value, Call) for _, value in walk(args)):
        return _later(function, path, *args)
    try:
        return function(*args)
    except ConfigError as error:
        raise ConfigError(f"{label(path)}: {error}") from None


def _cycle(paths: list[Path]) -> ConfigError:
    names = list(dict.fromkeys(map(label, paths)))
    return ConfigError(f"references form a cycle: {' -> '.join([*names, names[0]])}.")
