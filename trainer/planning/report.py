"""Compiles a plan's step, and shows what it needs: memory and collectives."""

import collections

from etils import epath

from trainer.core.microbatches import Microbatches
from trainer.planning import program
from trainer.planning.chips import Gpu, Tpu
from trainer.planning.memory import Memory, compile_step
from trainer.system import console, devices, files
from trainer.train.accumulate import COUPLING, GRADIENTS
from trainer.train.plan import Plan

_UPDATES_AVERAGED = 8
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
    operations = program.read(text)
    _show_collectives(program.traffic(operations, _microbatch_loops(plan)))
    if isinstance(chip, Gpu):
        loops = program.run_time_loops_in_layers(operations)
        console.say(f"run-time loops in a layer, which wait for the host: {loops}")
    return memory


def _microbatch_loops(plan: Plan) -> dict[str, float]:
    """The average trips of each loop over a stack of microbatches, by the loop's name."""
    batches = plan.first_batches(_UPDATES_AVERAGED)
    trips: dict[str, float] = collections.defaultdict(float)
    for batch in batches:
        if isinstance(batch.arrays, Microbatches):
            for which, stack in enumerate(batch.arrays.stacks):
                trips[f"{COUPLING}{which}"] += int(stack.count) / len(batches)
                trips[f"{GRADIENTS}{which}"] += int(stack.count) / len(batches)
    return trips


def _show_collectives(traffic: list[program.Traffic]) -> None:
    rows = {
        f"{row.kind} of {row.dtype} among {row.group} devices, {row.arrays:,.0f} arrays": row.moved_bytes / 1e9
        for row in traffic
        if row.moved_bytes >= _LEAST_BYTES_SHOWN
    }
    if rows:
        console.say(f"collectives, in GB that a device receives in an update:\n{console.table(rows)}")
    else:
        console.say("no collectives")
