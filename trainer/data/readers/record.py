"""One row of a data file."""

import dataclasses
import decimal
import math
import numbers
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from etils import epath

from trainer.errors import DataError, suggest

_PLAIN_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_COMMA_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][+-]?\d+)?")
_DOTTED_MILLIONS = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3}){2,}")
_FRACTION_OR_THOUSANDS = re.compile(r"\s*([+-]?[1-9]\d{0,2})([.,])(\d{3})\s*")
_SPACED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}( \d{3})+([.,]\d+)?")
_TYPOGRAPHY = str.maketrans("−－．，\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}", "--.,  ")
_WORDS_IN_A_SENTENCE = 4


@dataclasses.dataclass(frozen=True)
class Record:
    """The values of one row, by column.

    If no column has exactly the name that is asked for, case and surrounding spaces are ignored. The methods raise a
    `DataError` that names the column, and the pipeline adds the row's `origin` to it.

    Attributes:
        values: Plain Python values, as the file has them.
        origin: Where the row is, such as `"train.jsonl, line 12"`.
        folder: The folder that paths in the row are relative to.
        class_names: The class names in order, for each column of class numbers that the file has names for.
        readings: The numbers that a table's cell such as `"1.250"` may mean, given the others in its column.
        errors: The cells that hold a spreadsheet's error, such as `"#N/A"`. Asking for one makes the row bad.

    Example:
        >>> record = trainer.data.Record({"Text": "A fine film", "score": "4,5"})
        >>> record.text("text"), record.number("score"), record.has("label")
        ('A fine film', 4.5, False)
    """

    values: dict[str, Any]
    origin: str = ""
    folder: epath.Path | None = None
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict, repr=False)
    readings: Mapping[str, set[float]] = dataclasses.field(default_factory=dict, repr=False)
    errors: Collection[str] = dataclasses.field(default=(), repr=False)

    def has(self, name: str) -> bool:
        """Returns whether the column exists and is not null."""
        column = self._find(name)
        return column is not None and self.values[column] is not None

    def get(self, name: str) -> Any:
        """Returns a column's value, or raises an error if the column is missing or null."""
        column = self._find(name)
        if column is None:
            raise self._missing(name, f"If it has another name, set columns={{{name!r}: 'that name'}}.")
        if (value := self.values[column]) is None:
            raise DataError(f"column {column!r} is null.")
        if isinstance(value, str) and value in self.errors:
            raise DataError(f"column {column!r} holds the spreadsheet error {value}.")
        return value

    def text(self, name: str) -> str:
        """Returns a column's text. A number, which JSON files often hold for a short answer, is converted to text."""
        value = self.get(name)
        if isinstance(value, str) or (_is_number(value) and math.isfinite(float(str(value)))):
            return str(value)
        raise DataError(f"column {name!r} should be text, but is {reprlib.repr(value)}.")

    def number(self, name: str) -> float:
        """Returns a column's finite number, which may be written as text."""
        value = self.get(name)
        readings = {float(str(value))} if _is_number(value) else number_readings(value)
        if isinstance(value, str):
            readings = set(self.readings.get(value, readings))
        if len(readings) > 1:
            low, high = sorted(readings, key=abs)
            raise DataError(
                f"column {name!r} has {value!r}, which may be {low:g} or {high:g}. Write it as one of them."
            )
        if not readings or not math.isfinite(number := readings.pop()):
            raise DataError(f"column {name!r} should be a finite number, but is {reprlib.repr(value)}.")
        return number

    def names_of_classes(self, name: str) -> Sequence[str]:
        """Returns the file's names for the class numbers in a column, or nothing if the file has none."""
        return self.class_names.get(self._find(name) or name, ())

    def renamed(self, columns: Mapping[str, str]) -> "Record":
        """Returns the record with its columns renamed.

        Args:
            columns: The file's name for each new name. One such as `"reward.answer"` may lead into a nested column.
        """
        if not columns:
            return self
        sources, nested = {}, {}
        for ours, theirs in columns.items():
            outer, dot, inner = theirs.partition(".")
            if (source := self._find(theirs)) is not None:
                sources[ours] = source
            elif dot and self.has(outer) and isinstance(self.get(outer), Mapping):
                nested[ours] = Record(dict(self.get(outer))).renamed({ours: inner}).values[ours]
            else:
                raise self._missing(theirs, f"It is asked for by columns={{{ours!r}: {theirs!r}}}.")
        sources = {column: column for column in self.values if column not in sources.values()} | sources
        return dataclasses.replace(
            self,
            values={ours: self.values[source] for ours, source in sources.items()} | nested,
            class_names={ours: names for ours, source in sources.items() if (names := self.class_names.get(source))},
        )

    def _find(self, name: str) -> str | None:
        if name in self.values:
            return name
        matches = [column for column in self.values if folded(column) == folded(name)]
        if len(matches) > 1:
            raise DataError(f"column {name!r} could be any of {matches}. Choose with columns={{{name!r}: ...}}.")
        return matches[0] if matches else None

    def _missing(self, name: str, advice: str) -> DataError:
        columns = [str(column) for column in self.values]
        if any(len(column.split()) >= _WORDS_IN_A_SENTENCE for column in columns):
            advice += " If the file has no header row, name its columns with format.names."
        return DataError(f"there is no column {name!r}. {suggest(name, (column[:60] for column in columns))} {advice}")


def folded(name: object) -> str:
    """Returns a column's name in lower case and without surrounding spaces, for comparison."""
    return str(name).strip().casefold()


def number_readings(text: object) -> set[float]:
    """Returns every number that a text may mean: none for "abc", one for "1,5", two for "1,500"."""
    if not isinstance(text, str):
        return set()
    text = text.strip().translate(_TYPOGRAPHY)
    if _SPACED_THOUSANDS.fullmatch(text):
        return {float(text.replace(" ", "").replace(",", "."))}
    readings = set()
    if _PLAIN_NUMBER.fullmatch(text) or _COMMA_THOUSANDS.fullmatch(text):
        readings.add(float(text.replace(",", "")))
    if _DECIMAL_COMMA.fullmatch(text) or _DOTTED_MILLIONS.fullmatch(text):
        readings.add(float(text.replace(".", "").replace(",", ".")))
    return readings


def readings_by_mark(text: str) -> dict[str, float]:
    """For a text such as "1.250", returns what it means with each decimal mark. For any other it returns nothing."""
    if not (match := _FRACTION_OR_THOUSANDS.fullmatch(text)):
        return {}
    before, mark, after = match.groups()
    return {mark: float(f"{before}.{after}"), _other_mark(mark): float(before + after)}


def decimal_mark(text: str) -> str | None:
    """Returns the decimal mark that the text's writer uses, if it is a number that shows this."""
    marks = re.findall("[.,]", text)
    if not marks or readings_by_mark(text) or len(number_readings(text)) != 1:
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else _other_mark(marks[-1])


def _other_mark(mark: str) -> str:
    return "," if mark == "." else "."


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | decimal.Decimal) and not isinstance(value, bool)
