"""The half of a layer that works on each token alone: an MLP, a mixture of experts, or both.

Experts never drop a token, so none affects another's result. Whatever the checkpoint's layout, their parameters have
Mixtral's names: `w1` is the gate's projection, `w3` goes up and `w2` goes down.

Shapes: R rows of W tokens, D width, E experts, k choices per token.
"""

import functools
from collections.abc import Mapping
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from trainer.core import trees
from trainer.core.quantized import LazyArray, Quantized, is_lazy, values_of
from trainer.core.trees import Tree
from trainer.models.decoder import costs
from trainer.models.decoder.architecture import Architecture, Mixture
from trainer.models.kernels import choice
from trainer.models.kernels.grouped_products import Weights
from trainer.models.layers.basic import Hidden, Linear, activation, as_held, parameter
from trainer.models.layers.vocabulary import rows_at
from trainer.models.layers.weights import ExpertLora, Held, Params, adapted_experts
from trainer.system import devices, placement
from trainer.system.placement import Axes

_TILE_SIZES = (128, 64, 32, 16)
_RANK_MULTIPLE = 16  # A kernel multiplies no narrower blocks.

Matrices = Mapping[str, Held]


def feed_forward(arch: Architecture, x: Hidden, residual: Hidden) -> tuple[Hidden, jax.Array | None]:
    """Adds its modules to the calling layer. `x` is `residual` after its norm.

    Returns the output and, with experts, the router's float32 logits [R, W, E].
    """
    if (mixture := arch.experts) is None:
        return Mlp(arch, name="mlp")(x), None
    if not mixture.beside_mlp:
        return MixtureOfExperts(arch, mixture, name=mixture.name)(x)
    logits, choices, shares = ScaledRouter(mixture, arch.epsilon, name="router")(residual)
    normed = arch.norm("pre_feedforward_layernorm_2")(residual)
    mixed = Experts(mixture, arch.activation, name="experts")(normed, choices, shares)
    dense = arch.norm("post_feedforward_layernorm_1")(Mlp(arch, name="mlp")(x))
    return dense + arch.norm("post_feedforward_layernorm_2")(mixed), logits


class Mlp(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: Hidden) -> Hidden:
        arch, activate = self.architecture, activation(self.architecture.activation)
        gate: Hidden | None
        if arch.fused_gate:
            gate, up = jnp.split(Linear(2 * arch.mlp_width, arch.mlp_bias, name="gate_up_proj")(x), 2, axis=-1)
        else:
            up = Linear(arch.mlp_width, arch.mlp_bias, name="up_proj")(x)
            gate = Linear(arch.mlp_width, arch.mlp_bias, name="gate_proj")(x) if arch.gated_mlp else None
        up = checkpoint_name(up, costs.UP)
        inner = activate(up) if gate is None else up * activate(checkpoint_name(gate, costs.GATE))
        return checkpoint_name(Linear(arch.width, arch.mlp_bias, name="down_proj")(inner), costs.DOWN)


class MixtureOfExperts(nn.Module):
    """A linear router and its experts. If the architecture has an MLP too, that is an expert for all tokens."""

    architecture: Architecture
    mixture: Mixture

    @nn.compact
    def __call__(self, x: Hidden) -> tuple[Hidden, jax.Array]:
        arch, mixture = self.architecture, self.mixture
        logits = _scores(self, "gate", mixture.count, x)
        if mixture.biased:
            logits += parameter(self, "gate_bias", (mixture.count,), nn.initializers.zeros)
        y = Experts(mixture, arch.activation, name="experts")(x, *_choose(mixture, logits))
        if arch.mlp_width:
            share = jax.nn.sigmoid(_scores(self, "shared_expert_gate", 1, x))
            y += share.astype(x.dtype) * Mlp(arch, name="shared_expert")(x)
        return y, logits


