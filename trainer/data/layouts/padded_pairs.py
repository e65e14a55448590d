"""Preference pairs as plain padded rows, in the layout of `concatenated_inputs`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from trainer.data.example import Example
from trainer.data.layouts import packing
from trainer.data.layouts.rows import Arrays, PackedRows, Rows
from trainer.tokens.scores import IGNORE_INDEX

SIDES = ("chosen", "rejected")
_WIDTH_MULTIPLE = 32


class PaddedPairs(PackedRows):
    """Each sequence has a row of its own. Pairs of similar lengths share a microbatch."""

    def packer(self, sizes: np.ndarray, shards: int, *, batch_size: int, limit: int, max_length: int) -> packing.Packer:
        smallest, largest = int(sizes.min()), int(sizes.max())
        widths = {math.ceil(largest / part / _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE for part in (1, 2, 4)}
        return _SimilarLengths(
            widths=tuple(sorted({min(width, max_length) for width in widths if width >= smallest})),
            limit=limit,
            shards=shards,
            batch_size=batch_size,
            smallest=smallest,
            largest=largest,
        )

    def pack(self, rows: Rows, width: int, slots: int, like: Example) -> Arrays:
        one_pair_a_row = [row[slot : slot + 1] for row in rows for slot in range(slots)]
        arrays = super().pack(one_pair_a_row, width, 1, like)
        for side in SIDES:
            arrays[f"{side}_labels"][arrays[f"{side}_attention_mask"] == 0] = IGNORE_INDEX
            # Many models give NaN for a row with nothing to attend to, so an empty row gets one token.
            arrays[f"{side}_attention_mask"][:, 0] = 1
        stacked = {
            f"concatenated_{name}": np.concatenate([arrays[f"{side}_{name}"] for side in SIDES])
            for name in ("input_ids", "attention_mask", "labels")
        }
        return stacked | {name: arrays[name][:, 0] for name in (*like.values, "example_mask")}

    def token_mask(self, microbatch: Mapping[str, np.ndarray]) -> np.ndarray:
        return (microbatch["concatenated_attention_mask"] != 0) & np.tile(microbatch["example_mask"], 2)[:, None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SimilarLengths(packing.Packer):
    """Takes the longest pairs first. A "row" is the pairs that one device gets, each of which fills two widths."""

    def slots(self, width: int) -> int:
        return max(1, min(self.limit // (2 * width), math.ceil(self.batch_size / self.shards)))

    def capacity(self, width: int) -> int:
        return math.ceil(self.batch_size / (self.shards * self.slots(width)))

    def plan(self, sizes: Sequence[int]) -> packing.Plan:
        waiting, plan = sorted(range(len(sizes)), key=lambda item: -sizes[item]), []
        while waiting:
            width = next(width for width in self.widths if width >= sizes[waiting[0]])
            count = self.shards * self.slots(width)
            plan.append((width, [waiting[shard : count : self.shards] for shard in range(self.shards)]))
            waiting = waiting[count:]
        return plan
