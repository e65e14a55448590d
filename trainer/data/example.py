"""A tokenized example, and the count of what happened on the way to it."""

import collections
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from trainer.errors import DataError

_PIECES = "$pieces"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Example:
    """One example, as `encode` gives it. An update has `batch_size` of them.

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
        """The number of positions that it needs in a packed row. Of several `pieces`, the largest decides."""
        if _PIECES in self.info:
            return max(piece["size"] for piece in self.info[_PIECES])
        return max((len(column) for column in self.tokens.values()), default=0)

    def with_values(self, **values: Any) -> Self:
        """Returns a copy that also has these values."""
        return dataclasses.replace(self, values={**self.values, **values})

    @classmethod
    def joined(cls, pieces: Sequence[Self]) -> Self:
        """Returns one example of several sequences, such as a chat as it stood at each turn. They are trained together.

        Args:
            pieces: They may differ in their `tokens` and `info`. All else is taken from the first.
        """
        first = pieces[0]
        if len(pieces) == 1:
            return first
        tokens = {name: np.concatenate([piece.tokens[name] for piece in pieces]) for name in first.tokens}
        listed = [{"size": piece.size, "info": dict(piece.info)} for piece in pieces]
        return dataclasses.replace(first, tokens=tokens, info={**first.info, _PIECES: listed})

    def pieces(self) -> list[Self]:
        """Returns the examples that were `joined`, or else this one. Each gets a slot of its own in some row."""
        if _PIECES not in self.info:
            return [self]
        pieces, start = [], 0
        for piece in self.info[_PIECES]:
            tokens = {name: column[start : start + piece["size"]] for name, column in self.tokens.items()}
            pieces.append(dataclasses.replace(self, tokens=tokens, info=piece["info"]))
            start += piece["size"]
        return pieces


@dataclasses.dataclass
class Tally:
    """Counts rows by what was done to them, and remembers the first of each kind. A run prints the result.

    Attributes:
        counts: The number of rows that met each outcome.
        first: Where the first row with each outcome is.
        notes: Messages that concern no row in particular.
        rows: The number of rows read so far.
        origin: Where the current row is.

    Example:
        >>> tally = trainer.data.Tally(origin="a.csv, line 2")
        >>> tally.count("dropped: no text")
        >>> tally.lines()
        ['1 dropped: no text (first: a.csv, line 2)']
    """

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    first: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    rows: int = 0
    origin: str = ""

    def count(self, what: str) -> None:
        """Counts the current row. `what` completes "3 rows ...", as in "dropped: longer than max_length=512"."""
        self.counts[what] += 1
        self.first.setdefault(what, self.origin)

    def reject(self, message: str, *, skip: bool) -> None:
        """Counts a bad row if it is to be skipped, and otherwise raises a `DataError`. `message` names the row."""
        if not skip:
            raise DataError(message) from None
        self.origin = message
        self.count("skipped as bad")

    def add(self, other: "Tally") -> None:
        """Adds what `other` has counted in later rows."""
        self.rows += other.rows
        for what, count in other.counts.items():
            self.counts[what] += count
            self.first.setdefault(what, other.first[what])
        for message in other.notes:
            self.note(message)

    def note(self, message: str) -> None:
        """Adds a message, which is shown once however often it is added."""
        if message not in self.notes:
            self.notes.append(message)

    def lines(self) -> list[str]:
        """Returns a line for each count and each note."""
        counted = [f"{n:,} {what} (first: {self.first[what]})" for what, n in self.counts.items()]
        return counted + self.notes


def group_number(group: str) -> int:
    """The integer that stands for an example's `group` in `Dataset.groups`."""
    return int.from_bytes(hashlib.sha256(group.encode(errors="replace")).digest()[:8], "little", signed=True)
