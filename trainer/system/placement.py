"""Tells a model how its arrays are split over the mesh, and lets it compute on each device's shard.

By default the compiler chooses what to move between devices, and it often moves activations where moving weights would
be cheaper. Inside `per_device`, data moves only where the code says so, and a kernel sees ordinary unsharded arrays.

The layers that need this are called by a user's modules and steps, so it can't be an argument. Like JAX's own mesh, it
is a context: `using` and `checking` hold for the code that is traced inside their block, on that thread.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from trainer.core.trees import Tree

__all__ = ["Placement", "current"]

Axes = tuple[str, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """The sharding and the memory budget that a train step passes to its model.

    Attributes:
        row_axes: The mesh axes that split a batch's rows.
        sequence_axes: The mesh axes that split each row.
        weight_spec: Returns the sharding of the parameter with a given path and shape.
        spare_bytes: The memory of one device that the train state and its gradients leave free, if that is known.
        reserve_bytes: The part of that which is to be used only if the step would not fit otherwise.
        frozen_share: The share of the weights that are not trained.
    """

    row_axes: Axes = ()
    sequence_axes: Axes = ()
    weight_spec: Callable[[str, tuple[int, ...]], PartitionSpec] = lambda path, shape: PartitionSpec()
    spare_bytes: float | None = None
    reserve_bytes: float = 0.0
    frozen_share: float = 0.0

    @property
    def is_mostly_frozen(self) -> bool:
        """Whether only a few weights are trained, as under LoRA."""
        return self.frozen_share > 0.9

    def token_axes(self, shape: tuple[int, ...], also: Axes = ()) -> tuple[Axes, Axes]:
        """Returns the axes that split an array `[rows, width, ...]`. A dimension that they don't divide stays whole."""
        row_axes = dividing(self.row_axes, shape[0])
        others = tuple(axis for axis in also if axis not in (*row_axes, *self.sequence_axes))
        return row_axes, dividing((*self.sequence_axes, *others), shape[1])


_current: contextvars.ContextVar[Placement] = contextvars.ContextVar("placement")
_checking = contextvars.ContextVar("checking", default=False)


def current() -> Placement:
    """Returns the placement of the enclosing step. Outside a step, nothing is split."""
    return _current.get(Placement())


def is_placed() -> bool:
    """Returns whether the sharding of arrays is known. It is not known outside a step, or while debugging."""
    return _current.get(None) is not None and not is_debugging()


def is_debugging() -> bool:
    """Returns whether `checkify` or `jit=False` is on. Neither can see inside `per_device` or a kernel."""
    return _checking.get() or jax.config.jax_disable_jit


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Tells the models that are applied inside that `checkify` is on."""
    token = _checking.set(True)
    try:
        yield
    finally:
        _checking.reset(token)


@contextlib.contextmanager
def using(placement: Placement) -> Iterator[None]:
    """Makes `placement` the current one."""
    token = _current.set(placement)
    try:
        yield
    finally:
        _current.reset(token)


def axes_of(entry: str | Sequence[str] | None) -> Axes:
    """Returns the mesh axes in one entry of a `PartitionSpec`."""
    if entry is None:
        return ()
    return (entry,) if isinstance(entry, str) else tuple(entry)


def open_axes() -> Axes:
    """Returns the mesh axes that have several devices and that no enclosing `per_device` maps over."""
    mesh = jax.sharding.get_abstract_mesh()
    sizes = mesh.shape if is_placed() else {}
    return tuple(axis for axis, size in sizes.items() if size > 1 and axis not in mesh.manual_axes)


def size_of(axes: Axes) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)


def dividing(axes: Axes, size: int) -> Axes:
    """Returns the open axes among `axes` if the product of their sizes divides `size`, and otherwise none."""
    axes = tuple(axis for axis in axes if axis in open_axes())
    return () if size % size_of(axes) else axes


def per_device(function: Callable[..., Any], axes: Collection[str], in_specs: Tree, out_specs: Tree) -> Any:
    """Maps `function` over each device's shard along `axes`. The compiler still splits the work along other axes."""
    if not axes:
        return function
    mesh = jax.sharding.get_abstract_mesh()
    if set(axes) == set(open_axes()):  # A kernel works only if every axis is mapped, even those of size 1.
        axes = set(mesh.axis_names) - set(mesh.manual_axes)
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=set(axes), check_vma=False)


