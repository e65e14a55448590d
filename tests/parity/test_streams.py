"""Streams over the `datasets` library."""

import itertools
import json

import pytest

from trainer.data import Text
from trainer.data.streams.cursors import opener
from trainer.data.streams.windows import Place, shuffled_rows

datasets = pytest.importorskip("datasets")


def iterable():
    return datasets.Dataset.from_dict({"text": [f"row {n}" for n in range(23)]}).to_iterable_dataset(num_shards=3)


@pytest.mark.parametrize("change", [lambda rows: rows, lambda rows: rows.map(lambda row: {"text": row["text"] + "!"})])
def test_an_iterable_dataset_resumes_from_its_own_state(change):
    rows = list(itertools.islice(shuffled_rows(opener(change(iterable())), Place(), 5, [0]), 50))
    assert len({row.item["text"] for row in rows[:23]}) == len({row.item["text"] for row in rows[23:46]}) == 23
    for stop in (3, 7, 16, 22, 30):
        place = Place(*json.loads(json.dumps(rows[stop].place)))
        again = itertools.islice(shuffled_rows(opener(change(iterable())), place, 5, [0]), 50 - stop)
        assert [row.item for row in again] == [row.item for row in rows[stop:]]


def test_a_text_pipeline_streams_an_iterable_dataset():
    batch = next(iter(Text(source=iterable(), streaming=True, batch_size=4, max_length=16)))
    assert sum(int(stack.arrays["example_mask"].sum()) for stack in batch.stacks) == 4
