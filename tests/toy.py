"""A tiny regression problem and ways to run things, shared by the tests of the framework."""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import optax

import trainer

ROOT = pathlib.Path(__file__).resolve().parents[1]


class Linear(nn.Module):
    inputs: trainer.Key = "batch.x"

    @nn.compact
    def __call__(self, inputs):
        return {"y": nn.Dense(1, name="head")(inputs)}


class Mlp(nn.Module):
    inputs: trainer.Key = "batch.x"
    width: int = 8
    dropout: float = 0.0

    @nn.compact
    def __call__(self, inputs, train):
        hidden = nn.tanh(nn.Dense(self.width, name="body")(inputs))
        self.sow("intermediates", "hidden", hidden)
        return {"y": nn.Dense(1, name="head")(nn.Dropout(self.dropout, deterministic=not train)(hidden))}


def arrays(count=20, seed=0):
    x = np.random.RandomState(seed).randn(count, 3).astype(np.float32)
    return {"x": x, "y": x @ np.array([[1.0], [-2.0], [0.5]], np.float32) + 1}


def fit_loss(**options):
    return trainer.losses.L2(preds="preds.y", targets="batch.y", **options)


def make_trainer(**changes):
    fields = {
        "model": Mlp(),
        "train_ds": trainer.data.InMemory(data=arrays(), batch_size=4),
        "train_losses": {"fit": fit_loss()},
        "optimizer": optax.adam(0.05),
        "num_train_steps": 10,
        "log_metrics_every": 1,
        "writers": [],
    }
    return trainer.Trainer(**fields | changes)


def logged(workdir, split="train"):
    """The rows of a run's metrics.jsonl without the timings, which must be strict JSON."""

    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    lines = (pathlib.Path(workdir) / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=refuse) for line in lines]
    return [
        {k: v for k, v in row.items() if not k.startswith("perf/")} for row in rows if split in (None, row["split"])
    ]


def saved_steps(workdir):
    return sorted(int(p.name) for p in (pathlib.Path(workdir) / "checkpoints").iterdir() if p.name.isdecimal())


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(a), jax.device_get(b))


def assert_close(a, b, rtol=1e-5, atol=1e-6):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=rtol, atol=atol), *jax.device_get((a, b)))


def write_pairs(path, count=12):
    """Short plain-text pairs of differing lengths."""
    rows = [
        {"prompt": f"{n} is" + " it" * (n % 4), "chosen": " blue" + " and blue" * (n % 3), "rejected": f" black {n}"}
        for n in range(count)
    ]
    return write_rows(path, rows)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def start(*arguments, module="trainer.main", cwd=ROOT, isolated=False, **environment):
    """The real command in a process of its own. If `isolated`, it has no network, where the system allows that."""
    no_network = ["unshare", "--map-root-user", "--net"]
    isolated = isolated and shutil.which("unshare") and subprocess.run([*no_network, "true"]).returncode == 0
    return subprocess.Popen(
        [*(no_network if isolated else ()), sys.executable, "-m", module, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run(*arguments, **options):
    process = start(*arguments, **options)
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output


def train_config(name, workdir, *overrides):
    """Trains a config in this process, as the launcher would, and returns the trainer and its last state."""
    cfg = trainer.config.override(trainer.config.load(name), [f"workdir={workdir}", *overrides])
    built = trainer.config.build(cfg)
    return built, built.train(config=cfg)[0]


def tiny_dpo(model, folder):
    """Overrides for a DPO run of seconds, which evaluates on its own training file."""
    pairs = write_pairs(folder / "pairs.jsonl")
    data = [f"train_ds.path={pairs}", f"eval_ds.path={pairs}", "train_ds.batch_size=3", "train_ds.microbatch_tokens=32"]
    return [f"model.pretrained={model}", *data, "schedules.learning_rate=1e-3"]


def as_flags(overrides):
    return [f"--cfg.{override}" for override in overrides]


def read_until(process, text):
    assert any(text in line for line in process.stdout), process.stderr.read()


def column(workdir, name, split="train"):
    return [row[name] for row in logged(workdir, split)]
