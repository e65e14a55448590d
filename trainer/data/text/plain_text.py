"""Documents for plain language modelling."""

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import ClassVar

from etils import epath

from trainer.data.example import Example, Tally
from trainer.data.readers import Record
from trainer.data.text.causal import sequence_layout
from trainer.data.text.exporting import export_tokenizer
from trainer.data.text.splitting import encode_with_eos
from trainer.data.token_pipeline import TokenPipeline

__all__ = ["Text"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text(TokenPipeline):
    """The `text` column, ended with EOS and cut into windows of at most `max_length` tokens.

    Each window starts on the last token of the one before, so every token but a document's first is a target once.
    Windows are held out one by one, which lets a file that is a single document give a held-out set.
    """

    grouped_by: ClassVar[str] = "window"

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        text = record.text("text")
        ids = encode_with_eos(self.loaded_tokenizer, text) if text.strip() else []
        if len(ids) < 2:
            tally.count("dropped: no text")
        for start in range(0, len(ids) - 1, self.max_length - 1):
            tokens = sequence_layout(ids[start : start + self.max_length])
            yield Example(tokens=tokens, group=hashlib.sha256(tokens["input_ids"].tobytes()).hexdigest())

    def export(self, folder: epath.Path) -> None:
        eos_id = self.loaded_tokenizer.eos_id
        export_tokenizer(self, folder, [] if eos_id is None else [eos_id])
