"""Preference pairs as plain padded rows, for any causal model that returns logits."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from trainer.data.example import Example
from trainer.data.layouts import packing
from trainer.data.tasks.preference import Preference
from trainer.data.token_pipeline import Rows
from trainer.losses.preference.padded_pairs import concatenated_inputs
from trainer.tokens.layout import sequence_layout
from trainer.tokens.scores import IGNORE_INDEX

__all__ = ["PaddedPreference"]

_SIDES = ("chosen", "rejected")
_WIDTH_MULTIPLE = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaddedPreference(Preference):
    """The same pairs and tokens as `Preference`, in the layout of `concatenated_inputs`.

    A microbatch of B pairs has `concatenated_input_ids`, `concatenated_attention_mask` and `concatenated_labels`,
    [2B, T] with the chosen rows first and the padding on the right, and `example_mask` and other values as [B, ...].
    T is one of at most three lengths, and never more than `max_length`.
    """

    def pair_tokens(self, prompt: list[int], chosen: list[int], rejected: list[int]) -> dict[str, np.ndarray]:
        columns: dict[str, np.ndarray] = {}
        for side, completion in zip(_SIDES, (chosen, rejected), strict=True):
            sequence = sequence_layout(prompt + completion, [False] * len(prompt) + [True] * len(completion))
            columns |= {f"{side}_{name}": sequence[name] for name in ("input_ids", "labels")}
            columns[f"{side}_attention_mask"] = np.ones_like(sequence["input_ids"])
        return columns

    def completion_labels(self, columns: Mapping[str, np.ndarray], side: int) -> np.ndarray:
        labels = columns[f"{_SIDES[side]}_labels"]
        return labels[np.argmax(labels != IGNORE_INDEX) :]

    def packer(self, sizes: np.ndarray, shards: int) -> packing.Packer:
        smallest, largest = int(sizes.min()), int(sizes.max())
        widths = {math.ceil(largest / part / _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE for part in (1, 2, 4)}
        return _SimilarLengths(
            widths=tuple(sorted({min(width, self.max_length) for width in widths if width >= smallest})),
            limit=self.microbatch_tokens,
            shards=shards,
            batch_size=self.batch_size,
            smallest=smallest,
            largest=largest,
        )

    def pack(self, rows: Rows, width: int, slots: int, like: Example) -> dict[str, np.ndarray]:
        one_pair_a_row = [row[slot : slot + 1] for row in rows for slot in range(slots)]
        arrays = super().pack(one_pair_a_row, width, 1, like)
        for side in _SIDES:
            arrays[f"{side}_labels"][arrays[f"{side}_attention_mask"] == 0] = IGNORE_INDEX
            # Many models give NaN for a row with nothing to attend to, so an empty row gets one token.
            arrays[f"{side}_attention_mask"][:, 0] = 1
        return concatenated_inputs(arrays) | {name: arrays[name][:, 0] for name in (*like.values, "example_mask")}

    def show(self, example: Example) -> str:
        show, names = super().show, ("input_ids", "labels")
        sides = {side: Example(tokens={name: example.tokens[f"{side}_{name}"] for name in names}) for side in _SIDES}
        return "\n".join(f"{side}: {show(sequence)}" for side, sequence in sides.items())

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
