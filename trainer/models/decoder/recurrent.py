"""What a layer may have in place of attention: a gated convolution, or a convolution and the gated delta rule.

Both follow a token's ancestors, not its neighbors in the row, and keep a `State` of fixed size while sampling.
Shapes: R rows of W tokens, C channels, T taps of the convolution, P rows of the cache.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from trainer.core.trees import Tree
from trainer.models.decoder import costs
from trainer.models.decoder.architecture import Architecture, DeltaNet, Mixer, ShortConv
from trainer.models.decoder.cache import CacheView, State
from trainer.models.kernels import delta_rule
from trainer.models.layers.basic import Hidden, Linear, RMSNorm, activation, parameter
from trainer.system import placement
from trainer.system.placement import Axes
from trainer.tokens import ancestry
from trainer.tokens.mask import CausalMask

_LEAST_SQUARED_LENGTH = 1e-6


class Lineage(NamedTuple):
    """What these layers need to know of the tokens. It takes the place of attention's `View`."""

    is_real: jax.Array
    """[R, W]: which of this device's tokens are not padding."""
    line: jax.Array
    """[R, W, T]: for each of this device's tokens, the places of its nearest ancestors, oldest first, and its own."""
    links: delta_rule.Links | None
    """For the delta rule, those of all tokens of the rows, even if this device has only a stretch of them."""

    @classmethod
    def of(cls, mask: CausalMask, sizes: Mixer, most_open: int) -> Self:
        parents, rows = ancestry.parents(mask.keys), jnp.arange(len(mask.keys.place))
        line = [mask.queries.place]
        while len(line) < sizes.taps:
            line.insert(0, ancestry.at_places(parents, rows[:, None], line[0], ancestry.NOBODY))
        links = None if sizes.memory is None else delta_rule.Links.of(mask.keys, most_open)
        return cls(mask.queries.is_real, jnp.stack(line, -1), links)


def mixer(architecture: Architecture, sequence_axes: Axes) -> nn.Module:
    """The module for the architecture's `mixer`, under the name that checkpoints give it."""
    if isinstance(architecture.mixer, ShortConv):
        return GatedConv(architecture, architecture.mixer, sequence_axes, name="conv")
    assert architecture.mixer is not None
    return GatedDeltaNet(architecture, architecture.mixer, sequence_axes, name="linear_attn")


class CausalConv(nn.Module):
    """Convolves each channel over a token and its nearest ancestors. Before a sequence's start, the inputs are zero."""

    use_bias: bool
    sequence_axes: Axes

    @nn.compact
    def __call__(self, x: Hidden, lineage: Lineage, cached: CacheView[State] | None) -> tuple[Hidden, jax.Array | None]:
        """Maps [R, W, C] to the same. With a cache, it also returns each of its rows' last inputs, [P, C, T - 1]."""
        weight = parameter(self, "weight", (x.shape[-1], 1, lineage.line.shape[-1]))[:, 0].astype(jnp.float32)
        recent = None
        if cached is not None and cached.continues:
            windows, recent = _in_turn(_slide, x, cached.cache.recent[cached.layer], lineage.is_real)
            inputs = list(jnp.unstack(windows, axis=-1))
        else:
            # In float32, since a prompt's last tokens get the sum of a gradient from every completion.
            whole, rows = placement.whole_rows(x, self.sequence_axes).astype(jnp.float32), jnp.arange(len(x))[:, None]
            *ancestors, _ = jnp.unstack(lineage.line, axis=-1)
            inputs = [*(ancestry.at_places(whole, rows, places) for places in ancestors), x]
            if cached is not None:
                row, place = _ends(lineage, cached)
                recent = ancestry.at_places(x, row[:, None], lineage.line[row, place, 1:]).swapaxes(1, 2)
        y = jnp.asarray(sum(weight[:, tap] * values for tap, values in enumerate(inputs)))
        if self.use_bias:
            y += parameter(self, "bias", x.shape[-1:], nn.initializers.zeros)
        return y.astype(x.dtype), recent


class GatedConv(nn.Module):
    architecture: Architecture
    sizes: ShortConv
    sequence_axes: Axes

    @nn.compact
    def __call__(self, x: Hidden, lineage: Lineage, cached: CacheView[State] | None) -> tuple[Hidden, State | None]:
        sizes = self.sizes
        projected = checkpoint_name(Linear(sizes.projected, sizes.bias, name="in_proj")(x), costs.HEADS)
        in_gate, out_gate, y = jnp.split(projected, 3, axis=-1)
        y, recent = CausalConv(sizes.bias, self.sequence_axes, name="conv")(in_gate * y, lineage, cached)
        mixed = Linear(self.architecture.width, sizes.bias, name="out_proj")(out_gate * y)
        return checkpoint_name(mixed, costs.MIXED), _updated(lineage, cached, recent, None)


