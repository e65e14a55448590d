"""The XLA options that a run's programs are compiled with."""

import functools
import os
import re
from typing import Any

import jax
import numpy as np

from trainer.errors import ConfigError
from trainer.system import console, devices, runtime

_PASSES = "xla_disable_hlo_passes"


def compiler_options(*, deterministic: bool) -> dict[str, Any]:
    """The target's options, but for those that the user has set in the environment. Lists of passes are joined."""
    target = devices.current()
    runtime.check_compiler(target.local_device.platform)
    needed = dict(target.deterministic_options if deterministic else ())
    if unknown := [name for name, value in needed.items() if not _is_known(target, name, value)]:
        raise ConfigError(f"deterministic=True needs the XLA option {unknown[0]}, which this version of JAX lacks.")
    users = os.environ.get("XLA_FLAGS", "") + " " + os.environ.get("LIBTPU_INIT_ARGS", "")
    options = {name: value for name, value in target.compiler_options if name == _PASSES or name not in users}
    if _PASSES in options:
        options[_PASSES] = ",".join([options[_PASSES], *re.findall(rf"--{_PASSES}=(\S+)", users)])
    return {name: value for name, value in options.items() if _is_known(target, name, value)} | needed


@functools.cache
def _is_known(target: devices.Target, name: str, value: Any) -> bool:
    """Options come and go between versions of XLA, and it refuses a program with one that it doesn't know."""
    number = jax.ShapeDtypeStruct(
        (), np.float32, sharding=jax.sharding.make_single_device_sharding(target.local_device)
    )
    try:
        jax.jit(lambda x: x).lower(number).compile({name: value})
    except jax.errors.JaxRuntimeError:
        console.say(f"This version of XLA does not take the option {name}, so it is left out.")
        return False
    return True
