"""Measures of predicted spans: named entities, and answers. They keep rows on the host, so they suit evaluators."""

import collections
import dataclasses
import re
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.keys import Key
from trainer.core.states import Collected
from trainer.errors import ConfigError
from trainer.metrics.base import Metric
from trainer.tokens.batch import TokenBatch
from trainer.tokens.scores import IGNORE_INDEX

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EntityF1(Metric):
    """The `f1`, `precision` and `recall` of whole entities, counted as CoNLL's script does.

    The windows of a sentence that `Tagging` has split are joined first, so an entity that crosses them counts once.

    Attributes:
        label_names: Tags such as `B-PER`, `I-PER` and `O`. A tag with no such prefix makes each word an entity.
        logits: The score of each tag at each token, `[R, W, tags]`.
        batch: A packed batch with `labels` and `example_ids`.
    """

    label_names: Sequence[str]
    logits: Key = "preds.logits"
    batch: Key = "batch"

    def __post_init__(self) -> None:
        if all(name.isdecimal() for name in self.label_names):
            raise ConfigError(
                "the tags are numbers, so no entity can be told. Name them in order: train_ds.labels=[O,...]."
            )

    def get_state(self, logits: jax.Array, batch: TokenBatch) -> Collected:
        labels = batch["labels"]
        return Collected.of(
            (labels != IGNORE_INDEX) | ((batch["positions"] == 0) & (batch["segment_ids"] != 0)),
            number=jnp.take_along_axis(batch["example_ids"], jnp.maximum(batch["segment_ids"] - 1, 0), axis=-1),
            true=labels,
            predicted=jnp.where(labels == IGNORE_INDEX, labels, logits.argmax(-1)),
        )

    def compute(self, state: Collected, examples: Sequence[Any]) -> dict[str, float]:
        rows = state.rows()
        tags: dict[str, list[str]] = {"true": [], "predicted": []}
        previous = None
        for place in np.argsort(rows["number"], kind="stable"):
            number = int(rows["number"][place])
            is_first_token = rows["true"][place] == IGNORE_INDEX
            # An example's first token has no label, and stands for an O that keeps sentences apart.
            if not (is_first_token and previous == number - 1 and examples[number].info.get("continues")):
                for side, found in tags.items():
                    found.append("O" if is_first_token else self.label_names[rows[side][place]])
            previous = number
        true, predicted = entities(tags["true"]), entities(tags["predicted"])
        right = len(true & predicted)
        return {
            "f1": 2 * right / max(1, len(true) + len(predicted)),
            "precision": right / max(1, len(predicted)),
            "recall": right / max(1, len(true)),
        }


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """The kind, first and last word of each entity in BIO, BIOES or BILOU tags."""
    found: list[tuple[str, int, int]] = []
    open_kind = None
    for place, tag in enumerate(tags):
        role, kind = (tag[0], tag[2:]) if re.match("[BIESLU]-", tag) else ("S", tag)
        if role in "IEL" and kind == open_kind:
            found[-1] = (kind, found[-1][1], place)
        elif tag != "O":
            found.append((kind, place, place))
        open_kind = kind if role in "BI" else None
    return set(found)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnswerMatch(Metric):
    """SQuAD's `exact_match` and `f1`, from 0 to 1, for the best span in any window of each of the `Questions`.

    If the data has questions with no answer, then no answer is predicted for a question when the first token of each of
    its windows scores above the best span.

    Attributes:
        start_logits: The score of each token as the start of the answer.
        end_logits: The score of each token as the end of the answer.
        batch: A batch of `Questions`.
        max_answer_tokens: The length of the longest span that is considered.
    """

    start_logits: Key = "preds.start_logits"
    end_logits: Key = "preds.end_logits"
    batch: Key = "batch"
    max_answer_tokens: int = 30

    def get_state(self, start_logits: jax.Array, end_logits: jax.Array, batch: TokenBatch) -> Collected:
        starts = jnp.arange(start_logits.shape[-1])[:, None]
        ends = starts + jnp.arange(self.max_answer_tokens)
        first, stop = (batch["context_span"][..., side, None, None] for side in (0, 1))
        scores = start_logits[..., None] + end_logits[..., jnp.minimum(ends, len(starts) - 1)]
        scores = jnp.where((starts >= first) & (ends < stop), scores, -jnp.inf).reshape(*scores.shape[:-2], -1)
        start, more = jnp.divmod(scores.argmax(-1), self.max_answer_tokens)
        return Collected.of(
            batch["example_mask"],
            number=batch["example_ids"],
            start=start - first[..., 0, 0],
            more=more,
            score=scores.max(-1),
            null_score=start_logits[..., 0] + end_logits[..., 0],
        )

    def compute(self, state: Collected, examples: Sequence[Any]) -> dict[str, float]:
        windows = collections.defaultdict(list)
        answers = {}
        rows = state.rows()
        names = ("number", "start", "more", "score", "null_score")
        for number, start, more, score, null_score in zip(*(rows[name] for name in names), strict=True):
            info = examples[number].info
            text = info["text"][info["offsets"][start, 0] : info["offsets"][start + more, 1]]
            windows[info["question"]].append((score, null_score, text))
            answers[info["question"]] = info["answers"]
        may_abstain = not all(answers.values())
        results = []
        for question, candidates in windows.items():
            score, _, text = max(candidates)
            if may_abstain and min(null for _, null, _ in candidates) > score:
                text = ""
            results.append(np.max([answer_scores(text, answer) for answer in answers[question] or [""]], axis=0))
        return dict(zip(("exact_match", "f1"), np.mean(results, axis=0), strict=True))


def answer_scores(predicted: str, answer: str) -> tuple[float, float]:
    """Exact match and F1 over words, regardless of case, punctuation and articles."""
    ours, theirs = (
        re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split() for text in (predicted, answer)
    )
    shared = (collections.Counter(ours) & collections.Counter(theirs)).total()
    f1 = 2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0
    return float(ours == theirs), f1
