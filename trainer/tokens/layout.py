"""Lays out one example as the token columns that a causal decoder trains on. `TokenBatch` describes the columns.

A token with nothing before it can't be predicted, so it is never a target.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from trainer.tokens.batch import PROMPT
from trainer.tokens.scores import IGNORE_INDEX


def sequence_layout(ids: Sequence[int], is_target: Sequence[bool] | bool = True) -> dict[str, np.ndarray]:
    """One sequence, with the loss on the tokens that `is_target` marks."""
    return _columns(ids, np.arange(len(ids)), np.full(len(ids), PROMPT), np.asarray(is_target))


def group_layout(prompt: Sequence[int], completions: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    """A prompt that several completions share, with the loss on the completions. Their branches count from 1."""
    lengths = [len(prompt), *map(len, completions)]
    branches = np.repeat(np.arange(len(lengths)), lengths)
    # How many tokens of other completions lie between the prompt and each token's own completion.
    between = np.repeat(np.cumsum([0, 0, *lengths[1:]])[:-1], lengths)
    positions = np.arange(len(branches)) - between
    columns = _columns(list(itertools.chain(prompt, *completions)), positions, branches, branches != PROMPT)
    if len(prompt):
        columns["lookback"] += np.where(positions == len(prompt), between, 0)
    return columns


def pair_layout(prompt: Sequence[int], chosen: Sequence[int], rejected: Sequence[int]) -> dict[str, np.ndarray]:
    """A group of two completions, whose branches are `CHOSEN` and `REJECTED`."""
    return group_layout(prompt, [chosen, rejected])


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
