"""Documents for plain language modelling."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import ClassVar

from trainer.data.chat.messages import looks_like_chat
from trainer.data.chat.pretokenized import read_sequence
from trainer.data.chat.splitting import stream_with_eos
from trainer.data.example import Example, Tally
from trainer.data.predictors import Predictor, generating_predictor
from trainer.data.readers import Record
from trainer.data.runner import Runner
from trainer.data.tasks.chat_encoder import encode_prompt
from trainer.data.token_pipeline import TokenPipeline
from trainer.tokens.layout import sequence_layout


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text(TokenPipeline):
    """Reads the `text` column, ends it with EOS and cuts it into windows of at most `max_length` tokens.

    Each window starts on the last token of the one before, so every token but a document's first is a target once.
    Windows are held out one by one, which lets a file that is a single document give a held-out set.

    Example:
        >>> len(trainer.data.Text(source=[{"text": "abcdefgh"}], max_length=5, batch_size=1).dataset)
        2
    """

    grouped_by: ClassVar[str] = "window"
    is_seq2seq: ClassVar[bool] = False

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        tokens = self._tokens(record, tally)
        window = list(itertools.islice(tokens, self.max_length))
        if len(window) < 2:
            tally.count("dropped: no text")
        while len(window) > 1:
            ids, is_target = zip(*window, strict=True)
            if any(is_target[1:]):
                columns = sequence_layout(ids, is_target)
                yield Example(tokens=columns, group=hashlib.sha256(columns["input_ids"].tobytes()).hexdigest())
            else:
                tally.count("windows were dropped: no token to train on")
            window = [window[-1], *itertools.islice(tokens, self.max_length - 1)]

    def predictor(self, model: Runner) -> Predictor:
        def prompt_ids(record: Record, tally: Tally) -> list[int]:
            record = self._transformed(record)
            return encode_prompt(self.loaded_tokenizer, record.text("prompt" if record.has("prompt") else "text"))

        return dataclasses.replace(generating_predictor(model, self.loaded_tokenizer, prompt_ids), column="text")

    def _stop_ids(self) -> list[int]:
        eos_id = self.loaded_tokenizer.eos_id
        return [] if eos_id is None else [eos_id]

    def _tokens(self, record: Record, tally: Tally) -> Iterator[tuple[int, bool]]:
        """Each id of the document, and whether it is a target."""
        if not record.has("text") and record.has("input_ids"):
            return zip(*read_sequence(record, self.loaded_tokenizer), strict=True)
        text = record.text("text")
        if looks_like_chat(text):
            tally.count("have messages as their text, which are trained as written; SFT reads them as a chat")
        return zip(stream_with_eos(self.loaded_tokenizer, text) if text.strip() else (), itertools.repeat(True))
