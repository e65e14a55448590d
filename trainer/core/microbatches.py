"""Holds the examples of one update, split into pieces that each fit in memory."""

from collections.abc import Iterator, Sequence
from typing import Self

import jax
import numpy as np
from flax import struct

from trainer.core.trees import Arrays, Tree

__all__ = ["Microbatches"]


class Stack(struct.PyTreeNode):
    """Microbatches of one shape along a leading axis of fixed length. Only the first `count` are real."""

    arrays: Tree
    count: jax.Array | np.ndarray

    @classmethod
    def of(cls, microbatches: Sequence[Tree], like: Tree, capacity: int) -> Self:
        def stack(blank: np.ndarray, *leaves: np.ndarray) -> np.ndarray:
            stacked = np.zeros((capacity, *blank.shape), blank.dtype)
            for slot, leaf in enumerate(leaves):
                stacked[slot] = leaf
            return stacked

        return cls(arrays=jax.tree.map(stack, like, *microbatches), count=np.asarray(len(microbatches), np.int32))

    @property
    def capacity(self) -> int:
        return jax.tree.leaves(self.arrays)[0].shape[0]

    def at_index(self, index: jax.Array | int) -> Tree:
        return jax.tree.map(lambda leaf: leaf[index], self.arrays)


class Microbatches(struct.PyTreeNode):
    """A batch that is already split into microbatches. A train step accepts it in place of a plain batch.

    The number of microbatches may vary between updates. The shapes stay the same, so the step compiles only once.

    Attributes:
        stacks: One stack for each shape of microbatch. Its `arrays` have a leading axis of fixed length, along which
            the first `count` entries are real microbatches.
        sample: A copy of one real microbatch, for initialization and for `Context.preds`.
    """

    stacks: tuple[Stack, ...]
    sample: Tree


Update = Microbatches | Arrays
"""All examples of one update."""


def sample_of(batch: Tree) -> Tree:
    return batch.sample if isinstance(batch, Microbatches) else batch


def each_microbatch(batch: Tree) -> Iterator[Tree]:
    """Yields the real microbatches of a batch that is on the host."""
    if isinstance(batch, Microbatches):
        yield from (stack.at_index(index) for stack in batch.stacks for index in range(int(stack.count)))
    else:
        yield batch
