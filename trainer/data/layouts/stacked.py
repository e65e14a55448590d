"""The layout of examples that all have one shape: they are stacked along a new first axis."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from trainer.core.microbatches import Microbatches, Stack
from trainer.core.trees import Tree
from trainer.data.dataset import Collate, Numbers
from trainer.data.feed import Batch
from trainer.data.hashing import contents_digest
from trainer.errors import DataError
from trainer.system import console


def in_microbatches(
    gather: Callable[[Numbers], Tree], microbatch_size: int | None, columns: Mapping[str, np.ndarray]
) -> Collate:
    """Makes batches with `gather`, which stacks the examples with the given numbers, and adds their `columns`."""

    def with_columns(numbers: Numbers) -> Tree:
        if not isinstance(arrays := gather(numbers), Mapping) or arrays.keys() & columns.keys():
            raise DataError(f"to get the model columns {', '.join(columns)}, a record must be a dict without them.")
        return {**arrays, **{name: values[numbers] for name, values in columns.items()}}

    make = with_columns if columns else gather

    def collate(numbers: Numbers) -> Batch:
        size = microbatch_size or len(numbers)
        pieces = [make(numbers[start : start + size]) for start in range(0, len(numbers), size)]
        if len(pieces) == 1:
            return Batch(pieces[0])
        full = len(numbers) // size
        stacks = tuple(Stack.of(same, same[0], len(same)) for same in (pieces[:full], pieces[full:]) if same)
        return Batch(Microbatches(stacks=stacks, sample=pieces[0]))

    return collate


def stack(examples: Sequence[Any], numbers: Numbers) -> Tree:
    """Stacks the examples with these numbers."""
    records = [as_arrays(examples[number]) for number in numbers]
    first = jax.tree.map(np.shape, records[0])
    for number, record in zip(numbers, records, strict=True):
        if (shapes := jax.tree.map(np.shape, record)) != first:
            one, other = number % len(examples), numbers[0] % len(examples)
            raise DataError(f"record {one} has shapes {shapes}, and record {other} has {first}.")
    return jax.tree.map(lambda *leaves: np.stack(leaves), *records)


def records_digest(records: Iterable[object]) -> str:
    """A hash of the numbers, text and images in every one of the records."""
    digest = hashlib.sha256()
    for record in console.track(records, "Reading record"):
        with contextlib.suppress(DataError):  # An array is hashed far sooner than a list, but not every list is one.
            record = as_arrays(record)
        digest.update(contents_digest(record).encode())
    return digest.hexdigest()


def as_arrays(value: Any, name: str = "data", *, numeric: bool = True) -> Tree:
    """Makes an array of each value in nested dictionaries and tuples."""
    if isinstance(value, Mapping):
        return {key: as_arrays(child, f"{name}.{key}", numeric=numeric) for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(as_arrays(child, f"{name}[{index}]", numeric=numeric) for index, child in enumerate(value))
    try:
        array = np.asarray(value)
    except ValueError:
        raise DataError(
            f"{name} holds lists of unequal length. Give a list of records, and pad each in `transforms`."
        ) from None
    if numeric and array.dtype.kind in "OSU":
        raise DataError(f"{name} is not numeric. Convert or drop it in `transforms`.")
    return array
