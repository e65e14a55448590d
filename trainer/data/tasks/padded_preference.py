"""Preference pairs as plain padded rows, for any causal model that returns logits."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from trainer.data.example import Example
from trainer.data.layouts.rows import SIDES, PaddedPairs
from trainer.data.tasks.preference import Preference
from trainer.tokens.layout import sequence_layout
from trainer.tokens.scores import IGNORE_INDEX

__all__ = ["PaddedPreference"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaddedPreference(Preference):
    """The same pairs and tokens as `Preference`, in the layout of `concatenated_inputs`.

    A microbatch of B pairs has `concatenated_input_ids`, `concatenated_attention_mask` and `concatenated_labels`,
    [2B, T] with the chosen rows first and the padding on the right, and `example_mask` and other values as [B, ...].
    T is one of at most three lengths, and never more than `max_length`.
    """

    layout = PaddedPairs()

    @property
    def largest_size(self) -> int:
        return self.max_length

    def pair_tokens(self, prompt: list[int], chosen: list[int], rejected: list[int]) -> dict[str, np.ndarray]:
        columns: dict[str, np.ndarray] = {}
        for side, completion in zip(SIDES, (chosen, rejected), strict=True):
            sequence = sequence_layout(prompt + completion, [False] * len(prompt) + [True] * len(completion))
            columns |= {f"{side}_{name}": sequence[name] for name in ("input_ids", "labels")}
            columns[f"{side}_attention_mask"] = np.ones_like(sequence["input_ids"])
        return columns

    def completion_labels(self, columns: Mapping[str, np.ndarray], side: int) -> np.ndarray:
        labels = columns[f"{SIDES[side]}_labels"]
        return labels[np.argmax(labels != IGNORE_INDEX) :]

    def show(self, example: Example) -> str:
        show, names = super().show, ("input_ids", "labels")
        sides = {side: Example(tokens={name: example.tokens[f"{side}_{name}"] for name in names}) for side in SIDES}
        return "\n".join(f"{side}: {show(sequence)}" for side, sequence in sides.items())
