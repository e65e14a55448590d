"""What the user can say about a file when it doesn't speak for itself."""

import dataclasses
from collections.abc import Sequence

from trainer.errors import ConfigError

__all__ = ["FileFormat"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileFormat:
    """How to read a file. Whatever is left unset is worked out from its name and content.

    Attributes:
        kind: "json", "csv", "tsv", "spreadsheet", "parquet", "arrow", "conll" or "text", in place of the extension.
        names: The columns of a table that has no header, or of a CoNLL file.
        delimiter: The character between the cells of a CSV or TSV file.
        quoting: Whether double quotes can enclose a cell, as in CSV. If False they are ordinary text.
        encoding: A Python codec's name, for text that is not UTF-8, UTF-16 or UTF-32.
        sheet: The name of the sheet to read, in a workbook with several.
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
