"""The one description of the devices that a step is compiled for. Every choice that depends on them reads it."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax

__all__ = ["Target", "current", "planning_for"]

# The makers' dense 16-bit figures, in TFLOP/s. The first name that is part of a device's kind counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}
_AMPERE = 8.0
_LEAST_MEMORY_FOR_LONG_ROWS = 28e9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """The devices of a run, and what suits them. The defaults suit a CPU."""

    devices: tuple[Any, ...]
    memory_bytes: float
    """What a run can use of each device's memory."""
    present: bool = True
    """False if the devices are only described, so that a program can be compiled for them but not run."""
    precision: str = "float32"
    row_tokens: int = 1024
    """The tokens that each device takes in one forward pass."""
    row_multiple: int = 32
    most_row_widths: int = 4
    """Each width saves some padding and costs a compilation."""

    @classmethod
    def of(cls, devices: Sequence[Any], memory_bytes: float, *, present: bool = True) -> Self:
        first = devices[0]
        target = cls(devices=tuple(devices), memory_bytes=memory_bytes, present=present)
        if first.platform == "cpu":
            return target
        capability = str(getattr(first, "compute_capability", ""))
        from_ampere_on = capability.replace(".", "").isdecimal() and float(capability) >= _AMPERE
        return dataclasses.replace(
            target,
            precision="bfloat16" if first.platform == "tpu" or from_ampere_on else "float32",
            row_tokens=4096 if memory_bytes >= _LEAST_MEMORY_FOR_LONG_ROWS else 2048,
            row_multiple=512,
            most_row_widths=2,
        )

    @property
    def count(self) -> int:
        return len(self.devices)

    @property
    def kind(self) -> str:
        return self.devices[0].device_kind

    def peak_flops(self, precision: str) -> float | None:
        """One device's FLOP/s at best, if that is known."""
        known = (tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if name in self.kind)
        return None if precision == "float32" else next(known, None)


_planned: list[Target] = []


def current() -> Target:
    """The devices that are being planned for, or else those of this run."""
    return _planned[-1] if _planned else _attached()


@contextlib.contextmanager
def planning_for(target: Target) -> Iterator[None]:
    """Whatever is built and traced inside makes the choices that a launch on `target` would."""
    _planned.append(target)
    try:
        yield
    finally:
        _planned.pop()


@functools.cache
def _attached() -> Target:
    if stats := jax.local_devices()[0].memory_stats():
        return Target.of(jax.devices(), stats["bytes_limit"])
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")  # CPU devices share their host's memory.
    return Target.of(jax.devices(), host_bytes // jax.local_device_count())
