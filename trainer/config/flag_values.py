"""Reads the text of a flag as a value of the field's type."""

import ast
import collections.abc
import contextlib
import enum
import math
import os
import pathlib
import re
import types
import typing
import warnings
from collections.abc import Iterator
from typing import Any

from trainer.config.annotations import class_of, fits, item_type, mismatch, options_of
from trainer.config.expressions import is_call, parse_expression, starts_with_known_name
from trainer.config.nodes import Node, Recorder, label, walk
from trainer.config.refs import Ref
from trainer.core.keys import Path
from trainer.errors import ConfigError

_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_TOKEN = re.compile(rf"(?<!\w)(?:{_QUOTED.pattern})|.", re.DOTALL)
_DEEPEST = 32
_PLAIN_CLASSES = (
    *(str, bytes, bool, int, float, types.NoneType, typing.Literal, list, tuple, set, frozenset, dict),
    *(collections.abc.Sequence, collections.abc.Collection, collections.abc.Iterable, collections.abc.Mapping),
)


def parse_value(text: str, annotation: Any, current: Any, path: Path) -> Any:
    """The first reading of `text` that fits. Where the annotation says nothing, the `current` value is the guide."""
    if len(path) > _DEEPEST:
        raise ConfigError(f"{label(path[:3])}...: the value is nested too deeply.")
    options = options_of(annotation)
    if _means_code(text, annotation, current):
        try:
            return parse_expression(text)
        except ConfigError as error:
            raise ConfigError(f"{label(path)}: {error}") from None
    if text.strip() == "None":
        readings: Iterator[Any] = iter([None])
    elif _QUOTED.fullmatch(text):
        readings = _word_readings(_unquote(text), options)
    else:
        readings = _readings(text, annotation, current, path)
    problem = None
    for value in readings:
        if any(isinstance(item, Node | Ref | Recorder) for _, item in walk(value)):
            return value  # It is checked with the rest of the config, once its references can be followed.
        if fits(value, annotation):
            if type(value) is int and float in options and int not in options and abs(value) < 2**53:
                return float(value)
            return value
        problem = problem or mismatch(value, annotation, path)
    raise ConfigError(problem or f"{label(path)}: expected a number or None, got {text!r}. Quote it to give text.")


def _means_code(text: str, annotation: Any, current: Any) -> bool:
    """Whether `text` is a call, a reference or a name. In a field for text, it is text whatever it looks like."""
    classes = [class_of(option) for option in options_of(annotation)]
    if Any in classes:
        takes_text, takes_objects = (
            not (isinstance(current, int | float | Ref) or callable(current)),
            type(current) is not str,
        )
    else:
        takes_text = fits("", annotation) or any(_is_path(cls) for cls in classes)
        takes_objects = not all(_is_path(cls) or cls in _PLAIN_CLASSES for cls in classes)
    if takes_text:
        return takes_objects and (is_call(text) or collections.abc.Callable in classes) and starts_with_known_name(text)
    return is_call(text) or starts_with_known_name(text)


def _is_path(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, os.PathLike)


def _readings(text: str, annotation: Any, current: Any, path: Path) -> Iterator[Any]:
    options = options_of(annotation)
    yield from _container_readings(text.strip(), annotation, current, path)
    if Any in options and isinstance(current, str):
        yield text
    word = text.strip().lower()
    if word in ("true", "false"):
        yield word == "true"
    yield from _number_readings(word, prefer_int=type(current) is int or int in options)
    if Any in options and isinstance(current, int | float | Node):
        return  # A word in place of a number or a node is far more likely a mistake than meant as text.
    yield from _word_readings(text, options)
    if word in ("0", "1"):
        yield word == "1"
    if word in ("none", "null"):
        yield None


def _number_readings(word: str, *, prefer_int: bool) -> list[Any]:
    with contextlib.suppress(ValueError):
        return [int(word)]
    with contextlib.suppress(ValueError):
        number = float(word)
        if number.is_integer() and abs(number) <= 2**53:
            return [int(number), number] if prefer_int and "." not in word else [number, int(number)]
        return [] if math.isnan(number) else [number]
    return []


def _word_readings(text: str, options: list[Any]) -> Iterator[Any]:
    yield text
    for cls in map(class_of, options):
        if isinstance(cls, enum.EnumMeta):
            members: Any = cls.__members__
            yield from (member for name, member in members.items() if text in (name, str(member.value)))
        elif _is_path(cls):
            yield (pathlib.Path if cls is os.PathLike else cls)(text)


def _container_readings(text: str, annotation: Any, current: Any, path: Path) -> Iterator[Any]:
    brackets = text[:1] + text[-1:]
    items = split_outside_brackets(text[1:-1], ",") if brackets in ("[]", "()", "{}") else None
    if items is None:
        return
    if not items[-1]:
        items.pop()
    pairs = [split_outside_brackets(item, ":", limit=1) or [] for item in items]
    if brackets == "{}" and all(len(pair) == 2 for pair in pairs) and fits({}, annotation):
        keys = [args[0] for option in options_of(annotation) if len(args := typing.get_args(option)) == 2]
        entries = {parse_value(key, keys[0] if keys else str, None, path): item for key, item in pairs}
        yield {
            key: parse_value(item, item_type(annotation, {}, key), None, (*path, key)) for key, item in entries.items()
        }
        return
    if not all(items):
        return
    for option in options_of(annotation):
        cls = _container_class(class_of(option), brackets, current)
        if cls is not None:
            yield cls(parse_value(item, item_type(option, cls(), i), None, (*path, i)) for i, item in enumerate(items))


def _container_class(cls: Any, brackets: str, current: Any) -> type | None:
    if cls in (set, frozenset, collections.abc.Set):
        return set if cls is set else frozenset
    if brackets == "{}" or not isinstance(cls, type) or not fits([], cls):
        return None
    if cls in (list, tuple):
        return cls
    return tuple if fits((), cls) and (brackets == "()" or isinstance(current, tuple)) else list


def split_outside_brackets(text: str, separator: str, limit: float = math.inf) -> list[str] | None:
    """Splits outside brackets and quotes. None if the brackets don't match."""
    pieces, closers = [""], []
    for token in _TOKEN.findall(text):
        if token in ("[", "(", "{"):
            closers.append("])}"["[({".index(token)])
        elif token in ("]", ")", "}") and (not closers or closers.pop() != token):
            return None
        if token == separator and not closers and len(pieces) <= limit:
            pieces.append("")
        else:
            pieces[-1] += token
    return None if closers else [piece.strip() for piece in pieces]


def _unquote(text: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape, as in a pattern, stays as it is.
            return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text[1:-1]
