"""What is known about the devices: their memory and their peak arithmetic rate."""

import os

import jax

# The makers' dense 16-bit figures, in TFLOP/s. The first name that is part of a device's kind counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}


def memory_bytes() -> int:
    """One device's memory. CPU devices share that of their host."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()


def peak_flops(precision: str) -> float | None:
    """One device's FLOP/s at best, if that is known."""
    kind = jax.local_devices()[0].device_kind
    known = (tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if name in kind and precision != "float32")
    return next(known, None)
