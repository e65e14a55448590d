"""The last part of a token pipeline: from the examples of one update to its batch."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from trainer.core.microbatches import Microbatches, Stack, each_microbatch
from trainer.data.example import Example
from trainer.data.feed import Batch
from trainer.data.layouts.packing import Packer
from trainer.data.layouts.rows import Arrays, Rows
from trainer.errors import DataError

Pack = Callable[[Rows, int, int, Example], Arrays]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batcher:
    """Packs up to `packer.batch_size` examples into a batch. Every batch has the same shapes.

    Attributes:
        packer: Decides which examples share a row.
        pack: A layout's `pack`, which makes the arrays of one microbatch.
        token_mask: The same layout's `token_mask`.
        like: An example with the columns that all examples have.
    """

    packer: Packer
    pack: Pack
    token_mask: Callable[[Mapping[str, np.ndarray]], np.ndarray]
    like: Example

    def __call__(self, examples: Sequence[Example]) -> Batch:
        packer, sizes = self.packer, [example.size for example in examples]
        if max(sizes) > packer.largest:
            raise DataError(f"an example has {max(sizes):,} tokens, but the rows were made for {packer.largest:,}.")
        microbatches = []
        for width, rows in packer.plan(sizes):
            microbatches.append((width, [[examples[item] for item in row] for row in rows]))
        stacks = []
        for width, blank in self._blanks.items():
            packed = [self._pack(rows, width) for used, rows in microbatches if used == width]
            stacks.append(Stack.of(packed, blank, packer.capacity(width)))
        # The sample has one shape in every batch: the first microbatch's rows, at the greatest width.
        widest = packer.widths[-1]
        _, first_rows = microbatches[0]
        sample = self._pack([row[: packer.slots(widest)] for row in first_rows], widest)
        arrays = Microbatches(tuple(stacks), sample=sample)
        masks = [self.token_mask(microbatch) for microbatch in each_microbatch(arrays)]
        return Batch(arrays, tokens=sum(int(mask.sum()) for mask in masks), positions=sum(mask.size for mask in masks))

    def _pack(self, rows: Rows, width: int) -> Arrays:
        return self.pack(rows, width, self.packer.slots(width), self.like)

    @functools.cached_property
    def _blanks(self) -> dict[int, Arrays]:
        return {width: self._pack([[]] * self.packer.shards, width) for width in self.packer.widths}
