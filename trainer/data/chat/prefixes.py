"""Compares the starts of texts, chats and lists of ids."""

from collections.abc import Sequence
from typing import Any

__all__ = ["shared_length"]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the common prefix."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
