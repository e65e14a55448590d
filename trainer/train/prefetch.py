"""Makes batches and moves them to the devices on a background thread, while the devices train."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import grain
import jax

from trainer.core.trees import Tree
from trainer.data.feed import Batch, PendingBatch
from trainer.errors import DataError

_ONE_THREAD = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
_MOST_BATCHES_TOGETHER, _BYTES_TOGETHER = 32, 2**17

Placed = tuple[Batch, float]
"""A batch whose arrays are on the devices, and the FLOPs of training on it."""


@contextlib.contextmanager
def prefetched(
    batches: Iterator[Batch | PendingBatch], count: int, shapes: Tree, place: Callable[[Batch], Placed]
) -> Iterator[Iterator[Placed | PendingBatch]]:
    """The first `count` batches. An error in making one is raised when its turn comes, and no sooner."""
    # Small batches come several at a time: handing one over takes longer than a small model's step.
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    together = min(_MOST_BATCHES_TOGETHER, 1 + _BYTES_TOGETHER // (1 + size))

    def make(first: int) -> _Group:
        group = _Group()
        try:
            for index in range(first, min(count, first + together)):
                if (batch := next(batches, None)) is None:
                    raise DataError(f"train_ds ended after {index:,} batches, and {count:,} were needed.")
                group.made.append(batch if callable(batch) else place(batch))
        except Exception as error:
            group.error = error
        return group

    groups = iter(grain.MapDataset.range(0, max(count, 1), together).map(make).to_iter_dataset(_ONE_THREAD))
    with contextlib.closing(groups):
        yield itertools.chain.from_iterable(groups)


@dataclasses.dataclass
class _Group:
    made: list[Placed | PendingBatch] = dataclasses.field(default_factory=list)
    error: Exception | None = None

    def __iter__(self) -> Iterator[Placed | PendingBatch]:
        yield from self.made
        if self.error is not None:
            raise self.error
