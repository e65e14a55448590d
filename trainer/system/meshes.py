"""Arranges devices in a mesh, so that the axes that communicate most have the fastest links."""

import collections
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils

from trainer.errors import ConfigError


def arrange(devices: Sequence[jax.Device], sizes: Sequence[int]) -> np.ndarray:
    """Returns the devices as an array of these sizes. Only the first axes cross the network between slices.

    A slice is a group of devices with fast links: a TPU slice, or the GPUs of one machine.
    """
    slices = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(slices) == 1:
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    if len(set(slices.values())) > 1:
        raise ConfigError(f"every machine or slice must have the same number of devices, not {list(slices.values())}.")
    across: list[int] = []
    for size in sizes:
        across.append(math.gcd(size, len(slices) // math.prod(across)))
    within = [size // count for size, count in zip(sizes, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
