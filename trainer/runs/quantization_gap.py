"""Says what the export of a quantized model is made from, and measures how its scores differ from the run's."""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np

from trainer.core import trees
from trainer.core.context import Context
from trainer.core.microbatches import each_microbatch
from trainer.core.quantized import quantized_in
from trainer.core.trees import Tree
from trainer.data.dataset import Dataset
from trainer.data.example import Example
from trainer.data.layouts.rows import PackedRows
from trainer.data.tasks.prompts import Prompts
from trainer.errors import UserError
from trainer.system import devices
from trainer.tokens.layout import sequence_layout
from trainer.tokens.scores import TokenScores

_MICROBATCHES = 2  # Each one reads the whole original model from the disk.
_MASKED = -9e3  # A logit below this marks padding.
_LOG_PROBS, _OUTPUTS = "token log-probabilities", "outputs"


class Scoring(Protocol):
    """A way to run any weights on a run's data."""

    @property
    def shards(self) -> int:
        """How many devices a microbatch is split over."""

    def data(self) -> tuple[str, Dataset]:
        """Returns a split's name and its examples, or raises a `UserError` that says why there are none."""

    def apply(self, params: Tree, microbatch: Tree) -> dict[str, np.ndarray]:
        """Returns `scores_in` of a forward pass with all these parameters, on the host."""


def describe(trained: Tree, exported: Tree, scoring: Scoring) -> str:
    """Returns a paragraph for the console and the model card. It is empty if nothing was quantized."""
    if not (held := quantized_in(trained)):
        return ""
    start, left = f"The run held the base model in {held[0].format}.", len(quantized_in(exported))
    if left == len(held):
        return f"{start} The export has those quantized values, as the original weights were not at hand."
    share = f" for {len(held) - left} of {len(held)} parameters, and the quantized values for the rest" if left else ""
    try:
        gap = _measure(trained, exported, scoring)
    except (
        UserError,
        flax.errors.FlaxError,
        jax.errors.JaxRuntimeError,
    ) as error:  # The export is worth more than the figure.
        gap = f"How its scores differ was not measured: {str(error).splitlines()[0][:300]}"
    return f"{start} The export has the original weights{share}. {gap}"


def scores_in(context: Context) -> dict[str, jax.Array]:
    """Returns a language model's log-probabilities, or any other model's outputs, as one vector under their name."""
    parts = jax.tree.leaves(context.preds, is_leaf=lambda node: isinstance(node, TokenScores))
    if log_probs := [part.log_prob.ravel() for part in parts if isinstance(part, TokenScores)]:
        return {_LOG_PROBS: jnp.concatenate(log_probs)}
    outputs = [leaf.ravel() for name, leaf in trees.named_leaves(context.preds).items() if "router_logits" not in name]
    return {_OUTPUTS: jnp.concatenate(outputs).astype(jnp.float32)}


def _measure(trained: Tree, exported: Tree, scoring: Scoring) -> str:
    split, dataset = scoring.data()
    microbatches = list(itertools.islice(_microbatches(dataset, scoring.shards), _MICROBATCHES))
    results = [[scoring.apply(params, microbatch) for microbatch in microbatches] for params in (trained, exported)]
    (name,) = results[0][0]
    before, after = (np.concatenate([each[name] for each in result], dtype=np.float64) for result in results)
    real = ((before != 0) | (after != 0)) & ~(before < _MASKED)  # What is not scored is 0.
    if not real.any():
        return f"How its scores differ was not measured: the first examples of the {split} data have none."
    before, after = before[real], after[real]
    gap = abs(after - before)
    scale = (
        f"Their mean is {after.mean():.4f} for the export and {before.mean():.4f} for the quantized model."
        if name == _LOG_PROBS
        else f"Their standard deviation is {before.std():.3g}."
    )
    return (
        f"On the first examples of the {split} data, {len(gap):,} {name} differ from the quantized model's by "
        f"{gap.mean():.3g} on average, and by {gap.max():.3g} at most. {scale}"
    )


def _microbatches(dataset: Dataset, shards: int) -> Iterator[Any]:
    if not isinstance(dataset.pipeline, Prompts):
        for block in dataset.once():
            yield from each_microbatch(dataset.collator(shards)(block).arrays)
        return
    # Prompts have no labels, so their own tokens are scored.
    prompts = [dataset.examples[number].tokens["input_ids"] for number in dataset.numbers[: _MICROBATCHES * shards]]
    rows = [[Example(tokens=sequence_layout(ids))] for ids in prompts] + [[]] * (-len(prompts) % shards)
    width = (longest := max(map(len, prompts))) + -longest % devices.current().row_multiple
    for start in range(0, len(rows), shards):
        yield PackedRows().pack(rows[start : start + shards], width, 1, rows[0][0])
