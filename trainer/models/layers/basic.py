"""Layers whose parameters have the shapes that Hugging Face checkpoints give them.

Each computes in the dtype of its input, whatever the dtype of its weights, and normalizes in float32.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from trainer.core.quantized import is_lazy, parameters_in, values_of
from trainer.errors import ModelError, suggest
from trainer.models.layers.weights import Held, Weight, weight_of

Hidden = Annotated[jax.Array, "rows tokens features"]
ShardingRule = tuple[str, PartitionSpec]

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
    """Looks up an activation function.

    Args:
        name: Its name in a transformers config, such as `"gelu_new"` or `"silu"`.

    Returns:
        The elementwise function.
    """
    if name not in _ACTIVATIONS:
        raise ModelError(f"The activation {name!r} is not implemented. {suggest(name, _ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def parameter(
    module: nn.Module, name: str, shape: tuple[int, ...], init: nn.initializers.Initializer = _NORMAL
) -> jax.Array:
    """Declares a parameter as `module.param` does, without tracing its initializer each time the model is applied.

    Args:
        module: The module that owns the parameter.
        name: The parameter's name.
        shape: Its shape. It is created in float32.
        init: Its initializer. The default is normal, with a standard deviation of 0.02.

    Returns:
        The parameter's value. If it is held quantized, it is dequantized to float32.
    """
    return values_of(as_held(module, name, shape, init))


def as_held(module: nn.Module, name: str, shape: tuple[int, ...], init: nn.initializers.Initializer = _NORMAL) -> Held:
    """Like `parameter`, but a quantized one stays so."""
    value: Held | None = module.get_variable("params", name)
    if value is not None and value.shape == shape:
        return value
    return module.param(name, init, shape, jnp.float32)


def _weight(module: nn.Module, name: str, shape: tuple[int, ...]) -> Weight:
    return weight_of(as_held(module, name, shape), module.variables["params"])


class Linear(nn.Module):
    """Computes `x @ weight.T + bias`, with a `weight` of shape `[features, inputs]`. LoRA can adapt it.

    Attributes:
        features: The size of the output's last axis.
        use_bias: Whether the layer has a `bias`.
        initial_bias: The value that a new `bias` starts at.

    Example:
        >>> layer = trainer.models.layers.Linear(3)
        >>> jax.eval_shape(layer.init, jax.random.key(0), np.ones((2, 8)))["params"]["weight"].shape
        (3, 8)
    """

    features: int
    use_bias: bool = True
    initial_bias: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, head_size: int | None = None) -> jax.Array:
        """Maps `[..., inputs]` to `[..., features]`.

        Give `head_size` if the result will be split into heads, so that a TPU can write it head by head.
        """
        y = _weight(self, "weight", (self.features, x.shape[-1])).product(x, head_size)
        if self.use_bias:
            y += parameter(self, "bias", (self.features,), nn.initializers.constant(self.initial_bias)).astype(x.dtype)
        return y


def linear_rules(*, split_outputs: Sequence[str], split_inputs: Sequence[str]) -> tuple[ShardingRule, ...]:
    """Splits the named `Linear` layers along `tp`: first by their outputs, and then those that read such outputs."""
    return (
        *((f"*.{name}.weight", PartitionSpec("tp", "fsdp")) for name in split_outputs),
        *((f"*.{name}.weight", PartitionSpec("fsdp", "tp")) for name in split_inputs),
    )


class Embed(nn.Module):
    """Looks up vectors in a table, which is available as `weight`, `[count, features]`. An id past its end gives NaN.

    The parameter is named `embedding`, so LoRA doesn't mistake it for a linear layer. In a checkpoint it is `weight`.

    Attributes:
        count: The number of vectors.
        features: The size of each vector.
        padding_id: As in torch, looking up this id gives its vector no gradient.
    """

    count: int
    features: int
    padding_id: int | None = None

    def setup(self) -> None:
        """Creates the table."""
        self.weight = _weight(self, "embedding", (self.count, self.features)).table()

    def __call__(self, ids: jax.Array) -> jax.Array:
        """Maps ids `[...]` to vectors `[..., features]`."""
        vectors = self._look_up(ids).astype(compute_dtype(self, self.weight))
        if self.padding_id is None:
            return vectors
        return jnp.where((ids == self.padding_id)[..., None], jax.lax.stop_gradient(vectors), vectors)

    @nn.nowrap
    def _look_up(self, ids: jax.Array) -> jax.Array:
        return jnp.take(self.weight, ids, axis=0)


def compute_dtype(module: nn.Module, weight: jax.Array) -> jnp.dtype:
    """Returns the widest dtype in the whole model, since a frozen first `weight` may be stored in a narrower one."""
    root = module
    while isinstance(root.parent, nn.Module):
        root = root.parent
    plain = (leaf for leaf in parameters_in(root.variables["params"]) if not is_lazy(leaf))
    return jnp.result_type(weight, *{leaf.dtype for leaf in plain})


class PatchEmbedding(nn.Module):
    """A convolution whose stride is its size, as one matrix product."""

    width: int

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        weight = parameter(self, "weight", (self.width, 3, *pixels.shape[2:4])).astype(pixels.dtype)
        bias = parameter(self, "bias", (self.width,), nn.initializers.zeros).astype(pixels.dtype)
        return jnp.einsum("rpyxc,dcyx->rpd", pixels, weight) + bias


class RMSNorm(nn.Module):
    """Divides the last axis by its root mean square, then scales it by `offset + weight`.

    Attributes:
        epsilon: Added to the mean square.
        offset: Added to the weight. Gemma uses 1.
        use_weight: Whether the layer has a `weight`. Without one, it only divides.
    """

    epsilon: float = 1e-6
    offset: float = 0.0
    use_weight: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Normalizes `[..., features]` in float32, and returns the dtype of `x`."""
        y = x.astype(jnp.float32)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        if self.use_weight:
            weight = parameter(self, "weight", x.shape[-1:], nn.initializers.constant(1 - self.offset))
            y *= self.offset + weight.astype(jnp.float32)
        return y.astype(x.dtype)


class LayerNorm(nn.Module):
    """Standardizes the last axis, then scales it by `weight` and shifts it by `bias`.

    Attributes:
        epsilon: Added to the variance.
        use_bias: Whether the layer has a `bias`.
    """

    epsilon: float = 1e-5
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Normalizes `[..., features]` in float32, and returns the dtype of `x`."""
        weight = parameter(self, "weight", x.shape[-1:], nn.initializers.ones)
        y = x.astype(jnp.float32)
        y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        y *= weight.astype(jnp.float32)
        if self.use_bias:
            y += parameter(self, "bias", x.shape[-1:], nn.initializers.zeros).astype(jnp.float32)
        return y.astype(x.dtype)
