"""The last part of a token pipeline: from the examples of one update to its batch."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from trainer.core.microbatches import Microbatches, Stack, each_microbatch
from trainer.data.example import Example
from trainer.data.feed import Batch
from trainer.data.layouts import packing, trees
from trainer.data.layouts.packing import Packer
from trainer.data.layouts.rows import Arrays, Rows
from trainer.data.sharing import Sharing
from trainer.errors import DataError
from trainer.tokens.forest import Forest

Pack = Callable[[Rows, int, int, Example], Arrays]

_LEAST_SHARE_FOR_TREES = 0.03  # Below this, a tree's columns and a recurrence's further memories cost what it saves.


def _input_ids(example: Example) -> np.ndarray:
    return example.tokens["input_ids"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batcher:
    """Packs the examples of an update into a batch.

    Batches have the same shapes, except that one with unusually many sequences gets twice the room for them.

    Attributes:
        packer: Decides which examples share a row.
        pack: A layout's `pack`, which makes the arrays of one microbatch.
        token_mask: The same layout's `token_mask`.
        like: An example with the columns that all examples have.
        size: The room that an example takes in a row that is no tree.
        identify: Tells which tokens stand for the same.
        sharing: Whether the rows are trees.
    """

    packer: Packer
    pack: Pack
    token_mask: Callable[[Mapping[str, np.ndarray]], np.ndarray]
    like: Example
    size: Callable[[Example], int] = operator.attrgetter("size")
    identify: trees.Identify = _input_ids
    sharing: Sharing = Sharing()

    def __call__(self, examples: Sequence[Example]) -> Batch:
        pieces = _pieces_of(examples)
        sizes = [self.size(piece) for piece in pieces]
        if max(sizes) > self.packer.largest:
            raise DataError(
                f"an example has {max(sizes):,} tokens, but the rows were made for {self.packer.largest:,}."
            )
        forest = self._forest(pieces) if trees.is_causal(self.like) else None
        if forest and self._makes_trees:
            plan = trees.plan(self.packer, forest)
            microbatches = [(width, [trees.row(pieces, forest.part(row)) for row in rows]) for width, rows in plan]
        else:
            plan = self.packer.plan(sizes)
            microbatches = [(width, [[pieces[item] for item in row] for row in rows]) for width, rows in plan]
        arrays = self._stacked(microbatches, self.packer.with_room_for(plan))
        masks = [self.token_mask(microbatch) for microbatch in each_microbatch(arrays)]
        computed = sum(int(mask.sum()) for mask in masks)
        return Batch(
            arrays,
            tokens=sum(sizes) if self._makes_trees else computed,
            positions=sum(mask.size for mask in masks),
            computed_tokens=computed,
            distinct_tokens=forest.size if forest else None,
        )

    def with_sharing(self, sharing: Sharing) -> Self:
        """Returns a batcher with the same widths, whose rows are trees if they may be."""
        return dataclasses.replace(self, sharing=sharing) if trees.is_causal(self.like) else self

    def suited_to(self, updates: Sequence[Sequence[Example]], sharing: Sharing, spare_tokens: int = 0) -> Self:
        """Returns a batcher for updates like these, whose rows are trees if they may be and if that saves anything.

        Args:
            updates: Only a few of them are read, so they may be made as they are asked for.
            sharing: What the readers of the batches allow.
            spare_tokens: How much wider than otherwise a row may be, where that saves much repetition.
        """
        if not trees.is_causal(self.like):
            return self
        numbers = np.unique(np.linspace(0, len(updates) - 1, packing.trial_updates(len(updates[0]))).astype(int))
        examples = [list(updates[number]) for number in numbers]
        batcher = self.with_sharing(sharing)
        forests = [batcher._forest(_pieces_of(update)) for update in examples]
        most_pieces = max(len(forest.items) / len(update) for forest, update in zip(forests, examples, strict=True))
        shared_share = 1 - sum(forest.size for forest in forests) / sum(sum(forest.sizes) for forest in forests)
        # A trial plans for a few devices, each time with a stretch of the tree such as they would get.
        trial = dataclasses.replace(self.packer, shards=min(self.packer.shards, packing.TRIAL_SHARDS))
        stretches = tuple(each for forest in forests for each in forest.stretches(trial.shards / self.packer.shards))
        has_images = any(forest.ties for forest in forests)  # A tree keeps the examples of one image together.
        if batcher._makes_trees and (shared_share > _LEAST_SHARE_FOR_TREES or has_images):
            trial = trees.fit(trial, stretches, spare_tokens)
            plans = [trees.plan(trial, forest) for forest in stretches]
        elif most_pieces > 1:
            batcher, plans = self, [trial.plan(forest.sizes) for forest in stretches]
        else:
            return self
        packer = dataclasses.replace(trial.with_shapes_for(plans, most_pieces), shards=self.packer.shards)
        return dataclasses.replace(batcher, packer=packer)

    @property
    def _makes_trees(self) -> bool:
        return self.sharing.obstacle is None

    def _forest(self, pieces: Sequence[Example]) -> Forest:
        return trees.forest_of(pieces, self.identify, self.sharing.length_switches)

    def _stacked(self, microbatches: Sequence[tuple[int, Rows]], packer: Packer) -> Microbatches:
        like = self.like.pieces()[0]
        if self._makes_trees:
            (like,) = trees.row([like], self._forest([like]))

        def pack(rows: Rows, width: int) -> Arrays:
            return self.pack(rows, width, packer.slots(width), like)

        # The sample has one shape in every batch: the first microbatch's rows, at the greatest width.
        widest = packer.widths[-1]
        _, first_rows = microbatches[0]
        sample = pack([row[: packer.slots(widest)] for row in first_rows], widest)
        every = [(width, pack(rows, width)) for width, rows in microbatches]
        stacks = []
        for width in packer.widths:
            packed = [arrays for used, arrays in every if used == width]
            blank = packed[0] if packed else pack([[]] * packer.shards, width)
            stacks.append(Stack.of(packed, blank, packer.capacity(width)))
        return Microbatches(tuple(stacks), sample=sample)


def _pieces_of(examples: Sequence[Example]) -> list[Example]:
    return [piece for example in examples for piece in example.pieces()]
