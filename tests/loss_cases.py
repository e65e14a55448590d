"""Small batches in the packed and padded layouts, and a way to run a loss over microbatches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.keys import gather
from trainer.losses import TokenScores, concatenated_inputs

VOCAB = 7
# The lengths of prompt, chosen and rejected.
PAIR_LENGTHS = [(2, 3, 1), (1, 1, 4), (3, 2, 2), (2, 4, 3), (1, 2, 3)]

# These programs run once on a few numbers, so optimizing them would be most of the tests' time.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def integers(seed, high, *shape):
    return np.random.default_rng(seed).integers(high, size=shape).astype(np.int32)


def assert_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-6, equal_nan=False), actual, expected)


TABLE = normal(0, VOCAB, VOCAB)
REFERENCE = normal(1, len(PAIR_LENGTHS), 2) * 2 - 6
PAIRS = [[integers([i, j], VOCAB, n).tolist() for j, n in enumerate(lengths)] for i, lengths in enumerate(PAIR_LENGTHS)]


def inputs_of(loss, preds, batch):
    return gather({"preds": preds, "batch": batch}, loss.keys(), "loss")


def state_of(loss, preds, batch):
    return loss.get_state(**inputs_of(loss, preds, batch))


def merge(states):
    return functools.reduce(lambda a, b: a.merge(b), states)


def evaluate(loss, model, params, microbatches):
    """The loss, its gradient and its metrics over all microbatches, where `model(params, batch)` gives the preds."""

    def value(params):
        inputs = [inputs_of(loss, model(params, batch), batch) for batch in microbatches]
        metrics = [loss.get_metrics(**each) for each in inputs]
        logged = {name: merge([each[name] for each in metrics]).compute() for name in metrics[0]}
        return merge([loss.get_state(**each) for each in inputs]).compute(), logged

    (result, metrics), grads = jit(jax.value_and_grad(value, has_aux=True))(params)
    return result, grads, metrics


def bigram_logits(table, batch):
    """A model whose logits depend on the current token alone, so that the layout can't matter to it."""
    return table[batch.get("input_ids", batch.get("concatenated_input_ids"))]


def bigram_scores(table, batch):
    """The same model as a decoder on a packed batch."""
    previous = np.take_along_axis(batch["input_ids"], np.arange(batch["labels"].shape[1]) - batch["lookback"], axis=1)
    return {"scores": TokenScores.from_logits(table[previous], batch["labels"], jnp.asarray(batch["labels"] != -100))}


def packed(rows, *, rejected=True, width=24, slots=3):
    """A microbatch with these indices into `PAIRS` in each row."""
    batch = {name: np.zeros((len(rows), width), np.int32) for name in ("input_ids", "segment_ids", "branch_ids")}
    batch |= {"labels": np.full((len(rows), width), -100, np.int32), "lookback": np.ones((len(rows), width), np.int32)}
    batch["example_mask"] = np.zeros((len(rows), slots), bool)
    batch["extras/index"] = np.zeros((len(rows), slots), np.float32)
    batch["reference_log_probs"] = np.full((len(rows), slots, 2), np.nan, np.float32)
    for row, indices in enumerate(rows):
        start = 0
        for slot, index in enumerate(indices):
            batch["example_mask"][row, slot], batch["extras/index"][row, slot] = True, index
            batch["reference_log_probs"][row, slot] = REFERENCE[index]
            for branch, tokens in enumerate(PAIRS[index][: 3 if rejected else 2]):
                span = row, slice(start, start + len(tokens))
                batch["input_ids"][span], batch["segment_ids"][span] = tokens, slot + 1
                batch["branch_ids"][span], batch["labels"][span] = branch, tokens if branch else -100
                if branch == 2:
                    batch["lookback"][row, start] = len(PAIRS[index][1]) + 1
                start += len(tokens)
    return batch


def padded_side(side, width=6):
    """All prompts with their chosen (1) or rejected (2) completion, one to a row."""

    def pad(rows, fill):
        return np.array([row + [fill] * (width - len(row)) for row in rows], np.int32)

    return {
        "input_ids": pad([pair[0] + pair[side] for pair in PAIRS], 0),
        "attention_mask": pad([[1] * len(pair[0] + pair[side]) for pair in PAIRS], 0),
        "labels": pad([[-100] * len(pair[0]) + pair[side] for pair in PAIRS], -100),
    }


def padded_pairs():
    sides = {"chosen": padded_side(1), "rejected": padded_side(2, width=5)}
    batch = concatenated_inputs({f"{side}_{name}": sides[side][name] for side in sides for name in sides[side]})
    return batch | {"example_mask": np.ones(len(PAIRS), bool), "reference_log_probs": REFERENCE}
