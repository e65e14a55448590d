"""Chooses the first of a device's kernels that passes a trial. JAX has no fallback of its own."""

import concurrent.futures
import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from trainer.core.quantized import Quantized, values_of
from trainer.models.kernels import AttentionKernel
from trainer.system import console, devices, hosts, placement
from trainer.tokens.batch import TokenBatch
from trainer.tokens.mask import CausalMask

GroupedProduct = Callable[[jax.Array, jax.Array | Quantized, jax.Array, int], jax.Array]
Fixed = TypeVar("Fixed")

ATTENTION = ("blocks", "cudnn", "plain", "splash", "triton")
_PLAIN_XLA = ("blocks", "plain", "loops")
MOST_RELATIVE_ERROR = 0.03  # Rounding to bfloat16 gives a tenth of this, and a wrong mask ten times as much.
_TRIAL_TILE = 128
_TRIAL_SINK, _TRIAL_CAP = 4.0, 1.0  # A kernel that ignored these would be far off.


def attention_module(name: str) -> AttentionKernel:
    """Imports the kernel on first use, since Pallas takes a while."""
    return cast(AttentionKernel, importlib.import_module(f"{__package__}.{name}_attention"))


def grouped_function(name: str) -> GroupedProduct:
    """Imports the kernel on first use, since not every version of JAX has Pallas on Triton."""
    module = "triton_products" if name == "triton" else "grouped_products"
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def attention(
    wanted: str | None, dtype: DTypeLike, head_size: int, group: int, sinks: bool = False, cap: bool = False
) -> str:
    """The name of the kernel for heads of this size, of which `group` share a key head, with sinks or a soft cap."""
    target = devices.current()
    names = (wanted, "plain") if wanted else target.attention_kernels
    return _first_that_works(target, "attention", _usable(names), (jnp.dtype(dtype), head_size, group, sinks, cap))


def grouped_product(dtype: DTypeLike, inputs: int, outputs: int, format: str | None = None) -> str:
    """The name of the kernel for weights [experts, outputs, inputs], which may be quantized in a `format`."""
    target, sizes = devices.current(), (math.gcd(inputs, 256), math.gcd(outputs, 256))  # The same blocks divide these.
    case = (jnp.dtype(dtype), *sizes, format)
    return _first_that_works(target, "grouped product", _usable(target.grouped_kernels), case)


def _usable(names: Sequence[str]) -> tuple[str, ...]:
    """The compiler can't split a kernel over devices, and only a step tells the model how to."""
    is_whole = placement.is_placed() or (devices.current().count == 1 and not placement.is_debugging())
    return tuple(names) if is_whole or names[0] in _PLAIN_XLA else (names[-1],)


@functools.cache
def _first_that_works(target: devices.Target, job: str, names: tuple[str, ...], case: tuple[object, ...]) -> str:
    """The last name is trusted. So is plain XLA."""
    trial: Callable[..., float] = attention_trial if job == "attention" else grouped_trial

    def passes(name: str) -> bool:
        try:
            error = trial(target, name, *case)
            problem = None if error < MOST_RELATIVE_ERROR else f"its results are off by {error:.0%}"
        except Exception as error:  # It depends on the device, the sizes and the versions of JAX and the drivers.
            problem = (str(error).strip() or type(error).__name__).partition("\n")[0][:200]
        if not int(hosts.highest(problem is not None)):
            return True
        console.say(f"The {name} {job} kernel failed its trial and is not used: {problem or 'on another host'}")
        return False

    with concurrent.futures.ThreadPoolExecutor(1) as outside_the_trace:
        works = (name for name in names[:-1] if name in _PLAIN_XLA or outside_the_trace.submit(passes, name).result())
        return next(works, names[-1])


def attention_trial(
    target: devices.Target,
    name: str,
    dtype: DTypeLike,
    head_size: int,
    group: int,
    sinks: bool = False,
    cap: bool = False,
) -> float:
    """The kernel's error on a row of two pairs and padding, with a window."""
    width = max(128, 2 * target.row_multiple)  # At least two of any kernel's blocks.
    places = np.arange(width, dtype=np.int32)[None]
    example = 3 * width // 7
    branches = 3 * (places % example) // example
    positions = places % example - (branches == 2) * (example // 3)
    segments = (1 + places // example) * (places < 2 * example)
    reach = np.where(places < example // 6, example, 0)  # The second pair also sees the start of the first.
    tokens = {"segment_ids": segments, "branch_ids": branches, "positions": positions, "reach": reach}
    shapes: list[tuple[int, ...]] = [(1, width, heads, head_size) for heads in (2 * group, 2, 2)]
    if sinks:
        shapes.append((2 * group,))

    def run(name: str, inputs: Sequence[jax.Array], tokens: TokenBatch) -> jax.Array:
        module = attention_module(name)
        prepared = module.prepare(CausalMask.create(tokens), width // 5)
        query, key, value = inputs[:3]
        trial_sinks = _TRIAL_SINK + inputs[3].astype(jnp.float32) if sinks else None
        output = module.attend(query, key, value, prepared, trial_sinks, _TRIAL_CAP if cap else None)
        return output[:, : 2 * example]

    return _error(target, run, name, _draw(shapes, head_size**-0.25, dtype), tokens)


def grouped_trial(
    target: devices.Target, name: str, dtype: DTypeLike, inputs: int, outputs: int, format: str | None = None
) -> float:
    """The kernel's error on groups of unequal size, one of them empty."""
    sizes = np.array([2, 0, 1], np.int32) * _TRIAL_TILE
    owners = np.repeat(np.arange(len(sizes)), sizes)

    def run(name: str, trained: Sequence[jax.Array], fixed: Sequence[jax.Array]) -> jax.Array:
        rows, weights, sizes = *trained, *fixed
        if name == "plain":
            return jnp.einsum("mi,eoi->meo", rows, values_of(weights).astype(dtype))[np.arange(len(owners)), owners]
        return grouped_function(name)(rows, weights, sizes, _TRIAL_TILE)

    rows, weights = _draw([(len(owners), inputs), (len(sizes), outputs, inputs)], 0.3, dtype)
    if format is not None:
        return _error(target, run, name, [rows], [Quantized.of(weights, format), sizes])
    return _error(target, run, name, [rows, weights], [sizes])


def _draw(shapes: Sequence[tuple[int, ...]], scale: float, dtype: DTypeLike) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.normal(0, scale, shape).astype(dtype) for shape in shapes]


def _error(
    target: devices.Target,
    run: Callable[[str, Sequence[jax.Array], Fixed], jax.Array],
    name: str,
    inputs: list[np.ndarray],
    fixed: object,
) -> float:
    """The largest relative error of the value and the gradients. On an absent device, compiling is the whole trial."""

    def results(name: str, inputs: Sequence[jax.Array], fixed: Fixed) -> list[jax.Array]:
        with jax.default_matmul_precision("highest" if inputs[0].dtype == jnp.float32 else None):
            output, backward = jax.vjp(lambda *inputs: run(name, inputs, fixed), *inputs)
            return [output, *backward(jnp.sin(jnp.arange(output.size)).reshape(output.shape).astype(output.dtype))]

    mesh = Mesh([target.local_device], "device")
    jitted = jax.jit(results, static_argnums=0, in_shardings=NamedSharding(mesh, PartitionSpec()))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        if not target.present:
            jitted.lower(name, inputs, fixed).compile()
            return 0.0
        ours = [np.asarray(x, np.float32) for x in jitted(name, inputs, fixed)]
        expected = [np.asarray(x, np.float32) for x in jitted("plain", inputs, fixed)]
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, expected, strict=True)]))
