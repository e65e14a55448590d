"""The loss of a causal model over a sequence that mixes text tokens and discrete image tokens."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from trainer.core.keys import Key
from trainer.core.states import State
from trainer.losses.base import Loss
from trainer.losses.configured import Rows
from trainer.losses.cross_entropy import for_shifted_labels, pad_front
from trainer.losses.easydel.functions import mean_over_examples
from trainer.losses.inputs import column, scores_or_logits, spread
from trainer.losses.language import scores_of, targets_of
from trainer.losses.normalization import Mixture

__all__ = ["VisionCausalLM", "VisionLossMetrics", "vision_causal_lm_loss"]


class VisionLossMetrics(struct.PyTreeNode):
    """What `vision_causal_lm_loss` returns."""

    loss: jax.Array
    vision_loss: jax.Array
    text_loss: jax.Array
    vision_accuracy: jax.Array
    text_accuracy: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionCausalLM(Loss):
    """Half the sum of the image tokens' and the text tokens' loss, each a mean of the examples' means.

    Logs `vision_loss`, `text_loss`, `vision_accuracy` and `text_accuracy`. `preds`, `labels` and `batch` are as in
    `CausalLM`, and a label counts where `mask` is nonzero.
    """

    preds: Key = "preds"
    labels: Key = "batch.labels"
    vision_mask: Key = "batch.label_vision_mask"
    batch: Key = "batch"

    def get_state(self, **inputs: Any) -> State:
        parts = _parts(**inputs)
        return Mixture((parts["vision_loss"], parts["text_loss"]), scale=0.5)

    def get_metrics(self, **inputs: Any) -> dict[str, State]:
        return _parts(**inputs)


def vision_causal_lm_loss(logits: Any, batch: Mapping[str, Any], aux_loss: Any = None) -> VisionLossMetrics:
    """`0.5 · (vision_loss + text_loss + aux_loss)` and its parts.

    The labels are `batch["labels"]`, else `batch["input_ids"]`, shifted by one. `batch["label_vision_mask"]` marks
    the image labels, before or after the shift.
    """
    labels = column(batch, "input_ids" if batch.get("labels") is None else "labels")
    vision_mask, padding = column(batch, "label_vision_mask"), {"attention_mask": batch.get("attention_mask")}
    values = {name: state.compute() for name, state in _parts(logits, labels, vision_mask, padding).items()}
    total = values["vision_loss"] + values["text_loss"] + (0 if aux_loss is None else aux_loss)
    return VisionLossMetrics(loss=0.5 * total, **values)


def _parts(preds: Any, labels: Any, vision_mask: Any, batch: Any, mask: Any = None) -> dict[str, State]:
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
