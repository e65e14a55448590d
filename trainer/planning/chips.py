"""The chips that a step can be compiled for on a machine that has none."""

import dataclasses
import importlib.util
import math
import os

import jax
from jax.experimental import topologies

from trainer.errors import ConfigError, suggest
from trainer.system.devices import Target
from trainer.system.runtime import gpu_memory_share

_GPUS_IN_A_MACHINE = 8
_DEFAULT_GB = 80


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpu:
    """The properties of a card that XLA needs, from NVIDIA's data sheets."""

    name: str
    capability: tuple[int, int]
    cores: int
    clock_ghz: float
    memory_bytes: int
    bandwidth: float
    cache_mib: int
    shared_memory_kib: int
    lanes: int = 128
    threads: int = 2048

    package, extra = "jax_plugins", "plan-gpu"

    def devices(self, count: int) -> list[jax.Device]:
        machines, rest = divmod(count, min(count, _GPUS_IN_A_MACHINE))
        if rest:
            raise ConfigError(f"--devices must be at most {_GPUS_IN_A_MACHINE} GPUs, or a multiple of that.")
        major, minor = self.capability
        card = {
            "registers_per_core_limit": 65536,
            "registers_per_block_limit": 65536,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 65535,
            "block_dim_limit_z": 65535,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": self.threads,
            "core_count": self.cores,
            "fpus_per_core": self.lanes,
            "clock_rate_ghz": self.clock_ghz,
            "device_memory_size": self.memory_bytes,
            "memory_bandwidth": int(self.bandwidth),
            "l2_cache_size": self.cache_mib * 2**20,
            "shared_memory_per_core": self.shared_memory_kib * 1024,
            "shared_memory_per_block": 48 * 1024,
            "shared_memory_per_block_optin": (self.shared_memory_kib - 1) * 1024,
            "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        }
        description = (
            f"gpu_device_info {{ {' '.join(f'{field}: {value}' for field, value in card.items())} }} "
            f'platform_name: "CUDA" device_description_str: "{self.name}" '
            "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 }"
        )
        shape = f"1x{machines}x{count // machines}"
        return topologies.get_topology_desc(platform="cuda", target_config=description, topology=shape).devices

    def usable(self, memory_bytes: float) -> float:
        return memory_bytes * gpu_memory_share()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tpu:
    """A generation of TPU, from Google's documentation.

    Attributes:
        dimensions: The number of dimensions of the torus that the chips form.
        memory_bytes: The memory that the runtime leaves to programs.
    """

    name: str
    dimensions: int
    memory_bytes: int

    package, extra = "libtpu", "plan"

    def devices(self, count: int) -> list[jax.Device]:
        # Without these, libtpu would ask a cloud's metadata server what it runs on, or complain that it can't tell.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # Its lock guards chips, and no chip is used.
        sides = self.sides(count)
        one_host = {"chips_per_host_bounds": [*sides, 1][:3]} if count < 4 else {}
        return topologies.get_topology_desc(f"{self.name}:{'x'.join(map(str, sides))}", "tpu", **one_host).devices

    def sides(self, count: int) -> list[int]:
        """Returns the shape of a slice of `count` chips, which is as close to a square or a cube as possible."""
        if count.bit_count() != 1:
            raise ConfigError(f"--devices must be a power of two for a slice of {self.name} chips, not {count}.")
        sides = [1] * self.dimensions
        while math.prod(sides) < count:
            sides = sorted([2 * sides[0], *sides[1:]])
        return sides if count > 4 else sides[::-1]

    def usable(self, memory_bytes: float) -> float:
        return memory_bytes


CHIPS: dict[str, Gpu | Tpu] = {
    "a100": Gpu(
        name="NVIDIA A100-SXM4-80GB",
        capability=(8, 0),
        cores=108,
        clock_ghz=1.41,
        memory_bytes=85_000_000_000,
        bandwidth=2.039e12,
        cache_mib=40,
        shared_memory_kib=164,
        lanes=64,
    ),
    "b200": Gpu(
        name="NVIDIA B200",
        capability=(10, 0),
        cores=148,
        clock_ghz=1.965,
        memory_bytes=191_500_000_000,
        bandwidth=7.7e12,
        cache_mib=126,
        shared_memory_kib=228,
    ),
    "h100": Gpu(
        name="NVIDIA H100 80GB HBM3",
        capability=(9, 0),
        cores=132,
        clock_ghz=1.98,
        memory_bytes=84_929_347_584,
        bandwidth=3.352e12,
        cache_mib=50,
        shared_memory_kib=228,
    ),
    "l4": Gpu(
        name="NVIDIA L4",
        capability=(8, 9),
        cores=58,
        clock_ghz=2.04,
        memory_bytes=23_600_000_000,
        bandwidth=3e11,
        cache_mib=48,
        shared_memory_kib=100,
        threads=1536,
    ),
    "rtx4090": Gpu(
        name="NVIDIA GeForce RTX 4090",
        capability=(8, 9),
        cores=128,
        clock_ghz=2.52,
        memory_bytes=25_200_000_000,
        bandwidth=1.008e12,
        cache_mib=72,
        shared_memory_kib=100,
        threads=1536,
    ),
    "rtx5090": Gpu(
        # Pallas knows an absent card only by its name, and not by this one. The second card has the same chip.
        name="NVIDIA GeForce RTX 5090 (compiled as NVIDIA RTX PRO 6000)",
        capability=(12, 0),
        cores=170,
        clock_ghz=2.41,
        memory_bytes=33_600_000_000,
        bandwidth=1.792e12,
        cache_mib=96,
        shared_memory_kib=100,
        threads=1536,
    ),
    "t4": Gpu(
        name="Tesla T4",
        capability=(7, 5),
        cores=40,
        clock_ghz=1.59,
        memory_bytes=15_600_000_000,
        bandwidth=3.2e11,
        cache_mib=4,
        shared_memory_kib=64,
        lanes=64,
        threads=1024,
    ),
    "v5e": Tpu(name="v5e", dimensions=2, memory_bytes=16_909_332_480),
    "v5p": Tpu(name="v5p", dimensions=3, memory_bytes=102_786_658_304),
    "v6e": Tpu(name="v6e", dimensions=2, memory_bytes=33_546_035_200),
}


def named(name: str) -> Gpu | Tpu:
    if name.lower() not in CHIPS:
        raise ConfigError(f"--chip: there is no {name!r}. {suggest(name.lower(), CHIPS)}")
    return CHIPS[name.lower()]


def absent_target(chip: Gpu | Tpu | None, count: int, gigabytes: float | None = None) -> Target:
    """Returns devices to compile for, which are CPU devices if `chip` is `None`. Call it before JAX has started."""
    if chip is not None and importlib.util.find_spec(chip.package) is None:
        raise ConfigError(
            f"--chip needs the compiler of that chip, which runs on Linux. Install the extra `{chip.extra}`: "
            f'in a clone, that is pip install ".[{chip.extra}]".'
        )
    jax.config.update("jax_platforms", "cpu")
    if chip is None:
        jax.config.update("jax_num_cpu_devices", count)
        return Target.of(jax.devices(), 1e9 * (gigabytes or _DEFAULT_GB * gpu_memory_share()))
    jax.devices()  # Registers the plugins.
    memory = chip.usable(1e9 * gigabytes if gigabytes else chip.memory_bytes)
    return Target.of(chip.devices(count), memory, present=False, share=gpu_memory_share())