class GatedDeltaNet(nn.Module):
    architecture: Architecture
    sizes: DeltaNet
    sequence_axes: Axes

    @nn.compact
    def __call__(self, x: Hidden, lineage: Lineage, cached: CacheView[State] | None) -> tuple[Hidden, State | None]:
        arch = self.architecture
        y, gate, rate, interval = (checkpoint_name(part, costs.HEADS) for part in self._project(x))
        y, recent = CausalConv(False, self.sequence_axes, name="conv1d")(y, lineage, cached)
        inputs = self._inputs(activation(arch.activation)(y), rate.astype(jnp.float32), interval.astype(jnp.float32))
        assert lineage.links is not None
        if cached is None:
            y, memory = delta_rule.on_devices(inputs, lineage.links, self.sequence_axes), None
        elif cached.continues:
            assert cached.cache.memory is not None
            y, memory = _in_turn(delta_rule.step, inputs, cached.cache.memory[cached.layer], lineage.is_real)
        else:
            y, memory = delta_rule.over_rows(inputs, lineage.links, _ends(lineage, cached))
        y = RMSNorm(arch.epsilon, name="norm")(y).reshape(gate.shape) * jax.nn.silu(gate)
        mixed = Linear(arch.width, False, name="out_proj")(y)
        return checkpoint_name(mixed, costs.MIXED), _updated(lineage, cached, recent, memory)

    @nn.nowrap
    def _project(self, x: Hidden) -> list[jax.Array]:
        """Returns the queries, keys and values as one array, the output's gate, and each head's rate and interval."""
        sizes = self.sizes
        if not sizes.fused:
            widths = {"qkv": sizes.channels, "z": sizes.output, "b": sizes.heads, "a": sizes.heads}
            return [Linear(width, False, name=f"in_proj_{name}")(x) for name, width in widths.items()]

        def parts(name: str, *widths: int) -> list[jax.Array]:
            by_key_head = Linear(sum(widths), False, name=name)(x).reshape(*x.shape[:2], sizes.key_heads, -1)
            split = jax.lax.split(by_key_head, [width // sizes.key_heads for width in widths], axis=3)
            return [part.reshape(*x.shape[:2], -1) for part in split]

        keys = sizes.key_heads * sizes.key_size
        *convolved, gate = parts("in_proj_qkvz", keys, keys, sizes.output, sizes.output)
        return [jnp.concatenate(convolved, -1), gate, *parts("in_proj_ba", sizes.heads, sizes.heads)]

    @nn.nowrap
    def _inputs(self, y: jax.Array, rate: jax.Array, interval: jax.Array) -> delta_rule.Inputs:
        sizes = self.sizes

        def unit_heads(x: jax.Array, length: float) -> jax.Array:
            x = x.reshape(*x.shape[:2], -1, sizes.key_size).astype(jnp.float32)
            x *= length * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _LEAST_SQUARED_LENGTH)
            return jnp.repeat(x.astype(y.dtype), sizes.heads // sizes.key_heads, axis=2)

        keys = sizes.key_heads * sizes.key_size
        query, key, value = jnp.split(y, [keys, 2 * keys], axis=-1)
        log_speed, bias = (parameter(self, name, (sizes.heads,)).astype(jnp.float32) for name in ("A_log", "dt_bias"))
        return delta_rule.Inputs(
            query=unit_heads(query, sizes.key_size**-0.5),
            key=unit_heads(key, 1.0),
            value=value.reshape(*rate.shape, sizes.value_size),
            log_decay=-jnp.exp(log_speed) * jax.nn.softplus(interval + bias),
            rate=jax.nn.sigmoid(rate),
        )


def _in_turn(
    step: Callable[[Tree, jax.Array], tuple[jax.Array, jax.Array]], inputs: Tree, state: jax.Array, is_real: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Takes each row's tokens [R, W, ...] one by one. Returns their outputs, and the state after the last real one."""

    def one_token(state: jax.Array, token: tuple[Tree, jax.Array]) -> tuple[jax.Array, jax.Array]:
        output, after = step(token[0], state)
        return jax.vmap(jnp.where)(token[1], after, state), output

    state, outputs = jax.lax.scan(one_token, state, jax.tree.map(lambda x: x.swapaxes(0, 1), (inputs, is_real)))
    return outputs.swapaxes(0, 1), state


def _slide(x: jax.Array, recent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns a token's window [R, C, T], and the part of it that the next token's starts with."""
    window = jnp.concatenate([recent, x[..., None]], -1)
    return window, window[..., 1:]


def _ends(lineage: Lineage, cached: CacheView[State]) -> tuple[jax.Array, jax.Array]:
    """For each row of the cache, the row and the place in the batch of its prompt's last token, or `NOBODY`."""
    is_real = lineage.is_real
    numbers = jnp.where(is_real, jnp.arange(is_real.size).reshape(is_real.shape), ancestry.NOBODY)
    rows = jnp.broadcast_to(cached.rows, is_real.shape)
    last = jnp.full(cached.cache.recent.shape[1], ancestry.NOBODY).at[rows].max(numbers, mode="drop")
    row, place = jnp.divmod(last.clip(0), is_real.shape[1])
    return row, jnp.where(last < 0, ancestry.NOBODY, place)


def _updated(
    lineage: Lineage, cached: CacheView[State] | None, recent: jax.Array | None, memory: jax.Array | None
) -> State | None:
    """The layer's state in every row of the cache. Rows that have no token in the batch keep what they had."""
    if cached is None or recent is None:
        return None
    new = State(recent, memory)
    if cached.continues:
        return new
    has_prompt = _ends(lineage, cached)[1] != ancestry.NOBODY
    return jax.tree.map(lambda ours, old: jax.vmap(jnp.where)(has_prompt, ours, old[cached.layer]), new, cached.cache)
