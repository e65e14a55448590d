"""Losses that the model itself, or a plain function, computes."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from trainer.core.keys import Key
from trainer.core.states import Average, State
from trainer.errors import ConfigError
from trainer.losses.base import Loss, Serializable, entry, is_array


class LossMetrics(Serializable, struct.PyTreeNode):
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

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Returns what `to_json` wrote. Scalars come back as Python numbers, and other arrays as NumPy arrays."""
        return cls.from_dict(_to_arrays(json.loads(text)))


def _to_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_arrays(child) for name, child in value.items()}
    return np.asarray(value) if isinstance(value, list) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelLoss(Loss):
    """The loss that the model returns: a bare array, a tuple's first element, `["loss"]` or `.loss`.

    A scalar is taken to be a mean over the microbatch. Values for each example are averaged. If the output is a
    `LossMetrics`, its other fields are logged.

    Attributes:
        preds: The key of the model's output.
        batch: The key of the batch. Unless `mask` is set, its `example_mask` or leading axis gives the examples.
        count: The key of the number of things that a scalar is the mean of, which weighs it against other microbatches.
            By default this is the output's `weight_sum` or `["count"]`, or else the number of examples.
    """

    preds: Key = "preds"
    batch: Key = "batch"
    count: Key | None = None

    def get_state(
        self, *, batch: object, count: jax.Array | None = None, mask: jax.Array | None = None, **inputs: Any
    ) -> State:
        output = self.output(**inputs)
        loss = self._loss_in(output)
        if loss.ndim == 0:
            return Average.of(loss, _count(output, batch, count, mask))
        examples = _examples(batch, mask)
        if loss.shape[: examples.ndim] != examples.shape or not self._may_average(loss.ndim - examples.ndim):
            raise ConfigError(
                f"{type(self).__name__} needs a scalar or one value for each example, shape {examples.shape}, "
                f"and got shape {loss.shape}. For a value at each position, set `mask`."
            )
        return Average.of(loss, examples)

    def get_metrics(
        self, *, batch: object, count: jax.Array | None = None, mask: jax.Array | None = None, **inputs: Any
    ) -> dict[str, State]:
        output = self.output(**inputs)
        if not isinstance(output, LossMetrics):
            return {}
        count = _count(output, batch, count, mask)
        metrics = {}
        for path, value in jax.tree.leaves_with_path(output.by_products()):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            metrics[name] = _average(value, count, batch, mask)
        if output.weight_sum is not None:
            metrics["weight_sum"] = Average(_float(output.weight_sum))
        return metrics

    def output(self, *args: Any, **inputs: Any) -> Any:
        """Returns the object that holds the loss, given the value of each key except `batch`, `count` and `mask`."""
        return inputs["preds"]

    @property
    def has_users_code(self) -> bool:
        return True

    def _may_average(self, extra_axes: int) -> bool:
        return extra_axes == 0  # More axes are likelier to be logits than losses.

    def _loss_in(self, output: object) -> jax.Array:
        loss = output if is_array(output) else entry(output, "loss")
        if loss is None and isinstance(output, tuple | list) and output and not hasattr(output, "loss"):
            loss = output[0]
        if not is_array(loss):
            raise ConfigError(
                f"{type(self).__name__} found no loss in a {type(output).__name__}. It takes an array, a tuple that "
                "starts with one, or a dictionary or object with `loss`."
            )
        return jnp.asarray(loss)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FunctionLoss(ModelLoss):
    """The loss that a plain function computes. Its result is read as `ModelLoss` reads a model's.

    Attributes:
        loss_fn: A function `(outputs, labels)` that returns a scalar, values with the examples along the leading axes,
            or a `LossMetrics`.
        labels: The key of its second argument.

    Example:
        >>> loss = trainer.losses.FunctionLoss(loss_fn=optax.huber_loss, labels="batch.y")
    """

    loss_fn: Callable[..., Any]
    labels: Key = "batch.labels"

    def output(self, preds: object, labels: jax.Array) -> Any:
        return self.loss_fn(preds, labels)

    def _may_average(self, extra_axes: int) -> bool:
        return True


def _examples(batch: object, mask: jax.Array | None) -> jax.Array:
    """The weight of each example."""
    for weights in (mask, entry(batch, "example_mask")):
        if weights is not None:
            return _float(weights)
    lengths = {len(leaf) for leaf in jax.tree.leaves(batch) if jnp.ndim(leaf)}
    if len(lengths) != 1:
        raise ConfigError(f"can't count the examples of a batch with leading axes {sorted(lengths)}. Set `mask`.")
    return jnp.ones(lengths.pop())


def _count(output: object, batch: object, count: jax.Array | None, mask: jax.Array | None) -> jax.Array:
    """What a scalar loss is the mean of."""
    for found in (count, entry(output, "weight_sum"), output.get("count") if isinstance(output, Mapping) else None):
        if found is not None:
            return jax.lax.stop_gradient(_float(found).sum())
    return _examples(batch, mask).sum()


def _average(value: ArrayLike, count: jax.Array, batch: object, mask: jax.Array | None) -> State:
    """A value for each example is averaged over the real ones; any other is weighted as the loss is."""
    value = _float(value)
    if value.ndim and value.shape == (examples := _examples(batch, mask)).shape:
        return Average.of(value, examples)
    return Average.of(value.mean(), count)


def _float(value: ArrayLike) -> jax.Array:
    return jnp.asarray(value, jnp.float32)
