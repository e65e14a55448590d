"""Next-token losses, over text or over a mix of text and discrete image tokens."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from trainer.core.keys import Key
from trainer.core.states import State
from trainer.errors import ConfigError
from trainer.losses.base import Columns, Loss, SumOfParts, column, entry, is_array, spread
from trainer.losses.configured import ExamplesInRows, TokenLoss
from trainer.losses.cross_entropy import (
    DEFAULTS,
    LossConfig,
    cross_entropy,
    for_shifted_labels,
    has_predecessor,
    mean_over_examples,
    pad_front,
    score_labels,
    score_next_tokens,
)
from trainer.tokens.scores import IGNORE_INDEX, TokenScores


@dataclasses.dataclass(frozen=True, kw_only=True)
class CausalLM(TokenLoss):
    """The next-token cross-entropy. It logs `accuracy`, `z_loss` and `weight_sum`.

    The labels are not shifted: each target position holds its own token's id. A `mask` gives weights over the labels.

    Attributes:
        preds: The key of a decoder's output with `scores`, or of logits `[B, T, V]`, bare or under the name `logits`.

    Example:
        >>> train_losses = {"lm": trainer.losses.CausalLM()}
    """

    takes_trees = True

    preds: Key = "preds"

    def get_metrics(self, **inputs: Any) -> dict[str, State]:
        return {name: state for name, state in self._states(**inputs).items() if name != "loss"}

    def _states(
        self, preds: object, labels: jax.Array, batch: Columns, mask: jax.Array | None = None
    ) -> dict[str, State]:
        config = self.config
        output = scores_or_logits(preds)
        shifted = config.shift_tokens
        if isinstance(output, TokenScores):
            self.refuse("shift_tokens", "the model's scores are already those of the next token")
            shifted = False
        targets = targets_of(output, labels, batch, config)
        if (is_sample := entry(batch, "is_sample")) is not None:  # Imitating its own samples only makes a model surer.
            targets &= ~is_sample
        weighting = self.weigh(targets, batch, mask, shifted=shifted)
        scores = scores_of(output, labels, weighting.counted, batch, config)
        if config.num_labels != scores.vocab_size:
            self.refuse("num_labels", f"the model's vocabulary has {scores.vocab_size} tokens")
        return cross_entropy(config, scores, labels, weighting)


def scores_or_logits(preds: object) -> TokenScores | jax.Array:
    """What a language model says of its tokens: the output itself, or its `scores` or `logits`."""
    for found in (preds, entry(preds, "scores")):
        if isinstance(found, TokenScores):
            return found
    for found in (preds, entry(preds, "logits")):
        if is_array(found):
            return jnp.asarray(found)
    raise ConfigError(
        f"the model returned a {type(preds).__name__} with neither `scores` nor `logits`. "
        "Point this loss's `preds` at the logits, as in preds='preds[0]'."
    )


def targets_of(
    output: TokenScores | jax.Array, labels: jax.Array, batch: Columns, config: LossConfig = DEFAULTS
) -> jax.Array:
    """Which labels a model's scores or logits can be judged on."""
    counted = jnp.asarray(labels) != config.ignore_index
    if isinstance(output, TokenScores):
        if output.log_prob.shape != counted.shape:
            raise ConfigError(f"the model's scores have shape {output.log_prob.shape}, the labels {counted.shape}.")
        return counted & (labels != IGNORE_INDEX)
    if config.shift_tokens:
        follows = has_predecessor(counted.shape, ExamplesInRows.of(batch, counted.shape).sequences)
        if entry(batch, "reach") is not None:  # In a tree, an example's first own token may follow another's.
            follows |= column(batch, "lookback") > 1
        return counted & follows
    return counted


def scores_of(
    output: TokenScores | jax.Array,
    labels: jax.Array,
    counted: jax.Array,
    batch: Columns,
    config: LossConfig = DEFAULTS,
) -> TokenScores:
    """A model's scores, or its logits turned into scores that line up with the labels."""
    if isinstance(output, TokenScores):
        return jax.tree.map(lambda values: jnp.where(counted, values, 0), output)
    if config.shift_tokens:
        return score_next_tokens(output, labels, counted, entry(batch, "lookback"))
    return score_labels(output, labels, counted)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionCausalLM(Loss):
    """Half the sum of the image tokens' and the text tokens' loss. Each is a mean of the examples' means.

    It logs `vision_loss`, `text_loss`, `vision_accuracy` and `text_accuracy`. A label counts where `mask` is nonzero.

    Attributes:
        preds: The key of a decoder's output with `scores`, or of logits `[B, T, V]`.
        labels: The key of the labels `[B, T]`, which are not shifted.
        vision_mask: The key of an array that is nonzero at the labels that are image tokens.
        batch: The key of the batch, which says where the examples are, as in `CausalLM`.
    """

    takes_trees = True

    preds: Key = "preds"
    labels: Key = "batch.labels"
    vision_mask: Key = "batch.label_vision_mask"
    batch: Key = "batch"

    def get_state(self, **inputs: Any) -> State:
        parts = vision_and_text_states(**inputs)
        return SumOfParts((parts["vision_loss"], parts["text_loss"]), scale=0.5)

    def get_metrics(self, **inputs: Any) -> dict[str, State]:
        return vision_and_text_states(**inputs)


def vision_and_text_states(
    preds: object, labels: jax.Array, vision_mask: jax.Array, batch: Columns, mask: jax.Array | None = None
) -> dict[str, State]:
    output = scores_or_logits(preds)
    rows = ExamplesInRows.of(batch, labels.shape)
    counted = targets_of(output, labels, batch) & rows.real & (spread(mask, labels.shape) != 0)
    scores = scores_of(output, labels, counted, batch)
    is_vision = jnp.asarray(vision_mask) != 0
    if is_vision.shape != labels.shape:
        is_vision = pad_front(for_shifted_labels(is_vision, labels, "label_vision_mask"))
    parts: dict[str, State] = {}
    for name, kind in (("vision", is_vision), ("text", ~is_vision)):
        loss, accuracy = mean_over_examples(scores, labels, counted & kind, rows.sequences, rows.num_examples)
        parts |= {f"{name}_loss": loss, f"{name}_accuracy": accuracy}
    return parts
