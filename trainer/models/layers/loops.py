"""Arranges a sequence of layers of several kinds as nested loops, in which few layers are written out.

A program is a tuple of parts that run in turn. A part is a `Site`, where one layer is written out, or another tuple,
which is the body of a loop. So "aaab" six times and then "c" is `(((a,), b), c)`: three layers to compile, not 25.
The inputs and outputs of a program are nested in the same way, with a leading axis for each loop around a site.
"""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.trees import Tree

Carry = TypeVar("Carry")
Program = tuple["Site | Program", ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    kind: str
    numbers: np.ndarray
    """Which layers of that kind run here. It has an axis for each enclosing loop."""


def program_for(kinds: Sequence[str]) -> Program:
    """Returns the program with the fewest sites that runs layers of these kinds in this order."""
    seen: Counter[str] = Counter()
    numbers = []
    for kind in kinds:
        numbers.append(seen[kind])
        seen[kind] += 1
    return _numbered(_shortest(tuple(kinds)), np.array(numbers, np.int32))


def run(
    program: Program,
    step: Callable[[str, Carry, Tree], tuple[Carry, Tree]],
    carry: Carry,
    inputs: Tree,
    *,
    unroll: int,
    reverse: bool = False,
) -> tuple[Carry, Tree]:
    """Calls `step(kind, carry, inputs)` for each layer, and returns the last carry and all outputs.

    Only the innermost loops are unrolled.
    """
    outputs = {}
    for index, part in sorted(enumerate(program), reverse=reverse):
        if isinstance(part, Site):
            carry, outputs[index] = step(part.kind, carry, inputs[index])
        else:
            body = functools.partial(run, part, step, unroll=unroll, reverse=reverse)
            copies = unroll if len(part) == 1 else 1
            carry, outputs[index] = jax.lax.scan(body, carry, inputs[index], reverse=reverse, unroll=copies)
    return carry, tuple(outputs[index] for index in range(len(program)))


def by_kind(program: Program, outputs: Tree) -> dict[str, Tree]:
    """Stacks the outputs of each kind's layers along one axis, in the layers' order."""
    sites: defaultdict[str, list[Site]] = defaultdict(list)
    parts: defaultdict[str, list[Tree]] = defaultdict(list)

    def note(site: Site, part: Tree) -> None:
        sites[site.kind].append(site)
        parts[site.kind].append(part)

    jax.tree.map(note, program, outputs)
    return {kind: jax.tree.map(functools.partial(_joined, sites[kind]), *parts[kind]) for kind in sites}


def _joined(sites: Sequence[Site], *parts: jax.Array) -> jax.Array:
    flat = [x.reshape(site.numbers.size, *x.shape[site.numbers.ndim :]) for site, x in zip(sites, parts, strict=True)]
    numbers = np.concatenate([site.numbers.ravel() for site in sites])
    return jnp.concatenate(flat) if (np.diff(numbers) > 0).all() else jnp.concatenate(flat)[np.argsort(numbers)]


class _Loop(NamedTuple):
    trips: int
    body: "_Pattern"


class _Pattern(NamedTuple):
    """A program whose layers have no numbers yet. Each part is a kind or a loop."""

    parts: tuple[str | _Loop, ...]
    sites: int
    layers: int


@functools.cache
def _shortest(kinds: tuple[str, ...]) -> _Pattern:
    count = len(kinds)
    if count == 1:
        return _Pattern(kinds, 1, 1)
    for period in range(1, count // 2 + 1):
        if kinds[:period] * (count // period) == kinds:
            body = _shortest(kinds[:period])
            return _Pattern((_Loop(count // period, body),), body.sites, count)
    halves = [(_shortest(kinds[:cut]), _shortest(kinds[cut:])) for cut in range(1, count)]
    first, second = min(halves, key=lambda pair: pair[0].sites + pair[1].sites)
    return _Pattern(first.parts + second.parts, first.sites + second.sites, count)


def _numbered(pattern: _Pattern, numbers: np.ndarray) -> Program:
    """`numbers` has an axis for each loop around the pattern, and a last one for the pattern's layers."""
    program: list[Site | Program] = []
    for part in pattern.parts:
        if isinstance(part, str):
            program.append(Site(part, numbers[..., 0]))
            numbers = numbers[..., 1:]
        else:
            trips, body = part
            inside, numbers = np.split(numbers, [trips * body.layers], axis=-1)
            program.append(_numbered(body, inside.reshape(*inside.shape[:-1], trips, body.layers)))
    return tuple(program)
