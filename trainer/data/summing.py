"""Goes through the microbatches or the examples of an update, inside a train step."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from trainer.core.microbatches import Microbatches, Stack, Update, sample_of
from trainer.core.trees import Arrays, Tree
from trainer.errors import ConfigError
from trainer.tokens.batch import only_example

__all__ = ["sum_over_examples", "sum_over_microbatches"]

OfPart = Callable[[Arrays, jax.Array], Tree]
"""Takes a part of an update and its number, and returns a tree of arrays."""


def sum_over_microbatches(function: OfPart, batch: Update) -> Tree:
    """Adds up what a function gives for each microbatch of an update. They take turns, so memory holds only one.

    Args:
        function: Takes a microbatch and its number in the update. It returns a tree of arrays, whose shapes must not
            depend on the microbatch's. Pass the number on as `microbatch`, so that each gets its own random keys.
        batch: All examples of the update, as `TrainStep._step` gets them.

    Example:
        >>> float(trainer.sum_over_microbatches(lambda microbatch, number: microbatch["x"].sum(), {"x": jnp.ones(4)}))
        4.0
    """
    total, first = _zeros_for(function, sample_of(batch)), jnp.int32(0)

    def add(stack: Stack, first: jax.Array, index: jax.Array, total: Tree) -> Tree:
        return jax.tree.map(jnp.add, total, function(stack.at_index(index), first + index))

    for stack in _stacks_of(batch):
        total = jax.lax.fori_loop(0, stack.count, functools.partial(add, stack, first), total)
        first += stack.count
    return total


def sum_over_examples(function: OfPart, batch: Update) -> Tree:
    """Adds up what a function gives for each example of an update, one example at a time.

    Args:
        function: Takes a microbatch that holds one example, and the example's number in the update. It returns a tree
            of arrays. Stacked arrays are cut to one row. A packed microbatch keeps its shape, with all its other
            examples turned into padding.
        batch: All examples of the update, as `TrainStep._step` gets them.

    Example:
        >>> float(trainer.sum_over_examples(lambda example, number: example["x"].max(), {"x": jnp.arange(4.0)}))
        6.0
    """
    sample = sample_of(batch)
    if _is_packed(sample) and "reach" in sample:
        raise ConfigError(
            "sum_over_examples needs examples that share no tokens. Take `takes_trees` out of the step's class."
        )

    def add(microbatch: Arrays, first: jax.Array, index: jax.Array, total: Tree) -> Tree:
        return jax.tree.map(jnp.add, total, function(_example(microbatch, index), first + index))

    def add_all(stack: Stack, index: jax.Array, so_far: tuple[Tree, jax.Array]) -> tuple[Tree, jax.Array]:
        microbatch, (total, first) = stack.at_index(index), so_far
        count = microbatch["example_mask"].sum() if _is_packed(microbatch) else len(jax.tree.leaves(microbatch)[0])
        return jax.lax.fori_loop(0, count, functools.partial(add, microbatch, first), total), first + count

    so_far = _zeros_for(lambda microbatch, number: function(_example(microbatch, number), number), sample), jnp.int32(0)
    for stack in _stacks_of(batch):
        so_far = jax.lax.fori_loop(0, stack.count, functools.partial(add_all, stack), so_far)
    return so_far[0]


def _stacks_of(batch: Update) -> tuple[Stack, ...]:
    if isinstance(batch, Microbatches):
        return jax.tree.map(jnp.asarray, batch.stacks)
    return (Stack(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], batch), count=jnp.int32(1)),)


def _zeros_for(function: OfPart, microbatch: Arrays) -> Tree:
    """The sum of no parts. Booleans are counted."""
    shapes = jax.eval_shape(function, microbatch, jnp.int32(0))
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.int32 if leaf.dtype == bool else leaf.dtype), shapes)


def _is_packed(microbatch: Arrays) -> bool:
    return isinstance(microbatch, Mapping) and "example_mask" in microbatch


def _example(microbatch: Arrays, index: jax.Array) -> Arrays:
    if _is_packed(microbatch):
        return only_example(microbatch, index)
    return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, index, 1), microbatch)
