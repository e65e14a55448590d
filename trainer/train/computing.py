"""How a step's programs are computed: their precision, what the model is told, and the compiler's options."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, cast, get_args

import jax
import numpy as np
from jax.experimental import checkify
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs

from trainer.core.context import FROZEN
from trainer.core.quantized import count_parameters
from trainer.core.trees import Tree
from trainer.errors import ConfigError, suggest
from trainer.system import console, devices, placement, runtime
from trainer.train.auxiliaries import AuxiliariesState
from trainer.train.sharding import ShardingStrategy
from trainer.train.state import TrainState

Precision = Literal["float32", "bfloat16", "float16"]
StepResult = tuple[TrainState, AuxiliariesState]

_MOST_MEMORY_PLANNED = 0.92  # The rest is for what an estimate misses, for batches, and for fragmentation.
_PASSES = "xla_disable_hlo_passes"


def resolve_precision(precision: Precision | None) -> Precision:
    """`precision`, or if that is unset, bfloat16 where the device has it in its matrix units and else float32."""
    if precision is not None:
        if precision not in get_args(Precision):
            raise ConfigError(f"precision: unknown value {precision!r}. {suggest(precision, get_args(Precision))}")
        return precision
    return cast(Precision, devices.current().precision)


def exact_products(precision: Precision | None) -> contextlib.AbstractContextManager[None]:
    """Unless they are told otherwise, GPUs round the factors of a float32 product to TF32, and TPUs to bfloat16."""
    exact = resolve_precision(precision) == "float32" and jax.config.jax_default_matmul_precision is None
    return jax.default_matmul_precision("highest") if exact else contextlib.nullcontext()


@contextlib.contextmanager
def computing(sharding: ShardingStrategy, precision: Precision | None, state: TrainState) -> Iterator[None]:
    """Tells a model that is applied inside about the mesh, and about the memory that is free beside `state`."""
    # The sum of the gradients; one microbatch's gradients and the weights, both in the type of the computation.
    in_use = sharding.bytes_per_device((state, {"sum": state.params, "in a pass": state.params}))
    spare = _MOST_MEMORY_PLANNED * devices.current().memory_bytes - in_use
    reserve = _MOST_MEMORY_PLANNED * devices.current().reserve_bytes
    frozen = count_parameters(state.collections.get(FROZEN, {}))
    frozen_share = frozen / max(1, frozen + count_parameters(state.params))
    with (
        exact_products(precision),
        sharding.placing(spare_bytes=spare, reserve_bytes=reserve, frozen_share=frozen_share),
    ):
        yield


def compile_update(update: Callable[..., StepResult], *, deterministic: bool) -> Callable[..., StepResult]:
    """Compiles `update(state, batch, *flags)`. The result takes `(state, batch, flags, checks)` and donates `state`."""

    def train_step(state: TrainState, batch: Tree, flags: tuple[bool, ...], checks: frozenset[type]) -> StepResult:
        if not checks:
            return update(state, batch, *flags)
        with placement.checking():
            checked = checkify.checkify(lambda state, batch: update(state, batch, *flags), errors=checks)
            error, (state, aux) = checked(state, batch)
        return state, aux.replace(error=error)

    jit = functools.partial(jax.jit, train_step, static_argnums=(2, 3), donate_argnums=0)
    nested, outermost = jit(inline=True), None

    def call(state: TrainState, *arguments: object) -> StepResult:
        nonlocal outermost
        if isinstance(state.step, jax.core.Tracer):  # Only the outermost `jit` can have compiler options.
            return nested(state, *arguments)
        if outermost is None:
            options = step_options(lambda: nested.trace(state, *arguments), deterministic=deterministic)
            outermost = jit(compiler_options=options)
        return outermost(state, *arguments)

    return call


def step_options(trace: Callable[[], jax.stages.Traced], *, deterministic: bool) -> dict[str, Any]:
    """The compiler's options for an update. It is traced only if they depend on whether it offloads."""
    matters = bool(devices.current().offloading_options) and not jax.config.jax_disable_jit
    offloading = matters and _offloads(trace().jaxpr.jaxpr)
    return compiler_options(deterministic=deterministic, offloading=offloading)


def equations(program: Jaxpr) -> Iterator[JaxprEqn]:
    """Those of the program, and of every program that it calls."""
    yield from program.eqns
    for inner in subjaxprs(program):
        yield from equations(inner)


def _offloads(program: Jaxpr) -> bool:
    spaces = (getattr(value.aval, "memory_space", None) for eqn in equations(program) for value in eqn.outvars)
    return jax.memory.Space.Host in spaces


def compiler_options(*, deterministic: bool, sampling: bool = False, offloading: bool = False) -> dict[str, Any]:
    """The target's options, but for those that the user has set in the environment. Lists of passes are joined."""
    target = devices.current()
    runtime.check_compiler(target.local_device.platform)
    needed = dict(target.deterministic_options if deterministic else ())
    if unknown := [name for name, value in needed.items() if not _is_known(target, name, value)]:
        raise ConfigError(f"deterministic=True needs the XLA option {unknown[0]}, which this version of JAX lacks.")
    users = os.environ.get("XLA_FLAGS", "") + " " + os.environ.get("LIBTPU_INIT_ARGS", "")
    wanted = target.compiler_options
    if sampling:
        wanted += target.sampling_options
    if offloading:
        wanted += target.offloading_options
    options = {name: value for name, value in wanted if name == _PASSES or name not in users}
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
