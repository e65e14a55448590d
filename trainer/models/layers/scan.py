"""Runs layers as loops, so that the compiled program doesn't grow with depth.

`stacked` makes a stack from a layer. `scan_layers` runs a stack for each kind of layer, with weights that may be split
over devices: the forward pass gathers the weights of a kind's next layer while this layer computes, and the backward
pass does so in reverse. A plain `scan` could do the first, but would then keep every gathered weight for the backward
pass. And with several kinds, it would copy each loop's share of the weights.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp

from trainer.core.trees import Tree
from trainer.models.layers import loops
from trainer.system.placement import Shards

# (x, a layer's whole weights, its entry of `per_layer`, `shared`) -> (x, its other outputs)
Layer = Callable[[Tree, Tree, Tree, Tree], tuple[Tree, Tree]]
ByKind = Mapping[str, Tree]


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
    layers: Mapping[str, Layer],
    order: Sequence[str],
    x: Tree,
    weights: ByKind,
    shards: ByKind,
    per_layer: ByKind,
    shared: ByKind,
    unroll: int,
) -> tuple[Tree, ByKind]:
    """Returns the last layer's `x`, and the other outputs, stacked by kind. Only `x` and `weights` get gradients.

    `order` has the kind of each layer. `weights` holds this device's parts, stacked, and `shards` has a `Shards` for
    each. `per_layer` holds NumPy arrays with an entry for each layer of the kind.
    """
    stack = _Stack(layers, loops.program_for(order), shards, per_layer, unroll)
    if len(layers) == 1 and not stack.split_kinds():
        ((kind, layer),) = layers.items()
        inputs = (weights[kind], per_layer[kind])
        x, outputs = jax.lax.scan(lambda x, own: layer(x, *own, shared[kind]), x, inputs, unroll=unroll)
        return x, {kind: outputs}
    traced = {
        kind: _traced(layer, x, stack.gather(weights, kind, 0), stack.entries(kind, 0), shared[kind])
        for kind, layer in layers.items()
    }
    x, outputs = _scan(dataclasses.replace(stack, layers=traced), x, weights, shared)
    return x, loops.by_kind(stack.program, outputs)


def _traced(function: Callable[..., Any], *inputs: Tree) -> Callable[..., Any]:
    """Traces `function` now, because a custom VJP is traced later, outside the contexts of Flax and the step."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*inputs)
    run = jax.extend.core.jaxpr_as_fun(jaxpr)
    return lambda *inputs: jax.tree.unflatten(jax.tree.structure(shapes), run(*jax.tree.leaves(inputs)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Stack:
    layers: Mapping[str, Layer]
    program: loops.Program
    shards: ByKind
    per_layer: ByKind
    unroll: int

    def split_kinds(self) -> list[str]:
        return [kind for kind, own in self.shards.items() if any(any(each.split) for each in jax.tree.leaves(own))]

    def entries(self, kind: str, numbers: Any) -> Tree:
        return jax.tree.map(lambda entries: entries[numbers], self.per_layer[kind])

    def gather(self, weights: ByKind, kind: str, number: Any) -> Tree:
        """Gathers one layer's weights. A number past either end of the stack gives that end, which goes unused."""

        def whole(shards: Shards, parts: jax.Array) -> jax.Array:
            return shards.gather(jax.lax.dynamic_index_in_dim(parts, jnp.clip(number, 0, len(parts) - 1), 0, False))

        return jax.tree.map(whole, self.shards[kind], weights[kind])

    def run(self, step: Callable[..., Any], x: Tree, weights: ByKind, *inputs: Tree, reverse: bool = False) -> Any:
        """Calls `step(kind, x, whole weights, *its inputs)` for each layer. `inputs` are nested like the program."""

        def body(kind: str, carry: Any, inputs: Any) -> Any:
            (x, ahead), (number, *own) = carry, inputs
            if kind in ahead:
                whole, ahead = ahead[kind], ahead | {kind: self.gather(weights, kind, number + (-1 if reverse else 1))}
            else:
                whole = self.gather(weights, kind, number)
            x, outputs = step(kind, x, whole, *own)
            return (x, ahead), outputs

        firsts = {kind: len(jax.tree.leaves(weights[kind])[0]) - 1 if reverse else 0 for kind in self.split_kinds()}
        start = x, {kind: self.gather(weights, kind, number) for kind, number in firsts.items()}
        numbered = jax.tree.map(lambda site, *own: (site.numbers, *own), self.program, *inputs)
        (x, _), outputs = loops.run(self.program, body, start, numbered, unroll=self.unroll, reverse=reverse)
        return x, outputs

    def run_forward(self, step: Callable[..., Any], x: Tree, weights: ByKind) -> Any:
        return self.run(
            step, x, weights, jax.tree.map(lambda site: self.entries(site.kind, site.numbers), self.program)
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Input:
    """Replaces a leaf of the weights or of `shared` among a layer's residuals, so that the leaf is not stored."""

    index: int


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(stack: _Stack, x: Tree, weights: ByKind, shared: ByKind) -> tuple[Tree, Tree]:
    return stack.run_forward(lambda kind, x, whole, own: stack.layers[kind](x, whole, own, shared[kind]), x, weights)


def _forward(stack: _Stack, x: Tree, weights: ByKind, shared: ByKind) -> Any:
    def step(kind: str, x: Tree, whole: Tree, own: Tree) -> Any:
        (x, outputs), backward = jax.vjp(lambda x, whole: stack.layers[kind](x, whole, own, shared[kind]), x, whole)
        inputs = {id(leaf): _Input(index) for index, leaf in enumerate(jax.tree.leaves((whole, shared)))}
        return x, (outputs, jax.tree.map(lambda leaf: inputs.get(id(leaf), leaf), backward))

    x, pairs = stack.run_forward(step, x, weights)
    outputs = jax.tree.map(lambda site, pair: pair[0], stack.program, pairs)
    backwards = jax.tree.map(lambda site, pair: pair[1], stack.program, pairs)
    return (x, outputs), (backwards, weights, shared)


def _backward(stack: _Stack, saved: Any, cotangents: Any) -> Any:
    (backwards, weights, shared), (d_x, d_outputs) = saved, cotangents

    def step(kind: str, d_x: Tree, whole: Tree, backward: Any, d_own_outputs: Tree) -> Any:
        leaves = jax.tree.leaves((whole, shared))
        backward = jax.tree.map(
            lambda leaf: leaves[leaf.index] if isinstance(leaf, _Input) else leaf,
            backward,
            is_leaf=lambda leaf: isinstance(leaf, _Input),
        )
        d_x, d_whole = backward((d_x, d_own_outputs))
        return d_x, jax.tree.map(_scatter, stack.shards[kind], d_whole)

    d_x, d_weights = stack.run(step, d_x, weights, backwards, d_outputs, reverse=True)
    return d_x, loops.by_kind(stack.program, d_weights), None


_scan.defvjp(_forward, _backward)


def _scatter(shards: Shards, gradient: jax.Array) -> jax.Array | None:
    """A weight of integers has no gradient."""
    return None if gradient.dtype == jax.dtypes.float0 else shards.scatter(gradient, gradient.dtype)
