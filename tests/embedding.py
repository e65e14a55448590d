"""Tiny checkpoints of sentence-transformers, random texts for them, and one update of the `embed` config."""

import json
import pathlib
import string

import jax
import numpy as np

from tests.tiny_bert import WIDTH
from trainer import config
from trainer.train.plan import Plan


def with_modules(folder, *, kinds=("Transformer", "Pooling", "Normalize"), pooling=(), reading=(), settings=()):
    """Adds sentence-transformers' files to a checkpoint, with these entries in its three configs."""
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    contents = {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": WIDTH, **dict(pooling)},
        "sentence_bert_config.json": {"max_seq_length": 24, **dict(reading)},
        "config_sentence_transformers.json": dict(settings),
    }
    (pathlib.Path(folder) / "1_Pooling").mkdir(exist_ok=True)
    for name, content in contents.items():
        (pathlib.Path(folder) / name).write_text(json.dumps(content))
    return folder


def random_rows(count, columns=("anchor", "positive", "negative"), longest=8):
    """Rows of distinct texts of two letters and more, in either case."""
    random, letters = np.random.default_rng(0), list(string.ascii_letters)

    def text(number):
        return " ".join([*random.choice(letters, random.integers(2, longest)), str(number)])

    return [{column: text(number) for column in columns} for number in range(count)]


def embed_trainer(*overrides):
    return config.build(config.override(config.load("embed"), overrides))


def first_update(*overrides):
    """The loss and the gradient of the first update, with the rows in their order."""
    plan = Plan.fitting(embed_trainer("eval_ds=None", "train_ds.shuffle=False", *overrides))
    step = plan.trainstep

    def loss_and_gradient(state, batch):
        context = step.compute_gradients(state, batch)
        return context.loss_total, context.grads

    batch = step.sharding.put_batch(plan.first_batches(1)[0].arrays)
    return jax.device_get(jax.jit(loss_and_gradient)(plan.init_state(), batch))
