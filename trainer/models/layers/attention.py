"""Causal attention over packed rows, with the kernel that suits the device, on the heads that this device has."""

import functools
import math

import jax.numpy as jnp
from jax.sharding import PartitionSpec

from trainer.models.kernels import Heads, PreparedMask, Sinks, choice
from trainer.system import placement

__all__ = ["attend"]


def attend(
    kernel: str,
    query: Heads,
    key: Heads,
    value: Heads,
    mask: PreparedMask,
    sinks: Sinks | None = None,
    cap: float | None = None,
) -> Heads:
    """Scaled queries [R, Q, H, D] attend to keys and values [R, S, K, D], under a mask that this kernel prepared.

    `sinks` [H] and the soft `cap` are as in `dense_attention`.
    """
    heads, key_heads = query.shape[2], key.shape[2]
    axes = placement.dividing(("tp",), heads)
    # With fewer key heads than devices, several devices get a copy of the same one.
    copies = math.lcm(key_heads, placement.size_of(axes)) // key_heads
    key, value = (jnp.repeat(x, copies, axis=2) for x in (key, value))
    by_head = PartitionSpec(None, None, axes or None)
    specs = (by_head, by_head, by_head, PartitionSpec(), PartitionSpec(axes or None))
    local = functools.partial(choice.attention_module(kernel).attend, cap=cap)
    return placement.per_device(local, placement.open_axes(), specs, by_head)(query, key, value, mask, sinks)
