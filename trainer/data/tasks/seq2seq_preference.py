"""Preference pairs for an encoder-decoder. `seq2seq.py` describes the columns."""

import dataclasses

import numpy as np

from trainer.data.tasks.preference import PairEncoder, Preference
from trainer.data.tasks.seq2seq import EncoderDecoderPipeline, Seq2SeqEncoder, seq2seq_columns


class _PairEncoder(Seq2SeqEncoder, PairEncoder):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seq2SeqPreference(EncoderDecoderPipeline, Preference):
    """Preference pairs for an encoder-decoder. A prompt and each completion are tokenized as in `Seq2Seq`.

    As in `Preference`, `max_length` limits the prompt plus one completion.
    """

    _encoder_class = _PairEncoder

    def pair_tokens(self, prompt: list[int], chosen: list[int], rejected: list[int]) -> dict[str, np.ndarray]:
        return seq2seq_columns(prompt, chosen, rejected)
