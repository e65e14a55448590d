"""The table of file formats, and `read`, which chooses a file's reader from it."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from etils import epath

from trainer.data.readers.columnar import cut_parquet, read_arrow, read_parquet
from trainer.data.readers.conll import cut_conll, looks_like_conll, read_conll
from trainer.data.readers.data_file import DataFile, FileFormat, PassedOver, Rows, is_packed, unpacked, unpacked_name
from trainer.data.readers.delimited import cut_delimited, read_delimited
from trainer.data.readers.json_rows import cut_json, read_json
from trainer.data.readers.plain_text import cut_text, read_text
from trainer.data.readers.record import Record
from trainer.data.readers.spreadsheet import read_spreadsheet
from trainer.errors import ConfigError, DataError, UserError, suggest
from trainer.system import files


class _Kind(NamedTuple):
    """A file format. `cut` finds the places at which reading can start, if the format has any."""

    extensions: tuple[str, ...]
    read: Callable[[DataFile], Rows]
    cut: Callable[[DataFile, int], list[Any]] | None = None


_KINDS = {
    "json": _Kind(("json", "jsonl", "ndjson"), read_json, cut_json),
    "csv": _Kind(("csv",), read_delimited, cut_delimited),
    "tsv": _Kind(("tsv", "tab"), read_delimited, cut_delimited),
    "spreadsheet": _Kind(("xlsx", "xlsm", "xlsb", "xls", "ods"), read_spreadsheet),
    "parquet": _Kind(("parquet", "pq"), read_parquet, cut_parquet),
    "arrow": _Kind(("arrow", "arrows", "feather", "ipc"), read_arrow),
    "conll": _Kind(("conll", "conllu", "iob", "iob2", "bio"), read_conll, cut_conll),
    "text": _Kind(("txt", "text", "md"), read_text, cut_text),
}
_KIND_OF_EXTENSION = {extension: name for name, kind in _KINDS.items() for extension in kind.extensions}


def read(
    file: str | os.PathLike[str],
    format: FileFormat = FileFormat(),  # noqa: B008  It is frozen.
    on_bad_row: Callable[[DataError], None] | None = None,
    on_passed_over: Callable[[PassedOver], None] | None = None,
) -> Iterator[Record]:
    """Reads the records of one file, in order.

    Args:
        file: The file's path.
        format: How to read the file, where that can't be detected.
        on_bad_row: Is called with the error of each bad row, after which reading continues. Without it, a bad row
            raises its error.
        on_passed_over: Is called with each row that is skipped because it is a title or a repeated header.

    Yields:
        One record for each row.

    Raises:
        DataError: For a bad row, with its file and line. A fault that leaves the rest of the file in doubt is raised
            even if `on_bad_row` is given.

    Example:
        >>> _ = open("rows.jsonl", "wb").write(b'{"text": "Hello"}')
        >>> [(record.origin, record.text("text")) for record in trainer.data.readers.read("rows.jsonl")]
        [('rows.jsonl, line 1', 'Hello')]
    """
    for row in rows_of(DataFile(path=epath.Path(file), format=format)):
        if isinstance(row, Record):
            yield row
        elif isinstance(row, PassedOver) and on_passed_over:
            on_passed_over(row)
        elif isinstance(row, DataError):
            if on_bad_row is None:
                raise row
            on_bad_row(row)


def rows_of(file: DataFile) -> Rows:
    """All that the file's reader yields, from `file.start` on. Whatever goes wrong is raised as a `DataError`."""
    progress = ""
    try:
        kind, file = _with_kind(file)
        for row in kind.read(file):
            if isinstance(row, Record):
                progress = row.origin
            yield row
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Storage, codecs and each decompressor have errors of their own.
        place = f" after {progress.removeprefix(f'{file.name}, ')}" if progress else ""
        raise _unreadable(file, error, place) from error


def cuts_in(file: DataFile, size: int) -> list[Any]:
    """Places between rows, about `size` bytes apart, that serve as a `start` or a `stop`. Not every file has any."""
    try:
        kind, file = _with_kind(file)
        needs_download = files.is_remote(file.path) and file.format.kind != "parquet"  # Only Parquet lists its own.
        if kind.cut is None or needs_download or is_packed(file.path):
            return []
        return kind.cut(file, size)
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise _unreadable(file, error) from error


def _unreadable(file: DataFile, error: Exception, place: str = "") -> DataError:
    cause = "it was cut short" if isinstance(error, EOFError) else getattr(error, "strerror", None) or error
    return DataError(f"{file.name} can't be read{place}: {cause}.")


def kind_by_extension(name: str) -> str | None:
    return _KIND_OF_EXTENSION.get(os.path.splitext(unpacked_name(name.lower()))[1][1:])


def _with_kind(file: DataFile) -> tuple[_Kind, DataFile]:
    """The file's kind, and the file with that kind's name in its `format`."""
    kind = file.format.kind or file.once("kind", lambda: _guess_kind(file))
    kind = _KIND_OF_EXTENSION.get(kind, kind)  # Any extension can stand for its kind.
    if kind not in _KINDS:
        raise ConfigError(f"format.kind={kind!r} is unknown. {suggest(kind, _KINDS)}")
    return _KINDS[kind], dataclasses.replace(file, format=dataclasses.replace(file.format, kind=kind))


def _guess_kind(file: DataFile) -> str:
    with unpacked(file.path) as (name, stream):
        kind = kind_by_extension(name)
        if kind not in (None, "text"):  # Tagged corpora and tables often come as .txt.
            return str(kind)
        if stream.read(5) == b"PAR1\x15":
            return "parquet"
    if file.format.delimiter:
        return "csv"
    with file.open_text() as text:
        head = text.read(4096)
    if looks_like_conll(head.split("\n")):
        return "conll"
    if file.format.names:
        return "csv"
    if kind:
        return kind
    if head.lstrip().startswith(("{", "[")):
        return "json"
    raise DataError(f"{file.name}: its name doesn't tell its format. Set format.kind to one of {', '.join(_KINDS)}.")
