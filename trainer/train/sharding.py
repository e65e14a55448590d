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
from trainer.models.hooks import hooks_of
from trainer.system import devices, meshes, placement
from trainer.system.placement import axes_of

__all__ = ["ShardingStrategy"]

AXES = ("dp", "fsdp", "tp", "sp")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardingStrategy:
    """A mesh over all devices. By default it is data-parallel, as long as each device can hold the whole state.

    Attributes:
        dp: Devices that split the batch and each hold a copy of the state. By default, all that are left.
        fsdp: Devices that split the batch and the state. With `dp` unset too, as few as it takes for the state to fit.
        tp: Devices that split the weights of each layer, as `rules` and the model's own rules say.
        sp: Devices that split each sequence.
        batch_spec: The mesh axes of a batch's leading dimensions.
        rules: Pairs of a parameter path pattern and a `PartitionSpec` over the last dimensions, tried before the
            model's. They also place the optimizer's state. With no match, `fsdp` splits the largest dimension.
        min_size_to_shard: Arrays with fewer elements, and no rule, are copied to every device.
    """

    dp: int | None = None
    fsdp: int | None = None
    tp: int = 1
    sp: int = 1
    batch_spec: Sequence[Any] = (("dp", "fsdp"), "sp")
    rules: Sequence[tuple[str, Any]] = ()
    min_size_to_shard: int = 2**14
    model: Any = from_root("model", None)

    @functools.cached_property
    def mesh(self) -> Mesh:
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
        return NamedSharding(self.mesh, PartitionSpec())

    def of_state(self, state: Tree) -> Tree:
        """The sharding of each leaf of a train state, or of any tree whose paths end in parameter paths."""
        return jax.tree.map_with_path(lambda path, leaf: self._of_array(trees.path_name(path), np.shape(leaf)), state)

    def bytes_per_device(self, state: Tree) -> int:
        """What one device holds of a train state, or of any tree that `of_state` takes."""
        leaves = zip(jax.tree.leaves(state), jax.tree.leaves(self.of_state(state)), strict=True)
        return sum(math.prod(place.shard_shape(np.shape(x))) * jax.typeof(x).dtype.itemsize for x, place in leaves)

    def of_batch(self, batch: Tree) -> Tree:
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
        """Every process has the whole batch, and gives its own devices their parts."""
        leaves, structure = jax.tree.flatten(batch)
        places = tuple(jax.tree.leaves(self.of_batch(batch)))
        if jax.process_count() == 1:
            return jax.tree.unflatten(structure, _placer(places)(*leaves))
        pairs = zip(leaves, places, strict=True)
        placed = [jax.make_array_from_callback(leaf.shape, place, leaf.__getitem__) for leaf, place in pairs]
        return jax.tree.unflatten(structure, placed)

    def constrain_state(self, state: Tree) -> Tree:
        return jax.lax.with_sharding_constraint(state, self.of_state(state))

    def constrain_batch(self, batch: Tree) -> Tree:
        if jax.sharding.get_abstract_mesh().manual_axes:  # This is one replica's part of the batch, and in place.
            return batch
        return jax.lax.with_sharding_constraint(batch, self.of_batch(batch))

    @contextlib.contextmanager
    def placing(self, **more: Any) -> Iterator[None]:
        """Tells the models that are applied inside how their arrays are split."""
        rows, sequence = (axes_of(entry) for entry in [*self.batch_spec, None, None][:2])
        here = placement.Placement(
            row_axes=rows, sequence_axes=sequence, weight_spec=lambda *array: self._of_array(*array).spec, **more
        )
        outer = jax.sharding.get_abstract_mesh()
        mesh = outer if outer.manual_axes else self.mesh.abstract_mesh
        with jax.sharding.use_abstract_mesh(mesh), placement.using(here):
            yield

    def has_separate_replicas(self, batch: Tree) -> bool:
        """Whether each copy of the state along `dp` can go through its own rows of the microbatches by itself."""
        if "dp" not in placement.open_axes() or not isinstance(batch, Microbatches) or not self.batch_spec:
            return False
        splits_state = any("dp" in axes_of(entry) for _, spec in self._rules for entry in spec)
        has_rows = (
            x.ndim > 1 and x.shape[1] % self.batch_shards == 0 for s in batch.stacks for x in jax.tree.leaves(s.arrays)
        )
        leads = axes_of(self.batch_spec[0])[:1] == ("dp",)
        return leads and not splits_state and all(has_rows) and hooks_of(self.model).has_independent_rows()

    @functools.cached_property
    def _rules(self) -> list[tuple[str, Any]]:
        return [*self.rules, *hooks_of(self.model).sharding_rules()]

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
        """`spec`, but for the dimensions that it does not divide. Those are computed whole, with the same result."""
        entries = [
            axes_of(entry) if self._size(entry) > 1 and size % self._size(entry) == 0 else None
            for entry, size in zip(spec, shape, strict=False)
        ]
        while entries and entries[-1] is None:
            entries.pop()
        return NamedSharding(self.mesh, PartitionSpec(*entries))

    def _size(self, entry: Any) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes_of(entry))


@functools.cache
def _placer(places: tuple[NamedSharding, ...]) -> Any:
    """A jitted identity, which moves small arrays several times as fast as `device_put`."""
    return jax.jit(lambda *leaves: leaves, in_shardings=places, out_shardings=places)
