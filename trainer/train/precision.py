"""The floating-point type of the forward and backward passes."""

from typing import Literal, get_args

import jax

from trainer.errors import ConfigError, suggest

Precision = Literal["float32", "bfloat16", "float16"]

_FIRST_GPU_WITH_BFLOAT16 = 8.0


def resolve_precision(precision: Precision | None) -> Precision:
    """`precision`, or if that is unset, bfloat16 where the device has it in its matrix units and else float32."""
    if precision is not None:
        if precision not in get_args(Precision):
            raise ConfigError(f"precision: unknown value {precision!r}. {suggest(precision, get_args(Precision))}")
        return precision
    device = jax.local_devices()[0]
    capability = str(getattr(device, "compute_capability", ""))
    recent_gpu = capability.replace(".", "").isdecimal() and float(capability) >= _FIRST_GPU_WITH_BFLOAT16
    return "bfloat16" if device.platform == "tpu" or recent_gpu else "float32"
