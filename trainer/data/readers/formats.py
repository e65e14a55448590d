"""The table of file formats, and `read`, which picks from it."""

import csv
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator

from etils import epath

from trainer.data.readers.conll import looks_like_conll, read_conll
from trainer.data.readers.data_file import READ_FAILURES, DataFile, Rows
from trainer.data.readers.delimited import read_delimited
from trainer.data.readers.file_format import FileFormat
from trainer.data.readers.json_rows import read_json
from trainer.data.readers.parquet import read_parquet
from trainer.data.readers.plain_text import read_text
from trainer.data.readers.record import Record
from trainer.errors import ConfigError, DataError, suggest

__all__ = ["read"]


@dataclasses.dataclass(frozen=True)
class _Kind:
    read: Callable[[DataFile], Rows]
    extensions: tuple[str, ...]
    settings: tuple[str, ...]
    """The fields of `FileFormat` that it uses."""


_TABLE_SETTINGS = "encoding", "names", "delimiter", "quoting"
_KINDS = {
    "json": _Kind(read_json, ("json", "jsonl", "ndjson"), ("encoding",)),
    "csv": _Kind(functools.partial(read_delimited, usual_delimiter=","), ("csv",), _TABLE_SETTINGS),
    "tsv": _Kind(functools.partial(read_delimited, usual_delimiter="\t"), ("tsv", "tab"), _TABLE_SETTINGS),
    "parquet": _Kind(read_parquet, ("parquet", "pq"), ()),
    "conll": _Kind(read_conll, ("conll", "conllu", "iob", "iob2", "bio"), ("encoding", "names")),
    "text": _Kind(read_text, ("txt", "text", "md"), ("encoding",)),
}
_KIND_OF_EXTENSION = {extension: name for name, kind in _KINDS.items() for extension in kind.extensions}


def read(
    file: str | os.PathLike[str],
    format: FileFormat = FileFormat(),  # noqa: B008  It is frozen.
    on_bad_row: Callable[[DataError], None] | None = None,
) -> Iterator[Record]:
    """The records of one file, in order.

    A bad row raises a `DataError` with its file and line; or it goes to `on_bad_row`, and reading goes on.
    A fault that leaves the rest of the file in doubt always raises.
    """
    data_file = DataFile(path=epath.Path(file), format=format)
    progress = ""
    try:
        for row in _choose_kind(data_file).read(data_file):
            if isinstance(row, Record):
                progress = row.origin
                yield row
            elif on_bad_row:
                on_bad_row(row)
            else:
                raise row
    except (*READ_FAILURES, csv.Error) as error:
        place = f" after {progress.removeprefix(f'{data_file.name}, ')}" if progress else ""
        cause = "it was cut short" if isinstance(error, EOFError) else getattr(error, "strerror", None) or error
        raise DataError(f"{data_file.name} can't be read{place}: {cause}.") from error


def kind_by_extension(name: str) -> str | None:
    return _KIND_OF_EXTENSION.get(os.path.splitext(name.lower().removesuffix(".gz"))[1][1:])


def _choose_kind(file: DataFile) -> _Kind:
    name = file.format.kind or _guess_kind(file)
    if name not in _KIND_OF_EXTENSION:
        raise ConfigError(f"format.kind={name!r} is unknown. {suggest(name, _KINDS)}")
    kind = _KINDS[_KIND_OF_EXTENSION[name]]
    for setting in _TABLE_SETTINGS:
        if getattr(file.format, setting) is not None and setting not in kind.settings:
            raise ConfigError(f"format.{setting} doesn't apply to {file.name}, which is {name} (see format.kind).")
    return kind


def _guess_kind(file: DataFile) -> str:
    kind = kind_by_extension(file.path.name)
    if kind not in (None, "text"):  # Tagged corpora and tables often come as .txt.
        return str(kind)
    with file.open_bytes() as stream:
        if stream.read(5) == b"PAR1\x15":
            return "parquet"
    if file.format.delimiter:
        return "csv"
    with file.open_text() as text:
        head = text.read(4096)
    if looks_like_conll(head.split("\n")):
        return "conll"
    if kind:
        return kind
    if head.lstrip().startswith(("{", "[")):
        return "json"
    raise DataError(f"{file.name}: its name doesn't tell its format. Set format.kind to one of {', '.join(_KINDS)}.")
