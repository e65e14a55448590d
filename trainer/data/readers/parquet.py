"""Parquet, a few rows at a time."""

from trainer.data.readers.data_file import DataFile, Rows
from trainer.errors import DataError

_ROWS_AT_ONCE = 128  # Few, because a row may hold images.


def read_parquet(file: DataFile) -> Rows:
    import pyarrow.parquet  # Slow to import, and most runs don't need it.

    done = 0
    with file.open_bytes() as stream:
        try:
            table = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
            names = table.schema_arrow.names
            if len(set(names)) < len(names):
                raise ValueError(f"two columns have the same name, among {names}")
            for batch in table.iter_batches(batch_size=_ROWS_AT_ONCE):
                for values in batch.to_pylist(maps_as_pydicts="strict"):
                    done += 1
                    yield file.record(f"row {done}", values)
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            place = f" past row {done}" if done else ""
            raise DataError(f"{file.name} can't be read as Parquet{place}: {error}") from None
    if done != table.metadata.num_rows:
        raise DataError(f"{file.name} is damaged: it declares {table.metadata.num_rows} rows and holds {done}.")
