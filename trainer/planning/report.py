"""What a plan needs of each device: its memory, by arithmetic or as compiled, and its collectives."""

import collections
import dataclasses
import math
from typing import Self

import jax
import psutil
from etils import epath

from trainer.core.microbatches import Microbatches
from trainer.planning import program
from trainer.planning.chips import Gpu, Tpu
from trainer.planning.sampling import CompiledSampler, compile_sampler
from trainer.system import console, devices, files
from trainer.train.accumulate import COUPLING, GRADIENTS
from trainer.train.plan import Plan
from trainer.train.step import TrainStep

_UPDATES_AVERAGED = 8
_LEAST_BYTES_SHOWN = 1e4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on each device. `step` is the total during an update, and includes the weights and the optimizer."""

    weights: float
    optimizer: float
    step: float
    exporting: float
    sampling: float = 0
    on_host: float = 0
    """What each device keeps in its host's memory during an update."""
    is_compiled: bool = False

    @classmethod
    def least(cls, plan: Plan) -> Self:
        """Counts the state and the sum of the gradients, and no activations. Nothing is compiled."""
        shapes, held = plan.state_shapes, plan.trainstep.sharding.bytes_per_device
        # Another step, or one without microbatches, may never hold all the gradients at once.
        has_sum = type(plan.trainstep) is TrainStep and isinstance(plan.batch_shapes, Microbatches)
        gradients = held(shapes.params) if has_sum else 0
        for_export = plan.trainstep.bound_model.exporter.export_bytes(shapes.all_params)
        return cls(
            weights=held(shapes.all_params),
            optimizer=held(shapes.opt_state),
            step=held(shapes) + gradients,
            exporting=held(shapes) + for_export if for_export else 0,
        )

    @classmethod
    def compiled(cls, plan: Plan, compiled: jax.stages.Compiled | None, sampler: CompiledSampler | None = None) -> Self:
        """Takes the compiler's figures. `None` stands for a step that it gave up on."""
        step, on_host = math.inf, 0
        if compiled is not None:
            sizes = compiled.memory_analysis()
            assert sizes is not None
            results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            step = sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes
            on_host = sizes.host_temp_size_in_bytes
        sampling = plan.trainstep.sharding.bytes_per_device(plan.state_shapes) + sampler.bytes if sampler else 0
        return dataclasses.replace(cls.least(plan), step=step, sampling=sampling, on_host=on_host, is_compiled=True)

    @property
    def peak(self) -> float:
        return max(self.step, self.exporting, self.sampling)

    @property
    def fits(self) -> bool:
        return self.peak <= devices.current().memory_bytes and self.on_host <= _host_bytes_per_device()

    def show(self) -> None:
        if self.is_compiled:
            title, rest = "as the compiler estimates them", "gradients, activations and the rest"
        else:
            title, rest = "by arithmetic, without the activations", "gradients and the rest"
        parts = {"weights": self.weights, "optimizer": self.optimizer}
        parts |= {rest: self.step - self.weights - self.optimizer, "total": self.step}
        if self.sampling:
            parts["while sampling"] = self.sampling
        if self.exporting:
            parts["while exporting"] = self.exporting
        parts["available to a run"] = devices.current().memory_bytes
        table = console.table({name: size / 1e9 for name, size in parts.items()})
        console.say(f"GB on each device, {title}:\n{table}")
        if self.on_host:
            parts = {"offloaded": self.on_host}
            if math.isfinite(available := _host_bytes_per_device()):
                parts["available to a run"] = available
            table = console.table({name: size / 1e9 for name, size in parts.items()})
            console.say(f"GB in the host's memory, for each device:\n{table}")


def _host_bytes_per_device() -> float:
    """The host of a chip that is not here is not known."""
    return psutil.virtual_memory().available / jax.local_device_count() if devices.current().present else math.inf


@console.doing("Planning the step")
def compile_step(plan: Plan) -> jax.stages.Compiled | None:
    """Returns None if the compiler gives up for lack of memory, as a TPU's does."""
    try:
        return plan.compile()
    except jax.errors.JaxRuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
        console.say(f"The compiler gave up: {str(error).splitlines()[0][:300]}")
        return None


def compile_and_show(plan: Plan, chip: Gpu | Tpu | None, hlo_file: epath.Path | None) -> Memory:
    if chip is not None:
        console.say("Compiling, which takes minutes for a large model. Nothing below was run on the chip.")
    if (compiled := compile_step(plan)) is None:
        return Memory.compiled(plan, None)
    sampler = compile_sampler(plan)
    memory = Memory.compiled(plan, compiled, sampler)
    text = compiled.as_text() or ""
    if hlo_file is not None:
        files.write_atomically(hlo_file, text.encode())
    memory.show()
    if sampler and sampler.token_loop:
        _show_sampler(sampler, chip, hlo_file)
    if chip is None and devices.current().count == 1:
        return memory
    operations = program.read(text)
    _show_collectives(program.traffic(operations, _microbatch_loops(plan)))
    if isinstance(chip, Gpu):
        loops = program.run_time_loops_in_layers(operations)
        console.say(f"run-time loops in a layer, which wait for the host: {loops}")
    return memory


def _show_sampler(sampler: CompiledSampler, chip: Gpu | Tpu | None, hlo_file: epath.Path | None) -> None:
    text = sampler.token_loop
    if hlo_file is not None:
        files.write_atomically(hlo_file.with_name(f"{hlo_file.name}.sampler"), text.encode())
    line = f"The sampler has {sampler.slots:,} completions in progress at once."
    if isinstance(chip, Gpu):
        line += f" Its layers have {program.run_time_loops_in_layers(program.read(text))} loops that wait for the host."
    console.say(line)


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
