"""Runs a stack of identical layers as one loop, so that the compiled program doesn't grow with depth.

`stacked` makes such a stack from a layer. `scan_layers` runs a stack whose weights are split over devices: the forward
pass gathers the next layer's weights while this layer computes, and the backward pass does so in reverse.
A plain `scan` could do the first, but would then keep every gathered weight for the backward pass.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp

from trainer.core.trees import Tree
from trainer.system.placement import Shards

# (x, a layer's whole weights, its entry of `per_layer`, `shared`) -> (x, its other outputs)
Layer = Callable[[jax.Array, Tree, Tree, Tree], tuple[jax.Array, Tree]]


def stacked(
    layer: type[nn.Module], depth: int, *, remat: bool = False, policy: Callable[..., bool] | None = None
) -> type[nn.Module]:
    """Makes a module that applies `depth` layers in turn. Each of its parameters has a leading axis for the layers.

    Args:
        layer: A module that maps `(x, *shared)` to `(x, outputs)`. Every layer gets the same `shared` arguments.
        depth: The number of layers.
        remat: Whether the backward pass recomputes each layer from its input, to save memory.
        policy: With `remat`, one of `jax.checkpoint_policies` that names values to keep all the same.

    Returns:
        A module class with the fields of `layer`. It returns the last `x`, and the layers' `outputs` stacked.
    """
    return nn.scan(
        nn.remat(layer, policy=policy, prevent_cse=False) if remat else layer,
        variable_axes={"params": 0},
        split_rngs={"params": True, "dropout": True},
        in_axes=nn.broadcast,
        length=depth,
        check_constancy_invariants=False,  # The check would trace the layer twice.
    )


def scan_layers(
    layer: Layer, x: jax.Array, weights: Tree, shards: Tree, per_layer: Tree, shared: Tree, unroll: int
) -> tuple[jax.Array, Tree]:
    """Returns the last layer's `x`, and the other outputs of all layers, stacked. Only `x` and `weights` get gradients.

    `weights` holds this device's parts, stacked, and `shards` has a `Shards` for each.
    """
    if not any(any(each.split) for each in jax.tree.leaves(shards)):
        return jax.lax.scan(lambda x, own: layer(x, *own, shared), x, (weights, per_layer), unroll=unroll)
    stack = _Stack(layer, shards, unroll)
    traced = _traced(layer, x, stack.gather(weights, 0), jax.tree.map(lambda entries: entries[0], per_layer), shared)
    return _scan(dataclasses.replace(stack, layer=traced), x, weights, per_layer, shared)


def _traced(function: Callable[..., Any], *inputs: Tree) -> Callable[..., Any]:
    """Traces `function` now, because a custom VJP is traced later, outside the contexts of Flax and the step."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*inputs)
    run = jax.extend.core.jaxpr_as_fun(jaxpr)
    return lambda *inputs: jax.tree.unflatten(jax.tree.structure(shapes), run(*jax.tree.leaves(inputs)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Stack:
    layer: Layer
    shards: Tree
    unroll: int

    def gather(self, weights: Tree, number: Any) -> Tree:
        """Gathers one layer's weights. A number past either end of the stack gives that end, which goes unused."""

        def whole(shards: Shards, parts: jax.Array) -> jax.Array:
            return shards.gather(jax.lax.dynamic_index_in_dim(parts, jnp.clip(number, 0, len(parts) - 1), 0, False))

        return jax.tree.map(whole, self.shards, weights)

    def run(self, step: Callable[..., Any], x: jax.Array, weights: Tree, per_layer: Tree) -> Any:
        def body(carry: Any, inputs: Any) -> Any:
            (x, whole), (number, own) = carry, inputs
            upcoming = self.gather(weights, number + 1)
            x, outputs = step(x, whole, own)
            return (x, upcoming), outputs

        inputs = (jnp.arange(_depth(weights)), per_layer)
        (x, _), outputs = jax.lax.scan(body, (x, self.gather(weights, 0)), inputs, unroll=self.unroll)
        return x, outputs


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Input:
    """Replaces a leaf of the weights or of `shared` among a layer's residuals, so that the leaf is not stored."""

    index: int


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(stack: _Stack, x: jax.Array, weights: Tree, per_layer: Tree, shared: Tree) -> tuple[jax.Array, Tree]:
    return stack.run(lambda x, whole, own: stack.layer(x, whole, own, shared), x, weights, per_layer)


def _forward(stack: _Stack, x: jax.Array, weights: Tree, per_layer: Tree, shared: Tree) -> Any:
    def step(x: jax.Array, whole: Tree, own: Tree) -> Any:
        (x, outputs), backward = jax.vjp(lambda x, whole: stack.layer(x, whole, own, shared), x, whole)
        inputs = {id(leaf): _Input(index) for index, leaf in enumerate(jax.tree.leaves((whole, shared)))}
        return x, (outputs, jax.tree.map(lambda leaf: inputs.get(id(leaf), leaf), backward))

    x, (outputs, backwards) = stack.run(step, x, weights, per_layer)
    return (x, outputs), (backwards, weights, shared)


def _backward(stack: _Stack, saved: Any, cotangents: Any) -> Any:
    (backwards, weights, shared), (d_x, d_outputs) = saved, cotangents
    last = _depth(weights) - 1

    def body(carry: Any, inputs: Any) -> Any:
        (d_x, whole), (number, backward, d_own_outputs) = carry, inputs
        upcoming, leaves = stack.gather(weights, number - 1), jax.tree.leaves((whole, shared))
        backward = jax.tree.map(
            lambda leaf: leaves[leaf.index] if isinstance(leaf, _Input) else leaf,
            backward,
            is_leaf=lambda leaf: isinstance(leaf, _Input),
        )
        d_x, d_whole = backward((d_x, d_own_outputs))
        return (d_x, upcoming), jax.tree.map(
            lambda shards, each: shards.scatter(each, each.dtype), stack.shards, d_whole
        )

    start, inputs = (d_x, stack.gather(weights, last)), (jnp.arange(last + 1), backwards, d_outputs)
    (d_x, _), d_weights = jax.lax.scan(body, start, inputs, reverse=True, unroll=stack.unroll)
    return d_x, d_weights, None, None


_scan.defvjp(_forward, _backward)


def _depth(weights: Tree) -> int:
    return len(jax.tree.leaves(weights)[0])
