"""Where arrays live: the device mesh, and how the state and the batch are split over it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer.core import trees
from trainer.core.from_root import from_root
from trainer.core.microbatches import Microbatches, Stack
from trainer.core.trees import Tree
from trainer.errors import ConfigError
from trainer.models.binding import BoundModel, as_bound
from trainer.models.protocol import AnyModel
from trainer.system import devices, meshes, placement
from trainer.system.placement import axes_of

__all__ = ["ShardingStrategy"]

AXES = ("dp", "fsdp", "tp", "sp")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardingStrategy:
    """A mesh over all devices, and the rules that split the state and the batch over it.

    By default training is data-parallel, as long as each device can hold the whole state. The sizes of the four axes
    must multiply to the number of devices.

    Attributes:
        dp: The devices that split the batch and each hold a copy of the state. By default, all that are left.
        fsdp: The devices that split the batch and the state. With `dp` unset too, the fewest on which the state fits.
        tp: The devices that split the weights of each layer, as `rules` and the model's own rules say.
        sp: The devices that split each sequence.
        batch_spec: The mesh axes of a batch's leading dimensions.
        rules: Pairs of a parameter path pattern and a `PartitionSpec` over the last dimensions, tried before the
            model's. They also place the optimizer's state. With no match, `fsdp` splits the largest dimension.
        min_size_to_shard: Arrays with fewer elements, and no rule, are copied to every device.
        model: The model whose own rules are used. `TrainStep.bind` sets this to the step's bound model.

    Example:
        >>> sharding = trainer.ShardingStrategy(rules=[("*.kernel", jax.P("fsdp", "tp"))])
        >>> sharding.mesh.axis_names
        ('dp', 'fsdp', 'tp', 'sp')
    """

    dp: int | None = None
    fsdp: int | None = None
    tp: int = 1
    sp: int = 1
    batch_spec: Sequence[Any] = (("dp", "fsdp"), "sp")
    rules: Sequence[tuple[str, Any]] = ()
    min_size_to_shard: int = 2**14
    model: AnyModel | BoundModel | None = from_root("model", None)

    @functools.cached_property
    def mesh(self) -> Mesh:
        """The devices, arranged along `dp`, `fsdp`, `tp` and `sp`."""
        target, others = devices.current(), (1 if self.fsdp is None else self.fsdp, self.tp, self.sp)
        count = target.count
        sizes = (max(1, count // max(1, math.prod(others))) if self.dp is None else self.dp, *others)
        if min(sizes) < 1 or math.prod(sizes) != count:
            asked = " × ".join(f"{axis}={size}" for axis, size in zip(AXES, sizes, strict=True))
            fitting = ", ".join(f"dp={count // n} fsdp={n}" for n in range(1, count + 1) if count % n == 0)
            raise ConfigError(
                f"sharding: {asked} does not fit {count} device(s). The sizes must multiply to {count}, "
                f"as in {fitting}, or with tp or sp in the place of either."
            )
        for spec in (self.batch_spec, *(spec for _, spec in self.rules)):
            if unknown := [axis for entry in spec for axis in axes_of(entry) if axis not in AXES]:
                raise ConfigError(f"sharding: there is no mesh axis {unknown[0]!r}; the axes are {', '.join(AXES)}.")
        return Mesh(meshes.arrange(target.devices, sizes), AXES, axis_types=(jax.sharding.AxisType.Auto,) * len(AXES))

    @property
    def batch_shards(self) -> int:
        """The number of pieces that a batch's first dimension is split into."""
        return self._size(self.batch_spec[0]) if self.batch_spec else 1

    @property
    def replicated(self) -> NamedSharding:
        """The sharding of an array that every device holds whole."""
        return NamedSharding(self.mesh, PartitionSpec())

    def of_state(self, state: Tree) -> Tree:
        """Returns the sharding of each leaf of `state`, which is any tree whose paths end in parameter paths."""
        return jax.tree.map_with_path(lambda path, leaf: self._of_array(trees.path_name(path), np.shape(leaf)), state)

    def bytes_per_device(self, state: Tree) -> int:
        """Returns the bytes that one device holds of `state`, which is any tree that `of_state` takes."""
        leaves = zip(jax.tree.leaves(state), jax.tree.leaves(self.of_state(state)), strict=True)
        return sum(math.prod(place.shard_shape(np.shape(x))) * jax.typeof(x).dtype.itemsize for x, place in leaves)

    def of_batch(self, batch: Tree) -> Tree:
        """Returns the sharding of each leaf of `batch`, which may be `Microbatches`."""
        if not isinstance(batch, Microbatches):
            return jax.tree.map(lambda leaf: self._fitting(self.batch_spec, np.shape(leaf)), batch)
        stacks = tuple(
            Stack(
                arrays=jax.tree.map(lambda leaf: self._fitting((None, *self.batch_spec), leaf.shape), stack.arrays),
                count=self.replicated,  # type: ignore[arg-type]
            )
            for stack in batch.stacks
        )
        return Microbatches(stacks=stacks, sample=self.of_batch(batch.sample))

    def put_batch(self, batch: Tree) -> Tree:
        """Moves `batch` to the devices. Every process passes the whole batch, and moves the parts of its devices."""
        leaves, structure = jax.tree.flatten(batch)
        if (kind := (structure, *map(np.shape, leaves))) not in self._placers:
            self._placers[kind] = _placer(tuple(jax.tree.leaves(self.of_batch(batch))))
        return jax.tree.unflatten(structure, self._placers[kind](*leaves))

    @functools.cached_property
    def _placers(self) -> dict[Any, Any]:
        """By the batch's structure and shapes. Working one out takes longer than moving a small batch."""
        return {}

    def constrain_state(self, state: Tree) -> Tree:
        """Inside `jit`, returns `state` split as `of_state` says."""
        return jax.lax.with_sharding_constraint(state, self.of_state(state))

    def constrain_batch(self, batch: Tree) -> Tree:
        """Inside `jit`, returns `batch` split as `of_batch` says."""
        if jax.sharding.get_abstract_mesh().manual_axes:  # This is one replica's part of the batch, and in place.
            return batch
        return jax.lax.with_sharding_constraint(batch, self.of_batch(batch))

    @contextlib.contextmanager
    def placing(self, **more: Any) -> Iterator[None]:
        """Tells the models that are applied inside how their arrays are split. `more` sets fields of `Placement`."""
        rows, sequence = (axes_of(entry) for entry in [*self.batch_spec, None, None][:2])
        here = placement.Placement(
            row_axes=rows, sequence_axes=sequence, weight_spec=lambda *array: self._of_array(*array).spec, **more
        )
        outer = jax.sharding.get_abstract_mesh()
        mesh = outer if outer.manual_axes else self.mesh.abstract_mesh
        with jax.sharding.use_abstract_mesh(mesh), placement.using(here):
            yield

    def has_separate_replicas(self, batch: Tree) -> bool:
        """Returns whether each replica along `dp` can work through its own rows of `batch` without the others."""
        if "dp" not in placement.open_axes() or not isinstance(batch, Microbatches) or not self.batch_spec:
            return False
        splits_state = any("dp" in axes_of(entry) for _, spec in self._rules for entry in spec)
        has_rows = (
            x.ndim > 1 and x.shape[1] % self.batch_shards == 0 for s in batch.stacks for x in jax.tree.leaves(s.arrays)
        )
        leads = axes_of(self.batch_spec[0])[:1] == ("dp",)
        is_independent = self.model is not None and as_bound(self.model).cost.has_independent_rows()
        return leads and not splits_state and all(has_rows) and is_independent

    @functools.cached_property
    def _rules(self) -> list[tuple[str, Any]]:
        of_model = () if self.model is None else as_bound(self.model).weights.sharding_rules()
        return [*self.rules, *of_model]

    def _of_array(self, name: str, shape: tuple[int, ...]) -> NamedSharding:
        for pattern, spec in self._rules:
            if len(spec) <= len(shape) and trees.matches(name, [pattern, f"*.{pattern}"]):
                return self._fitting([None] * (len(shape) - len(spec)) + list(spec), shape)
        divisible = [axis for axis, size in enumerate(shape) if size % self._size("fsdp") == 0]
        if not divisible or math.prod(shape) < self.min_size_to_shard:
            return self.replicated
        largest = max(divisible, key=lambda axis: shape[axis])
        return self._fitting([None] * largest + ["fsdp"], shape)

    def _fitting(self, spec: Sequence[Any], shape: tuple[int, ...]) -> NamedSharding:
        """`spec`, without the dimensions that it does not divide. Those stay whole, which gives the same result."""
        entries = [
            axes_of(entry) if self._size(entry) > 1 and size % self._size(entry) == 0 else None
            for entry, size in zip(spec, shape, strict=False)
        ]
        while entries and entries[-1] is None:
            entries.pop()
        return NamedSharding(self.mesh, PartitionSpec(*entries))

    def _size(self, entry: Any) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes_of(entry))


def placed_shapes(tree: Tree, sharding: ShardingStrategy) -> Tree:
    """The shapes of a state or of variables, each with the sharding it should have."""
    return jax.tree.map(
        lambda leaf, place: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place), tree, sharding.of_state(tree)
    )


def sharding_for_inference(sharding: ShardingStrategy) -> ShardingStrategy:
    """Spreads the weights over the devices that are here, whichever mesh the run had."""
    return dataclasses.replace(sharding, dp=1, fsdp=jax.device_count(), tp=1, sp=1)


@functools.cache
def _placer(places: tuple[NamedSharding, ...]) -> Any:
    if jax.process_count() == 1:  # A jitted identity moves small arrays several times as fast as `device_put`.
        return jax.jit(lambda *leaves: leaves, in_shardings=places, out_shardings=places)
    return lambda *leaves: [
        jax.make_array_from_callback(leaf.shape, place, leaf.__getitem__)
        for leaf, place in zip(leaves, places, strict=True)
    ]
