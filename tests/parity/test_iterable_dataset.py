"""Streams over the `IterableDataset` of `datasets`."""

import itertools

import pytest

from trainer.data import Stream
from trainer.data.streams.cursors import opener
from trainer.errors import ConfigError

datasets = pytest.importorskip("datasets")


@pytest.fixture
def rows():
    return datasets.Dataset.from_dict({"n": range(30)}).to_iterable_dataset(num_shards=3)


def test_going_on_from_a_place_leaves_the_next_pass_whole(rows):
    open_at = opener(rows)
    cursor = open_at(None, None)
    list(itertools.islice(cursor, 12))
    assert [row["n"] for row in open_at(cursor.place(), None)] == list(range(12, 30))
    assert [row["n"] for row in open_at(None, None)] == list(range(30))


def test_a_shuffle_buffer_is_refused_wherever_it_is(rows):
    shuffled = rows.shuffle(seed=0, buffer_size=8)
    assert next(iter(Stream(data=rows.map(lambda row: row), batch_size=2, shuffle=False)))["n"].tolist() == [0, 1]
    for source in (shuffled, shuffled.map(lambda row: row).take(20), datasets.interleave_datasets([rows, shuffled])):
        with pytest.raises(ConfigError, match=r"Leave out its `\.shuffle\(\)`"):
            iter(Stream(data=source, batch_size=2))
