"""Layers whose parameters have the shapes that Hugging Face checkpoints give them.

Each computes in the dtype of its input, whatever the dtype of its weights, and normalizes in float32.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.errors import ModelError, suggest

__all__ = ["Embed", "LayerNorm", "Linear", "RMSNorm", "activation", "parameter"]

_NORMAL = nn.initializers.normal(0.02)
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


def activation(name: str) -> Callable[[jax.Array], jax.Array]:
    """The function that a transformers config means by `name`."""
    if name not in _ACTIVATIONS:
        raise ModelError(f"The activation {name!r} is not implemented. {suggest(name, _ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def parameter(module: nn.Module, name: str, shape: tuple[int, ...], init: Any = _NORMAL) -> jax.Array:
    """`module.param`, without tracing the initializer again each time the model is applied."""
    value: jax.Array | None = module.get_variable("params", name)
    if value is not None and value.shape == shape:
        return value
    return module.param(name, init, shape, jnp.float32)


def _project(x: jax.Array, weight: jax.Array, head_size: int | None = None) -> jax.Array:
    # As one matrix product: the CPU compiler has faster kernels for it, and for its gradients.
    weight = weight if head_size is None else weight.reshape(-1, head_size, weight.shape[-1])
    return jnp.einsum("ti,...i->t...", x.reshape(-1, x.shape[-1]), weight.astype(x.dtype)).reshape(*x.shape[:-1], -1)


class Linear(nn.Module):
    """`x @ weight.T + bias`, plus the low-rank adapter if one lies beside the weight."""

    features: int
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, head_size: int | None = None) -> jax.Array:
        """`head_size` says that the result will be split into heads, so that a TPU can write it head by head."""
        y = _project(x, parameter(self, "weight", (self.features, x.shape[-1])), head_size)
        if self.has_variable("params", "lora_A"):
            down, up, scale = (self.variables["params"][name] for name in ("lora_A", "lora_B", "lora_scale"))
            y += _project(_project(x, down) * scale.astype(x.dtype), up, head_size)
        if self.use_bias:
            y += parameter(self, "bias", (self.features,), nn.initializers.zeros).astype(x.dtype)
        return y


class Embed(nn.Module):
    """A table of vectors, `weight` [count, features]. An id past its end gives NaN.

    The parameter is named `embedding`, which keeps adapters off it. In a checkpoint it is `weight`.
    """

    count: int
    features: int
    padding_id: int | None = None
    """As in torch, looking this id up gives its vector no gradient."""

    def setup(self) -> None:
        self.weight = parameter(self, "embedding", (self.count, self.features))

    def __call__(self, ids: jax.Array) -> jax.Array:
        vectors = self._look_up(ids).astype(self._compute_dtype())
        if self.padding_id is None:
            return vectors
        return jnp.where((ids == self.padding_id)[..., None], jax.lax.stop_gradient(vectors), vectors)

    @nn.nowrap
    def _look_up(self, ids: jax.Array) -> jax.Array:
        return jnp.take(self.weight, ids, axis=0)

    def _compute_dtype(self) -> Any:
        """The widest dtype in the whole model, since frozen weights may be stored in a narrower one."""
        root: nn.Module = self
        while isinstance(root.parent, nn.Module):
            root = root.parent
        return jnp.result_type(self.weight, *{leaf.dtype for leaf in jax.tree.leaves(root.variables["params"])})


class RMSNorm(nn.Module):
    """Divides by the root mean square, then scales by `offset + weight`."""

    epsilon: float = 1e-6
    offset: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = parameter(self, "weight", x.shape[-1:], nn.initializers.constant(1 - self.offset))
        y = x.astype(jnp.float32)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        return (y * (self.offset + weight.astype(jnp.float32))).astype(x.dtype)


class LayerNorm(nn.Module):
    """Standardizes the last axis, then scales and shifts it."""

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = parameter(self, "weight", x.shape[-1:], nn.initializers.ones)
        bias = parameter(self, "bias", x.shape[-1:], nn.initializers.zeros)
        y = x.astype(jnp.float32)
        y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        return (y * weight.astype(jnp.float32) + bias.astype(jnp.float32)).astype(x.dtype)
