"""What all image encoders share: patches in a buffer, attention among them, and the loop over a row's buffers.

Shapes: R rows, T tokens of images in a row, N buffers of L tokens, P patches in a buffer, D features. A token's square
has S pixels a side, and its patches follow one another.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.sharding import PartitionSpec

from trainer.models.kernels import Heads, choice
from trainer.models.kernels.arithmetic import product
from trainer.models.kernels.plain_attention import MASKED
from trainer.models.pretrained import HfConfig
from trainer.system import devices, placement
from trainer.tokens.mask import NO_WINDOW, CausalMask, Tokens, pad_rows

Leaves = dict[str, jax.Array]
Encode = Callable[[Leaves, jax.Array, jax.Array, jax.Array | int], jax.Array]
"""Takes an encoder's weights, and one buffer's `pixels`, `image_grid` and number. Returns `[R, L, features]`."""

_MOST_PATCHES_KEPT = 1024


class Grid(NamedTuple):
    """Where each token, or each patch, lies in its part of an image. Padding has no rows."""

    row: jax.Array
    column: jax.Array
    rows: jax.Array
    columns: jax.Array

    @property
    def start(self) -> jax.Array:
        """For tokens, the place in the buffer at which their part starts."""
        return jnp.arange(self.row.shape[1]) - (self.row * self.columns + self.column)


class Patches(NamedTuple):
    """The patches of one buffer in each row.

    Attributes:
        pixels: `[R, P, size, size, 3]`, as the encoder was trained on them.
        grid: `[R, P]`.
        mask: Lets a patch see all the others of its part.
    """

    pixels: jax.Array
    grid: Grid
    mask: CausalMask

    @classmethod
    def of(cls, squares: jax.Array, tokens: Grid, size: int) -> Self:
        """Cuts the squares `[R, L, S, S, 3]` into patches of `size` pixels a side."""
        rows, side = len(squares), squares.shape[2] // size
        pixels = squares.reshape(rows, -1, side, size, side, size, 3).swapaxes(3, 4).reshape(rows, -1, size, size, 3)
        within = (*np.indices((side, side)).reshape(2, -1), *np.zeros((2, side**2), int))
        grid = Grid(*((x[..., None] * side + y).reshape(rows, -1) for x, y in zip(tokens, within, strict=True)))
        return cls(pixels, grid, mask_of_spans(tokens.start, tokens.rows * tokens.columns, side**2))


def mask_of_spans(starts: jax.Array, sizes: jax.Array, patches_per_token: int) -> CausalMask:
    """Lets the patches of each token `[R, L]` see those of the `sizes` tokens from `starts` on."""
    place, end = (jnp.repeat(x * patches_per_token, patches_per_token, 1) for x in (starts, starts + sizes))
    patches = Tokens(place, jnp.where(end > place, end, 0), jnp.zeros_like(place))
    return CausalMask.between(patches, patches, devices.current().patch_block).replace(looks_ahead=True)


def attend(
    query: Heads, key: Heads, value: Heads, mask: CausalMask, wanted: str | None, *, windowed: bool = False
) -> Heads:
    """Runs the device's kernel for scaled queries. `windowed` says that most of the mask may be empty."""
    group = query.shape[2] // key.shape[2]
    if wanted is None and not windowed and query.shape[1] <= devices.current().most_dense_patches:
        return _attend_head_by_head(query, jnp.repeat(key, group, 2), jnp.repeat(value, group, 2), mask)
    kernel = choice.attention_module(choice.attention(wanted, query.dtype, query.shape[3], group))
    return kernel.attend(query, key, value, kernel.prepare(mask, NO_WINDOW), sinks=None, cap=None)


def _attend_head_by_head(query: Heads, key: Heads, value: Heads, mask: CausalMask) -> Heads:
    def in_row(inputs: tuple[jax.Array, ...]) -> jax.Array:
        allowed, *heads = inputs

        @jax.checkpoint  # Otherwise the backward pass would keep every head's scores.
        def in_head(head: list[jax.Array]) -> jax.Array:
            query, key, value = head
            weights = jax.nn.softmax(jnp.where(allowed, product("qd,kd->qk", query, key), MASKED))
            return product("qk,kd->qd", weights.astype(value.dtype), value).astype(value.dtype)

        return jax.lax.map(in_head, heads)

    heads = (x.swapaxes(1, 2) for x in (query, key, value))
    return jax.lax.map(in_row, (mask.dense(NO_WINDOW), *heads)).swapaxes(1, 2)


def take_in_rows(x: jax.Array, places: jax.Array) -> jax.Array:
    """Returns `x[row, place - 1]` for `places` `[R, N]`, and zeros where the place is 0."""

    def take(x: jax.Array, places: jax.Array) -> jax.Array:
        return x.at[jnp.arange(len(x))[:, None], places - 1].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    # Each device looks in its own rows. The compiler crashes if it has to split this beside replicas along `dp`.
    rows = PartitionSpec(_row_axes(x) or None)
    return placement.per_device(take, placement.open_axes(), (rows, rows), rows)(x, places)


def _row_axes(x: jax.Array) -> placement.Axes:
    return placement.dividing(placement.current().row_axes, len(x))


