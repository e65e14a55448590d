"""The tree of a config: recorded calls, and the dicts, lists and plain values that they hold."""

import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from ml_collections import ConfigDict

from trainer.config.constructors import REQUIRED, Constructor, Field, is_linen
from trainer.config.names import attribute, public_name
from trainer.config.refs import Formula, Place, Ref, meaning_of
from trainer.core.from_root import FromRoot, is_given
from trainer.core.keys import Path, format_path
from trainer.errors import ConfigError, suggest


class Node(ConfigDict):
    """A call that has not been made yet. Its arguments can be read and set as attributes or as items.

    Calling a name that was imported inside `imports()` makes one.
    """

    def __init__(self, constructor: Constructor, fields: Mapping[Field, Any]) -> None:
        object.__setattr__(self, "_constructor", constructor)
        super().__init__(type_safe=False, convert_dict=False, allow_dotted_keys=True, sort_keys=False)
        for field, value in fields.items():
            self[field] = value

    @property
    def ref(self) -> Any:
        """`cfg.ref.a.b` stands for the value that `cfg.a.b` has after the overrides."""
        return Ref(Place(anchor=self, path=()))

    def __getattribute__(self, name: str) -> Any:
        # A field called `values` or `update` wins over ConfigDict's method.
        if not name.startswith("_") and name != "ref" and name in self._constructor.parameters:
            return self[name]
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except ConfigError as error:
            raise AttributeError(str(error)) from None

    def __getitem__(self, field: Any) -> Any:
        if field in self:
            return super().__getitem__(field)
        constructor = self._constructor
        if field not in constructor.parameters:
            raise ConfigError(constructor.unknown(field, self))
        default = constructor.default(field)
        if default is REQUIRED:
            raise ConfigError(f"{constructor.name}'s {field!r} has not been set, and has no default.")
        if isinstance(default, FromRoot):
            raise ConfigError(f"{constructor.name}'s {field!r} follows the trainer's {default.path}. Use that field.")
        default = editable(default)
        if not isinstance(default, Node | dict | list):
            return default
        self[field] = default  # The caller may be about to change it.
        return super().__getitem__(field)

    def __setitem__(self, field: Any, value: Any) -> None:
        if field in self and not self.is_locked:
            del self[field]  # ConfigDict would cast the new value to the old one's type.
        super().__setitem__(field, adopt(value))

    __setattr__ = __setitem__

    def __call__(self, /, *args: Any, **kwargs: Any) -> "Node":
        """Records a call of the result, as in `optax.inject_hyperparams(optax.adam)(learning_rate=0.1)`."""
        return Recorder(operator.call, "operator.call")(self, *args, **kwargs)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return self is other

    def __copy__(self) -> "Node":
        return Node(self._constructor, fields_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Node":
        memo[id(self)] = twin = Node(self._constructor, {})
        for field, value in fields_of(self).items():
            twin[field] = copy.deepcopy(value, memo)
        return twin

    def __repr__(self) -> str:
        arguments = (f"{f}={value!r}" if isinstance(f, str) else repr(value) for f, value in fields_of(self).items())
        return f"{self._constructor.name}({', '.join(arguments)})"

    __str__ = __repr__


class Entries(dict[Any, Any]):
    """A dict in a config. Its entries are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no entry {name!r}. {suggest(name, self)}")
        return self[name]

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, adopt(value))

    __setattr__ = __setitem__
    __delattr__ = dict.__delitem__


class Recorder:
    """A module, class or function imported inside `imports()`. Calling it gives a `Node`."""

    __slots__ = ("_name", "_target")

    def __init__(self, target: Any, name: str) -> None:
        self._target = target
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return record(attribute(self._target, name), f"{self._name}.{name}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Node:
        if not callable(self._target):
            raise ConfigError(f"{self._name} is a module, so it can't be called.")
        constructor = Constructor(function=self._target, name=self._name)
        return Node(constructor, constructor.bind(args, kwargs))

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self._target,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recorder":
        return self

    def __repr__(self) -> str:
        return self._name


def record(target: Any, name: str) -> Any:
    """A recorder for a module, class or function. Constants, annotations and another `get_config` stay as they are."""
    # A class that implements a protocol has a metaclass from `typing`, but it is no annotation.
    is_annotation = type(target).__module__ == "typing" and Protocol not in getattr(target, "__mro__", ())[1:]
    if isinstance(target, Recorder | Node | Ref) or is_annotation:
        return target
    if inspect.ismodule(target) or (callable(target) and not name.endswith(".get_config")):
        return Recorder(target, name)
    return target


def target_of(value: Any) -> Any:
    return value._target if isinstance(value, Recorder) else value


def constructor_of(node: Node) -> Constructor:
    return node._constructor


def fields_of(node: Node) -> dict[Field, Any]:
    """The fields that have been set, in an order that doesn't depend on when they were."""
    rank = {name: index for index, name in enumerate(node._constructor.parameters)}
    order = sorted(node, key=lambda field: (rank.get(field, len(rank)), isinstance(field, str), field))
    return {field: node[field] for field in order}


def is_container(value: Any) -> bool:
    """Subclasses such as named tuples are not: they can't be rebuilt from their items."""
    return type(value) in (dict, Entries, list, tuple, set, frozenset)


def map_container(function: Callable[[Any, Any], Any], value: Any, dict_type: type = dict) -> Any:
    """A container like `value` that holds `function(key or index, item)` for each item."""
    if isinstance(value, dict):
        return dict_type({key: function(key, item) for key, item in value.items()})
    return type(value)(function(index, item) for index, item in enumerate(value))


def children_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Node):
        return fields_of(value)
    if not is_container(value):
        return {}
    return value if isinstance(value, dict) else dict(enumerate(value))


