"""Lays out one example as the token columns that a causal decoder trains on. `TokenBatch` describes the columns.

A token with nothing before it can't be predicted, so it is never a target.
"""

from collections.abc import Sequence

import numpy as np

from trainer.tokens.batch import CHOSEN, PROMPT, REJECTED
from trainer.tokens.scores import IGNORE_INDEX

__all__ = ["pair_layout", "sequence_layout"]


def sequence_layout(ids: Sequence[int], is_target: Sequence[bool] | bool = True) -> dict[str, np.ndarray]:
    """One sequence, with the loss on the tokens that `is_target` marks."""
    return _columns(ids, np.arange(len(ids)), np.full(len(ids), PROMPT), np.asarray(is_target))


def pair_layout(prompt: Sequence[int], chosen: Sequence[int], rejected: Sequence[int]) -> dict[str, np.ndarray]:
    """A prompt that two completions share, with the loss on the completions."""
    branches = np.repeat([PROMPT, CHOSEN, REJECTED], [len(prompt), len(chosen), len(rejected)])
    positions = np.arange(len(branches)) - len(chosen) * (branches == REJECTED)
    columns = _columns([*prompt, *chosen, *rejected], positions, branches, branches != PROMPT)
    if len(prompt) and len(rejected):
        columns["lookback"][-len(rejected)] += len(chosen)
    return columns


def _columns(
    ids: Sequence[int], positions: np.ndarray, branches: np.ndarray, is_target: np.ndarray
) -> dict[str, np.ndarray]:
    input_ids = np.array(ids, np.int32)
    return {
        "input_ids": input_ids,
        "positions": positions.astype(np.int32),
        "branch_ids": branches.astype(np.int32),
        "labels": np.where(is_target & (positions > 0), input_ids, IGNORE_INDEX).astype(np.int32),
        "lookback": np.ones_like(input_ids),
    }
