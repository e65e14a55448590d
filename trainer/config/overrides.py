"""Applies `path=value` flags to a config."""

import dataclasses
import difflib
import re
from collections.abc import Iterable
from typing import Any

from trainer.config.annotations import field_type, fits, item_type, options_of
from trainer.config.constructors import REQUIRED, Field
from trainer.config.expressions import is_call
from trainer.config.flag_values import parse_value
from trainer.config.nodes import Node, constructor_of, editable, fields_of, label, walk
from trainer.config.refs import Place, Ref, meaning_of
from trainer.config.synonyms import field_meant_by
from trainer.core.from_root import FromRoot
from trainer.core.keys import Path, parse_path
from trainer.errors import ConfigError, suggest
from trainer.system import console

_ASSIGNMENT = re.compile(r"""((?:\["[^"]*"\]|\['[^']*'\]|[^=])+?)=(.*)""", re.DOTALL)


@dataclasses.dataclass
class _UnknownField(Exception):
    node: Node
    path: Path
    depth: int

    def explained(self, cfg: Node) -> str:
        hint = field_meant_by(self.path[: self.depth + 1], cfg)
        return f"{label(self.path)}: {constructor_of(self.node).unknown(self.path[self.depth], self.node, hint)}"


def override(cfg: Node, assignments: Iterable[str]) -> Node:
    """Applies assignments in order, as the command line applies `--cfg.PATH=VALUE`.

    Args:
        cfg: The config, which is changed in place. Use `copy.deepcopy` first to keep the original.
        assignments: Texts such as `"train_ds.batch_size=8"` or `"optimizer=optax.sgd(0.01)"`.

    Returns:
        `cfg` itself.

    Example:
        >>> cfg = trainer.config.override(trainer.config.load("sft"), ["optimizer[0]=optax.clip(0.5)", "seed=1"])
        >>> cfg.optimizer[0], cfg.seed
        (optax.clip(max_delta=0.5), 1)
    """
    used_before, parsed = schedules_in_use(cfg), list(map(_parse, assignments))
    for path, text in parsed:
        _drop_replaced(cfg, path, text)
    for path, text in parsed:
        try:
            _assign(cfg, Any, path, 0, text)
        except _UnknownField as unknown:
            raise ConfigError(unknown.explained(cfg)) from None
    for name in sorted(used_before & _schedules(cfg).keys() - schedules_in_use(cfg)):
        if in_vain := [path for path, _ in parsed if path[:2] == ("schedules", name)]:
            raise ConfigError(
                f"{label(in_vain[0])} would have no effect, because nothing uses schedules.{name} after the other "
                f"overrides. Leave it out, or pass the schedule on as cfg.ref.schedules.{name}."
            )
        del cfg["schedules"][name]
        console.say(f"Nothing uses schedules.{name} after the overrides, so it is left out.")
    return cfg


def _parse(assignment: str) -> tuple[Path, str]:
    match = _ASSIGNMENT.fullmatch(assignment)
    if match is None:
        raise ConfigError(f"{assignment!r} is not an override. Write PATH=VALUE, as in train_ds.batch_size=8.")
    return parse_path(match[1]), match[2]


def _drop_replaced(cfg: Node, path: Path, text: str) -> None:
    """Removes the file's fields that an override takes the place of, as a checkpoint does of a new model's sizes."""
    node = next((value for where, value in walk(cfg) if where == path[:-1] and isinstance(value, Node)), None)
    if node is not None and text.strip() != "None":
        for field in getattr(constructor_of(node).function, "REPLACES", {}).get(path[-1], ()):
            if field in node:
                del node[field]


def _schedules(cfg: Node) -> dict[str, Any]:
    schedules = fields_of(cfg).get("schedules")
    return schedules if isinstance(schedules, dict) else {}


def schedules_in_use(cfg: Node) -> set[str]:
    """The entries of `schedules` that another part of the config refers to, or holds too."""
    used, schedules = set(), _schedules(cfg)
    for name, schedule in schedules.items():
        others = {**fields_of(cfg), "schedules": {key: item for key, item in schedules.items() if key != name}}
        for _, value in walk(others):
            place = meaning_of(value) if isinstance(value, Ref) else None
            is_referred_to = isinstance(place, Place) and place.path[:2] in (("schedules",), ("schedules", name))
            if is_referred_to or (value is schedule and callable(schedule)):
                used.add(name)
    return used


