"""Estimates how long a decoder's update takes on a TPU, by simulating its compiled program. No chip has confirmed it.

Give it the flags of a `--check --chip=... --save_hlo=FILE`, and that file:

    python experiments/plans/tpu_time.py --cfg=dpo_8b --chip=v5p --devices=8 --hlo=FILE --cfg.train_ds.path=...
"""

import argparse
import collections
import dataclasses
import math
import pathlib
import re
import statistics

import numpy as np

from trainer import config
from trainer.core.microbatches import each_microbatch
from trainer.models.kernels import choice
from trainer.models.layers.vocabulary import SCORING
from trainer.planning import chips, program
from trainer.system import console, devices, placement
from trainer.tokens.mask import NO_WINDOW, Tokens, distance
from trainer.tokens.scores import IGNORE_INDEX
from trainer.train.accumulate import COUPLING, GRADIENTS
from trainer.train.plan import Plan
from trainer.train.trainer import build_trainer

UPDATES = 8
MATRIX_UNIT = 128
# The compiler has no estimate for the following, so these are assumptions that are meant to be cautious.
KERNEL_SHARE_OF_PEAK = 0.4
LINK_SHARE_OF_PEAK = 0.8
COLLECTIVE_LATENCY = 1e-5
SPARSE_BYTES_PER_SECOND = 1e11  # The rate at which the sparse cores gather or scatter rows.
SKIPPED_BLOCK = 0.5  # Splash steps through the blocks that it skips too, in the time of half a product of a block.


@dataclasses.dataclass(frozen=True)
class Rates:
    """The speeds of a generation of TPU, from Google's documentation.

    Attributes:
        clock_ghz: Turns the compiler's cycles into time. It is the rate at which the matrix units reach their peak.
        link_bytes: The bytes that a link between two neighbours carries per second, in each direction.
        wraps_from: The shortest side at which a slice has links that wrap around.
    """

    clock_ghz: float
    link_bytes: float
    wraps_from: int

    def bytes_per_second(self, sides, group):
        """A chip's receiving rate in a collective among `group` chips of a slice, over each side that it spans."""
        links, spanned = 0, 1
        for side in sorted(sides, reverse=True):
            if spanned < group and side > 1:
                links += 2 if min(sides) >= self.wraps_from and side * spanned <= group else 1
                spanned *= side
        return max(1, links) * self.link_bytes


RATES = {
    "v5e": Rates(clock_ghz=1.5, link_bytes=45e9, wraps_from=16),
    "v5p": Rates(clock_ghz=1.75, link_bytes=90e9, wraps_from=4),
    "v6e": Rates(clock_ghz=1.75, link_bytes=90e9, wraps_from=16),
}


