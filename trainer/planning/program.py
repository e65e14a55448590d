"""Reads the text of a compiled program: its operations in the order that they run, its loops and its collectives."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)", re.DOTALL)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}(?:, exec[^\n]*)?$", re.MULTILINE | re.DOTALL)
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
        shapes: The shapes of its operands and of its result, as XLA writes them.
        attributes: The rest of its text.
        phase: `"start"`, `"update"` or `"done"` for a part of an operation that runs in the background.
        body: A loop's operations.
        trips: How often a loop runs, unless that is known only at run time.
    """

    name: str
    operands: tuple[str, ...]
    shapes: tuple[str, ...]
    attributes: str
    phase: str | None
    collectives: tuple[Collective, ...] = ()
    body: tuple["Operation", ...] | None = None
    trips: int | None = None

    @property
    def scope(self) -> str:
        """The names of the JAX functions and modules that it came from, joined by slashes."""
        return _attribute(r'op_name="([^"]*)"', self.attributes)

    @property
    def is_kernel(self) -> bool:
        return bool(_KERNEL.search(self.attributes))


@dataclasses.dataclass
class Traffic:
    """What one device receives in an update, by all collectives of one kind, dtype and group size."""

    kind: str
    dtype: str
    group: int
    arrays: float = 0
    moved_bytes: float = 0


class _Instruction(NamedTuple):
    """A line `%name = result opcode(rest`."""

    name: str
    result: str
    opcode: str
    rest: str


def read(text: str) -> tuple[Operation, ...]:
    """Returns the operations of the entry computation, given `compiled.as_text()`."""
    computations, entry = {}, ""
    for is_entry, name, body in _COMPUTATION.findall(text):
        # A kernel's attributes may go on over lines that are not indented.
        matches = map(_INSTRUCTION.match, re.split(r"\n(?=  )", body))
        computations[name] = [_Instruction(*match.groups()) for match in matches if match]
        if is_entry:
            entry = name
    return _Reader(computations).read(entry)


def walk(
    operations: Sequence[Operation], loops: tuple[Operation, ...] = ()
) -> Iterator[tuple[Operation, tuple[Operation, ...]]]:
    """Yields every operation with the loops that enclose it, outermost first."""
    for operation in operations:
        yield operation, loops
        yield from walk(operation.body or (), (*loops, operation))


def traffic(operations: Sequence[Operation], run_time_trips: Mapping[str, float]) -> list[Traffic]:
    """Adds up the collectives, largest first. A loop of run-time length runs once, unless `run_time_trips` names it."""

    def trips(loop: Operation) -> float:
        if loop.trips is not None:
            return loop.trips
        name = loop.scope.removesuffix("/while").rpartition("/")[2]
        return run_time_trips.get(name, 1)

    totals: dict[tuple[str, str, int], Traffic] = {}
    for operation, loops in walk(operations):
        for collective in operation.collectives:
            key = (collective.kind, collective.dtype, collective.group)
            total = totals.setdefault(key, Traffic(*key))
            times = math.prod(map(trips, loops))
            total.arrays += times
            total.moved_bytes += times * collective.moved_bytes
    return sorted(totals.values(), key=lambda total: -total.moved_bytes)


def run_time_loops_in_layers(operations: Sequence[Operation]) -> int:
    """Counts the loops of run-time length inside loops of known length. A GPU waits for the host at each trip."""
    return sum(
        operation.body is not None and operation.trips is None and any(loop.trips for loop in loops)
        for operation, loops in walk(operations)
    )


class _Reader:
    def __init__(self, computations: Mapping[str, Sequence[_Instruction]]) -> None:
        self._computations = computations

    def read(self, computation: str) -> tuple[Operation, ...]:
        instructions = self._computations[computation]
        results = {instruction.name: instruction.result for instruction in instructions}
        operations: list[Operation] = []
        for instruction in instructions:
            if instruction.opcode in ("call", "conditional"):  # Every branch is counted.
                operations += self._called_by(instruction)
            else:
                operations.append(self._operation(instruction, results))
        return tuple(operations)

    def _operation(self, instruction: _Instruction, results: Mapping[str, str]) -> Operation:
        name, result, opcode, rest = instruction
        operands = tuple(re.findall(r"%([\w.-]+)", rest.partition(")")[0]))
        shapes = [results.get(operand, "") for operand in operands]
        # On a v5e, a collective in the background is a chain of fusions, which only their names tell apart.
        phase = _attribute(r"-(start|update|done)$", opcode) or _attribute(r"^async-collective-(start|done)", name)
        operation = Operation(name, operands, (*shapes, result), attributes=rest, phase=phase or None)
        if opcode == "while":
            body = self.read(_attribute(r"body=%([\w.-]+)", rest))
            return dataclasses.replace(operation, body=body, trips=self._trips(rest))
        if phase in ("update", "done") or "%async_collective_fusion" in rest:  # Its start has the collectives.
            return operation
        return dataclasses.replace(operation, collectives=tuple(self._collectives(instruction, shapes)))

    def _collectives(self, instruction: _Instruction, shapes: Sequence[str]) -> list[Collective]:
        if (kind := instruction.opcode.removesuffix("-start")) in _COLLECTIVES:
            group = _group_size(instruction.rest)
            if group == 1:
                return []
            parts = group if kind == "all-gather" else 1
            return [Collective(kind, _attribute(_ARRAY, shape), parts * bytes_in(shape), group) for shape in shapes]
        fused = [collective for operation in self._called_by(instruction) for collective in operation.collectives]
        if "%all-reduce-scatter" in instruction.rest:  # A TPU's name for a fusion that keeps only a device's own part.
            return [dataclasses.replace(collective, kind="reduce-scatter") for collective in fused]
        return fused

    def _called_by(self, instruction: _Instruction) -> list[Operation]:
        lists = re.findall(r"(?:calls|to_apply|_computation|_computations)=(\{[^}]*\}|%[\w.-]+)", instruction.rest)
        return [operation for name in re.findall(r"%([\w.-]+)", " ".join(lists)) for operation in self.read(name)]

    def _trips(self, rest: str) -> int | None:
        if known := _attribute(r'"known_trip_count":\{"n":"(\d+)"', rest):
            return int(known)
        # The TPU compiler gives no trip count. A scan counts from 0 up to the constant in its condition.
        condition = self._computations[_attribute(r"condition=%([\w.-]+)", rest)]
        constants = {line.name: line.rest.partition(")")[0] for line in condition if line.opcode == "constant"}
        for line in condition:
            bound = _attribute(r", %([\w.-]+)\), direction=LT", line.rest)
            if line.opcode == "compare" and bound in constants:
                return int(constants[bound])
        return None


def _attribute(pattern: str | re.Pattern[str], text: str) -> str:
    return found[1] if (found := re.search(pattern, text)) else ""


def bytes_in(shape: str) -> int:
    """The size of all the arrays in a shape such as `(bf16[8,128], s32[])`."""
    arrays = _ARRAY.findall(shape)
    return sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sizes))) // 8 for _, bits, sizes in arrays)


def _group_size(rest: str) -> int:
    """XLA writes a collective's groups as axes of a mesh, as a reshaped range, or as lists."""
    if mesh := re.search(r"replica_groups=mesh\[([^\]]*)\][^{]*\{([^}]*)\}", rest):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        return math.prod(int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2]))
    if size := _attribute(r"replica_groups=\[\d+,(\d+)\]", rest):
        return int(size)
    if first_group := _attribute(r"replica_groups=\{\{([\d,]*)\}", rest):
        return len(first_group.split(","))
    return 2  # A permutation has no groups, but pairs of a source and a target.
