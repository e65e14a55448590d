"""Gives the readers a file's decompressed and decoded contents, and labels each row with its place in the file."""

import codecs
import contextlib
import dataclasses
import functools
import io
import itertools
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar

import xopen
from etils import epath

from trainer.data.readers import limits
from trainer.data.readers.hub_files import display_name
from trainer.data.readers.record import Record
from trainer.errors import ConfigError, DataError

T = TypeVar("T")

SAMPLE_LINES = 200
_BYTE_ORDER_MARKS = {
    "utf-8-sig": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # Before UTF-16, whose mark is the start of this one.
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}

HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX/|__pycache__/)")
_PACKED_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst|zstd|zip)$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileFormat:
    """Says how to read a file. A field that is left unset is detected from the file's name and contents.

    Attributes:
        kind: One of `"json"`, `"csv"`, `"tsv"`, `"spreadsheet"`, `"parquet"`, `"arrow"`, `"conll"` and `"text"`. It
            overrides the file's extension.
        names: The column names of a table that has no header, or of a CoNLL file.
        delimiter: The character between the cells of a CSV or TSV file.
        quoting: Whether double quotes can enclose a cell, as in CSV. If `False`, they are ordinary text.
        encoding: The name of a Python codec, for text that is not UTF-8, UTF-16 or UTF-32.
        sheet: The name of the sheet to read, if a workbook has several.

    Example:
        >>> _ = open("reviews.dat", "wb").write(b"A fine film;good")
        >>> format = trainer.data.FileFormat(kind="csv", delimiter=";", names=["text", "label"])
        >>> [record.values for record in trainer.data.readers.read("reviews.dat", format)]
        [{'text': 'A fine film', 'label': 'good'}]
    """

    kind: str | None = None
    names: Sequence[str] | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.names is not None:
            if isinstance(self.names, str) or not self.names or not all(isinstance(n, str) for n in self.names):
                raise ConfigError(f"format.names must be a list such as ['text', 'label'], not {self.names!r}.")
            if len(set(self.names)) < len(self.names):
                raise ConfigError(f"format.names has the same name twice: {list(self.names)}.")
            object.__setattr__(self, "names", tuple(self.names))
        if self.delimiter == r"\t":  # What a shell passes on for '\t'.
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ConfigError(f"format.delimiter must be one character such as ';' or '\\t', not {self.delimiter!r}.")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except LookupError:
                raise ConfigError(f"format.encoding={self.encoding!r} is unknown. Try 'cp1252' or 'utf-8'.") from None


@dataclasses.dataclass(frozen=True)
class PassedOver:
    """A row that is not data, such as a title. `what` completes the sentence "3 rows ..." in the launch's report."""

    origin: str
    what: str


@dataclasses.dataclass(frozen=True)
class Bookmark:
    """A place between two rows. Given `place` as the file's `start`, the same reader goes on from there."""

    place: Any


