"""The table of token vectors on a mesh. Each device gathers the whole table, and uses it for its own tokens only."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from trainer.core.trees import Tree
from trainer.models.layers.basic import Embed
from trainer.system import placement
from trainer.system.placement import Shards

TABLE_SPEC = PartitionSpec(("tp", "fsdp"), None)

Result = TypeVar("Result")


class TokenSpecs(NamedTuple):
    """How devices share the work on a batch `[R, W]`. The table isn't split here, so `tp` splits the rows' tokens."""

    by_row: PartitionSpec
    by_token: PartitionSpec
    terms: PartitionSpec
    """For results `[stretches, R, W]`, whose sum over the first axis is wanted."""

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> Self:
        rows, sequence = (axes or None for axes in placement.current().token_axes(shape, also=("tp",)))
        return cls(PartitionSpec(rows), PartitionSpec(rows, sequence), PartitionSpec(sequence, rows))


def with_table(
    function: Callable[..., Result], table: jax.Array, in_specs: tuple[PartitionSpec, ...], out_spec: PartitionSpec
) -> Callable[..., Result]:
    """Returns a function of the inputs that calls `function(shards, part of the table, *inputs)` on each device.

    `function` gathers the table and scatters its gradient itself, since it has that gradient in float32.
    """
    axes = placement.open_axes()
    shards = Shards.of(PartitionSpec(placement.dividing(TABLE_SPEC[0], len(table))), table.ndim, axes)

    def local(parts: jax.Array, *inputs: Tree) -> Result:
        return function(shards, shards.own(parts), *inputs)

    run = placement.per_device(local, axes, (shards.spec, *in_specs), out_spec)
    return lambda *inputs: run(shards.spread(table), *inputs)


class TokenEmbed(Embed):
    """Looks up ids [R, W]. A frequent token's gradient is a long sum, so it is summed in float32."""

    @nn.nowrap
    def _look_up(self, ids: jax.Array) -> jax.Array:
        by_token = TokenSpecs.of(ids.shape).by_token if ids.ndim == 2 else PartitionSpec()
        return with_table(_look_up, self.weight, (by_token,), by_token)(ids)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _look_up(shards: Shards, part: jax.Array, ids: jax.Array) -> jax.Array:
    return _look_up_forward(shards, part, ids)[0]


def _look_up_forward(shards: Shards, part: jax.Array, ids: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    table = shards.gather(part)
    return jnp.take(table, ids, axis=0), (table[:, :0], ids)  # Only its length is kept, so it is freed at once.


def _look_up_backward(
    shards: Shards, saved: tuple[jax.Array, jax.Array], d_vectors: jax.Array
) -> tuple[jax.Array, None]:
    no_columns, ids = saved
    d_table = jnp.zeros((len(no_columns), d_vectors.shape[-1]), jnp.float32).at[ids].add(d_vectors.astype(jnp.float32))
    return shards.scatter(d_table, d_vectors.dtype), None


_look_up.defvjp(_look_up_forward, _look_up_backward)
