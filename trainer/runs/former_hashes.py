"""The hashes that earlier releases gave to the same data. Unlike the rest of a migration, they need the data itself."""

import contextlib
import dataclasses
from collections.abc import Mapping

from trainer.data import Dataset, Feed, InMemory, Questions
from trainer.data.streams.feed import StreamFeed
from trainer.errors import DataError


def former_hashes(feed: Feed, by_split: Mapping[str, Dataset]) -> dict[str, str]:
    """Today's hashes of a run's data, by the ones that an earlier release would have recorded."""
    hashes: dict[str, str] = {}
    fingerprints: dict[str, str] = {}
    for split, dataset in by_split.items():
        if dataset.fingerprint not in fingerprints:  # A held-out share has that of the training data, which is first.
            fingerprints[dataset.fingerprint] = _former_fingerprint(dataset)
        former = dataclasses.replace(dataset, fingerprint=fingerprints[dataset.fingerprint])
        if split != "train":
            hashes[former.selection] = dataset.selection
        elif isinstance(feed, StreamFeed):  # A stream was known by the sizes of its files, and not by their contents.
            hashes |= {feed.fingerprint_with(name): feed.fingerprint for name in feed.rows_names}
        elif former.fingerprint != dataset.fingerprint:
            hashes[former.pipeline.feed(former).fingerprint] = feed.fingerprint
    return hashes


def _former_fingerprint(dataset: Dataset) -> str:
    pipeline = dataset.pipeline
    with contextlib.suppress(DataError):  # An iterator can't be read again.
        if isinstance(pipeline, Questions):  # The hash covered the name of each question's file.
            return super(Questions, pipeline).load().fingerprint
        if isinstance(pipeline, InMemory):  # It covered only a sample of a long list.
            return pipeline._table_of(pipeline._open_all()).fingerprint
    return dataset.fingerprint