Rows = Iterator[Record | PassedOver | Bookmark | DataError]
"""What a reader returns. It yields the error of a row that can be skipped, and raises all other errors."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataFile:
    """A file, or the block of it between two places.

    Attributes:
        path: Where it is.
        format: What the user has said about it.
        start: A bookmark or a cut to start at. In text that is a line's number and its offset, and otherwise a row's.
        stop: A cut to stop at.
        every_row: Whether each line of plain text is a record, and so is a table's empty row. Predicting needs both.
        known: What has been worked out about the whole file. Its blocks share this.
    """

    path: epath.Path
    format: FileFormat
    start: Any = None
    stop: Any = None
    every_row: bool = False
    known: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def once(self, name: str, compute: Callable[[], T]) -> T:
        """Returns `compute()`, which is called once for all the blocks of the file."""
        if name not in self.known:
            self.known[name] = compute()
        return self.known[name]

    @functools.cached_property
    def name(self) -> str:
        return display_name(self.path)

    @functools.cached_property
    def folder(self) -> epath.Path:
        return self.path.parent

    def record(
        self, where: str, values: dict[str, Any], class_names: Mapping[str, Sequence[str]] | None = None
    ) -> Record | DataError:
        """Returns the record at a place such as "line 3", or an error if the record exceeds a limit."""
        if fault := limits.fault_in(values):
            return self.error(where, fault)
        return Record(values, origin=f"{self.name}, {where}", folder=self.folder, class_names=class_names or {})

    def passed_over(self, where: str, what: str) -> PassedOver:
        return PassedOver(f"{self.name}, {where}", what)

    def error(self, where: str, message: str) -> DataError:
        return DataError(f"{self.name}, {where}: {message}")

    @contextlib.contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """Opens the decompressed contents."""
        with unpacked(self.path) as (_, stream):
            yield stream

    @contextlib.contextmanager
    def open_text(self) -> Iterator[IO[str]]:
        """Opens the text, with every line ending as "\\n". Bytes that don't decode are reported later, by `record`."""
        encoding = self.once("encoding", self._encoding)
        with self.open_bytes() as stream, io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
            yield text

    def seek_start(self, text: IO[str]) -> int:
        """Moves `text` to `start`, which is a line's number and its offset, and returns that number."""
        number, offset = self.start or (1, 0)
        if offset:
            text.seek(offset)
        return number

    def numbered_lines(self, text: IO[str]) -> Iterator[tuple[int, str]]:
        """Reads the lines from `start` to `stop`."""
        first = self.seek_start(text)
        lines = enumerate(self._lines_of(text, first), start=first)
        return itertools.islice(lines, self.stop[0] - first if self.stop else None)

    def cuts_between_lines(self, size: int, *, at_blank_lines: bool = False) -> list[list[int]]:
        """Returns the places at which a line starts, about every `size` characters."""
        cuts, number = [], 1
        with self.open_text() as text:
            while piece := text.read(size):
                number += piece.count("\n")
                if not piece.endswith("\n"):
                    text.readline(limits.MAX_RECORD_SIZE)
                    number += 1
                if at_blank_lines:
                    number += 1 + sum(1 for _ in itertools.takewhile(str.strip, self._lines_of(text, number)))
                cuts.append([number, text.tell()])
        return cuts[:-1]  # The last is the end of the file.

    def lines(self) -> Iterator[str]:
        """Reads the lines of the whole file."""
        with self.open_text() as text:
            yield from self._lines_of(text, first=1)

    def _lines_of(self, text: IO[str], first: int) -> Iterator[str]:
        """Reads lines from where `text` stands, which is at line number `first`."""
        for number, line in enumerate(iter(lambda: text.readline(limits.MAX_RECORD_SIZE + 1), ""), start=first):
            if len(line) > limits.MAX_RECORD_SIZE:
                raise self.error(f"line {number}", limits.TOO_LARGE)
            # Joining files leaves their byte-order marks at the start of a line.
            yield line.removeprefix("\ufeff")

    def sample(self) -> list[str]:
        """Returns the first lines, from which the readers detect the layout."""
        return list(itertools.islice(self.lines(), SAMPLE_LINES))

    def _encoding(self) -> str:
        """Chooses the encoding by fixed rules. A statistical guess could silently garble text or change on a resume."""
        with self.open_bytes() as stream:
            head = stream.read(256)
        if head.startswith(b"version https://git-lfs"):
            raise DataError(f"{self.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        for encoding, marks in _BYTE_ORDER_MARKS.items():
            if head.startswith(marks):
                return encoding
        if self.format.encoding:
            return self.format.encoding
        if head.count(0) <= max(1, len(head) // 50):  # Scraped text sometimes contains a few NULs.
            return "utf-8"
        raise DataError(
            f"{self.name} doesn't look like UTF-8 text. If it is other text, set format.encoding, say to 'utf-16-le'. "
            "If it is an Excel workbook, a zip archive, Parquet or Arrow, give it that extension."
        )


def unpacked_name(name: str) -> str:
    return _PACKED_SUFFIX.sub("", name)


@contextlib.contextmanager
def unpacked(path: epath.Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Yields the name of the file inside and a stream of its decompressed bytes."""
    with contextlib.ExitStack() as stack:
        name, stream = path.name, stack.enter_context(path.open("rb"))
        if path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(stream))
            name = _only_file(path, archive)
            stream = stack.enter_context(archive.open(name))
        yield name, stack.enter_context(xopen.xopen(stream, "rb", threads=0))


def is_packed(path: epath.Path) -> bool:
    """Whether the file is compressed, so that going to a place in it means reading all that comes before."""
    with path.open("rb") as raw:
        return path.suffix.lower() == ".zip" or xopen.xopen(raw, "rb", threads=0) is not raw


def _only_file(path: epath.Path, archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and not HIDDEN.search(name)]
    if len(names) != 1:
        raise DataError(f"{path} should hold one file, but holds {len(names)}: {names[:5]}. Unpack it.")
    return names[0]
