"""Reads Parquet and Arrow files (Feather, and the shards that `datasets` saves), a few rows at a time."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from trainer.data.readers.data_file import Bookmark, DataFile, Rows
from trainer.errors import DataError

_ROWS_AT_ONCE = 128  # Few, because a row may hold images.
_MOST_BYTES_DECODED_FOR_A_GROUP = 2**27

Table = tuple[Any, Iterator[Any], int]
"""A schema, record batches that begin at or before the wanted row, and the number of rows before them."""


def read_parquet(file: DataFile) -> Rows:
    return _read(file, "Parquet", _open_parquet)


def read_arrow(file: DataFile) -> Rows:
    return _read(file, "Arrow", _open_arrow)


def cut_parquet(file: DataFile, size: int) -> list[int]:
    """Cuts between row groups, and inside small ones: each block has to decode its group from the start."""
    import pyarrow.parquet

    with file.open_bytes() as stream:
        metadata = pyarrow.parquet.read_metadata(stream)
    cuts, done = set(), 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        length = max(1, group.total_byte_size)
        count = max(1, min(length // size, _MOST_BYTES_DECODED_FOR_A_GROUP // length))
        cuts |= {done + n * group.num_rows // count for n in range(count)}
        done += group.num_rows
    return sorted(cuts - {0, done})


def class_names(features: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """Returns the class names of each column that holds a `ClassLabel` or a list of them, from `datasets` features."""
    found = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, Mapping) and feature.get("_type") == "ClassLabel":
            found[column] = tuple(map(str, feature.get("names") or ()))
    return found


def _read(file: DataFile, kind: str, open_table: Callable[[IO[bytes], int], Table]) -> Rows:
    import pyarrow  # Slow to import, and most runs don't need it.

    done, first = 0, file.start or 0
    with file.open_bytes() as stream:
        try:
            schema, batches, done = open_table(stream, first)
            if len(set(schema.names)) < len(schema.names):
                raise ValueError(f"two columns have the same name, among {schema.names}")
            described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            names = class_names(described.get("info", {}).get("features") or {})
            for batch in batches:
                batch.validate(full=True)
                skipped = min(len(batch), max(0, first - done))
                done += skipped
                for start in range(skipped, len(batch), _ROWS_AT_ONCE):
                    for values in batch.slice(start, _ROWS_AT_ONCE).to_pylist(maps_as_pydicts="strict"):
                        done += 1
                        yield file.record(f"row {done}", values, names)
                        if done == file.stop:
                            return
                    yield Bookmark(done)
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            place = f" past row {done}" if done else ""
            raise DataError(f"{file.name} can't be read as {kind}{place}: {error}") from None


def _open_parquet(stream: IO[bytes], first: int) -> Table:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
    sizes = [table.metadata.row_group(group).num_rows for group in range(table.num_row_groups)]
    skipped = sum(end <= first for end in itertools.accumulate(sizes[:-1]))

    def batches() -> Iterator[Any]:
        rows = sum(sizes[:skipped])
        for batch in table.iter_batches(batch_size=_ROWS_AT_ONCE, row_groups=range(skipped, len(sizes))):
            rows += len(batch)
            yield batch
        if rows != table.metadata.num_rows:
            raise ValueError(f"it declares {table.metadata.num_rows} rows and holds {rows}.")

    return table.schema_arrow, batches(), sum(sizes[:skipped])


def _open_arrow(stream: IO[bytes], first: int) -> Table:
    import pyarrow.ipc

    try:
        table = pyarrow.ipc.open_file(stream)
    except pyarrow.ArrowInvalid:  # `.arrow` names both of Arrow's layouts, and each has its own reader.
        stream.seek(0)
        batches = pyarrow.ipc.open_stream(stream)
        return batches.schema, iter(batches), 0
    return table.schema, map(table.get_batch, range(table.num_record_batches)), 0
