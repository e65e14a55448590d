"""`cfg.ref`: stand-ins for values that are known only after the overrides."""

import copy
import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NoReturn

from trainer.core.keys import Path, format_path
from trainer.errors import ConfigError

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Place:
    """A path from `anchor`, the node whose `.ref` was taken. With no anchor, from the root."""

    anchor: Any = None
    path: Path

    def __str__(self) -> str:
        return format_path(("cfg", "ref", *self.path))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Formula:
    symbol: str
    left: Any
    right: Any

    def __str__(self) -> str:
        return f"({self.left!r} {self.symbol} {self.right!r})"


def _operator_methods(symbol: str) -> tuple[Callable[..., "Ref"], Callable[..., "Ref"]]:
    return (
        lambda self, other: Ref(Formula(symbol=symbol, left=self, right=other)),
        lambda self, other: Ref(Formula(symbol=symbol, left=other, right=self)),
    )


class Ref:
    """A place in the config, or arithmetic on such places. It has no public attributes: they all extend the path."""

    __slots__ = ("_meaning",)
    __array_ufunc__ = None  # Makes NumPy scalars leave arithmetic to the methods below.
    _meaning: Place | Formula

    def __init__(self, meaning: Place | Formula) -> None:
        object.__setattr__(self, "_meaning", meaning)

    def __getattr__(self, name: str) -> "Ref":
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, part: str | int) -> "Ref":
        if not isinstance(self._meaning, Place) or not isinstance(part, str | int):
            raise ConfigError(f"{self!r} can't be indexed with {part!r}.")
        return Ref(dataclasses.replace(self._meaning, path=(*self._meaning.path, part)))

    def __setattr__(self, name: Any, value: Any) -> NoReturn:
        raise ConfigError(f"can't set {name!r} through {self!r}. Set it on the field that this refers to.")

    __setitem__ = __setattr__
    __add__, __radd__ = _operator_methods("+")
    __sub__, __rsub__ = _operator_methods("-")
    __mul__, __rmul__ = _operator_methods("*")
    __truediv__, __rtruediv__ = _operator_methods("/")
    __floordiv__, __rfloordiv__ = _operator_methods("//")
    __mod__, __rmod__ = _operator_methods("%")
    __pow__, __rpow__ = _operator_methods("**")

    def __neg__(self) -> "Ref":
        return Ref(Formula(symbol="*", left=-1, right=self))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError(
            f"{self!r} has no value until the overrides are applied, so it can't be tested, compared, converted or "
            "put in text. Use arithmetic, or pass it to a function imported inside config.imports()."
        )

    __bool__ = __str__ = __format__ = __int__ = __float__ = __index__ = __round__ = __iter__ = __len__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __hash__(self) -> int:
        return id(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ref":
        meaning = self._meaning
        if isinstance(meaning, Place):  # It moves to the copy only if its anchor is being copied too.
            return Ref(dataclasses.replace(meaning, anchor=memo.get(id(meaning.anchor), meaning.anchor)))
        return Ref(copy.deepcopy(meaning, memo))

    def __repr__(self) -> str:
        return str(self._meaning)


def meaning_of(ref: Ref) -> Place | Formula:
    return ref._meaning
