"""The default layout: examples lie end to end in rows, and `segment_ids` tells them apart."""

from collections.abc import Mapping, Sequence

import numpy as np

from trainer.data.example import Example
from trainer.data.layouts import packing
from trainer.system import devices
from trainer.tokens.scores import IGNORE_INDEX

Rows = Sequence[Sequence[Example]]
"""The examples in each row of a microbatch. There is one row for each device."""

Arrays = dict[str, np.ndarray]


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


class EncoderDecoderRows(PackedRows):
    """Two rows side by side, one for the encoder and one for the decoder. An example starts at one place in both."""

    def pack(self, rows: Rows, width: int, slots: int, like: Example) -> Arrays:
        arrays = super().pack(rows, width, slots, like)
        arrays["encoder_segment_ids"] *= arrays["segment_ids"]
        arrays["segment_ids"] *= arrays["branch_ids"] != 0
        return arrays

    def token_mask(self, microbatch: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.stack([microbatch["encoder_segment_ids"], microbatch["segment_ids"]]) != 0


def _blank(name: str, entry: np.ndarray, rows: int, width: int) -> np.ndarray:
    return np.full((rows, width, *entry.shape), IGNORE_INDEX if name == "labels" else 0, entry.dtype)
