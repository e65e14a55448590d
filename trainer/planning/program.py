"""Reads the text of a compiled program: its operations in the order that they run, its loops and its collectives."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)", re.DOTALL)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_KERNEL = re.compile(r'custom_call_target="(tpu_custom_call|__cudnn|[^"]*triton)')


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    dtype: str
    whole_bytes: int
    """The size of the whole array, which is the result of a gather or the input of a reduction."""
    group: int
    """The number of devices that take part."""

    @property
    def moved_bytes(self) -> float:
        """The bytes that one device receives."""
        others = 1 if self.kind == "collective-permute" else (self.group - 1) / self.group
        return self.whole_bytes * others * (2 if self.kind == "all-reduce" else 1)


@dataclasses.dataclass(frozen=True)
class Operation:
    """One instruction of a program.

    Attributes:
        scope: The names of the JAX functions and modules that it came from, joined by slashes.
        phase: `"start"`, `"update"` or `"done"` for a part of an operation that runs in the background.
        cycles: The TPU compiler's estimate. It makes none for kernels, collectives and work in the background.
        array_bytes: The sizes of its operands and of its result.
        body: A loop's operations.
        trips: How often a loop runs, unless that is known only at run time.
    """

    name: str
    opcode: str
    operands: tuple[str, ...]
    scope: str
    phase: str | None
    cycles: int
    array_bytes: tuple[int, ...]
    is_kernel: bool
    collectives: tuple[Collective, ...]
    body: tuple["Operation", ...] | None
    trips: int | None


def read(text: str) -> tuple[Operation, ...]:
    """Returns the operations of the entry computation, given `compiled.as_text()`."""
    computations, entry = {}, ""
    for is_entry, name, lines in re.findall(
        r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}(?:, exec[^\n]*)?$", text, re.M | re.S
    ):
        # A kernel's attributes may go on over lines that are not indented.
        computations[name] = [_INSTRUCTION.match(line) for line in re.split(r"\n(?=  )", lines)]
        entry = name if is_entry else entry
    return _Reader({name: [line.groups() for line in lines if line] for name, lines in computations.items()}).read(
        entry
    )


def walk(
    operations: Sequence[Operation], loops: tuple[Operation, ...] = ()
) -> Iterator[tuple[Operation, tuple[Operation, ...]]]:
    """Yields every operation with the loops that enclose it, outermost first."""
    for operation in operations:
        yield operation, loops
        yield from walk(operation.body or (), (*loops, operation))


def run_time_loops_in_layers(operations: Sequence[Operation]) -> int:
    """Counts the loops of run-time length inside loops of known length. A GPU waits for the host at each trip."""
    return sum(
        operation.body is not None and operation.trips is None and any(loop.trips for loop in loops)
        for operation, loops in walk(operations)
    )


class _Reader:
    def __init__(self, computations: dict[str, list[tuple[str, ...]]]) -> None:
        self._computations = computations

    def read(self, computation: str) -> tuple[Operation, ...]:
        results = {name: result for name, result, _, _ in self._computations[computation]}
        operations: list[Operation] = []
        for name, result, opcode, rest in self._computations[computation]:
            if opcode in ("call", "conditional"):  # Every branch is counted.
                operations += (each for called in self._called(rest) for each in self.read(called))
                continue
            operands = tuple(re.findall(r"%([\w.-]+)", rest.partition(")")[0]))
            # On a v5e, a collective in the background is a chain of fusions, which only their names tell apart.
            phase = re.search(r"-(start|update|done)$", opcode) or re.match(r"async-collective-(start|done)", name)
            is_loop, is_later_part = (
                opcode == "while",
                (phase and phase[1] != "start") or "%async_collective_fusion" in rest,
            )
            shapes = [results.get(operand, "") for operand in operands]
            operations.append(
                Operation(
                    name=name,
                    opcode=opcode,
                    operands=operands,
                    scope=_attribute(r'op_name="([^"]*)"', rest),
                    phase=phase[1] if phase else None,
                    cycles=int(_attribute(r'"estimated_cycles":"(\d+)"', rest) or 0),
                    array_bytes=tuple(map(_bytes, [*shapes, result])),
                    is_kernel=bool(_KERNEL.search(rest)),
                    collectives=() if is_loop or is_later_part else self._collectives(opcode, shapes, rest),
                    body=self.read(_attribute(r"body=%([\w.-]+)", rest)) if is_loop else None,
                    trips=self._trips(rest) if is_loop else None,
                )
            )
        return tuple(operations)

    def _collectives(self, opcode: str, shapes: list[str], rest: str) -> tuple[Collective, ...]:
        if (kind := opcode.removesuffix("-start")) in _COLLECTIVES:
            group = _group_size(rest)
            sizes = [
                (_attribute(_ARRAY, shape), _bytes(shape) * (group if kind == "all-gather" else 1)) for shape in shapes
            ]
            return tuple(Collective(kind, dtype, size, group) for dtype, size in sizes if group > 1)
        inner = tuple(each for called in self._called(rest) for op in self.read(called) for each in op.collectives)
        if "%all-reduce-scatter" in rest:  # A TPU's name for the fusion that keeps only a device's own part.
            return tuple(dataclasses.replace(each, kind="reduce-scatter") for each in inner)
        return inner

    def _called(self, rest: str) -> list[str]:
        lists = re.findall(r"(?:calls|to_apply|_computation|_computations)=(\{[^}]*\}|%[\w.-]+)", rest)
        return re.findall(r"%([\w.-]+)", " ".join(lists))

    def _trips(self, rest: str) -> int | None:
        if known := _attribute(r'"known_trip_count":\{"n":"(\d+)"', rest):
            return int(known)
        # The TPU compiler gives no trip count. A scan counts from 0 up to the constant in its condition.
        condition = {
            name: (opcode, rest)
            for name, _, opcode, rest in self._computations[_attribute(r"condition=%([\w.-]+)", rest)]
        }
        for opcode, comparison in condition.values():
            bound = condition.get(_attribute(r", %([\w.-]+)\), direction=LT", comparison), ("", ""))
            if opcode == "compare" and bound[0] == "constant":
                return int(bound[1].partition(")")[0])
        return None


def _attribute(pattern: str | re.Pattern[str], text: str) -> str:
    return found[1] if (found := re.search(pattern, text)) else ""


def _bytes(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    return sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sizes))) // 8 for _, bits, sizes in arrays)


def _group_size(rest: str) -> int:
    """XLA writes a collective's groups as axes of a mesh, as a reshaped range, or as lists."""
    if mesh := re.search(r"replica_groups=mesh\[([^\]]*)\][^{]*\{([^}]*)\}", rest):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        return math.prod(int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2]))
    if size := _attribute(r"replica_groups=\[\d+,(\d+)\]", rest):
        return int(size)
    return len((_attribute(r"replica_groups=\{\{([\d,]*)\}", rest) or "source,target").split(","))
