"""Layouts of tokens in rows. By default examples lie end to end, and `segment_ids` tells them apart."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from trainer.data.example import Example
from trainer.data.layouts import packing
from trainer.system import devices
from trainer.tokens.scores import IGNORE_INDEX

Rows = Sequence[Sequence[Example]]
"""The examples in each row of a microbatch. There is one row for each device."""

Arrays = dict[str, np.ndarray]

SIDES = ("chosen", "rejected")
_WIDTH_MULTIPLE = 32
_NARROWINGS = (1, 2, 4, 8)


class PackedRows:
    """Token columns become `[rows, width]`, and an example's values become `[rows, slots, ...]`."""

    def packer(self, sizes: np.ndarray, shards: int, *, batch_size: int, limit: int, max_length: int) -> packing.Packer:
        """Chooses the row widths for examples of these sizes. `limit` is the most tokens wanted in a row."""
        target = devices.current()
        return packing.fit(
            sizes, batch_size, limit, shards, multiple=target.row_multiple, most_widths=target.most_row_widths
        )

    def pack(self, rows: Rows, width: int, slots: int, like: Example) -> Arrays:
        """Makes the arrays of one microbatch. Any row may be empty, so the columns are taken from `like`."""
        arrays = {name: _blank(name, column[0], len(rows), width) for name, column in like.tokens.items()}
        arrays |= {name: np.zeros((len(rows), slots, *value.shape), value.dtype) for name, value in like.values.items()}
        arrays["segment_ids"] = np.zeros((len(rows), width), np.int32)
        arrays["example_mask"] = np.zeros((len(rows), slots), bool)
        for row, examples in enumerate(rows):
            start = 0
            for slot, example in enumerate(examples):
                for name, column in example.tokens.items():
                    arrays[name][row, start : start + len(column)] = column
                for name, value in example.values.items():
                    arrays[name][row, slot] = value
                arrays["segment_ids"][row, start : start + example.size] = slot + 1
                arrays["example_mask"][row, slot] = True
                start += example.size
        return arrays

    def token_mask(self, microbatch: Mapping[str, np.ndarray]) -> np.ndarray:
        """Marks the real tokens among all the positions that the model computes."""
        return microbatch["segment_ids"] != 0


@dataclasses.dataclass(frozen=True)
class EncoderDecoderRows(PackedRows):
    """Two rows side by side. The columns named `encoder_*` are the encoder's, and the others are the decoder's.

    Attributes:
        narrowing: How many times narrower the decoder's row is.
    """

    narrowing: int = 1

    def suited_to(self, examples: Iterable[Example], limit: int) -> tuple[Self, np.ndarray]:
        """Returns the layout in which these examples take the fewest positions, and their sizes in it.

        A row gets wider than `limit` only as far as an example's own tokens need.
        """
        prompts, labels = np.transpose([_lengths(example) for example in examples])
        sizes = {narrowing: np.maximum(prompts, narrowing * labels) for narrowing in _NARROWINGS}
        allowed = [narrowing for narrowing in sizes if sizes[narrowing].max() <= max(limit, sizes[1].max())]
        best = min(allowed, key=lambda narrowing: sizes[narrowing].sum() * (1 + 1 / narrowing))
        return dataclasses.replace(self, narrowing=best), sizes[best]

    def size(self, example: Example) -> int:
        """The room that an example takes in the encoder's row, so that it fits into the decoder's too."""
        prompt, labels = _lengths(example)
        return max(prompt, self.narrowing * labels)

    def pack(self, rows: Rows, width: int, slots: int, like: Example) -> Arrays:
        def pack_side(of_encoder: bool, width: int) -> Arrays:
            sides = [[_side(example, of_encoder) for example in row] for row in rows]
            return PackedRows.pack(self, sides, width, slots, _side(like, of_encoder))

        encoder, decoder = pack_side(True, width), pack_side(False, width // self.narrowing)
        return encoder | decoder | {"encoder_segment_ids": encoder["segment_ids"]}

    def token_mask(self, microbatch: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([microbatch["encoder_segment_ids"], microbatch["segment_ids"]], axis=-1) != 0


def _lengths(example: Example) -> tuple[int, int]:
    return len(example.tokens["encoder_input_ids"]), len(example.tokens["labels"])


def _side(example: Example, of_encoder: bool) -> Example:
    tokens = {name: column for name, column in example.tokens.items() if name.startswith("encoder_") == of_encoder}
    return dataclasses.replace(example, tokens=tokens)


def _blank(name: str, entry: np.ndarray, rows: int, width: int) -> np.ndarray:
    return np.full((rows, width, *entry.shape), IGNORE_INDEX if name == "labels" else 0, entry.dtype)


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
        waiting = sorted(range(len(sizes)), key=lambda item: -sizes[item])
        plan = []
        while waiting:
            width = next(width for width in self.widths if width >= sizes[waiting[0]])
            count = self.shards * self.slots(width)
            plan.append((width, [waiting[shard : count : self.shards] for shard in range(self.shards)]))
            waiting = waiting[count:]
        return plan
