"""What `streaming=True` adds to a token pipeline."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from trainer.data.encoding import Encoder
from trainer.data.example import Example, Tally
from trainer.data.feed import Batch
from trainer.data.sharing import Sharing
from trainer.data.sources import Files, Source
from trainer.data.streams.blocks import Blocks
from trainer.data.streams.cursors import opener
from trainer.data.streams.feed import DataStream, MakeBatch, StreamSource
from trainer.data.streams.windows import first_rows, sampled_rows
from trainer.errors import DataError


def start_of(source: Source, *, in_blocks: bool) -> Source:
    """A source of only the rows that are looked at before training. It is loaded and cached like any other."""
    open_at = opener(source.rows, source.format)
    if in_blocks and isinstance(source.rows, Files):
        return dataclasses.replace(source, rows=sampled_rows(open_at, Blocks(source.rows.paths, source.format).spread))
    return dataclasses.replace(source, rows=first_rows(open_at))


@dataclasses.dataclass(frozen=True)
class RecordStream(DataStream):
    """Encodes rows as they come, and packs the examples.

    Attributes:
        whole: The sources.
        first: The rows of each source that `start` was made from.
        in_blocks: Whether files are read in shuffled blocks.
    """

    whole: Sequence[Source]
    first: Sequence[Source]
    in_blocks: bool

    @property
    def largest_size(self) -> int:
        return self.start.pipeline.largest_size

    def sources(self) -> list[StreamSource]:
        sources, pipeline = [], self.start.pipeline
        if pipeline.num_workers and pipeline.source is not None:
            # Workers get the pipeline, and can't be sent an iterator.
            rows = [source.rows for source in self.first]
            pipeline = dataclasses.replace(pipeline, source=rows if pipeline.weights else rows[0])
        for whole, first in zip(self.whole, self.first, strict=True):
            encoder = pipeline.encoder(first.records())
            convert = functools.partial(_examples_of, dataclasses.replace(whole, rows=[]), encoder)
            if self.in_blocks and isinstance(whole.rows, Files):
                blocks = Blocks(whole.rows.paths, whole.format)
                sources.append(StreamSource(whole.rows, blocks.open_at, convert, in_blocks=True))
            else:
                sources.append(StreamSource(whole.rows, opener(whole.rows, whole.format), convert))
        return sources

    def batch_maker(self, shards: int, blanks: Mapping[str, np.ndarray], sharing: Sharing) -> MakeBatch:
        start = self.start
        assert start.sizes is not None
        like = start.examples[start.numbers[0]]
        added = {**blanks, "example_ids": np.int32(0)}
        batcher = start.pipeline.batcher(like.with_values(**added), start.sizes[start.numbers], shards)
        batcher = batcher.suited_to(
            start.trial_updates(start.examples.__getitem__), sharing, start.pipeline.spare_tokens
        )

        def make(examples: Sequence[Example]) -> Batch:
            for example in examples:
                if odd := {*example.tokens, *example.values} ^ {*like.tokens, *like.values}:
                    names = ", ".join(sorted(odd))
                    raise DataError(f"{example.info['origin']}: {names} must be given for every row or none.")
            return batcher([example.with_values(**added) for example in examples])

        return make


def _examples_of(
    source: Source, encoder: Encoder, item: object, origin: str, rng: np.random.Generator | None, tally: Tally
) -> list[Example]:
    if (record := source.record_of(item, origin, tally, rng)) is None:
        return []
    return [
        dataclasses.replace(example, info={**example.info, "origin": record.origin})
        for example in encoder(record, tally)
    ]
