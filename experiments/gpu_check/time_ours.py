"""Plans and times this trainer's runs. The stage's name says which."""

import dataclasses
import math

import inputs
import jax
import numpy as np
import run_ours
from check_numbers import check_sampling
from sizes import GROUP
from stage import MEASURED, SKIPPED, serve

import trainer
from trainer.planning import report
from trainer.system import devices, runtime
from trainer.tokens.layout import group_layout

_RATE = 2e-5
_TARGET_SHARE_OF_PEAK = 0.45
# What prime-rl has published for one H100: tokens a second, and GiB.
_PRIME_RL = {"prime-sft": (26_000, 31.7), "prime-rl": (6_230, 23.3)}
_LONG_ROWS, _LONG_UPDATES = 2, 3
# By precision. The reference and the step are two programs, which round differently.
_MOST_FROM_LN_2 = {"float32": 1e-4, "bfloat16": 0.02}
_MOST_MEMORY_ERROR = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class WholeRows(trainer.data.TokenPipeline):
    """Each row is one sequence of random tokens, with the columns of a sampled one if it is for RL."""

    is_sampled: bool

    def encode(self, record, tally):
        random = np.random.default_rng(int(record.number("seed")))
        first, *rest = random.integers(3, 256, self.max_length).tolist()
        tokens, values = group_layout([first], [rest]), {}
        if self.is_sampled:
            tokens["advantages"] = np.full(self.max_length, random.normal(), np.float32)
            tokens["temperature"] = np.ones(self.max_length, np.float32)
            values = {name: np.zeros((), np.int32) for name in ("skipped_tokens", "skipped_completions")}
        yield trainer.data.Example(tokens=tokens, values=values)


def plan(stage):
    """What `--check` does. It loads no weights, so several can share the card."""
    run = _build(stage)
    run.check()
    memory = report.compile_and_show(run._plan, None, None)
    planned = max(memory.step, memory.sampling)  # A timed run exports nothing.
    room = devices.current().memory_bytes
    stage.expect(memory.fits, f"--check gives {planned / 1e9:.3g} GB of {room / 1e9:.3g}", planned=planned)


def timing(stage):
    run = _build(stage)
    ours = run_ours.measure(run)
    _record_speed(stage, run, ours)
    history = run.history()
    stage.expect(history[-1]["metrics/skipped_updates"] == 0, "every loss and gradient is finite")
    if stage.name == "dpo":
        check_dpo(stage, ours["losses"])
    elif stage.name == "sft":
        tokens, computed = ours["tokens"], ours["computed"]
        stage.expect(computed < tokens / 2, f"the trees compute {computed:,} of {tokens:,} tokens")
    elif stage.name == "grpo":
        check_sampling(stage, run, "the timed model")
    check_memory(stage, stage.earlier("planned"), jax.local_devices()[0].memory_stats())


def check_dpo(stage, losses):
    """No pair comes twice, so each loss is on pairs that the model has not seen."""
    starts_right = abs(losses[0] - math.log(2)) < _MOST_FROM_LN_2[devices.current().precision]
    stage.expect(starts_right, f"the first loss is {losses[0]:.5f}, and ln 2 is {math.log(2):.5f}")
    stage.expect(losses[-1] < 0.8 * math.log(2), f"after {len(losses) - 1} updates the loss is {losses[-1]:.5f}")


def check_memory(stage, planned, allocator):
    if planned is None or not allocator:
        stage.record(SKIPPED, "memory is compared only if there is a plan, and a card that counts it")
        return
    peak = allocator["peak_bytes_in_use"]
    stage.expect(
        abs(peak / planned - 1) < _MOST_MEMORY_ERROR,
        f"the card's peak is {peak / 1e9:.2f} GB, or {peak / planned:.0%} of what --check gave",
        allocator=allocator,
    )


def _record_speed(stage, run, ours):
    seconds, updates = ours["warm_update_seconds"], run.total_steps
    tokens = ours["tokens"] / updates if "tokens" in ours else stage.sizes.batch * np.mean(ours["sampled_lengths"])
    text = f"ours: {seconds:.3f} s an update, {tokens / seconds:,.0f} tokens a second, {ours['memory'] / 1e9:.1f} GB"
    if "flops" in ours and ours["peak_flops"]:
        text += f", {ours['flops'] / updates / seconds / ours['peak_flops']:.0%} of peak"
        if stage.name == "dpo":
            text += f" (the target on an H100 is {_TARGET_SHARE_OF_PEAK:.0%})"
    if stage.name in _PRIME_RL:
        pace, gib = _PRIME_RL[stage.name]
        text += f"; prime-rl has published {pace:,} and {gib * 2**30 / 1e9:.1f} GB for an H100"
    data = run.train_ds
    case = {"model": run.model.pretrained, "rows": data.path and str(data.path), "rate": _rate(stage)}
    stage.record(MEASURED, text, ours=ours | case | {"precision": devices.current().precision})


def _rate(stage):
    """Adam moves every weight by the rate, so a narrow model needs a higher one to learn as fast."""
    return _RATE * 2048 / stage.sizes.models["timed"]["hidden_size"]


def _build(stage):
    sizes, task = stage.sizes, stage.name
    if task in _PRIME_RL:
        return _in_prime_rls_shape(stage)
    batch = sizes.batch // GROUP if task == "grpo" else sizes.batch
    kind = {"dpo": "pairs", "sft": "answers", "grpo": "prompts"}[task]
    fields = {"path": inputs.rows(stage, kind, batch, sizes.updates, sizes.max_length), "shuffle": False}
    fields |= {"batch_size": batch, "max_length": sizes.max_length}
    if task == "grpo":
        fields |= {"num_generations": GROUP, "max_new_tokens": sizes.new_tokens}
    data = [f"train_ds.{name}={value}" for name, value in fields.items()]
    return run_ours.build(task, [*_fields(stage, "timed", sizes.updates), *data])


def _in_prime_rls_shape(stage):
    """Its benchmark of RL times only the trainer, on made-up completions, and so does this."""
    is_rl = stage.name == "prime-rl"
    fields = _fields(stage, stage.name, _LONG_UPDATES)
    run = run_ours.build("sft", [*fields, "model.lora_rank=16"] if is_rl else fields)
    data = WholeRows(
        source=[{"seed": seed} for seed in range(_LONG_ROWS * _LONG_UPDATES)],
        batch_size=_LONG_ROWS,
        max_length=stage.sizes.long_row * (2 if is_rl else 1),
        is_sampled=is_rl,
    )
    losses = {"policy": trainer.losses.GRPO()} if is_rl else run.train_losses
    return dataclasses.replace(run, train_ds=data, train_losses=losses)


def _fields(stage, model, updates):
    fields = [f"model.pretrained={inputs.model(stage, model)}", f"schedules.learning_rate={_rate(stage)}"]
    return [*fields, f"num_train_steps={updates}", "eval_ds=None"]


if __name__ == "__main__":
    runtime.enable_compilation_cache()
    serve(plan, timing)
