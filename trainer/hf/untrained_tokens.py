"""Finds the tokens that a checkpoint has rows for, but was never trained on, such as a base model's chat tokens."""

from collections.abc import Iterable, Sequence

import numpy as np

from trainer.hf.checkpoint import Tensor

# Tokens that never occur all get the same gradients, so their rows end up alike. In SmolLM2-135M the row of
# <|im_end|> is within 1.5% of another. In its instruct model the nearest row is 14% away.
_SHARE_OF_LENGTH = 0.05
_NEARLY_ZERO = 1e-6
_NEIGHBORS = 256  # Such tokens are reserved in blocks, so the whole table need not be read.


def untrained(tokens: Iterable[int], tables: Sequence[Tensor]) -> list[int]:
    """Returns those of the tokens that one of the tables can't tell from another token."""
    return [token for token in tokens if any(_has_twin(table, token) for table in tables)]


def _has_twin(table: Tensor, token: int) -> bool:
    if token >= table.shape[0]:
        return False
    start, stop = max(0, token - _NEIGHBORS), min(table.shape[0], token + _NEIGHBORS)
    rows = table.read((slice(start, stop),)).astype(np.float32)
    vector = rows[token - start]
    others = np.delete(rows, token - start, axis=0)
    nearest = np.linalg.norm(others - vector, axis=1).min()
    return bool(nearest <= _SHARE_OF_LENGTH * np.linalg.norm(vector) + _NEARLY_ZERO)
