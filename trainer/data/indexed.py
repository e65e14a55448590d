"""The feed over a table of examples. Its position is one number, so resuming replays nothing."""

import dataclasses
import itertools
from collections.abc import Iterator

from trainer.data.dataset import Dataset
from trainer.data.feed import Batch, Feed, Launch
from trainer.system import files

_CONSUMED = "examples_consumed"


class IndexedFeed(Feed):
    def __init__(self, dataset: Dataset) -> None:
        pipeline = dataset.pipeline
        order = (pipeline.batch_size, pipeline.shuffle and pipeline.seed + 1, tuple(map(float, pipeline.weights or ())))
        self.batch_size, self.length, self.examples = pipeline.batch_size, len(dataset), dataset.examples
        self.fingerprint = files.digest(dataset.selection, order)
        self._dataset = dataset

    def batches(self, launch: Launch) -> Iterator[Batch]:
        dataset, size, start = self._dataset, self.batch_size, launch.position.get(_CONSUMED, 0)
        # Columns are computed for the batches from the run's start, so that they don't depend on where it was stopped.
        count, offset = divmod(start + launch.updates * size, size)  # The batch size may have been changed.
        blocks = dataset.updates(offset)[:count] if launch.updates else []
        collate = dataset.pipeline.prepare(dataset, blocks, launch.model).collator(launch.model.shards)
        updates = dataset.updates(start)
        return (
            dataclasses.replace(collate(updates[index]), resume_at={_CONSUMED: start + (index + 1) * size})
            for index in itertools.count()
        )
