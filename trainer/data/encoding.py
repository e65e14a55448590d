"""The middle part of a pipeline: from a record to its examples."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

from trainer.data.cache import Entry, entry_of
from trainer.data.example import Example, Tally
from trainer.data.readers import Record
from trainer.data.workers import map_in_workers
from trainer.errors import DataError
from trainer.system import console

Encode = Callable[[Record, Tally], Iterable[Example]]

_ROWS_BEFORE_WORKERS = 10_000  # They take seconds to start, so a small data set is done sooner without them.
_ROWS_IN_A_CHUNK = 16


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

    def entries(self, records: Iterable[Record], tally: Tally, num_workers: int) -> Iterator[Entry]:
        """Gives the examples of all the records for the cache, showing progress, and then runs the check."""
        rows = console.track(records, "Encoding row")
        yield from self._entries(itertools.islice(rows, _ROWS_BEFORE_WORKERS if num_workers else None), tally)
        chunks = iter(lambda: list(itertools.islice(rows, _ROWS_IN_A_CHUNK)), [])
        if first := next(chunks, None):
            numbered = zip(itertools.count(tally.rows, _ROWS_IN_A_CHUNK), itertools.chain([first], chunks))
            for entries, counted in map_in_workers(self._encode_chunk, numbered, num_workers):
                tally.add(counted)
                yield from entries
        if self.check:
            self.check(tally)

    def _entries(self, records: Iterable[Record], tally: Tally) -> Iterator[Entry]:
        return (entry_of(example, tally) for record in records for example in self(record, tally))

    def _encode_chunk(self, chunk: tuple[int, list[Record]]) -> tuple[list[Entry], Tally]:
        rows_before, records = chunk
        entries = list(self._entries(records, tally := Tally(rows=rows_before)))
        return entries, dataclasses.replace(tally, rows=len(records))
