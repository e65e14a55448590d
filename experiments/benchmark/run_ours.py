"""One timed run of this trainer. Usage: run_ours.py RESULT.json dpo|sft|grpo|agent|vlm_dpo|... PATH=VALUE..."""

import dataclasses
import json
import pathlib
import resource
import sys
import time

import jax

import trainer
from trainer import config
from trainer.system import devices, runtime

compiling, marks = [], {}


def note_compilation(event, start, end, **_):
    if event.startswith("/jax/core/compile/"):
        compiling.append((start, end))


def seconds_compiling(since, until):
    """Traces nest, so overlapping spans count once."""
    total = 0.0
    for start, end in sorted(compiling):
        total += max(0.0, min(end, until) - max(start, since))
        since = max(since, end)
    return total


def seconds_working(since, until):
    return until - since - seconds_compiling(since, until)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimedPreference(trainer.data.Preference):
    takes_trees = True

    def prepare(self, dataset, blocks, model):
        if len(blocks):
            _ = model.identity  # Checksums the weights, which belongs to starting up.
            marks["start"] = time.time()
        return super().prepare(dataset, blocks, model)


class Clock(trainer.Callback):
    def on_start(self, step, state):
        jax.block_until_ready(state)
        marks["first update"] = time.time()
        marks.setdefault("start", marks["first update"])

    def on_step(self, step, state, aux):
        jax.block_until_ready(state)
        marks.setdefault("ends", []).append(time.time())
        marks["memory"] = peak_memory()
        marks.setdefault("values", []).append(aux.compute())


def peak_memory():
    stats = jax.local_devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] if stats else host_memory()


def host_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def matmul_rate():
    """The best float32 rate of large square products, in FLOP/s."""
    size, best = 2048 if jax.default_backend() == "cpu" else 8192, 0.0
    square, multiply = jax.numpy.ones((size, size)), jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest"))
    for _ in range(12):
        start = time.perf_counter()
        multiply(square).block_until_ready()
        best = max(best, 2 * size**3 / (time.perf_counter() - start))
    return best


def work_of(run):
    batches = run._plan.first_batches(run.total_steps)
    pieces = [stack.at_index(n) for batch in batches for stack in batch.arrays.stacks for n in range(stack.count)]
    has_reference = isinstance(run.train_ds, trainer.data.Preference)
    return {
        "tokens": sum(batch.tokens for batch in batches),
        "computed": sum(batch.computed_tokens for batch in batches),
        "positions": sum(batch.positions for batch in batches),
        # The reference's forward pass is a third of a training pass.
        "flops": sum(map(run.model.training_flops, pieces)) * (4 / 3 if has_reference else 1),
    }


def build(task, overrides):
    is_agent, task = task == "agent", task.replace("agent", "grpo")
    run = config.build(config.override(config.load(task), overrides))
    data, task = run.train_ds, task.removeprefix("vlm_")
    if task == "dpo" and not data.reference_in_step:
        data = TimedPreference(**{field.name: getattr(data, field.name) for field in dataclasses.fields(data)})
    if task == "grpo":
        import examples

        data = dataclasses.replace(data, rewards={"arbitrary": examples.arbitrary_reward})
    if is_agent:
        templates = {"chat_template": examples.TOOL_TEMPLATE, "response_template": examples.EVERY_TURN_CALLS}
        limits = {"max_tool_calling_iterations": examples.TURNS - 1, "max_turn_tokens": examples.TURN_TOKENS}
        data = dataclasses.replace(data, tools=[examples.look_up], **templates, **limits)
    return dataclasses.replace(run, train_ds=data, callbacks=[Clock()])


def measure(run):
    """Trains a run that `build` has made. A process can measure only one."""
    jax.monitoring.register_event_time_span_listener(note_compilation)
    run.train()
    ended, whole_memory, ends = time.time(), host_memory(), marks["ends"]
    # The reference's pass is spread over the updates.
    reference = seconds_working(marks["start"], marks["first update"]) / len(ends)
    return {
        "seconds": seconds_working(marks["start"], ends[-1]),
        "compile_seconds": seconds_compiling(marks["start"], ends[-1]),
        "warm_update_seconds": reference + seconds_working(ends[0], ends[-1]) / max(1, len(ends) - 1),
        "ended": ended,
        "memory": marks["memory"],
        "host_memory": whole_memory,
        "losses": [values["losses/total"] for values in marks["values"]],
        "grad_norms": [values["metrics/grad_norm"] for values in marks["values"]],
        "sampled_lengths": [row.get("metrics/completions/mean_length") for row in run.history()],
        "calls": [row.get("metrics/tools/call_frequency", 0) for row in run.history()],
        **({} if run._plan.workload else work_of(run)),
        "peak_flops": devices.current().peak_flops(run.precision or devices.current().precision),
        "device": jax.devices()[0].device_kind,
    }


def main(result_file, task, *overrides):
    runtime.enable_compilation_cache()
    result = measure(build(task, overrides)) | {"matmul_rate": matmul_rate()}
    pathlib.Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
