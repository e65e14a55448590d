"""The loss of a causal model over a sequence that mixes text tokens and discrete image tokens."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from trainer.core.keys import Key
from trainer.core.states import State
from trainer.losses.base import Loss
from trainer.losses.configured import Rows
from trainer.losses.cross_entropy import for_shifted_labels, mean_over_examples, pad_front
from trainer.losses.inputs import scores_or_logits, spread
from trainer.losses.language import scores_of, targets_of
from trainer.losses.normalization import Mixture

__all__ = ["VisionCausalLM"]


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

    preds: Key = "preds"
    labels: Key = "batch.labels"
    vision_mask: Key = "batch.label_vision_mask"
    batch: Key = "batch"

    def get_state(self, **inputs: Any) -> State:
        parts = vision_and_text_states(**inputs)
        return Mixture((parts["vision_loss"], parts["text_loss"]), scale=0.5)

    def get_metrics(self, **inputs: Any) -> dict[str, State]:
        return vision_and_text_states(**inputs)


def vision_and_text_states(preds: Any, labels: Any, vision_mask: Any, batch: Any, mask: Any = None) -> dict[str, State]:
    output, rows = scores_or_logits(preds), Rows.of(batch, labels.shape)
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
