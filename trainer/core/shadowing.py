"""Keeps the subclasses of release 0.1.0 working where a base class has since gained a name that they already use.

A pipeline with its own `transforms` applies them itself, and one with a field `encoder` does not mean our method. In
such a class the two meanings are kept apart: our code reads our attribute, and any other code reads the subclass's.
"""

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from trainer.core.from_root import FromRoot

_ADDED_NAMES = """
    add_tokens assistant_turns_only attachments batcher columns_to_compute completion_labels encode_input encoder feed
    for_evaluation largest_size layout learned learned_fields model_columns num_workers other_columns predictor
    read_prediction shuffle_buffer sources special_tokens_as_text streaming token_spec transforms
    all_frozen_models compiler_options computing deterministic for_frozen_model frozen_models holds_narrow
    data on_files start
""".split()  # noqa: SIM905


class Shadowable:
    """The base of the classes that users subclass. A subclass that shadows no name is left as it is."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not _is_ours(cls.__module__) and (hidden := dict(_hidden_attributes(cls))):
            cls.__shadowed__, cls.__getattribute__ = hidden, _read  # type: ignore[attr-defined, method-assign]


def shadowed(obj: object) -> Mapping[str, object]:
    """Our attributes whose names the class of `obj` uses for something of its own. For a field, it is the default."""
    return getattr(type(obj), "__shadowed__", {})


def _read(self: object, name: str) -> Any:
    if name in (hidden := shadowed(self)):
        caller = sys._getframe(1)
        # Code that goes through all fields, such as that for a cache key, does not spell the name and gets theirs.
        if _is_ours(caller.f_globals.get("__name__", "")) and name in caller.f_code.co_names:
            ours = hidden[name]
            return ours.func(self) if isinstance(ours, functools.cached_property) else _bound(ours, self)
    return object.__getattribute__(self, name)


def _hidden_attributes(cls: type) -> Iterator[tuple[str, object]]:
    theirs = [base for base in cls.__mro__[:-1] if not _is_ours(base.__module__)]
    ours = [base for base in cls.__mro__ if _is_ours(base.__module__)]
    our_fields = {field.name: field for field in dataclasses.fields(ours[0])}
    for name in _ADDED_NAMES:
        annotations = [found[name] for base in theirs if name in (found := inspect.get_annotations(base))]
        is_field = any("ClassVar" not in str(annotation) for annotation in annotations)
        if not is_field and not any(name in vars(base) for base in theirs):
            continue
        own = inspect.getattr_static(cls, name, None)
        is_used = any(name in _names_in(member) for base in theirs for key, member in vars(base).items() if key != name)
        members = [vars(base)[name] for base in ours if name in vars(base)]
        if name in our_fields:
            if is_used:  # Otherwise the subclass only changes our default.
                yield name, _default_of(our_fields[name])
                if not is_field:
                    setattr(cls, name, _NotAField(own))
        elif members and (is_field or (is_used and not _can_replace(own, members[-1]))):
            yield name, members[0]


@dataclasses.dataclass(frozen=True)
class _NotAField:
    """A class attribute or method that the constructor must not overwrite with the value of our field."""

    value: object

    def __get__(self, obj: object, owner: type | None = None) -> Any:
        return self.value if obj is None else _bound(self.value, obj)

    def __set__(self, obj: object, value: object) -> None:
        pass


def _can_replace(theirs: Any, ours: Any) -> bool:
    if not (inspect.isfunction(theirs) and inspect.isfunction(ours)):
        return isinstance(theirs, type(ours))
    try:
        inspect.signature(theirs).bind(*inspect.signature(ours).parameters)
    except TypeError:
        return False
    return True


def _names_in(member: Any) -> set[str]:
    """The attribute and global names that a method or property mentions."""
    if isinstance(member, types.CodeType):
        return set(member.co_names).union(*map(_names_in, member.co_consts))
    if isinstance(member, property | functools.cached_property):
        return _names_in(member.fget if isinstance(member, property) else member.func)
    return _names_in(inspect.unwrap(member).__code__) if inspect.isfunction(member) else set()


def _default_of(field: dataclasses.Field[Any]) -> object:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return field.default.fallback if isinstance(field.default, FromRoot) else field.default


def _bound(attribute: Any, obj: object) -> Any:
    return attribute.__get__(obj, type(obj)) if hasattr(attribute, "__get__") else attribute


def _is_ours(module: str) -> bool:
    return module.startswith("trainer.")
