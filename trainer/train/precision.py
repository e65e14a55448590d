"""The floating-point type of the forward and backward passes."""

from typing import Literal, cast, get_args

from trainer.errors import ConfigError, suggest
from trainer.system import devices

Precision = Literal["float32", "bfloat16", "float16"]


def resolve_precision(precision: Precision | None) -> Precision:
    """`precision`, or if that is unset, bfloat16 where the device has it in its matrix units and else float32."""
    if precision is not None:
        if precision not in get_args(Precision):
            raise ConfigError(f"precision: unknown value {precision!r}. {suggest(precision, get_args(Precision))}")
        return precision
    return cast(Precision, devices.current().precision)