def _assign(value: Any, annotation: Any, path: Path, depth: int, text: str) -> Any:
    """What `value`, found at `path[:depth]`, becomes once `path` is set to `text`."""
    if depth == len(path):
        try:
            return parse_value(text, annotation, value, path)
        except ConfigError as error:
            raise ConfigError(f"{error}{'' if is_call(text) else _hint_at_location(value, path)}") from None
    holder = value if isinstance(value, Node) else editable(value)
    if (holder is None or holder is REQUIRED) and _holds_strings({}, annotation):
        holder = {}
    if isinstance(holder, Node):
        field = _field(holder, path, depth)
        constructor = constructor_of(holder)
        current = holder[field] if field in holder else constructor.default(field)
        holder[field] = _assign(current, field_type(constructor, field), path, depth + 1, text)
        return holder
    if isinstance(holder, dict):
        key = _key(holder, annotation, path, depth, text)
        holder[key] = _assign(
            holder.get(key, "" if _holds_strings(holder, annotation) else None),
            item_type(annotation, {}, key),
            path,
            depth + 1,
            text,
        )
        return holder
    if type(holder) in (list, tuple):
        items, index = list(holder), _index(path[depth], len(holder), path, depth)
        items[index] = _assign(items[index], item_type(annotation, holder, index), path, depth + 1, text)
        return type(holder)(items)
    raise ConfigError(f"{label(path)}: {label(path[:depth])} {_why_no_fields(value, path[depth:])}")


def _hint_at_location(value: Any, path: Path) -> str:
    """For a name that was given in place of a whole model or pipeline."""
    fields = constructor_of(value).parameters if isinstance(value, Node) else ()
    return next((f" Set --cfg.{label((*path, name))}." for name in ("pretrained", "path") if name in fields), "")


def _field(node: Node, path: Path, depth: int) -> Field:
    part, constructor = path[depth], constructor_of(node)
    if part in node or part in constructor.parameters:
        return part
    if constructor.accepts(0) and (isinstance(part, int) or part.isdecimal()):
        return _index(part, sum(isinstance(field, int) for field in node), path, depth)
    # With **kwargs any name may be right, but one that nearly matches a known name is taken for a typo.
    known = [*constructor.parameters, *map(str, node)]
    if constructor.accepts(part) and not difflib.get_close_matches(str(part), known, cutoff=0.8):
        return part
    raise _UnknownField(node, path, depth)


def _key(entries: dict[Any, Any], annotation: Any, path: Path, depth: int, text: str) -> Any:
    part = path[depth]
    for key in entries:
        if str(key) == str(part):
            return key
    # A call makes a new entry too, unless its name nearly matches another and so is probably a typo.
    is_new_node = is_call(text) and not difflib.get_close_matches(str(part), map(str, entries), cutoff=0.8)
    if depth == len(path) - 1 and (is_new_node or _holds_strings(entries, annotation)):
        return str(part)
    where = label(path[:depth])
    raise ConfigError(
        f"{label(path)}: {where} has no entry {part!r}. {suggest(part, entries)} "
        f"To add one, give the whole dict: {where}={{name: value, ...}}."
    )


def _holds_strings(entries: dict[Any, Any], annotation: Any) -> bool:
    item = options_of(item_type(annotation, {}, None))
    if item == [Any]:
        return bool(entries) and all(isinstance(value, str) for value in entries.values())
    return item == [str] and fits({}, annotation)


def _index(part: Field, length: int, path: Path, depth: int) -> int:
    for index in range(length):
        if str(part) in (str(index), str(index - length)):
            return index
    raise ConfigError(f"{label(path)}: {label(path[:depth])} has {length} items, so it has no item {part!r}.")


def _why_no_fields(value: Any, rest: Path) -> str:
    if isinstance(value, FromRoot):
        return f"follows the trainer's {value.path}. Set {label((*parse_path(value.path), *rest))} instead."
    if isinstance(value, Ref):
        meaning = meaning_of(value)
        if isinstance(meaning, Place):
            return f"is a reference to {label(meaning.path)}. Set {label((*meaning.path, *rest))} instead."
        return f"is computed as {value!r}, and has no fields."
    if value is REQUIRED:
        return "is not set, so it has no fields."
    shown = repr(value) if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"
    return f"is {shown}, which has no fields to set."
