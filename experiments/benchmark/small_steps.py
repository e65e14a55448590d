"""Times a step of two small models in a bare jitted loop, in this trainer and in Kauldron: `make bench-small`.

Each run is a process of its own, because Kauldron has its own environment.
"""

import argparse
import dataclasses
import statistics
import subprocess
import sys
import tempfile
import time

import flax.linen as nn
import jax
import numpy as np
import optax

ROWS, BATCH, LOG_EVERY = 4096, 32, 100


class Mlp(nn.Module):
    x: str = "batch.x"

    @nn.compact
    def __call__(self, x):
        return {"logits": nn.Dense(10)(nn.relu(nn.Dense(128)(nn.relu(nn.Dense(128)(x)))))}


class Convnet(nn.Module):
    x: str = "batch.x"

    @nn.compact
    def __call__(self, x):
        for features in (8, 16):
            x = nn.relu(nn.Conv(features, (3, 3), strides=2)(x))
        return {"logits": nn.Dense(10)(x.reshape(len(x), -1))}


# The module, the shape of an example, and the number of steps. The first fifth of the steps is not timed.
MODELS = {"MLP": (Mlp, (32,), 5000), "convnet": (Convnet, (28, 28, 1), 1500)}


@dataclasses.dataclass
class Stopwatch:
    steps: int
    times: list = dataclasses.field(default_factory=list)

    def note(self, step, state):
        if step in (self.steps // 5, self.steps):
            jax.block_until_ready(state)
            self.times.append(time.perf_counter())

    def seconds_per_step(self):
        start, end = self.times
        return (end - start) / (self.steps - self.steps // 5)


def bare(module, arrays, watch, workdir):
    model, optimizer = module(), optax.adam(1e-3)

    def loss(params, batch):
        logits = model.apply(params, batch["x"])["logits"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    @jax.jit
    def update(params, opt_state, batch):
        updates, opt_state = optimizer.update(jax.grad(loss)(params, batch), opt_state)
        return optax.apply_updates(params, updates), opt_state

    params = model.init(jax.random.key(0), arrays["x"][:1])
    state = params, optimizer.init(params)
    for step in range(1, watch.steps + 1):
        rows = np.random.randint(ROWS, size=BATCH)
        state = update(*state, {name: array[rows] for name, array in arrays.items()})
        watch.note(step, state)


def ours(module, arrays, watch, workdir):
    import trainer

    class Keyed(module):
        x: trainer.Key = "batch.x"

    class Timing(trainer.Callback):
        def on_step(self, step, state, aux):
            watch.note(step, state)

    trainer.Trainer(
        model=Keyed(),
        optimizer=optax.adam(1e-3),
        train_ds=trainer.data.InMemory(data=arrays, batch_size=BATCH),
        train_losses={"fit": trainer.losses.SoftmaxCrossEntropy(logits="preds.logits", labels="batch.label")},
        num_train_steps=watch.steps,
        log_metrics_every=LOG_EVERY,
        checkpointer=trainer.checkpoints.Checkpointer(save_interval_steps=10**6),
        callbacks=[Timing()],
        workdir=workdir,
    ).train()


def kauldron(module, arrays, watch, workdir):
    from kauldron import kd

    class Keyed(module):
        x: kd.kontext.Key = "batch.x"

    steps = iter(range(1, 10**9))

    class TimedStep(kd.train.TrainStep):
        def step(self, state, batch, **options):
            state, aux = super().step(state, batch, **options)
            watch.note(next(steps), state)
            return state, aux

    columns = arrays | {"label": arrays["label"][:, None]}
    kd.train.Trainer(
        model=Keyed(),
        optimizer=optax.adam(1e-3),
        train_ds=kd.data.InMemoryPipeline(loader=lambda: columns, batch_size=BATCH, shuffle=True, seed=0),
        train_losses={"fit": kd.losses.SoftmaxCrossEntropyWithIntLabels(logits="preds.logits", labels="batch.label")},
        num_train_steps=watch.steps,
        log_metrics_every=LOG_EVERY,
        trainstep=TimedStep(),
        workdir=workdir,
    ).train()


LOOPS = {loop.__name__: loop for loop in (bare, ours, kauldron)}


def run_here(loop, model):
    module, shape, steps = MODELS[model]
    random, watch = np.random.RandomState(0), Stopwatch(steps)
    arrays = {"x": random.rand(ROWS, *shape).astype(np.float32), "label": random.randint(10, size=ROWS, dtype=np.int32)}
    with tempfile.TemporaryDirectory() as workdir:
        LOOPS[loop](module, arrays, watch, workdir)
    print(f"\n{watch.seconds_per_step()}")


def compare(pythons, repeats):
    print("| | Microseconds a step | Over the bare loop |\n|---|---|---|")
    for model in MODELS:
        runs = {loop: [] for loop in LOOPS}
        for loop in [*LOOPS] * repeats:
            done = subprocess.run([pythons[loop], __file__, "--run", loop, model], capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            runs[loop].append(1e6 * float(done.stdout.split()[-1]))
        for loop, times in runs.items():
            median, ratio = statistics.median(times), statistics.median(times) / statistics.median(runs["bare"])
            print(
                f"| {model}, {loop} | {median:.0f} ({min(times):.0f} to {max(times):.0f}) | {ratio:.1f}× |", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("--kauldron_python", help="a Python that has Kauldron")
    either.add_argument("--run", nargs=2, metavar=("LOOP", "MODEL"), help="makes one run, and prints its step's time")
    parser.add_argument("--repeats", type=int, default=5)
    flags = parser.parse_args()
    if flags.run:
        run_here(*flags.run)
    else:
        compare({"bare": sys.executable, "ours": sys.executable, "kauldron": flags.kauldron_python}, flags.repeats)


if __name__ == "__main__":
    main()
