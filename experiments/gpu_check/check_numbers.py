"""Checks whole updates of small models, with the settings that a user gets on this card."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import time

import inputs
import numpy as np
import optax
import run_ours
from sizes import GROUP
from stage import SKIPPED, serve

import trainer
from trainer.core import trees
from trainer.planning import report
from trainer.system import devices, runtime

# By precision. Leaving out a window, a sink or a cap gives errors several times as large as these.
_MOST_GRADIENT_ERROR = {"float32": 1e-3, "bfloat16": 0.1}
_MOST_SAMPLING_ERROR = {"float32": 1e-3, "bfloat16": 0.04}
_EXAMPLES = 8
_RESUMED_STEPS, _KILLED_AFTER = 200, 50


def gradients(stage, name, **fields):
    """Compares a tree's gradient on the card with a CPU's in float32, which has no kernels and shares no token."""
    command = [sys.executable, __file__, "reference", name]
    with subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, stdin=subprocess.PIPE, text=True) as cpu:
        cpu.stdin.write(f"{stage.deadline}\n")
        cpu.stdin.close()
        with _fused_kernels():
            run = _one_update(stage, name, trainer.losses.CausalLM(), **fields)
            ours = _gradient_of(run)
    if cpu.returncode:
        sys.exit("The reference on the CPU failed.")
    theirs = dict(np.load(stage.path(f"{stage.name}.npz")))
    tokens, all_tokens = ours.pop("tokens"), theirs.pop("tokens")
    stage.expect(tokens < all_tokens / 2, f"the tree computes {tokens:,.0f} of {all_tokens:,.0f} tokens")
    errors = {path: np.linalg.norm(ours[path] - right) / np.linalg.norm(right) for path, right in theirs.items()}
    worst = list(errors)[np.argmax(list(errors.values()))]  # Unlike `max`, it finds a NaN.
    stage.expect(
        errors[worst] < _MOST_GRADIENT_ERROR[devices.current().precision],
        f"the loss and the gradients are off by at most {errors[worst]:.1e}, in {worst}",
        errors=errors,
    )
    return run


def reference(stage, name):
    class WithoutTrees(trainer.losses.CausalLM):
        takes_trees = False

    np.savez(stage.path(f"{stage.name}.npz"), **_gradient_of(_one_update(stage, name, WithoutTrees())))


def offloading(stage):
    run = gradients(stage, "dense", offload=True, stretch=stage.sizes.max_length // 4, remat=True)
    if not devices.current().has_own_memory:
        stage.record(SKIPPED, "a CPU has only the host's memory, so nothing can be seen to move there")
        return
    on_host = report.Memory.compiled(run._plan, run._plan.compile()).on_host
    stage.expect(on_host > 0, f"the step keeps {on_host / 1e6:.1f} MB in the host's memory")


def sampler(stage, name):
    """The cache's attention and the sampler's experts are other code than the trainer's, which `gradients` checks."""
    length = stage.sizes.max_length
    fields = [f"model.pretrained={inputs.model(stage, name)}", "eval_ds=None", "num_train_steps=1"]
    fields += [f"train_ds.path={inputs.rows(stage, 'prompts', 2, 1, length)}", "train_ds.batch_size=2"]
    # There are more completions than slots, so the slots are used again.
    fields += [f"train_ds.num_generations={GROUP}", f"train_ds.sampling_batch_size={GROUP}"]
    with _fused_kernels():
        run = run_ours.build("grpo", [*fields, f"train_ds.max_new_tokens={length // 2}"])
        run.train()
    check_sampling(stage, run, f"the model with {name}")


def check_sampling(stage, run, title):
    mean, most = (run.history()[0][f"metrics/sampling/sampling_logp_difference/{name}"] for name in ("mean", "max"))
    stage.expect(
        mean < _MOST_SAMPLING_ERROR[devices.current().precision],
        f"{title} samples with log-probabilities that are off by {mean:.1e} on average, and {most:.1e} at most",
    )


def resume(stage):
    """With `deterministic`, a killed run must end with the log and the weights of an unbroken one."""
    fields = [f"model.pretrained={inputs.model(stage, 'dense')}", "eval_ds=None", "deterministic=True"]
    fields += [f"train_ds.path={inputs.rows(stage, 'pairs', 16, 1, 32)}", "train_ds.batch_size=2"]
    fields += [f"num_train_steps={_RESUMED_STEPS}", f"checkpointer.save_interval_steps={_KILLED_AFTER}"]
    unbroken, killed = stage.path("unbroken"), stage.path("killed")

    def launch(workdir, cache, **options):
        flags = [f"--cfg.{field}" for field in [*fields, f"workdir={workdir}"]]
        environment = os.environ | {"TRAINER_CACHE": str(stage.path(cache))}
        return subprocess.Popen([sys.executable, "-m", "trainer.main", "--cfg=dpo", *flags], env=environment, **options)

    with launch(killed, "first cache") as victim:
        while not (killed / "checkpoints" / str(_KILLED_AFTER)).exists() and victim.poll() is None:
            time.sleep(0.005)
        victim.kill()
    # The resumed run compiles anew, as it would on another machine.
    with launch(unbroken, "first cache"), launch(killed, "second cache", stdout=subprocess.PIPE, text=True) as resumed:
        print(log := resumed.stdout.read())
    stage.expect("Resuming at step" in log, "a killed run resumes from its checkpoint")
    stage.expect(_outcome(killed) == _outcome(unbroken), "it ends bit for bit as an unbroken one")


def _outcome(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    log = [{name: value for name, value in row.items() if not name.startswith("perf/")} for row in rows]
    return log, (run / "export" / "model.safetensors").read_bytes()


def _fused_kernels():
    """A CPU interprets the GPU's kernels, so that the tiny check too compares one code with another."""
    if not (target := devices.current()).interprets:
        return contextlib.nullcontext()
    kernels = {"attention_kernels": ("triton",), "grouped_kernels": ("triton",)}
    return devices.planning_for(dataclasses.replace(target, **kernels))


def _one_update(stage, name, loss, **fields):
    length = stage.sizes.max_length
    rows = inputs.rows(stage, "answers", _EXAMPLES, 1, length)
    return trainer.Trainer(
        model=trainer.models.Decoder(pretrained=inputs.model(stage, name), **fields),
        train_ds=trainer.data.SFT(path=str(rows), batch_size=_EXAMPLES, max_length=length),
        train_losses={"lm": loss},
        optimizer=optax.trace(decay=0),  # Its state is the gradient.
        num_train_steps=1,
    )


def _gradient_of(run):
    """By the parameters' paths, with the loss and the number of computed tokens beside them."""
    state, _ = run.train()
    (row,) = run.history()
    gradient = {path: np.asarray(leaf) for path, leaf in trees.flatten(state.opt_state.trace).items()}
    return gradient | {"the loss": np.array([row["losses/total"]], float), "tokens": row["perf/computed_tokens"]}


if __name__ == "__main__":
    runtime.enable_compilation_cache()
    serve(gradients, reference, offloading, sampler, resume)