def nearest_in_row(microbatch, row, size):
    """Computes `CausalMask.nearest` cheaply, with 0 on the diagonal, which a kernel visits even for padding.

    A block has a few runs of tokens whose subtrees end together. The nearest pair is a run's first and a run's last.
    """
    tokens = Tokens(*(np.asarray(column[row]) for column in Tokens.of(microbatch)))
    places = tokens.place
    starts = np.flatnonzero(
        np.diff([places // size, tokens.end], prepend=-1).any(0) | (np.diff(tokens.position, prepend=0) != 1)
    )
    firsts, lasts = (Tokens(*(column[at] for column in tokens)) for at in (starts, np.append(starts[1:] - 1, -1)))
    nearest = np.where(np.eye(math.ceil(len(places) / size)), 0, NO_WINDOW)
    np.minimum.at(nearest, np.ix_(starts // size, starts // size), np.asarray(distance(firsts, lasts)))
    return nearest


def kernel_flops(arch, microbatch):
    """The FLOPs of one call, on the busiest device, of each kernel that one kind of layer uses."""
    rows, width = microbatch["labels"].shape
    row_parts, stretches = map(placement.size_of, placement.current().token_axes((rows, width)))
    flops = {}
    if not arch.mixer:
        size = choice.attention_module("splash").block_size(width // stretches)
        nearest = np.stack([nearest_in_row(microbatch, row, size) for row in range(rows)])
        visited = np.mean([(nearest < window).sum(2) for window in arch.windows], axis=0)
        blocks = max(part.reshape(row_parts, -1).sum(1).max() for part in np.array_split(visited, stretches, axis=1))
        heads = arch.heads // placement.size_of(placement.dividing(("tp",), arch.heads))
        skipped = nearest.size / (row_parts * stretches) - blocks
        product = 2 * size**2 * heads * max(MATRIX_UNIT, arch.head_size)
        for kernel, products in {"fwd": 2, "dq": 3, "dkv": 4}.items():
            flops[f"splash_mha_{kernel}"] = (blocks * products + skipped * SKIPPED_BLOCK) * product
    if arch.experts:
        inner = arch.experts.width // placement.size_of(placement.dividing(("tp",), arch.experts.width))
        assignments = rows * width // (row_parts * stretches) * arch.experts.top_k
        flops |= {"ragged-dot-metadata": 0, "ragged-dot": 2 * assignments * arch.width * inner}
    return flops


def run_time_work(architecture, microbatch):
    """Counts the chunks that the busiest device scores, and the FLOPs of the average call of each kernel on it."""
    rows, width = microbatch["labels"].shape
    row_parts, scorers = map(placement.size_of, placement.current().token_axes((rows, width), also=("tp",)))
    scored = (microbatch["labels"] != IGNORE_INDEX).reshape(row_parts, -1, scorers, width // scorers).sum((1, 3))
    calls = collections.defaultdict(list)
    for arch in architecture.by_kind().values():
        for kernel, flops in kernel_flops(arch, microbatch).items():
            calls[kernel] += [flops] * arch.depth
    work = {kernel: statistics.fmean(flops) for kernel, flops in calls.items()}
    return work | {SCORING: math.ceil(scored.max() / devices.current().score_chunk)}


@dataclasses.dataclass(frozen=True)
class Workload:
    """The amounts of work that are known only at run time, averaged over the first updates.

    Attributes:
        work: The trip counts of loops and the FLOPs of kernels, by the name of their scope. There is a table for each
            stack of microbatches, by the name of the stack's loop.
        flops: The arithmetic that the real tokens need.
        padding: The share of the computed positions that hold no token.
    """

    work: dict[str, dict[str, float]]
    flops: float
    padding: float

    @classmethod
    def of(cls, plan):
        model, batches = plan.trainstep.model, plan.first_batches(UPDATES)
        by_stack = collections.defaultdict(list)
        with plan.trainstep.sharding.placing():
            for batch in batches:
                for which, stack in enumerate(batch.arrays.stacks):
                    microbatches = [stack.at_index(index) for index in range(int(stack.count))]
                    by_stack[which] += [run_time_work(model.architecture, microbatch) for microbatch in microbatches]
        work = {}
        for which, tables in by_stack.items():
            scopes = dict.fromkeys(scope for table in tables for scope in table)
            means = {scope: statistics.fmean(table[scope] for table in tables) for scope in scopes}
            for loop in (f"{COUPLING}{which}", f"{GRADIENTS}{which}"):
                work[loop] = {loop: len(tables) / len(batches), **means}
        flops = sum(model.training_flops(part) for batch in batches for part in each_microbatch(batch.arrays))
        tokens, positions = sum(batch.tokens for batch in batches), sum(batch.positions for batch in batches)
        return cls(work, flops / len(batches), 1 - tokens / positions)

    def amount(self, operation):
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

    def filled(self):
        """Returns the workload that the same microbatches would have with real tokens in place of their padding."""
        more = 1 / (1 - self.padding)
        work = {
            stack: {name: amount * (1 if name == stack else more) for name, amount in table.items()}
            for stack, table in self.work.items()
        }
        return Workload(work, self.flops * more, padding=0)


class Timeline:
    """Simulates a TPU program in order. The links and the sparse cores share one queue, beside the main core.

    Attributes:
        seconds: The main core's time in `"operations"`, in `"kernels"` and `"waiting"` for that queue.
        uncounted: The kernels and loops whose cost is unknown. Such a kernel counts as free, and such a loop runs once.
    """

    def __init__(self, operations, workload, rates, sides, peak_flops):
        self._workload, self._rates, self._sides, self._peak = workload, rates, sides, peak_flops
        self.uncounted = set()
        self.seconds = self._play(operations)

    @property
    def share_of_peak(self):
        return self._workload.flops / (sum(self.seconds.values()) * self._peak * math.prod(self._sides))

    def _play(self, operations):
        seconds = dict.fromkeys(["operations", "kernels", "waiting"], 0.0)
        started, ends = {}, {}
        queue_free = 0.0
        updated = {operation.operands[0] for operation in operations if operation.phase == "update"}
        for operation in operations:
            # The compiler makes no estimate for kernels, collectives and work in the background.
            if cycles := re.search(r'"estimated_cycles":"(\d+)"', operation.attributes):
                seconds["operations"] += int(cycles[1]) / (self._rates.clock_ghz * 1e9)
            if operation.body is not None:
                trips = self._amount(operation, 1)
                for part, in_one_trip in self._play(operation.body).items():
                    seconds[part] += trips * in_one_trip
            elif operation.is_kernel:
                seconds["kernels"] += self._amount(operation, 0) / (self._peak * KERNEL_SHARE_OF_PEAK)
            now = sum(seconds.values())
            if operation.name in updated:  # It begins only when its update has given it its operands.
                earlier = started.get(operation.operands[0], ()) if operation.operands else ()
                started[operation.name] = operation.collectives + earlier
            elif busy := self._background_seconds(operation, started):
                queue_free = ends[operation.name] = max(queue_free, now) + busy
            elif waits_for := [ends[name] for name in operation.operands if name in ends]:
                ends[operation.name] = max(waits_for)
            is_blocking = operation.phase == "done" or (operation.collectives and not operation.phase)
            if is_blocking and operation.name in ends:
                seconds["waiting"] += max(0, ends.pop(operation.name) - now)
        return seconds

    def _background_seconds(self, operation, started):
        collectives = started[operation.operands[0]] if operation.phase == "update" else operation.collectives
        if collectives:
            rate = LINK_SHARE_OF_PEAK * self._rates.bytes_per_second(self._sides, collectives[0].group)
            return COLLECTIVE_LATENCY + sum(collective.moved_bytes for collective in collectives) / rate
        if "offload" in operation.name and operation.phase in ("start", "update"):
            # The table is the largest array, and only the rows are moved. The update's own result holds all arrays.
            sizes = [program.bytes_in(shape) for shape in operation.shapes]
            return 2 * max(0, sizes[-1] - 2 * max(sizes[1:-1], default=0), min(sizes)) / SPARSE_BYTES_PER_SECOND
        return 0

    def _amount(self, operation, otherwise):
        if (amount := self._workload.amount(operation)) is None:
            self.uncounted.add(operation.scope[-60:] or operation.name)
            return otherwise
        return amount


def show(timeline, on_full_rows, padding):
    seconds = timeline.seconds
    rows = {
        "operations, by the compiler's cycles": seconds["operations"],
        f"kernels, at {KERNEL_SHARE_OF_PEAK:.0%} of peak": seconds["kernels"],
        f"waiting for collectives, at {LINK_SHARE_OF_PEAK:.0%} of the links' rate": seconds["waiting"],
        "total": sum(seconds.values()),
    }
    print(f"estimated seconds for an update:\n{console.table(rows)}")
    print(
        f"estimated share of peak: {on_full_rows.share_of_peak:.1%} on full rows, and {timeline.share_of_peak:.1%} on "
        f"this data, whose rows are {padding:.1%} padding. Arithmetic that is masked or done again does not count."
    )
    if timeline.uncounted:
        print(f"The real time is longer, since nothing is known of: {', '.join(sorted(timeline.uncounted))}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cfg", required=True)
    parser.add_argument("--chip", required=True, choices=RATES)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--hlo", required=True, type=pathlib.Path, help="the file that --save_hlo wrote")
    flags, fields = parser.parse_known_args()
    chip = chips.named(flags.chip)
    target = chips.absent_target(chip, flags.devices)
    cfg = config.override(config.load(flags.cfg), [field.removeprefix("--cfg.") for field in fields])
    with devices.planning_for(target):
        workload = Workload.of(Plan.fitting(build_trainer(cfg)))
    operations = program.read(flags.hlo.read_text())
    hardware = (RATES[flags.chip], chip.sides(flags.devices), target.peak_flops("bfloat16"))
    show(
        Timeline(operations, workload, *hardware), Timeline(operations, workload.filled(), *hardware), workload.padding
    )


if __name__ == "__main__":
    main()
