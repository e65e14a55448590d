"""Estimates the cost of one update, from the compiled step and from the first updates of the data."""

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence

from trainer.core.microbatches import Microbatches, each_microbatch
from trainer.models.hooks import hooks_of
from trainer.planning.chips import Tpu
from trainer.planning.program import Collective, Operation, walk
from trainer.system import devices
from trainer.train.accumulate import COUPLING, GRADIENTS
from trainer.train.plan import Plan

_UPDATES = 8
# The compiler has no estimate for the following, so these are assumptions that are meant to be cautious.
KERNEL_SHARE_OF_PEAK = 0.4
LINK_SHARE_OF_PEAK = 0.8
_COLLECTIVE_LATENCY = 1e-5
_SPARSE_BYTES_PER_SECOND = 1e11  # The rate at which the sparse cores gather or scatter rows.


@dataclasses.dataclass(frozen=True)
class Workload:
    """The amounts of work that are known only at run time, averaged over the first updates.

    Attributes:
        work: The trip counts of loops and the FLOPs of kernels, by the name of their scope. There is a table for each
            stack of microbatches, by the name of the stack's loop.
        flops: The arithmetic that the real tokens need.
        padding: The share of the computed positions that hold no token.
    """

    work: Mapping[str, Mapping[str, float]]
    flops: float
    padding: float

    @classmethod
    def of(cls, plan: Plan) -> "Workload":
        hooks, batches = hooks_of(plan.trainstep.model), plan.first_batches(_UPDATES)
        seen: dict[int, list[Mapping[str, float]]] = collections.defaultdict(list)
        with plan.trainstep.computing(plan.state_shapes):
            for batch in batches:
                for which, stack in enumerate(batch.arrays.stacks if isinstance(batch.arrays, Microbatches) else ()):
                    seen[which] += (hooks.run_time_work(stack.at_index(index)) for index in range(int(stack.count)))
        work = {
            loop: {loop: len(tables) / len(batches)}
            | {scope: statistics.fmean(table[scope] for table in tables) for scope in (tables[0] if tables else ())}
            for which, tables in seen.items()
            for loop in (f"{COUPLING}{which}", f"{GRADIENTS}{which}")
        }
        flops = sum(hooks.training_flops(each) for batch in batches for each in each_microbatch(batch.arrays))
        tokens, positions = sum(batch.tokens for batch in batches), sum(batch.positions for batch in batches)
        return cls(work, flops / len(batches), 1 - tokens / positions if positions else 0)

    def amount(self, operation: Operation) -> float | None:
        """Returns a loop's trip count or a kernel's FLOPs, if they are known."""
        if operation.trips is not None:
            return operation.trips
        scopes = operation.scope.split("/")
        stack = next((scope for scope in scopes if scope in self.work), None)
        if stack is None:
            return None
        if not self.work[stack][stack]:  # These updates have no microbatch of that width.
            return 0
        name = operation.name if operation.is_kernel else scopes[-2]  # A loop's scope ends in NAME/while.
        return next((amount for known, amount in self.work[stack].items() if known in name), None)

    def filled(self) -> "Workload":
        """Returns the workload that the same microbatches would have with real tokens in place of their padding."""
        more = 1 / (1 - self.padding)
        work = {
            stack: {name: amount * (1 if name == stack else more) for name, amount in table.items()}
            for stack, table in self.work.items()
        }
        return Workload(work, self.flops * more, padding=0)


def traffic(operations: Sequence[Operation], workload: Workload) -> dict[tuple[str, str, int], tuple[float, float]]:
    """Maps a collective's kind, dtype and group size to the arrays moved and bytes received per device and update."""
    totals: dict[tuple[str, str, int], tuple[float, float]] = {}
    for operation, loops in walk(operations):
        for collective in operation.collectives:
            times = 1.0
            for trips in map(workload.amount, loops):
                times *= 1 if trips is None else trips
            count, moved = totals.get(key := (collective.kind, collective.dtype, collective.group), (0, 0))
            totals[key] = count + times, moved + times * collective.moved_bytes
    return dict(sorted(totals.items(), key=lambda item: -item[1][1]))


class Timeline:
    """Simulates a TPU program in order. The links and the sparse cores share one queue, beside the main core.

    Attributes:
        seconds: The main core's time in `"operations"`, in `"kernels"` and `"waiting"` for that queue.
        uncounted: The kernels and loops whose cost is unknown. Such a kernel counts as free, and such a loop runs once.
    """

    def __init__(self, operations: Sequence[Operation], workload: Workload, chip: Tpu) -> None:
        self._workload, self._chip, self._target = workload, chip, devices.current()
        self._peak = self._target.peak_flops("bfloat16") or float("nan")
        self.uncounted: set[str] = set()
        self.seconds = self._play(operations)

    @property
    def share_of_peak(self) -> float:
        return self._workload.flops / (sum(self.seconds.values()) * self._peak * self._target.count)

    def _play(self, operations: Sequence[Operation]) -> dict[str, float]:
        seconds = dict.fromkeys(["operations", "kernels", "waiting"], 0.0)
        started: dict[str, tuple[Collective, ...]] = {}
        ends: dict[str, float] = {}
        queue_free = 0.0
        updated = {operation.operands[0] for operation in operations if operation.phase == "update"}
        for operation in operations:
            seconds["operations"] += operation.cycles / (self._chip.clock_ghz * 1e9)
            if operation.body is not None:
                trips = self._amount(operation, 1)
                for part, each in self._play(operation.body).items():
                    seconds[part] += trips * each
            elif operation.is_kernel:
                seconds["kernels"] += self._amount(operation, 0) / (self._peak * KERNEL_SHARE_OF_PEAK)
            now = sum(seconds.values())
            if operation.name in updated:  # It begins only when its update has given it its operands.
                started[operation.name] = operation.collectives + started.get("".join(operation.operands[:1]), ())
            elif busy := self._background_seconds(operation, started):
                queue_free = ends[operation.name] = max(queue_free, now) + busy
            elif waits_for := [ends[name] for name in operation.operands if name in ends]:
                ends[operation.name] = max(waits_for)
            if operation.name in ends and (
                operation.phase == "done" or (operation.collectives and not operation.phase)
            ):
                seconds["waiting"] += max(0, ends.pop(operation.name) - now)
        return seconds

    def _background_seconds(self, operation: Operation, started: Mapping[str, tuple[Collective, ...]]) -> float:
        collectives = started[operation.operands[0]] if operation.phase == "update" else operation.collectives
        if collectives:
            rate = LINK_SHARE_OF_PEAK * self._chip.bytes_per_second(self._target.count, collectives[0].group)
            return _COLLECTIVE_LATENCY + sum(collective.moved_bytes for collective in collectives) / rate
        if "offload" in operation.name and operation.phase in ("start", "update"):
            # The table is the largest array, and only the rows are moved. The update's own result holds all arrays.
            sizes = operation.array_bytes
            return 2 * max(0, sizes[-1] - 2 * max(sizes[1:-1], default=0), min(sizes)) / _SPARSE_BYTES_PER_SECOND
        return 0

    def _amount(self, operation: Operation, otherwise: float) -> float:
        if (amount := self._workload.amount(operation)) is None:
            self.uncounted.add(operation.scope[-60:] or operation.name)
        return otherwise if amount is None else amount
