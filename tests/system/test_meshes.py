"""Meshes over stand-ins for devices that need several machines."""

import dataclasses
import itertools

import numpy as np
import pytest

from trainer.errors import ConfigError
from trainer.system import meshes


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    device_kind: str
    platform: str
    slice_index: int
    coords: tuple = ()
    core_on_chip: int = 0

    @property
    def process_index(self):
        return self.slice_index


def gpus(*machines):
    indices = [index for index, count in enumerate(machines) for _ in range(count)]
    return [Device(number, "NVIDIA H100 80GB HBM3", "gpu", index) for number, index in enumerate(indices)]


def tpus(kind, sides, slices=1):
    places = itertools.product(range(slices), itertools.product(*map(range, sides)))
    return [Device(number, kind, "tpu", index, coords) for number, (index, coords) in enumerate(places)]


def slices_along_each_axis(mesh):
    indices = np.vectorize(lambda device: device.slice_index)(mesh)
    return [len(set(np.moveaxis(indices, axis, -1).reshape(-1, mesh.shape[axis])[0])) for axis in range(mesh.ndim)]


@pytest.mark.parametrize(
    ("devices", "sizes", "crossed"),
    [
        (gpus(8, 8), (2, 8, 1, 1), [2, 1, 1, 1]),
        (gpus(8, 8), (1, 4, 2, 2), [1, 2, 1, 1]),
        (gpus(*[8] * 6), (2, 12, 2, 1), [2, 3, 1, 1]),
        (tpus("TPU v5", (2, 2, 2), slices=2), (2, 8, 1, 1), [2, 1, 1, 1]),
        (tpus("TPU v6 lite", (4, 4, 1)), (8, 2, 1, 1), [1, 1, 1, 1]),
        (tpus("TPU v4", (4, 4, 4)), (32, 2, 1, 1), [1, 1, 1, 1]),
        (tpus("TPU v5", (4, 4, 4)), (32, 2, 1, 1), [1, 1, 1, 1]),
    ],
)
def test_every_device_has_a_place_and_only_the_first_axes_cross_the_network(devices, sizes, crossed):
    mesh = meshes.arrange(devices, sizes)
    assert mesh.shape == sizes and set(mesh.flat) == set(devices)
    assert slices_along_each_axis(mesh) == crossed


def test_machines_of_unequal_size_are_refused():
    with pytest.raises(ConfigError, match=r"same number of devices, not \[8, 4\]"):
        meshes.arrange(gpus(8, 4), (12, 1, 1, 1))