def walk(value: Any, path: Path = (), seen: set[int] | None = None) -> Iterator[tuple[Path, Any]]:
    """Every value in the tree with its path. A node that is held in two places comes once."""
    seen = set() if seen is None else seen
    if isinstance(value, Node):
        if id(value) in seen:
            return
        seen.add(id(value))
    yield path, value
    if isinstance(value, Ref) and isinstance(formula := meaning_of(value), Formula):
        yield from walk(formula.left, path, seen)
        yield from walk(formula.right, path, seen)
    for part, child in children_of(value).items():
        yield from walk(child, (*path, part), seen)


def adopt(value: Any) -> Any:
    """`value` as a config holds it."""
    if is_container(value):
        return map_container(lambda _, item: adopt(item), value, Entries)
    # A dataclass that was really constructed from recorded values has to be constructed again from the built ones.
    node = _dataclass_as_node(value)
    if node and any(isinstance(item, Node | Ref | Recorder) for path, item in walk(node) if path):
        return node
    return value


def editable(value: Any) -> Any:
    """A dataclass instance as the call that makes it, and a read-only mapping as a dict. Containers are copied."""
    return _dataclass_as_node(value) or adopt(dict(value) if isinstance(value, Mapping) else value)


def label(path: Path) -> str:
    return format_path(path) or "cfg"


def _dataclass_as_node(value: Any) -> Node | None:
    cls = type(value)
    if not dataclasses.is_dataclass(cls):
        return None
    constructor = Constructor(function=cls, name=public_name(cls) or f"{cls.__module__}.{cls.__qualname__}")
    declared = {field.name for field in dataclasses.fields(cls) if field.init}
    if set(constructor.parameters) != declared - ({"parent"} if is_linen(cls) else set()):
        return None
    fields: dict[Field, Any] = {}
    for name, parameter in constructor.parameters.items():
        inherited = isinstance(parameter.default, FromRoot) and not is_given(value, name)
        left_unset = parameter.default is None and getattr(value, "__dict__", {}).get(name, ...) is None
        if not inherited and not left_unset and getattr(value, name) is not parameter.default:
            fields[name] = getattr(value, name)
    return Node(constructor, fields)
