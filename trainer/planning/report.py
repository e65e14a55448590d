"""Compiles a plan's step, and shows what it needs: memory, collectives and, on a TPU, time."""

from collections.abc import Sequence

from etils import epath

from trainer.planning import estimate, program
from trainer.planning.chips import Gpu, Tpu
from trainer.planning.memory import Memory, compile_step
from trainer.system import console, devices, files
from trainer.train.plan import Plan

_LEAST_BYTES_SHOWN = 1e4


def compile_and_show(plan: Plan, chip: Gpu | Tpu | None, hlo_file: epath.Path | None) -> Memory:
    if chip is not None:
        console.say("Compiling, which takes minutes for a large model. Nothing below was run on the chip.")
    compiled = compile_step(plan)
    memory = Memory.compiled(plan, compiled)
    if compiled is None:
        return memory
    text = compiled.as_text() or ""
    if hlo_file is not None:
        files.write_atomically(hlo_file, text.encode())
    memory.show()
    if chip is None and devices.current().count == 1:
        return memory
    operations, workload = program.read(text), estimate.Workload.of(plan)
    _show_collectives(estimate.traffic(operations, workload))
    if isinstance(chip, Gpu):
        console.say(
            f"run-time loops in a layer, which wait for the host: {program.run_time_loops_in_layers(operations)}"
        )
    if isinstance(chip, Tpu):
        _show_time(operations, workload, chip)
    return memory


def _show_collectives(traffic: dict[tuple[str, str, int], tuple[float, float]]) -> None:
    rows = {
        f"{kind} of {dtype} among {group} devices, {count:,.0f} arrays": moved / 1e9
        for (kind, dtype, group), (count, moved) in traffic.items()
        if moved >= _LEAST_BYTES_SHOWN
    }
    console.say(
        f"collectives, in GB that a device receives in an update:\n{console.table(rows)}" if rows else "no collectives"
    )


def _show_time(operations: Sequence[program.Operation], workload: estimate.Workload, chip: Tpu) -> None:
    timeline, full = (estimate.Timeline(operations, each, chip) for each in (workload, workload.filled()))
    seconds = timeline.seconds
    rows = {
        "operations, by the compiler's cycles": seconds["operations"],
        f"kernels, at {estimate.KERNEL_SHARE_OF_PEAK:.0%} of peak": seconds["kernels"],
        f"waiting for collectives, at {estimate.LINK_SHARE_OF_PEAK:.0%} of the links' rate": seconds["waiting"],
        "total": sum(seconds.values()),
    }
    console.say(f"estimated seconds for an update:\n{console.table(rows)}")
    if workload.flops:
        console.say(
            f"estimated share of peak: {full.share_of_peak:.1%} on full rows, and "
            f"{timeline.share_of_peak:.1%} on this data, whose rows are {workload.padding:.1%} padding. "
            "Arithmetic that is masked or done again does not count."
        )
    if timeline.uncounted:
        console.say(f"The real time is longer, since nothing is known of: {', '.join(sorted(timeline.uncounted))}.")
