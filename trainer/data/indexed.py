"""The feed over a table of examples. Its position is one number, so resuming replays nothing."""

import dataclasses
import itertools
from collections.abc import Iterator

from trainer.data.dataset import Dataset
from trainer.data.feed import Batch, Feed, Launch
from trainer.data.transforms import contents_digest
from trainer.data.workers import in_workers
from trainer.system import files

_CONSUMED = "examples_consumed"
_DRAWS_FINGERPRINTED = 32


class IndexedFeed(Feed):
    def __init__(self, dataset: Dataset, num_workers: int = 0) -> None:
        pipeline = dataset.pipeline
        order = (pipeline.batch_size, pipeline.shuffle and pipeline.seed + 1, tuple(map(float, pipeline.weights or ())))
        self.batch_size, self.length, self.examples = pipeline.batch_size, len(dataset), dataset.examples
        self.fingerprint = files.digest(dataset.selection, order)
        if dataset.is_random:  # Random transforms are known by what they draw.
            indexes = dataset.numbers[:_DRAWS_FINGERPRINTED] + len(dataset.examples)
            self.fingerprint = files.digest(self.fingerprint, contents_digest([dataset.examples[i] for i in indexes]))
        self._dataset, self._num_workers = dataset, num_workers

    def batches(self, launch: Launch) -> Iterator[Batch]:
        dataset, size, start = self._dataset, self.batch_size, launch.position.get(_CONSUMED, 0)
        # Columns are computed for the batches from the run's start, so that they don't depend on where it was stopped.
        count, offset = divmod(start + launch.updates * size, size)  # The batch size may have been changed.
        blocks = dataset.updates(offset)[:count] if launch.updates else []
        collate = dataset.pipeline.prepare(dataset, blocks, launch.model).collator(launch.model.shards)
        updates = dataset.updates(start)
        if self._num_workers and launch.updates:
            batches = in_workers(updates[: launch.updates].map(collate), self._num_workers)
        else:
            batches = (collate(updates[index]) for index in itertools.count())
        return (
            dataclasses.replace(batch, resume_at={_CONSUMED: start + count * size})
            for count, batch in enumerate(batches, start=1)
        )
