"""A file as the readers see it: unzipped, decoded, and able to say where a row is."""

import codecs
import contextlib
import dataclasses
import functools
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

from trainer.data.readers import limits
from trainer.data.readers.file_format import FileFormat
from trainer.data.readers.hub_files import display_name
from trainer.data.readers.record import Record
from trainer.errors import DataError

Rows = Iterator[Record | DataError]
"""What a reader returns. It yields the error of a row it can read past, and raises any other."""

_GZIP_MAGIC = b"\x1f\x8b"
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"PAR1\x15": "Parquet. Set format.kind='parquet'",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_SAMPLE_LINES = 200


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataFile:
    path: epath.Path
    format: FileFormat

    @functools.cached_property
    def name(self) -> str:
        return display_name(self.path)

    @functools.cached_property
    def folder(self) -> epath.Path:
        return self.path.parent

    def record(self, where: str, values: dict[str, Any]) -> Record | DataError:
        """The record at a place such as "line 3", or the error if it is outside the limits."""
        if fault := limits.fault_in(values):
            return self.error(where, fault)
        return Record(values, origin=f"{self.name}, {where}", folder=self.folder)

    def error(self, where: str, message: str) -> DataError:
        return DataError(f"{self.name}, {where}: {message}")

    @contextlib.contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """The content, unzipped if it is gzip, whatever the name says."""
        with self.path.open("rb") as stream:
            zipped = stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
            stream.seek(0)
            yield gzip.GzipFile(fileobj=stream) if zipped else stream  # type: ignore[misc]

    @contextlib.contextmanager
    def open_text(self) -> Iterator[IO[str]]:
        """The text, with every line ending as "\\n". Bytes that don't decode are left for `record` to report."""
        with self.open_bytes() as stream:
            encoding = self._encoding(stream.read(256))
            stream.seek(0)
            with io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape") as text:
                yield text

    def lines(self) -> Iterator[str]:
        with self.open_text() as text:
            for number, line in enumerate(iter(lambda: text.readline(limits.MAX_RECORD_SIZE + 1), ""), start=1):
                if len(line) > limits.MAX_RECORD_SIZE:
                    raise self.error(f"line {number}", limits.TOO_LARGE)
                # Joining files leaves their byte-order marks at the start of a line.
                yield line.removeprefix("\ufeff")

    def sample(self) -> list[str]:
        """The first lines, from which a layout is worked out."""
        return list(itertools.islice(self.lines(), _SAMPLE_LINES))

    def _encoding(self, head: bytes) -> str:
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise DataError(f"{self.name} is {what}.")
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if head.startswith(mark):
                return encoding
        if self.format.encoding:
            return self.format.encoding
        if head.count(0) <= max(1, len(head) // 50):  # Scraped text has the odd NUL.
            return "utf-8"
        # UTF-16 with no mark: every other byte of Latin text is zero.
        for encoding, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
            if high.count(0) > len(high) / 2 and low.count(0) < len(low) / 10:
                return encoding
        raise DataError(f"{self.name} doesn't look like text. If it is, set format.encoding.")


READ_FAILURES = (OSError, EOFError, zlib.error, UnicodeError)
"""What storage, gzip and codecs raise."""
