"""The memory that a plan needs on each device: a lower bound by arithmetic, and the compiler's figure."""

import dataclasses
import math
from typing import Self

import jax

from trainer.core.microbatches import Microbatches
from trainer.system import console, devices
from trainer.train.plan import Plan
from trainer.train.step import TrainStep


@dataclasses.dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on each device. `step` is the total during an update, and includes the weights and the optimizer."""

    weights: float
    optimizer: float
    step: float
    exporting: float
    is_compiled: bool = False

    @classmethod
    def least(cls, plan: Plan) -> Self:
        """Counts the state and the sum of the gradients, and no activations. Nothing is compiled."""
        shapes, held = plan.state_shapes, plan.trainstep.sharding.bytes_per_device
        # Another step, or one without microbatches, may never hold all the gradients at once.
        has_sum = type(plan.trainstep) is TrainStep and isinstance(plan.batch_shapes, Microbatches)
        exporting = plan.trainstep.bound_model.exporter.export_bytes(shapes.all_params)
        return cls(
            weights=held(shapes.all_params),
            optimizer=held(shapes.opt_state),
            step=held(shapes) + has_sum * held(shapes.params),
            exporting=exporting and held(shapes) + exporting,
        )

    @classmethod
    def compiled(cls, plan: Plan, program: jax.stages.Compiled | None) -> Self:
        """Takes the compiler's figure for the step. A `program` of None is one that it gave up on."""
        step = math.inf
        if program is not None:
            sizes = program.memory_analysis()
            assert sizes is not None
            results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            step = sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes
        return dataclasses.replace(cls.least(plan), step=step, is_compiled=True)

    @property
    def peak(self) -> float:
        return max(self.step, self.exporting)

    @property
    def fits(self) -> bool:
        return self.peak <= devices.current().memory_bytes

    def show(self) -> None:
        if self.is_compiled:
            title, rest = "as the compiler estimates them", "gradients, activations and the rest"
        else:
            title, rest = "by arithmetic, without the activations", "gradients and the rest"
        parts = {"weights": self.weights, "optimizer": self.optimizer}
        parts |= {rest: self.step - self.weights - self.optimizer, "total": self.step}
        if self.exporting:
            parts["while exporting"] = self.exporting
        parts["available to a run"] = devices.current().memory_bytes
        table = console.table({name: size / 1e9 for name, size in parts.items()})
        console.say(f"GB on each device, {title}:\n{table}")


def compile_step(plan: Plan) -> jax.stages.Compiled | None:
    """Returns None if the compiler gives up for lack of memory, as a TPU's does."""
    try:
        return plan.compile()
    except jax.errors.JaxRuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
        console.say(f"The compiler gave up: {str(error).splitlines()[0][:300]}")
        return None
