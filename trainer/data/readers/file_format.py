"""Settings for a file whose format can't be detected from its name and contents."""

import dataclasses
from collections.abc import Sequence

from trainer.errors import ConfigError

__all__ = ["FileFormat"]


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
