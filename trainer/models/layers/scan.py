"""Runs layers as loops, so that the compiled program doesn't grow with depth.

`stacked` makes a stack from a layer. `scan_layers` runs a stack for each kind of layer, with weights that may be split
over devices: the forward pass gathers the weights of a kind's next layer while this layer computes, and the backward
pass does so in reverse. A plain `scan` could do the first, but would then keep every gathered weight for the backward
pass. And with several kinds, it would copy each loop's share of the weights.
"""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint

from trainer.core.trees import Tree
from trainer.system import devices
from trainer.system.placement import Shards

Carry = TypeVar("Carry")
Program = tuple["Site | Program", ...]
ByKind = Mapping[str, Tree]

_LARGE_SHARE = 0.02  # Of a device's memory, for one gradient of one layer.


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


# Arranging layers of several kinds as nested loops, in which few layers are written out.
#
# A program is a tuple of parts that run in turn. A part is a `Site`, where one layer is written out, or another tuple,
# which is the body of a loop. So "aaab" six times and then "c" is `(((a,), b), c)`: three layers to compile, not 25.
# The inputs and outputs of a program are nested in the same way, with a leading axis for each loop around a site.


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    kind: str
    numbers: np.ndarray
    """Which layers of that kind run here. It has an axis for each enclosing loop."""


def program_for(kinds: Sequence[str]) -> Program:
    """Returns the program with the fewest sites that runs layers of these kinds in this order."""
    seen: Counter[str] = Counter()
    numbers = []
    for kind in kinds:
        numbers.append(seen[kind])
        seen[kind] += 1
    return _numbered(_shortest(tuple(kinds)), np.array(numbers, np.int32))


def run_program(
    program: Program,
    step: Callable[[str, Carry, Tree], tuple[Carry, Tree]],
    carry: Carry,
    inputs: Tree,
    *,
    unroll: int,
    reverse: bool = False,
) -> tuple[Carry, Tree]:
    """Calls `step(kind, carry, inputs)` for each layer, and returns the last carry and all outputs.

    Only the innermost loops are unrolled.
    """
    outputs = {}
    for index, part in sorted(enumerate(program), reverse=reverse):
        if isinstance(part, Site):
            carry, outputs[index] = step(part.kind, carry, inputs[index])
        else:
            body = functools.partial(run_program, part, step, unroll=unroll, reverse=reverse)
            copies = unroll if len(part) == 1 else 1
            carry, outputs[index] = jax.lax.scan(body, carry, inputs[index], reverse=reverse, unroll=copies)
    return carry, tuple(outputs[index] for index in range(len(program)))


def by_kind(program: Program, outputs: Tree) -> dict[str, Tree]:
    """Stacks the outputs of each kind's layers along one axis, in the layers' order."""
    sites: defaultdict[str, list[Site]] = defaultdict(list)
    parts: defaultdict[str, list[Tree]] = defaultdict(list)

    def note(site: Site, part: Tree) -> None:
        sites[site.kind].append(site)
        parts[site.kind].append(part)

    jax.tree.map(note, program, outputs)
    return {kind: jax.tree.map(functools.partial(_joined, sites[kind]), *parts[kind]) for kind in sites}


def _joined(sites: Sequence[Site], *parts: jax.Array) -> jax.Array:
    flat = [x.reshape(site.numbers.size, *x.shape[site.numbers.ndim :]) for site, x in zip(sites, parts, strict=True)]
    numbers = np.concatenate([site.numbers.ravel() for site in sites])
    return jnp.concatenate(flat) if (np.diff(numbers) > 0).all() else jnp.concatenate(flat)[np.argsort(numbers)]


class _Loop(NamedTuple):
    trips: int
    body: "_Pattern"


class _Pattern(NamedTuple):
    """A program whose layers have no numbers yet. Each part is a kind or a loop."""

    parts: tuple[str | _Loop, ...]
    sites: int
    layers: int