class Encoder(nn.Module):
    """The base of the encoders. One maps normalized squares `[R, L, S, S, 3]` and their `Grid` to `[R, L, features]`.

    Attributes:
        config: transformers' vision config.
        remat: Whether the backward pass recomputes each layer. By default it does for large buffers.
        attention: The kernel, as in `Decoder`.
    """

    config: HfConfig
    remat: bool | None = None
    attention: str | None = None

    def recomputes(self, patches: Patches) -> bool:
        return patches.pixels.shape[1] > _MOST_PATCHES_KEPT if self.remat is None else self.remat


def normalized(pixels: jax.Array, processor: Mapping[str, Any]) -> jax.Array:
    """Converts bytes `[..., 3]` to float32, by the settings of an image processor."""
    values = pixels.astype(jnp.float32)
    if processor.get("do_rescale", True):
        values *= processor.get("rescale_factor", 1 / 255)
    if processor.get("do_normalize", True):
        values = (values - np.float32(processor["image_mean"])) / np.float32(processor["image_std"])
    return values


class Images(NamedTuple):
    """A batch's `pixels`, `image_grid` and `image_buffers`."""

    pixels: jax.Array
    grid: jax.Array
    buffers: jax.Array

    @property
    def used(self) -> jax.Array:
        """The most buffers that any row uses."""
        return (self.buffers[..., 0] > 0).sum(1).max()

    def take(self, x: jax.Array, buffer: jax.Array | int) -> jax.Array:
        return take_in_rows(x, self.buffers[:, buffer])

    def spread(self, x: jax.Array, buffer: jax.Array | int) -> jax.Array:
        """The reverse of `take`, with zeros for the tokens of other buffers."""
        whole = jax.ShapeDtypeStruct((*self.grid.shape[:2], x.shape[2]), x.dtype)
        return jax.linear_transpose(lambda whole: self.take(whole, buffer), whole)(x)[0]

    def run(self, encode: Encode, params: Leaves, buffer: jax.Array | int) -> jax.Array:
        return encode(params, self.take(self.pixels, buffer), self.take(self.grid, buffer), buffer)


def encode_buffers(encode: Encode, params: Leaves, images: Images) -> jax.Array:
    """Returns `[R, T, features]`. It runs only the buffers in use.

    An encoder is small, so each device gathers all of it and works alone. The devices of one row take turns at its
    buffers. The backward pass encodes each buffer again, so it holds the activations of one at a time.
    """
    axes, row_axes = placement.open_axes(), _row_axes(images.grid)
    others = tuple(axis for axis in axes if axis not in row_axes)
    copies = {path: placement.Shards.of(PartitionSpec(), leaf.ndim, axes) for path, leaf in params.items()}
    buffers = pad_rows(images.buffers, turns := placement.size_of(others))
    buffers = buffers.reshape(len(buffers), -1, turns, buffers.shape[2])

    def on_device(params: Leaves, pixels: jax.Array, grid: jax.Array, buffers: jax.Array) -> jax.Array:
        whole = jax.tree.map(placement.Shards.own, copies, params)
        return _loop(encode, whole, Images(pixels, grid, buffers[:, :, 0]))[:, None]

    rows = PartitionSpec(row_axes or None)
    specs = {path: each.spec for path, each in copies.items()}, rows, rows, PartitionSpec(*rows, None, others or None)
    run = placement.per_device(on_device, axes, specs, PartitionSpec(*rows, others or None))
    return run(jax.tree.map(placement.Shards.spread, copies, params), images.pixels, images.grid, buffers).sum(1)


# The loop has a run-time trip count, which JAX can't differentiate in reverse.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loop(encode: Encode, params: Leaves, images: Images) -> jax.Array:
    return _encode_each(encode, params, images)


def _encode_each(encode: Encode, params: Leaves, images: Images) -> jax.Array:
    def add(buffer: jax.Array, done: jax.Array) -> jax.Array:
        return done + images.spread(images.run(encode, params, buffer), buffer)

    one = jax.eval_shape(lambda: images.run(encode, params, 0))
    return jax.lax.fori_loop(0, images.used, add, jnp.zeros((*images.grid.shape[:2], one.shape[2]), one.dtype))


_Saved = tuple[Leaves, Leaves, Images]


def _forward(encode: Encode, params: Mapping[str, CustomVJPPrimal], given: Any) -> tuple[jax.Array, _Saved]:
    trained = {path: leaf.value for path, leaf in params.items() if leaf.perturbed}
    frozen = {path: leaf.value for path, leaf in params.items() if not leaf.perturbed}
    images = Images(*(column.value for column in given))
    return _encode_each(encode, frozen | trained, images), (trained, frozen, images)


def _backward(
    encode: Encode, saved: _Saved, cotangent: jax.Array | SymbolicZero
) -> tuple[Mapping[str, jax.Array | None] | None, None]:
    trained, frozen, images = saved
    if isinstance(cotangent, SymbolicZero):
        return None, None

    def add(buffer: jax.Array, total: Leaves) -> Leaves:
        _, pull_back = jax.vjp(lambda weights: images.run(encode, frozen | weights, buffer), trained)
        return jax.tree.map(jnp.add, total, pull_back(images.take(cotangent, buffer))[0])

    zeros = {path: jnp.zeros(leaf.shape, jnp.float32) for path, leaf in trained.items()}
    total = jax.lax.fori_loop(0, images.used, add, zeros)
    return dict.fromkeys(frozen) | {path: total[path].astype(leaf.dtype) for path, leaf in trained.items()}, None


_loop.defvjp(_forward, _backward, symbolic_zeros=True)
