"""Questions whose answers are spans of a context."""

import dataclasses
import functools
import hashlib
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.example import Example, Tally
from trainer.data.predictors import Output, Prediction, softmax
from trainer.data.readers import Record
from trainer.data.readers.record import folded
from trainer.data.tasks.bert import ROW_TOKENS, Framing, check_max_length
from trainer.data.token_pipeline import TokenPipeline
from trainer.errors import ConfigError, DataError

_MOST_ANSWER_TOKENS = 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Questions(TokenPipeline):
    """Reads `question`, `context`, and SQuAD's `answers` or one `answer`. With no answer, a question has none.

    A long context becomes several examples, its windows. One that lacks the first answer points at its first token.

    Attributes:
        overlap: The tokens that one window shares with the next, but at most half a window.
    """

    grouped_by: ClassVar[str] = "context"

    max_length: int = 384
    microbatch_tokens: int = ROW_TOKENS
    overlap: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_length(self.max_length)
        if self.overlap < 0:
            raise ConfigError(f"overlap must be 0 or more, not {self.overlap}.")

    @functools.cached_property
    def framing(self) -> Framing:
        """The part that tokenizes texts and adds the special tokens around them."""
        return Framing(self.loaded_tokenizer)

    def load(self) -> Dataset:
        """The fingerprint leaves out which file a question is in, so a run goes on after its data has moved."""
        dataset, contents = super().load(), hashlib.sha256()
        for example in dataset.examples:
            for column in (*example.tokens.values(), *example.values.values()):
                contents.update(column.tobytes())
            contents.update(ascii((example.info.get("text"), example.info.get("answers"))).encode())
        return dataclasses.replace(dataset, fingerprint=contents.hexdigest())

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        return (example for example, _ in self._windows(record, tally, labelled=True))

    def encode_input(self, record: Record, tally: Tally) -> Iterable[Example]:
        for example, start in self._windows(record, tally, labelled=False):
            yield dataclasses.replace(example, info={**example.info, "start": start})

    def read_prediction(self, outputs: Sequence[Output]) -> Prediction:
        """Chooses the best span in any window, as `AnswerMatch` does."""
        spans = [_best_span(output) for output in outputs]
        logit, _, prediction = max(spans, key=lambda span: span[0])
        return prediction | {"has_answer": min(null_logit for _, null_logit, _ in spans) <= logit}

    def _windows(self, record: Record, tally: Tally, *, labelled: bool) -> Iterable[tuple[Example, int]]:
        """Each window of the context, and the character that it starts at."""
        context, question = record.text("context"), self.framing.pieces(record.text("question"))
        answers = _answers(record, context) if labelled else []
        for_texts = self.max_length - self.framing.size(2)
        if len(question) > (most := for_texts // 2):
            tally.count(f"have their question cut to half of max_length={self.max_length}")
            question = question[:most]
        encoded = self.loaded_tokenizer.hf(
            context, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, offsets = encoded["input_ids"], np.array(encoded["offset_mapping"], np.int32).reshape(-1, 2)
        if not ids:
            raise DataError("the context is empty.")
        # Some tokenizers count the space before a word as a part of its token. An answer doesn't start with it.
        offsets[:, 0] = [end - len(context[start:end].lstrip()) for start, end in encoded["offset_mapping"]]
        span = np.empty(0, int)
        for text, start in answers[:1]:
            span = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < start + len(text)))
        room, skip = for_texts - len(question), len(question) + self.framing.size(2) - 1
        overlap = min(self.overlap, room // 2)
        starts = range(0, max(1, len(ids) - overlap), room - overlap)
        holds = [bool(len(span)) and first <= span[0] and span[-1] < first + room for first in starts]
        if len(starts) > 1:
            tally.count(f"have a context that is split into windows of max_length={self.max_length}")
        if labelled and not any(holds):
            tally.count("have an answer that no window holds whole" if answers else "have no answer")
        for first, has_answer in zip(starts, holds, strict=True):
            window = offsets[first : first + room]
            start_at, end_at = span[[0, -1]] - first + skip if has_answer else (0, 0)
            places = {"start_positions": start_at, "end_positions": end_at, "context_span": (skip, skip + len(window))}
            example = Example(
                tokens=self.framing.frame(question, ids[first : first + room]),
                values={name: np.array(value, np.int32) for name, value in places.items()},
                info={
                    "question": record.origin,
                    "answers": [text for text, _ in answers],
                    "text": context[window[0, 0] : window[-1, 1]],
                    "offsets": window - window[0, 0],
                },
                group=context,
            )
            yield example, int(window[0, 0])

    def show(self, example: Example) -> str:
        ids, start, end = (
            example.tokens["input_ids"],
            example.values["start_positions"],
            example.values["end_positions"],
        )
        return f"{self.decode(ids[:start])} ⟦{self.decode(ids[start : end + 1])}⟧ {self.decode(ids[end + 1 :])}".strip()


def _best_span(output: Output) -> tuple[float, float, Prediction]:
    """The summed logits of a window's best span and of "no answer", and that span as a prediction."""
    example = output.example
    starts, ends = (output.for_example(f"preds.{side}_logits")[: example.size] for side in ("start", "end"))
    places = np.arange(*example.values["context_span"])
    lengths = places - places[:, None]
    logits = np.where((lengths >= 0) & (lengths < _MOST_ANSWER_TOKENS), starts[places, None] + ends[places], -np.inf)
    first, last = np.unravel_index(logits.argmax(), logits.shape)
    start, end = int(example.info["offsets"][first, 0]), int(example.info["offsets"][last, 1])
    prediction = {
        "answer": example.info["text"][start:end],
        "start": example.info["start"] + start,
        "end": example.info["start"] + end,
        "score": float(softmax(starts)[places[first]] * softmax(ends)[places[last]]),
    }
    return float(logits[first, last]), float(starts[0] + ends[0]), prediction


def _answers(record: Record, context: str) -> list[tuple[str, int]]:
    """Each answer's text, and where in the context it starts."""
    given: Any
    if not record.has("answers") and "answer" in map(folded, record.values):
        start = int(record.number("answer_start")) if record.has("answer_start") else None
        given = [(text, start)] if record.has("answer") and (text := record.text("answer")).strip() else []
    else:
        given = _listed(record.get("answers"))
    answers = []
    for text, start in given:
        start = context.find(text) if start is None else start
        if not text.strip() or start < 0 or not context.startswith(text, start):
            found = f"at {start}, but at {context.find(text)}" if text.strip() and text in context else "anywhere"
            raise DataError(f"the answer {reprlib.repr(text)} is not in its context {found}.")
        answers.append((text, start))
    return answers


def _listed(answers: Any) -> list[tuple[str, int | None]]:
    try:
        if isinstance(answers, Mapping) and isinstance(answers["text"], str):
            answers = [answers]
        if isinstance(answers, Mapping):
            starts = answers.get("answer_start") or [None] * len(answers["text"])
            pairs = list(zip(answers["text"], starts, strict=True))
        else:
            pairs = [(a, None) if isinstance(a, str) else (a["text"], a.get("answer_start")) for a in answers]
        if not isinstance(answers, str) and all(isinstance(t, str) and isinstance(s, int | None) for t, s in pairs):
            return pairs
    except (KeyError, TypeError, ValueError):
        pass
    expected = '{"text": [...], "answer_start": [...]} or a list of texts'
    raise DataError(f"column 'answers' should be {expected}, not {reprlib.repr(answers)}.")
