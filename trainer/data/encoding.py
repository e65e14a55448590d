"""The middle part of a pipeline: from a record to its examples."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

from trainer.data.example import Example, Tally
from trainer.data.readers import Record
from trainer.errors import DataError
from trainer.system import console

Encode = Callable[[Record, Tally], Iterable[Example]]


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Runs an `encode` function on records. It counts the rows and puts each row's origin into its errors.

    Attributes:
        encode: Gives the examples of one record.
        skip_bad_rows: Whether a row for which `encode` raises a `DataError` is counted and skipped.
        check: Looks at the tally of many rows, and raises a `DataError` if they were probably misread.
    """

    encode: Encode
    skip_bad_rows: bool = False
    check: Callable[[Tally], None] | None = None

    def __call__(self, record: Record, tally: Tally) -> Iterator[Example]:
        """Gives the examples of one record."""
        tally.origin = record.origin
        tally.rows += 1
        try:
            examples = self.encode(record, tally)
            # A skipped row must give no examples. If none is skipped, a long document's windows needn't all be held.
            yield from list(examples) if self.skip_bad_rows else examples
        except DataError as error:
            tally.reject(f"{record.origin}: {error}", skip=self.skip_bad_rows)

    def encode_all(self, records: Iterable[Record], tally: Tally) -> Iterator[Example]:
        """Gives the examples of all the records, showing progress, and then runs the check."""
        for record in console.track(records, "Encoding row"):
            yield from self(record, tally)
        if self.check:
            self.check(tally)