class ScaledRouter(nn.Module):
    """Gemma 4's router. It normalizes its input, and has a factor for each feature and one for each expert."""

    mixture: Mixture
    epsilon: float

    @nn.compact
    def __call__(self, x: Hidden) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the logits, the choices and their shares."""
        count, width = self.mixture.count, x.shape[-1]
        x = x.astype(jnp.float32)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * width**-0.5
        logits = _scores(self, "proj", count, x * parameter(self, "scale", (width,), nn.initializers.ones))
        choices, shares = _choose(self.mixture, logits)
        factors = parameter(self, "per_expert_scale", (count,), nn.initializers.ones).astype(jnp.float32)
        return logits, choices, shares * factors[choices]


def _scores(module: nn.Module, name: str, count: int, x: Hidden) -> jax.Array:
    """A product in float32. It is not a `Linear`, so that its matrix gets no adapter and is never quantized."""
    matrix = parameter(module, name, (count, x.shape[-1]))
    return jnp.einsum("rwd,ed->rwe", x.astype(jnp.float32), matrix.astype(jnp.float32))


def _choose(mixture: Mixture, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each token's experts [R, W, k], and the share of each in its output."""
    top_logits, choices = jax.lax.top_k(logits, mixture.top_k)
    if mixture.shares_sum_to_one:
        return choices, jax.nn.softmax(top_logits)
    return choices, jnp.exp(top_logits - jax.nn.logsumexp(logits, -1, keepdims=True))


