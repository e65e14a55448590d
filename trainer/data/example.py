"""A tokenized example, and the count of what happened on the way to it."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

__all__ = ["Example", "Tally"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Example:
    """One unit of `batch_size`.

    Attributes:
        tokens: Columns with one entry for each token. They reach the batch as `[rows, width]`.
        values: Columns with one entry for the example. They reach the batch as `[rows, slots, ...]`.
        info: Plain data that stays on the host, such as an answer's text or an image's path.
        group: Examples of one group (the same prompt, say) stay on the same side of a held-out split.
    """

    tokens: Mapping[str, np.ndarray]
    values: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    info: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    group: str = ""

    @property
    def size(self) -> int:
        """The positions it takes in a packed row."""
        return max(len(column) for column in self.tokens.values())


@dataclasses.dataclass
class Tally:
    """Counts rows by what was done to them, and remembers the first of each kind."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    first: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    rows: int = 0
    origin: str = ""
    """Where the row being read comes from."""

    def count(self, what: str) -> None:
        """`what` completes "3 rows ...", as in "dropped: longer than max_length=512"."""
        self.counts[what] += 1
        self.first.setdefault(what, self.origin)

    def note(self, message: str) -> None:
        """Something to tell the user once."""
        if message not in self.notes:
            self.notes.append(message)

    def lines(self) -> list[str]:
        counted = [f"{n:,} {what} (first: {self.first[what]})" for what, n in self.counts.items()]
        return counted + self.notes
