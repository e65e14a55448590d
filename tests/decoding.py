"""Packs pairs by hand and loads models, for tests that use a decoder without a trainer."""

import jax
import numpy as np

from trainer.core import trees


def pack(rows, width):
    """A batch in the causal layout. Each row is a list of (prompt, completion, ...) lists of token ids."""
    names = ("input_ids", "segment_ids", "branch_ids", "positions", "labels", "lookback")
    columns = np.zeros((len(names), len(rows), width), np.int32)
    columns[names.index("labels")] = -100
    for r, row in enumerate(rows):
        tokens = []
        for segment, (prompt, *completions) in enumerate(row, 1):
            tokens += [(token, segment, 0, i, -100, 1) for i, token in enumerate(prompt)]
            for branch, completion in enumerate(completions, 1):
                jump = 1 + sum(map(len, completions[: branch - 1]))
                tokens += [(t, segment, branch, len(prompt) + i, t, 1 if i else jump) for i, t in enumerate(completion)]
        columns[:, r, : len(tokens)] = np.transpose(tokens).reshape(len(names), -1)
    slots = np.arange(max(map(len, rows)))
    return dict(zip(names, columns, strict=True), example_mask=np.array([slots < len(row) for row in rows]))


def random_pairs(lengths, vocab_size, seed=0):
    random = np.random.default_rng(seed)
    return [tuple(random.integers(0, vocab_size, n).tolist() for n in pair) for pair in lengths]


def shapes_of(model):
    """The shapes of the parameters, without adapters."""
    batch = pack([[([1], [2], [3])]], 4)
    batch |= {"encoder_input_ids": batch["input_ids"], "encoder_segment_ids": batch["segment_ids"]}
    return jax.eval_shape(lambda: model.init(jax.random.key(0), batch))["params"]


def load(model):
    """The model's first parameters. What it doesn't load is drawn by NumPy, which compiles nothing."""
    random = np.random.default_rng(0)
    params = {
        path: random.standard_normal(leaf.shape, np.float32) / 10 + ("norm" in path)
        for path, leaf in trees.flatten(shapes_of(model)).items()
    }
    params = model.extend_params(trees.unflatten(params), jax.random.key(1))
    return model.initial_weights().transform({"params": params})["params"]


def logits_of(model, params, input_ids):
    run = jax.jit(lambda params, ids: model.apply({"params": params}, ids, method="logits"))
    return np.asarray(run(params, np.asarray(input_ids, np.int32)))
