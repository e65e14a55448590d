"""What `streaming=True` adds to a token pipeline."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.encoding import Encoder
from trainer.data.example import Example, Tally
from trainer.data.feed import Batch
from trainer.data.sources import Files, Source
from trainer.data.streams.blocks import Blocks
from trainer.data.streams.cursors import opener
from trainer.data.streams.feed import Part, StreamFeed
from trainer.data.streams.windows import first_rows, sampled_rows
from trainer.errors import DataError


def start_of(source: Source, *, in_blocks: bool) -> Source:
    """A source of only the rows that are looked at before training. It is loaded and cached like any other."""
    open_at = opener(source.rows, source.format)
    if in_blocks and isinstance(source.rows, Files):
        return dataclasses.replace(source, rows=sampled_rows(open_at, Blocks(source.rows.paths, source.format).spread))
    return dataclasses.replace(source, rows=first_rows(open_at))


def stream_feed(start: Dataset, sources: Sequence[Source], first: Sequence[Source], *, in_blocks: bool) -> StreamFeed:
    """Streams the whole `sources`. `start` holds the examples of their `first` rows."""
    parts, pipeline = [], start.pipeline
    if pipeline.num_workers and pipeline.source is not None:  # Workers get the pipeline, and can't be sent an iterator.
        pipeline = dataclasses.replace(
            pipeline, source=[each.rows for each in first] if pipeline.weights else first[0].rows
        )
    for source, its_start in zip(sources, first, strict=True):
        encoder = pipeline.encoder(its_start.records())
        convert = functools.partial(_examples_of, dataclasses.replace(source, rows=[]), encoder)
        if in_blocks and isinstance(source.rows, Files):
            parts.append(Part(source.rows, Blocks(source.rows.paths, source.format).open_at, convert, in_blocks=True))
        else:
            parts.append(Part(source.rows, opener(source.rows, source.format), convert))
    return StreamFeed(start, parts, functools.partial(_batch_maker, start))


def _examples_of(
    source: Source, encoder: Encoder, item: Any, origin: str, rng: np.random.Generator | None, tally: Tally
) -> list[Example]:
    if (record := source.record_of(item, origin, tally, rng)) is None:
        return []
    return [dataclasses.replace(each, info={**each.info, "origin": record.origin}) for each in encoder(record, tally)]


def _batch_maker(start: Dataset, shards: int, blanks: dict[str, np.ndarray]) -> Callable[[Sequence[Example]], Batch]:
    assert start.sizes is not None
    like = start.examples[start.numbers[0]]
    added = {**blanks, "example_ids": np.int32(0)}
    batcher = start.pipeline.batcher(like.with_values(**added), start.sizes[start.numbers], shards)

    def make(examples: Sequence[Example]) -> Batch:
        for example in examples:
            if odd := {*example.tokens, *example.values} ^ {*like.tokens, *like.values}:
                raise DataError(
                    f"{example.info['origin']}: {', '.join(sorted(odd))} must be given for every row or none."
                )
        return batcher([example.with_values(**added) for example in examples])

    return make