@functools.cache
def _shortest(kinds: tuple[str, ...]) -> _Pattern:
    count = len(kinds)
    if count == 1:
        return _Pattern(kinds, 1, 1)
    for period in range(1, count // 2 + 1):
        if kinds[:period] * (count // period) == kinds:
            body = _shortest(kinds[:period])
            return _Pattern((_Loop(count // period, body),), body.sites, count)
    halves = [(_shortest(kinds[:cut]), _shortest(kinds[cut:])) for cut in range(1, count)]
    first, second = min(halves, key=lambda pair: pair[0].sites + pair[1].sites)
    return _Pattern(first.parts + second.parts, first.sites + second.sites, count)


def _numbered(pattern: _Pattern, numbers: np.ndarray) -> Program:
    """`numbers` has an axis for each loop around the pattern, and a last one for the pattern's layers."""
    program: list[Site | Program] = []
    for part in pattern.parts:
        if isinstance(part, str):
            program.append(Site(part, numbers[..., 0]))
            numbers = numbers[..., 1:]
        else:
            trips, body = part
            inside, numbers = np.split(numbers, [trips * body.layers], axis=-1)
            program.append(_numbered(body, inside.reshape(*inside.shape[:-1], trips, body.layers)))
    return tuple(program)


# Running the loops, on weights that may be split.


def _axis_to_move(shards: Shards) -> int | None:
    """Returns the split axis of one layer's experts, if the devices should exchange them along a new first axis.

    The compiler would otherwise keep transposed copies of the stacks of all layers, and two of each layer's gradient.
    """
    split = [axis for axis, mesh_axes in enumerate(shards.split[1:]) if mesh_axes]
    is_stack_of_matrices = len(shards.split[1:]) > 2
    return split[0] if is_stack_of_matrices and len(split) == 1 and not devices.current().gathers_any_axis else None


def _by_device(shards: Shards, axis: int) -> Shards:
    """The shards of one layer's weight, if a new first axis has each device's part."""
    return dataclasses.replace(shards, split=(shards.split[1 + axis], *[()] * len(shards.split[1:])))


def _gathered(shards: Shards, part: jax.Array) -> jax.Array:
    if (axis := _axis_to_move(shards)) is None:
        return shards.gather(part)
    parts = _by_device(shards, axis).gather(part[None])
    return jax.lax.collapse(jnp.moveaxis(parts, 0, axis), axis, axis + 2)


def _scattered(shards: Shards, gradient: jax.Array) -> jax.Array:
    if (axis := _axis_to_move(shards)) is None:
        return shards.scatter(gradient, gradient.dtype)
    count = jax.lax.axis_size(shards.split[1 + axis])
    parts = gradient.reshape(*gradient.shape[:axis], count, -1, *gradient.shape[axis + 1 :])
    # Pinned, the parts are moved before they are widened to float32, and not after.
    parts = with_layout_constraint(jnp.moveaxis(parts, axis, 0), Layout(tuple(range(parts.ndim))))
    total = _by_device(shards, axis).scatter(parts, gradient.dtype)[0]
    # The compiler would sum it during the next layer, and so hold two layers' gradients in float32.
    is_large = 4 * gradient.size > _LARGE_SHARE * devices.current().memory_bytes
    return jax.lax.optimization_barrier(total) if is_large else total


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LayerKind(Generic[Carry]):
    """All that is known of one kind of layer before the program runs."""

    layer: Callable[[Carry, Tree, Tree, Tree], tuple[Carry, Tree]]
    """Maps the carry, one layer's whole weights, its entry of `per_layer` and `shared` to the carry and outputs."""
    shards: Tree
    """The `Shards` of each weight."""
    per_layer: Tree
    """NumPy arrays with an entry for each layer."""

    @property
    def is_split(self) -> bool:
        return any(any(shards.split) for shards in jax.tree.leaves(self.shards))

    def entries(self, numbers: np.ndarray | int) -> Tree:
        return jax.tree.map(lambda entries: entries[numbers], self.per_layer)

    def gather(self, weights: Tree, number: jax.Array | int) -> Tree:
        """Gathers one layer's weights. A number past either end of the stack gives that end, which goes unused."""

        def whole(shards: Shards, parts: jax.Array) -> jax.Array:
            return _gathered(shards, jax.lax.dynamic_index_in_dim(parts, jnp.clip(number, 0, len(parts) - 1), 0, False))

        return jax.tree.map(whole, self.shards, weights)

    def scatter(self, gradients: Tree) -> Tree:
        """Returns this device's part of the summed gradients of one layer. A weight of integers has none."""

        def part(shards: Shards, gradient: jax.Array) -> jax.Array | None:
            return None if gradient.dtype == jax.dtypes.float0 else _scattered(shards, gradient)

        return jax.tree.map(part, self.shards, gradients)

    def traced(self, carry: Carry, weights: Tree, shared: Tree) -> "LayerKind[Carry]":
        """Traces the layer now, because a custom VJP is traced later, outside the contexts of Flax and the step."""
        trace = jax.make_jaxpr(self.layer, return_shape=True)
        jaxpr, shapes = trace(carry, self.gather(weights, 0), self.entries(0), shared)
        flat_layer = jax.extend.core.jaxpr_as_fun(jaxpr)

        def layer(*inputs: Tree) -> tuple[Carry, Tree]:
            return jax.tree.unflatten(jax.tree.structure(shapes), flat_layer(*jax.tree.leaves(inputs)))

        return dataclasses.replace(self, layer=layer)


def scan_layers(
    kinds: Mapping[str, LayerKind[Carry]],
    order: Sequence[str],
    carry: Carry,
    weights: ByKind,
    shared: ByKind,
    unroll: int,
) -> tuple[Carry, ByKind]:
    """Returns the last layer's carry, and the outputs, stacked by kind. Only `carry` and `weights` get gradients.

    `order` has the kind of each layer. `weights` holds this device's parts, stacked.
    """
    name, first = next(iter(kinds.items()))
    if len(kinds) == 1 and not first.is_split:

        def body(carry: Carry, inputs: tuple[Tree, Tree]) -> tuple[Carry, Tree]:
            return first.layer(carry, *inputs, shared[name])

        carry, outputs = jax.lax.scan(body, carry, (weights[name], first.per_layer), unroll=unroll)
        return carry, {name: outputs}
    traced = {name: kind.traced(carry, weights[name], shared[name]) for name, kind in kinds.items()}
    layers = _Layers(traced, program_for(order), unroll)
    carry, outputs = _scan(layers, carry, weights, shared)
    return carry, by_kind(layers.program, outputs)


@dataclasses.dataclass(frozen=True, eq=False)
class _Layers:
    kinds: Mapping[str, LayerKind]
    program: Program
    unroll: int

    def entries(self) -> Tree:
        """Each layer's entry of `per_layer`, nested like the program."""
        return jax.tree.map(lambda site: self.kinds[site.kind].entries(site.numbers), self.program)

    def run(
        self,
        step: Callable[..., tuple[Carry, Tree]],
        carry: Carry,
        weights: ByKind,
        *inputs: Tree,
        reverse: bool = False,
    ) -> tuple[Carry, Tree]:
        """Calls `step(kind, carry, whole weights, *inputs)` for each layer. `inputs` are nested like the program."""

        def gather(name: str, number: jax.Array | int) -> Tree:
            return self.kinds[name].gather(weights[name], number)

        def body(name: str, state: tuple[Carry, ByKind], numbered: Tree) -> tuple[tuple[Carry, ByKind], Tree]:
            carry, gathered = state
            number, *layer_inputs = numbered
            if name in gathered:
                whole = gathered[name]
                gathered = {**gathered, name: gather(name, number + (-1 if reverse else 1))}
            else:
                whole = gather(name, number)
            carry, outputs = step(name, carry, whole, *layer_inputs)
            return (carry, gathered), outputs

        gathered = {}
        for name, kind in self.kinds.items():
            if kind.is_split:
                depth = len(jax.tree.leaves(weights[name])[0])
                gathered[name] = gather(name, depth - 1 if reverse else 0)
        start: tuple[Carry, ByKind] = carry, gathered
        numbered = jax.tree.map(lambda site, *of_site: (site.numbers, *of_site), self.program, *inputs)
        (carry, _), outputs = run_program(self.program, body, start, numbered, unroll=self.unroll, reverse=reverse)
        return carry, outputs


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Input:
    """Replaces a leaf of the weights or of `shared` among a layer's residuals, so that the leaf is not stored."""

    index: int


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(layers: _Layers, carry: Carry, weights: ByKind, shared: ByKind) -> tuple[Carry, Tree]:
    def step(name: str, carry: Carry, whole: Tree, entry: Tree) -> tuple[Carry, Tree]:
        return layers.kinds[name].layer(carry, whole, entry, shared[name])

    return layers.run(step, carry, weights, layers.entries())


def _forward(
    layers: _Layers, carry: Carry, weights: ByKind, shared: ByKind
) -> tuple[tuple[Carry, Tree], tuple[Tree, ByKind, ByKind]]:
    def step(name: str, carry: Carry, whole: Tree, entry: Tree) -> tuple[Carry, Tree]:
        layer = layers.kinds[name].layer
        (carry, outputs), pull_back = jax.vjp(lambda x, w: layer(x, w, entry, shared[name]), carry, whole)
        inputs = {id(leaf): _Input(index) for index, leaf in enumerate(jax.tree.leaves((whole, shared)))}
        return carry, (outputs, jax.tree.map(lambda leaf: inputs.get(id(leaf), leaf), pull_back))

    carry, pairs = layers.run(step, carry, weights, layers.entries())
    outputs = jax.tree.map(lambda site, pair: pair[0], layers.program, pairs)
    pull_backs = jax.tree.map(lambda site, pair: pair[1], layers.program, pairs)
    return (carry, outputs), (pull_backs, weights, shared)


def _backward(
    layers: _Layers, saved: tuple[Tree, ByKind, ByKind], cotangents: tuple[Carry, Tree]
) -> tuple[Carry, ByKind, None]:
    pull_backs, weights, shared = saved
    d_carry, d_outputs = cotangents

    def step(name: str, d_carry: Carry, whole: Tree, pull_back: Tree, d_layer_outputs: Tree) -> tuple[Carry, Tree]:
        inputs = jax.tree.leaves((whole, shared))
        pull_back = jax.tree.map(
            lambda leaf: inputs[leaf.index] if isinstance(leaf, _Input) else leaf,
            pull_back,
            is_leaf=lambda leaf: isinstance(leaf, _Input),
        )
        d_carry, d_whole = pull_back((d_carry, d_layer_outputs))
        return d_carry, layers.kinds[name].scatter(d_whole)

    d_carry, d_weights = layers.run(step, d_carry, weights, pull_backs, d_outputs, reverse=True)
    return d_carry, by_kind(layers.program, d_weights), None


_scan.defvjp(_forward, _backward)