@dataclasses.dataclass(frozen=True)
class Shards:
    """Passes one weight into `per_device`, gathers it there, and sums its gradient in float32.

    Attributes:
        split: For each of the weight's dimensions, the axes that split it.
        copied: The axes along which devices hold the same part.
    """

    split: tuple[Axes, ...]
    copied: Axes

    @classmethod
    def of(cls, spec: PartitionSpec, ndim: int, axes: Axes) -> "Shards":
        entries = [axes_of(entry) for entry in (*spec, *[None] * (ndim - len(spec)))]
        split = tuple(entry if set(entry) <= set(axes) else () for entry in entries)
        return cls(split, tuple(axis for axis in axes if not any(axis in entry for entry in split)))

    @property
    def spec(self) -> PartitionSpec:
        """The sharding of the array that `spread` returns."""
        entries = (self.copied, *self.split) if self.copied else self.split
        return PartitionSpec(*(entry or None for entry in entries))

    def spread(self, weight: jax.Array) -> jax.Array:
        """Adds a leading axis if the weight has copies, so that our code sums their gradients and not `shard_map`."""
        return _copies(size_of(self.copied), weight) if self.copied else weight

    def own(self, spread: jax.Array) -> jax.Array:
        """Inside `per_device`, returns this device's part of what `spread` returned."""
        return spread[0] if self.copied else spread

    def gather(self, part: jax.Array) -> jax.Array:
        """Gathers the shards. If `part` has fewer dimensions than the weight, they are the weight's last ones."""
        return _gather(self, part) if any(self.split) else part

    def scatter(self, gradient: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Returns this device's shard of the sum of all devices' gradients."""
        total = gradient.astype(jnp.float32) if any(self.split) else gradient
        for dimension, axes in self._splits(gradient.ndim):
            total = jax.lax.psum_scatter(total, axes, scatter_dimension=dimension, tiled=True)
        return _narrowed(total, dtype)

    def _splits(self, ndim: int) -> list[tuple[int, Axes]]:
        return [(dimension, axes) for dimension, axes in enumerate(self.split[len(self.split) - ndim :]) if axes]


def whole_rows(x: jax.Array, sequence_axes: Axes) -> jax.Array:
    """Inside `per_device`, gathers an array `[R, W, ...]` whose rows are split along `sequence_axes`."""
    return Shards(split=((), sequence_axes, *[()] * (x.ndim - 2)), copied=()).gather(x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather(shards: Shards, part: jax.Array) -> jax.Array:
    for dimension, axes in shards._splits(part.ndim):
        part = jax.lax.all_gather(part, axes, axis=dimension, tiled=True)
    return part


_gather.defvjp(
    lambda shards, part: (_gather(shards, part), None),
    lambda shards, _, gradient: (shards.scatter(gradient, gradient.dtype),),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _copies(count: int, weight: jax.Array) -> jax.Array:
    return jnp.broadcast_to(weight, (count, *weight.shape))


_copies.defvjp(
    lambda count, weight: (_copies(count, weight), None),
    lambda count, _, gradients: (_narrowed(gradients.astype(jnp.float32).sum(0), gradients.dtype),),
)


def _narrowed(total: jax.Array, dtype: DTypeLike) -> jax.Array:
    if total.dtype != dtype == jnp.bfloat16:  # Given only a conversion, the TPU compiler would round before it adds.
        total = jax.lax.reduce_precision(total, exponent_bits=8, mantissa_bits=7)
    return total.astype(dtype)