def experts_kernel(mixture: Mixture, width: int, dtype: DTypeLike) -> str:
    """Chooses the grouped product for one device's share of the experts' inner size."""
    shares = placement.size_of(placement.dividing(("tp",), mixture.width))
    return choice.grouped_product(dtype, width, mixture.width // shares)


class Experts(nn.Module):
    mixture: Mixture
    activation: str

    @nn.compact
    def __call__(self, x: Hidden, choices: jax.Array, shares: jax.Array) -> Hidden:
        """Applies each token's chosen experts [R, W, k] to it, and sums their outputs with these shares [R, W, k]."""
        count, inner, width = self.mixture.count, self.mixture.width, x.shape[-1]
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("w1", "w3"), (count, inner, width))
        shapes["w2"] = (count, width, inner)
        if self.mixture.biased:
            shapes |= dict.fromkeys(("b1", "b3"), (count, inner))
        weights: dict[str, Held] = {}
        for name, shape in shapes.items():
            held = as_held(self, name, shape)
            weights[name] = held if isinstance(held, LazyArray) else held.astype(x.dtype)
        for name, adapter in adapted_experts(self.variables["params"]).items():
            weights[f"{name}.down"], weights[f"{name}.up"] = _factors(adapter, x.dtype)
        if isinstance(first := weights["w1"], _InStack) and first.is_sampled:
            outputs = self._while_sampling(x, choices, weights)
        else:
            kernel = "loops" if self.is_initializing() else experts_kernel(self.mixture, width, x.dtype)
            outputs = self._on_devices(kernel, x, choices, weights)
        outputs = checkpoint_name(outputs, costs.DOWN)
        if self.mixture.biased:
            outputs += _rows_of(parameter(self, "b2", (count, width)).astype(x.dtype), choices)
        return (outputs * shares[..., None]).sum(-2).astype(x.dtype)

    @nn.nowrap
    def _while_sampling(self, x: Hidden, choices: jax.Array, weights: Matrices) -> Hidden:
        """The tokens are few. So only their experts are read, and on a mesh the tokens move to the weights."""
        is_quantized = any(map(_is_quantized, weights.values()))
        if is_quantized and choices.size < self.mixture.count:
            used, numbers = jnp.unique(choices.ravel(), size=choices.size, return_inverse=True)
            choices = numbers.reshape(choices.shape)
            weights = {
                name: held.of_experts(used) if isinstance(held, _InStack) else values_of(held)[used]
                for name, held in weights.items()
            }
        with placement.using(placement.Placement()):  # The compiler can't split a kernel, so we do.
            rows, features = placement.dividing(("dp",), len(x)), placement.dividing(("fsdp",), x.shape[-1])
            kernel = experts_kernel(self.mixture, x.shape[-1] // placement.size_of(features), x.dtype)
            if kernel == "ragged":  # On a GPU, `ragged` would run every layer's experts.
                weights = {name: _of_layer(held) for name, held in weights.items()}
            return self._on_devices(kernel, x, choices, weights, rows, features)

    @nn.nowrap
    def _on_devices(
        self, kernel: str, x: Hidden, choices: jax.Array, weights: Matrices, rows: Axes = (), features: Axes = ()
    ) -> jax.Array:
        """Returns each chosen expert's output, [R, W, k, D]. Devices split the inner size, `rows` and `features`."""
        by_inner = placement.dividing(("tp",), self.mixture.width) or None
        by_row, by_feature = rows or None, features or None
        if placement.open_axes():  # A device's share of a matrix need not hold whole groups of codes.
            weights = {name: values_of(w).astype(x.dtype) if _is_quantized(w) else w for name, w in weights.items()}
        splits = dict.fromkeys(("w1", "w3"), (by_inner, by_feature)) | {"w2": (by_feature, by_inner)}
        for name, (by_output, by_input) in list(splits.items()):
            splits |= {f"{name}.down": (None, by_input), f"{name}.up": (by_output, None)}

        def spec(name: str, held: Held) -> Tree:
            split = splits.get(name, (by_inner,))
            if isinstance(held, _InStack):
                return held.replace(stack=PartitionSpec(None, None, *split), layer=PartitionSpec())
            return PartitionSpec(None, *split)

        specs = {name: spec(name, held) for name, held in weights.items()}
        in_specs = PartitionSpec(by_row, None, by_feature), PartitionSpec(by_row), specs
        out_spec = PartitionSpec(by_inner, by_row, None, None, by_feature)
        mlps = functools.partial(self._mlps, kernel, features)
        return placement.per_device(mlps, placement.open_axes(), in_specs, out_spec)(x, choices, weights).sum(0)

    @nn.nowrap
    def _mlps(self, kernel: str, features: Axes, x: Hidden, choices: jax.Array, weights: Matrices) -> jax.Array:
        """Returns one device's part of each chosen expert's output, [1, R, W, k, D]."""
        count = weights["w1"].shape[0]
        # A tile is at most half of an expert's fair share, so that padding adds a quarter on average.
        fitting = (size for size in _TILE_SIZES if size <= choices.size // (2 * count))
        tile = 1 if kernel == "ragged" else next(fitting, _TILE_SIZES[-1])
        slots, sizes = _grouped(choices, count, tile)
        most_rows = (choices.size + min(count, choices.size) * (tile - 1)) // tile * tile
        sources = jnp.full(most_rows, len(slots)).at[slots].set(jnp.arange(len(slots)), unique_indices=True)
        rows = _moved(jnp.repeat(x.reshape(-1, x.shape[-1]), choices.shape[-1], axis=0), sources, slots)

        def narrow_product(rows: jax.Array, factors: Held) -> jax.Array:
            _, outputs, inputs = factors.shape
            name = kernel if kernel == "ragged" else choice.grouped_product(rows.dtype, inputs, outputs)
            return _product(name, tile, rows, factors, sizes)

        def project(rows: jax.Array, *names: str) -> list[jax.Array]:
            """Applies matrices that share an adapter. It stays two narrow products, and is never merged."""
            results = [_product(kernel, tile, rows, weights[name], sizes) for name in names]
            if (down := weights.get(f"{names[0]}.down")) is None:
                return results
            low = narrow_product(rows, down)
            return [y + narrow_product(low, weights[f"{name}.up"]) for y, name in zip(results, names, strict=True)]

        gate, up = project(rows, "w1", "w3")
        if features:
            gate, up = jax.lax.psum((gate, up), features)
        gate, up = checkpoint_name(gate, costs.GATE), checkpoint_name(up, costs.UP)
        if self.mixture.biased:
            owners = (jnp.arange(0, most_rows, tile)[:, None] >= sizes.cumsum()).sum(-1)
            gate = _plus_by_tile(gate, _rows_of(values_of(weights["b1"]), owners))
            up = _plus_by_tile(up, _rows_of(values_of(weights["b3"]), owners))
        (outputs,) = project(self._gated(gate, up), "w2")
        return _moved(outputs, slots, sources).reshape(1, *choices.shape, -1)

    @nn.nowrap
    def _gated(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        if self.mixture.clamped_swiglu is None:
            return activation(self.activation)(gate) * up
        gain, limit = self.mixture.clamped_swiglu
        gate = gate.clip(max=limit)
        return gate * jax.nn.sigmoid(gain * gate) * (up.clip(-limit, limit) + 1)


def _factors(adapter: ExpertLora, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """Returns the scaled `down` [E, rank, inputs] and `up` [E, outputs, rank], with zeros to round up the rank."""
    down, padding = adapter.down * adapter.scale[:, None, None], (0, -adapter.up.shape[-1] % _RANK_MULTIPLE)
    down, up = jnp.pad(down, ((0, 0), padding, (0, 0))), jnp.pad(adapter.up, ((0, 0), (0, 0), padding))
    return down.astype(dtype), up.astype(dtype)


def _grouped(choices: jax.Array, count: int, tile: int) -> tuple[jax.Array, jax.Array]:
    """Groups the choices by expert, padded to whole tiles. Returns the row of each choice, and the groups' sizes."""
    assigned = choices.ravel()
    seen = jax.nn.one_hot(assigned, count, dtype=jnp.int32).cumsum(0)
    sizes = seen[-1] + -seen[-1] % tile
    slots = (sizes.cumsum() - sizes)[assigned] + seen[jnp.arange(len(assigned)), assigned] - 1
    return slots, sizes


def _rows_of(biases: jax.Array, experts: jax.Array) -> jax.Array:
    """Looks up biases with a product. The gradient of indexing would add up thousands of terms in 16 bits."""
    return jax.nn.one_hot(experts, len(biases), dtype=biases.dtype) @ biases


def _plus_by_tile(rows: jax.Array, biases: jax.Array) -> jax.Array:
    """Adds one bias to all rows of each tile. Its gradient is summed in float32."""
    tiles = rows.reshape(len(biases), -1, rows.shape[-1]).astype(jnp.float32)
    return (tiles + biases[:, None]).astype(rows.dtype).reshape(rows.shape)


def _product(kernel: str, tile: int, rows: jax.Array, held: Held, sizes: jax.Array) -> jax.Array:
    """The grouped product with a layer's matrices, however they are held."""
    function, stored = choice.grouped_function(kernel), held.stack if isinstance(held, _InStack) else held
    if isinstance(stored, Quantized):
        count, outputs, inputs = held.shape
        has_few_rows = kernel != "ragged" and len(rows) <= count * devices.current().dequantized_rows
        if not has_few_rows or choice.grouped_product(rows.dtype, inputs, outputs, stored.format) != kernel:
            # The backward pass dequantizes again, so only one projection's values exist at a time.
            whole = jax.checkpoint(lambda rows, held: function(rows, values_of(held).astype(rows.dtype), sizes, tile))
            return whole(rows, held)
    matrices, sizes = held.as_groups(sizes) if isinstance(held, _InStack) else (held, sizes)
    return function(rows, cast(Weights, matrices), sizes, tile)


@jax.custom_vjp
def _moved(rows: jax.Array, sources: jax.Array, places: jax.Array) -> jax.Array:
    """Returns `rows[sources]`, where `places` is the inverse. So the gradient is a lookup too, and not a scatter."""
    return rows_at(rows, sources)


_moved.defvjp(
    lambda rows, sources, places: (rows_at(rows, sources), places),
    lambda places, gradient: (rows_at(gradient, places), None, None),
)


class _InStack(LazyArray):
    """One layer's experts, as the stack [layers, E, ...] of all layers and the layer's number."""

    stack: Held
    layer: jax.Array
    is_sampled: bool = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    @property
    def dtype(self) -> jnp.dtype:
        return self.stack.dtype

    def values(self) -> jax.Array:
        return values_of(_of_layer(self))

    def of_experts(self, experts: jax.Array | slice) -> Held:
        return jax.tree.map(lambda leaf: leaf[self.layer, experts], self.stack)

    def as_groups(self, sizes: jax.Array) -> tuple[Held, jax.Array]:
        """Returns the experts of all layers, and the sizes of their groups, which are empty in the other layers."""
        all_sizes = jnp.zeros(self.stack.shape[:2], sizes.dtype).at[self.layer].set(sizes)
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), self.stack), all_sizes.ravel()


def _of_layer(held: Held) -> Held:
    return held.of_experts(slice(None)) if isinstance(held, _InStack) else held


def _is_quantized(held: Held) -> bool:
    return isinstance(held.stack if isinstance(held, _InStack) else held, Quantized)


def stacks_in_place(stacks: Params, shards: Tree, *, sampling: bool) -> dict[str, Held]:
    """Picks out the experts' matrices that a layer reads from their stack, and not from a copy of its own slice.

    Sampling would copy them all for every token. In training, they must need no gradient and no gathering.
    """
    split = trees.flatten(jax.tree.map(lambda each: any(each.split), shards))
    return {
        path: stack
        for path, stack in trees.flatten(stacks).items()
        if trees.matches(path, ["*experts.w[123]"])
        if sampling or (is_lazy(stack) and not any(jax.tree.leaves(split[path])))
    }


def with_experts_in_place(weights: Params, stacks: Mapping[str, Held], layer: jax.Array, *, sampling: bool) -> Params:
    """Points a layer's experts to the stacks that `stacks_in_place` picked."""
    in_place = {path: _InStack(stack, layer, sampling) for path, stack in stacks.items()}
    return trees.unflatten(trees.flatten(weights) | in_place) if stacks else weights
