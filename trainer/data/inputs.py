"""Reads the inputs of `Trainer.predict` as rows, and gives one prediction for each row, in order."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from trainer.data.dataset import Indexable
from trainer.data.example import Tally
from trainer.data.predictors import Predictor
from trainer.data.readers import FileFormat, Record
from trainer.data.readers.data_file import Bookmark, DataFile, PassedOver
from trainer.data.readers.formats import rows_of
from trainer.data.readers.hub_datasets import hub_names
from trainer.data.readers.record import folded
from trainer.data.record_pipeline import RecordPipeline
from trainer.data.sources import Files
from trainer.errors import DataError
from trainer.system import console

Inputs = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]
"""A path, a dictionary of columns or a data frame, or rows."""

_Row = Record | PassedOver | DataError


@dataclasses.dataclass(frozen=True)
class _Encoded:
    value: Any
    notes: list[str]


def predictions(pipeline: object, predictor: Predictor, inputs: Inputs, format: FileFormat | None) -> Iterator[Any]:
    """Yields a prediction for each row of `inputs`, which are read as `pipeline` reads its training data.

    A bad row raises a `DataError`. If the pipeline skips bad rows, its prediction is `{"error": ...}` instead.
    """
    reader = pipeline if isinstance(pipeline, RecordPipeline) else RecordPipeline(batch_size=1)
    tally = Tally(notes=list(_unused_overrides(type(pipeline))))
    rows = _rows(reader, inputs, format or reader.format, predictor.column)
    encoded = _encoded(console.track(rows, "Predicting row"), reader, predictor, tally)
    while batch := list(itertools.islice(encoded, predictor.batch_size)):
        good = [row.value for row in batch if isinstance(row, _Encoded)]
        if len(results := list(predictor.run(good)) if good else []) != len(good):
            raise DataError(f"the predictor gave {len(results)} predictions for {len(good)} rows.")
        remaining = iter(results)
        for row in batch:
            if isinstance(row, _Encoded):
                yield {**next(remaining), "notes": row.notes} if row.notes else next(remaining)
            else:
                yield {"error": row}
    if lines := tally.lines():
        console.say("\n  ".join([f"Of {tally.rows:,} rows:", *lines]))


def _unused_overrides(cls: type) -> Iterator[str]:
    """A user's subclass may prepare its training rows in a way that its base class's predictor knows nothing of."""
    own = {name for base in cls.__mro__ if not base.__module__.startswith("trainer.") for name in vars(base)}
    if own.isdisjoint({"predictor", "encode_input", "read_prediction"}):
        for name in sorted(own & {"encode", "read_row", "collator"}):
            yield f"{cls.__name__}.{name} may not apply to these rows. Give the class a `predictor` of its own."


def _encoded(
    rows: Iterable[_Row], reader: RecordPipeline, predictor: Predictor, tally: Tally
) -> Iterator[_Encoded | str]:
    """Each row encoded, or the message of its error. `tally` adds up the counts of all rows."""
    for row in rows:
        if isinstance(row, PassedOver):
            tally.origin = row.origin
            tally.count(row.what)
            continue
        tally.rows += 1
        result = str(row) if isinstance(row, DataError) else _encode(row, reader.columns, predictor, tally)
        if isinstance(result, str):
            tally.reject(result, skip=reader.skip_bad_rows)
        yield result


def _encode(record: Record, columns: Mapping[str, str], predictor: Predictor, tally: Tally) -> _Encoded | str:
    own, names = Tally(origin=record.origin, notes=tally.notes), set(map(folded, record.values))
    # The label's column is one of those that the training data had, and that these rows may lack.
    present = {
        ours: theirs for ours, theirs in columns.items() if names & {folded(theirs), folded(theirs.split(".")[0])}
    }
    try:
        value = predictor.encode(record.renamed(present), own)
    except DataError as error:
        hint = f" Training had columns={dict(columns)}." if "no column" in str(error) and columns else ""
        return f"{record.origin}: {str(error).removeprefix(f'{record.origin}: ')}{hint}"
    tally.origin = record.origin
    for what in own.counts:
        tally.count(what)
    return _Encoded(value, list(own.counts))


def _rows(reader: RecordPipeline, inputs: Any, format: FileFormat, column: str) -> Iterator[_Row]:
    is_list = isinstance(inputs, list | tuple) and len(inputs) > 0
    if isinstance(inputs, str | os.PathLike) or (is_list and all(isinstance(x, os.PathLike) for x in inputs)):
        try:
            inputs = _open(reader, [os.fspath(path) for path in inputs] if is_list else os.fspath(inputs))
        except DataError as error:
            advice = " To predict for a text, put it in a list." if isinstance(inputs, str) else ""
            raise DataError(f"{error}{advice}") from None
    if isinstance(inputs, Files):
        for path in inputs.paths:
            yield from _rows_in_file(path, format, column)
        return
    for number, item in enumerate(_items(inputs)):
        values = dict(item) if isinstance(item, Mapping) else {column: item}
        yield item if isinstance(item, Record | PassedOver) else Record(values, origin=f"inputs[{number}]")


def _open(reader: RecordPipeline, path: str | list[str]) -> Files | Indexable:
    if hub_names(path):
        reader = dataclasses.replace(reader, path=path, config=None, split=None).unseen_like(reader)
    rows = reader.open_path(path)
    for split in filter(None, rows.hub_splits if isinstance(rows, Files) else ()):
        console.say(f"The rows are {split.note}")
    return rows


def _items(inputs: Any) -> Iterable[Any]:
    if hasattr(inputs, "to_pylist"):  # A table of pyarrow.
        return inputs.to_pylist()
    if hasattr(inputs, "columns"):  # Iterating over a data frame would give the names of its columns.
        inputs = {name: list(inputs[name]) for name in inputs.columns}
    if isinstance(inputs, Mapping):
        return _rows_of_columns(inputs)
    if isinstance(inputs, bytes) or not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")):
        raise DataError(f"inputs must be a path, a list of rows or a dictionary of columns, not {type(inputs)}.")
    return (inputs[n] for n in range(len(inputs))) if not isinstance(inputs, Iterable) else inputs


def _rows_of_columns(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    lists = {}
    for name, column in columns.items():
        if isinstance(column, str | bytes) or not isinstance(column, Iterable) or getattr(column, "ndim", 1) == 0:
            raise DataError(f"inputs[{name!r}] should be a column, with a value for each row. Put one row in a list.")
        array = np.asarray(column) if isinstance(column, jax.Array) else column
        lists[name] = _rows_of_columns(column) if isinstance(column, Mapping) else list(array)
    if len(set(map(len, lists.values()))) > 1:
        raise DataError(f"the columns of inputs must have one length, not { ({k: len(v) for k, v in lists.items()}) }.")
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def _rows_in_file(path: epath.Path, format: FileFormat, column: str) -> Iterator[_Row]:
    file, is_empty = DataFile(path=path, format=format, every_row=True), True
    for row in rows_of(file):
        is_empty &= isinstance(row, Bookmark | PassedOver)
        if isinstance(row, Record) and list(row.values) == ["text"]:  # A line of text is a bare value.
            yield row.renamed({column: "text"})
        elif not isinstance(row, Bookmark):
            yield row
    if is_empty:
        raise DataError(f"{file.name} has no rows.")
