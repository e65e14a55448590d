"""The log-likelihoods of continuations, laid out so that what they start with alike is computed once."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import jax
import numpy as np

from trainer.core.context import Context
from trainer.core.microbatches import each_microbatch
from trainer.data.example import Example
from trainer.data.layouts.batcher import Batcher
from trainer.data.layouts.rows import Arrays, PackedRows
from trainer.data.runner import Runner
from trainer.data.token_pipeline import TokenPipeline
from trainer.errors import TrainingError
from trainer.tokens.layout import group_layout
from trainer.tokens.scores import IGNORE_INDEX

_QUESTIONS_PACKED_TOGETHER = 512  # For each device. Only the last row of so many is partly empty.


@dataclasses.dataclass(frozen=True)
class Continuation:
    """Tokens to score after a context. Those of one `question` lie in one row, behind one copy of their context."""

    context: tuple[int, ...]
    tokens: tuple[int, ...]
    question: Hashable


class Likelihoods:
    """Packs continuations into microbatches once, and scores them with any weights."""

    def __init__(self, continuations: Sequence[Continuation], model: Runner, rows_like: TokenPipeline) -> None:
        """The rows are as wide as those of the pipeline `rows_like` may be."""
        self._count = len(continuations)
        examples = list(_examples(continuations, model.sharing.length_switches))
        self.microbatches = list(_microbatches(examples, model, rows_like)) if examples else []

    def __call__(self, model: Runner, on_progress: Callable[[int], None]) -> list[tuple[float, bool]]:
        """Returns each continuation's log-likelihood, and whether greedy decoding would write it."""
        totals, misses = np.zeros(self._count), np.zeros(self._count, int)
        for done, microbatch in enumerate(self.microbatches, 1):
            log_probs, likeliest = model.apply(microbatch, read_scores)
            scored = microbatch["labels"] != IGNORE_INDEX
            numbers = microbatch["continuation"][scored]
            np.add.at(totals, numbers, log_probs[scored])
            np.add.at(misses, numbers, likeliest[scored] != microbatch["labels"][scored])
            on_progress(done)
        if not np.isfinite(totals).all():  # The tasks would take the first choice for the model's answer.
            raise TrainingError("Can't score: the model's logits are not finite. If it is in float16, try bfloat16.")
        return list(zip(totals.tolist(), (misses == 0).tolist(), strict=True))


def read_scores(context: Context) -> tuple[jax.Array, jax.Array]:
    return context.preds.scores.log_prob, context.preds.scores.argmax


def _examples(continuations: Iterable[Continuation], length_switches: Sequence[int]) -> Iterator[Example]:
    """Gives an example for each question: a prompt with a branch for each continuation.

    Unlike in training, a label lies at the token that predicts it. So a branch runs from the context's last token to
    the continuation's last but one, and a sequence may have one token more than the model has positions.
    """
    questions: dict[Hashable, dict[int, Continuation]] = collections.defaultdict(dict)
    for number, each in enumerate(continuations):
        # A model may rotate all of a long sequence differently, its context too.
        switches_passed = sum(len(each.context) + len(each.tokens) - 1 > switch for switch in length_switches)
        questions[each.question, each.context, switches_passed][number] = each
    for choices in questions.values():
        *prompt, last = next(iter(choices.values())).context
        targets = [each.tokens for each in choices.values()]
        columns = group_layout(prompt, [(last, *tokens[:-1]) for tokens in targets])
        columns["labels"][len(prompt) :] = np.concatenate(targets)
        columns["lookback"][:] = 0
        columns["continuation"] = np.array([0, *choices], np.int32)[columns["branch_ids"]]
        yield Example(tokens=columns)


def _microbatches(examples: Sequence[Example], model: Runner, rows_like: TokenPipeline) -> Iterator[Arrays]:
    """Packs the examples as a run packs its updates: as trees, which share few-shot examples and instructions."""
    layout, size = PackedRows(), min(len(examples), _QUESTIONS_PACKED_TOGETHER * model.shards)
    sizes = np.array([example.size for example in examples])
    limit, max_length = rows_like.microbatch_tokens, int(sizes.max())
    packer = layout.packer(sizes, model.shards, batch_size=size, limit=limit, max_length=max_length)
    batcher = Batcher(packer=packer, pack=layout.pack, token_mask=layout.token_mask, like=examples[0])
    batches = [examples[start : start + size] for start in range(0, len(examples), size)]
    batcher = batcher.suited_to(batches, model.sharing, rows_like.spare_tokens)
    for batch in batches:
        for microbatch in each_microbatch(batcher(batch).arrays):
            yield {name: column.copy() for name, column in microbatch.items()}  # A view would keep its whole stack.
