"""An example as the bytes that the cache holds."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import serialization

from trainer.data.example import Example, Tally

_LEAST_SPARSE_LENGTH = 256


class Entry(NamedTuple):
    """What the cache needs of one example. Making it is much of the work, so it is done where the example is made."""

    plain: bytes
    """Runs know their data by the hash of these bytes, so they must never change."""
    stored: bytes
    columns: list[str]
    size: int
    group: str
    row: int
    origin: str


def entry_of(example: Example, tally: Tally) -> Entry:
    """Serializes an example of the row that `tally` is at."""
    whole, columns = _serialize(example, example.values), sorted([*example.tokens, *example.values])
    stored, plain = _serialize_sparsely(example) or whole, whole
    if "continues" in example.info:  # That follows from the rows, so it makes no difference to a run's data.
        info = {name: value for name, value in example.info.items() if name != "continues"}
        plain = _serialize(dataclasses.replace(example, info=info), example.values)
    return Entry(plain, stored, columns, example.size, example.group, tally.rows - 1, tally.origin)


def example_in(stored: bytes) -> Example:
    fields = serialization.msgpack_restore(stored)
    for name, sparse in fields.pop("sparse", {}).items():
        fields["values"][name] = np.zeros(sparse["length"], sparse["entries"].dtype)
        fields["values"][name][sparse["places"]] = sparse["entries"]
    return Example(**fields)


def _serialize(example: Example, values: Mapping[str, Any], **more: Any) -> bytes:
    # `asdict` is for any dataclasses in `info`. It would copy the arrays too, which takes longer than writing them.
    info = dataclasses.asdict(Example(tokens={}, info=example.info))["info"] if example.info else {}
    fields = {"tokens": dict(example.tokens), "values": dict(values), "info": info, "group": ""}
    return serialization.msgpack_serialize(fields | more)


def _serialize_sparsely(example: Example) -> bytes | None:
    """With only the nonzero entries of long values that have few, such as 3 labels of 10,000. None if there is none."""
    sparse = {}
    for name, value in example.values.items():
        is_long = isinstance(value, np.ndarray) and value.ndim == 1 and len(value) >= _LEAST_SPARSE_LENGTH
        if is_long and len(places := np.flatnonzero(value != 0)) < len(value) / 16:
            sparse[name] = {"length": len(value), "places": places, "entries": value[places]}
    if not sparse:
        return None
    dense = {name: value for name, value in example.values.items() if name not in sparse}
    return _serialize(example, dense, sparse=sparse)
