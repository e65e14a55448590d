"""A pipeline over arrays, or over any source of records of one shape."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from trainer.core.marks import MayChange
from trainer.core.microbatches import Microbatches, Stack
from trainer.core.trees import Tree
from trainer.data.dataset import Batch, Collate, Concatenation, Dataset, Numbers
from trainer.data.pipeline import Pipeline
from trainer.errors import DataError, check_at_least_one

__all__ = ["InMemory"]

_RECORDS_FINGERPRINTED = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class InMemory(Pipeline):
    """Stacks examples into batches.

    Attributes:
        data: A dictionary of arrays of one length, or any object with `__len__` and `__getitem__` (a list, a grain
            source, a Hugging Face dataset) whose records are numbers and arrays.
        transform: Applied to each record before it is stacked. It should be deterministic.
        microbatch_size: Examples in one forward pass, over all devices. It changes memory and speed only.
    """

    data: Any
    transform: Callable[[Any], Any] | None = None
    microbatch_size: MayChange[int | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least_one(self, "microbatch_size")

    def load(self) -> Dataset:
        sources = [_Columns(data) if isinstance(data, Mapping) else data for data in self._sources(self.data)]
        fingerprint = hashlib.sha256()
        for source in sources:
            if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
                raise DataError(f"data needs __len__ and __getitem__, and a {type(source).__name__} lacks them.")
            if not len(source):
                raise DataError("data holds no examples.")
            for leaf in jax.tree.leaves(self._contents(source)):
                fingerprint.update(repr((len(source), leaf.shape)).encode() + leaf.tobytes())
        examples = Concatenation(sources)
        return Dataset(pipeline=self, examples=examples, parts=examples.parts, fingerprint=fingerprint.hexdigest())

    def collator(self, dataset: Dataset, shards: int) -> Collate:
        whole = _Columns(self.data).arrays if isinstance(self.data, Mapping) and not self.transform else None

        def gather(numbers: Numbers) -> Tree:
            return (
                self._stack(dataset.examples, numbers) if whole is None else jax.tree.map(lambda x: x[numbers], whole)
            )

        def collate(numbers: Numbers) -> Batch:
            size = self.microbatch_size or len(numbers)
            pieces = [gather(numbers[start : start + size]) for start in range(0, len(numbers), size)]
            if len(pieces) == 1:
                return Batch(pieces[0])
            full = len(numbers) // size
            stacks = tuple(Stack.of(same, same[0], len(same)) for same in (pieces[:full], pieces[full:]) if same)
            return Batch(Microbatches(stacks=stacks, sample=pieces[0]))

        return collate

    def _contents(self, source: Any) -> Tree:
        """All of some arrays; of a source that may be slow to read, evenly spaced records."""
        if isinstance(source, _Columns) and not self.transform:
            return source.arrays
        return self._stack(source, range(0, len(source), -(-len(source) // _RECORDS_FINGERPRINTED)))

    def _stack(self, source: Any, numbers: Numbers) -> Tree:
        records = [source[number] for number in numbers]
        records = [_as_arrays(self.transform(record) if self.transform else record) for record in records]
        first = jax.tree.map(np.shape, records[0])
        for number, record in zip(numbers, records, strict=True):
            if (shapes := jax.tree.map(np.shape, record)) != first:
                raise DataError(f"record {number} has shapes {shapes}, and record {numbers[0]} has {first}.")
        return jax.tree.map(lambda *leaves: np.stack(leaves), *records)


class _Columns:
    """A dictionary of arrays as a sequence of records."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.arrays = _as_arrays(data)
        lengths = jax.tree.map(lambda array: len(array) if array.ndim else 0, self.arrays)
        if len(set(jax.tree.leaves(lengths))) != 1:
            raise DataError(f"the arrays in data must have one length, not {lengths}.")
        self._length = jax.tree.leaves(lengths)[0]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> Tree:
        return jax.tree.map(lambda array: array[number], self.arrays)


def _as_arrays(value: Any, name: str = "data") -> Tree:
    if isinstance(value, Mapping):
        return {key: _as_arrays(child, f"{name}.{key}") for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(_as_arrays(child, f"{name}[{index}]") for index, child in enumerate(value))
    try:
        array = np.asarray(value)
    except ValueError:
        raise DataError(f"{name} holds lists of unequal length. Pad them in `transform`.") from None
    if array.dtype.kind in "OSU":
        raise DataError(f"{name} is not numeric. Convert or drop it in `transform`.")
    return array
