"""What the loss functions return."""

import json
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from flax import struct

from trainer.core.states import State
from trainer.losses.settings import known_fields, to_lists

__all__ = ["LossMetrics", "VisionLossMetrics"]


class LossMetrics(struct.PyTreeNode):
    """A loss and its by-products. `ModelLoss` and `FunctionLoss` log every field that is not `None`.

    The loss functions fill in the first four fields at most. The others are for your own code.

    Attributes:
        loss: The value to minimize.
        z_loss: The part of `loss` that comes from `LossConfig.z_loss`.
        weight_sum: The summed weight of the positions that count. It weighs this microbatch against the others.
        accuracy: The weighted share of positions whose largest logit is the label's.
        learning_rate: A learning rate to log.
        max_grad_norm: The largest of the gradients' norms.
        mean_grad_norm: The mean of the gradients' norms.
        grad_norms: A tree with the norm of each gradient.
        chosen_rewards: The rewards of the chosen completions.
        rejected_rewards: The rewards of the rejected completions.
        other_metrics: Any other values, by name.
        execution_time: A duration to log.
    """

    loss: Any = None
    z_loss: Any = None
    weight_sum: Any = None
    accuracy: Any = None
    learning_rate: Any = None
    max_grad_norm: Any = None
    mean_grad_norm: Any = None
    grad_norms: Any = None
    chosen_rewards: Any = None
    rejected_rewards: Any = None
    other_metrics: Mapping[str, Any] | None = None
    execution_time: Any = None

    def by_products(self) -> dict[str, Any]:
        """Returns what `ModelLoss` logs: `other_metrics`, and the other fields except `loss` and `weight_sum`."""
        return self.replace(loss=None, weight_sum=None, other_metrics=None).to_dict() | dict(self.other_metrics or {})

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields by name."""
        return dict(vars(self))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Returns the metrics with these fields. An unknown name is an error."""
        return cls(**known_fields(cls, values))

    def to_json(self) -> str:
        """Returns the fields as JSON text, with arrays as lists."""
        return json.dumps(self.to_dict(), default=to_lists)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Returns what `to_json` wrote. Scalars come back as Python numbers, and other arrays as NumPy arrays."""
        return cls.from_dict(_to_arrays(json.loads(text)))


class VisionLossMetrics(struct.PyTreeNode):
    """What `vision_causal_lm_loss` returns. Each part is a mean of the examples' means.

    Attributes:
        loss: Half the sum of `vision_loss`, `text_loss` and any auxiliary loss.
        vision_loss: The cross-entropy of the image tokens.
        text_loss: The cross-entropy of the text tokens.
        vision_accuracy: The share of image tokens that are predicted correctly.
        text_accuracy: The share of text tokens that are predicted correctly.
    """

    loss: jax.Array
    vision_loss: jax.Array
    text_loss: jax.Array
    vision_accuracy: jax.Array
    text_accuracy: jax.Array


def computed(states: Mapping[str, State]) -> LossMetrics:
    """The values of a loss's states. A class merges such states over microbatches; a function computes them at once."""
    return LossMetrics(**{name: state.compute() for name, state in states.items()})


def _to_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_arrays(child) for name, child in value.items()}
    return np.asarray(value) if isinstance(value, list) else value
