"""Describes the devices that a step is compiled for. Every choice that depends on the devices is made from this.

Like `jax.devices()`, for which it stands, `current()` holds for the whole process: pipelines, layers and kernels all
read it, some on other threads. Only `planning_for` changes it, and only within its block.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import psutil

from trainer.system import runtime

__all__ = ["Target", "current", "planning_for"]

# The makers' figures for dense 16-bit products that sum in float32, in TFLOP/s. The first name that occurs in a
# device's kind applies.
_PEAK_TFLOPS = {
    "Laptop": None,  # These cards share their names with much faster ones.
    "GB200": 2500,
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "RTX 4090": 165,
    "RTX 5090": 209,
    "Tesla T4": 65,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}
_AMPERE = 8.0
_WITH_MUCH_SHARED_MEMORY = (8.0, 9.0, 10.0, 10.3)  # These have 163 KiB or more for a kernel. Others have 99.
_LEAST_MEMORY_FOR_LONG_ROWS = 28e9
_USUAL_SHARE = 0.75
_UNKNOWN_MEMORY = 16 * 10**9  # Some allocators report no limit. A small card is then the safe guess.

# Without it, the compiler copies the optimizer's whole state in every update, for fear of overwriting it too early.
_CPU_OPTIONS = (("xla_cpu_copy_insertion_use_region_analysis", True),)
# This pass gives wrong embedding gradients in an accumulating loop (openxla/xla#49143), and we have no use for it.
_TPU_OPTIONS = (("xla_disable_hlo_passes", "while-loop-all-reduce-code-motion"),)
# These chips can run collectives on their sparse cores while they multiply. By default they wait for each one.
_KINDS_WITH_SPARSE_CORES = ("TPU v5", "TPU v5p", "TPU v6 lite", "TPU v6e")
_SPARSE_CORE_OPTIONS = (
    ("xla_tpu_enable_sparse_core_collective_offload_all_gather", "true"),
    ("xla_tpu_enable_sparse_core_collective_offload_2d_all_gather", "true"),
    ("xla_tpu_enable_sparse_core_collective_offload_3d_all_gather", "true"),
    ("xla_tpu_enable_sparse_core_collective_offload_reduce_scatter", "true"),
    ("xla_tpu_enable_sparse_core_collective_offload_nd_reduce_scatter", "true"),
    # The scheduler then starts each sum earlier than it thinks is needed, which costs only memory.
    ("xla_tpu_sparse_core_reduce_scatter_latency_multiplier", 3),
)
_OPTIONS_FROM_V5 = (
    # With twice the usual fast memory for each operation, a layer's products are 10% faster.
    ("xla_tpu_scoped_vmem_limit_kib", 32 * 1024),
    # Only a v5p uses this kernel by default. Without it, every token is multiplied with every expert.
    ("xla_tpu_enable_ragged_dot_kernel", "true"),
)
# With one gather for a whole layer, and this scheduler, a GPU's collectives run beside its products.
_GPU_OPTIONS = (
    ("xla_gpu_enable_latency_hiding_scheduler", True),
    ("xla_gpu_all_gather_combine_threshold_bytes", 2 * 10**9),
)
# To merge the products of one input, the compiler would copy their weights out of the stack for every token.
_GPU_SAMPLING_OPTIONS = (("xla_gpu_dot_merger_threshold_mb", 0),)
# This pass counts what waits in the host's memory as the GPU's, and then repeats products to no gain.
_GPU_OFFLOADING_OPTIONS = (("xla_disable_hlo_passes", "rematerialization"),)

Options = tuple[tuple[str, Any], ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """The devices of a run, and the settings that suit them. The defaults suit a CPU."""

    devices: tuple[Any, ...]
    memory_bytes: float
    """The memory that a run can use on each device."""
    reserve_bytes: float = 0
    """The part of it beyond XLA's usual share of a GPU. It is used to fit a step, and never to make one faster, since
    the compiler begins to recompute values by itself at about that share."""
    present: bool = True
    """False if the devices are only described, so that a program can be compiled for them but not run."""
    precision: str = "float32"
    row_tokens: int = 1024
    """The number of tokens that each device takes in one forward pass."""
    spare_row_tokens: int = 3072
    """How many more a row may have, if it is a tree that would otherwise repeat a long prefix."""
    row_multiple: int = 32
    most_row_widths: int = 4
    """Each width saves some padding and costs a compilation."""
    score_chunk: int = 128
    """The number of positions whose logits are computed at once."""
    few_rows: int = 64
    """Up to so many rows, as in sampling, a float32 product is faster with the weight as its left factor."""
    most_slots: int = 32
    """The most completions that each device samples at once."""
    reply_tokens: int = 128
    """How many tokens of replies, over all of a device's slots, make a pass that is bound by arithmetic."""
    loops_wait_for_host: bool = False
    """Whether each trip of a loop of run-time length is decided by the host, which leaves the device idle."""
    most_kept_bytes: float = 2 * 2**30
    """The limit on the activations kept for the backward pass. A CPU shares its memory with other programs."""
    attention_kernels: tuple[str, ...] = ("blocks",)
    """The kernels in order of preference. The last one always works, so it is not tested at start-up."""
    patch_block: int | None = 256
    """The block size of an image encoder's mask, which is mostly dense. With None it is that of a decoder's."""
    most_dense_patches: int = 4096
    """Up to so many patches, one head's scores at a time are faster than blocks: the compiler fuses their softmax."""
    mask_bytes: int = 0
    """The memory that the preferred attention kernel needs for each pair of a query and a key."""
    block_bytes: int = 2**14
    """The largest block of one head that our GPU kernel takes. Four of them must fit in shared memory."""
    grouped_kernels: tuple[str, ...] = ("loops",)
    dequantized_rows: float = math.inf
    """Up to so many rows for each expert, the grouped product dequantizes as it reads. A GPU does so for each tile."""
    permutes_by_product: bool = False
    """Whether multiplying by a permutation matrix, which is exact, is faster than slicing the last axis."""
    pins_layout: bool = False
    """Whether the compiler must be kept from storing a layer's input transposed, which costs copies in every layer."""
    gathers_any_axis: bool = False
    """Whether a collective can join arrays along any axis. If not, the compiler stores them with that axis first."""
    widens_in_memory: bool = True
    """Whether the compiler makes float32 copies of the narrow arrays that it computes on, which undoes their saving."""
    compiler_options: Options = ()
    sampling_options: Options = ()
    """Further options for the sampler's programs."""
    offloading_options: Options = ()
    """Further options for a step that keeps arrays in the host's memory."""
    deterministic_options: Options = ()
    """The compiler options that make a program give the same bits each time that it is compiled and run."""

    @classmethod
    def of(
        cls, devices: Sequence[Any], memory_bytes: float, *, present: bool = True, share: float | None = None
    ) -> Self:
        """For GPUs, `share` says how much of each card `memory_bytes` is."""
        first = devices[0]
        target = cls(devices=tuple(devices), memory_bytes=memory_bytes, present=present)
        if first.platform == "cpu":
            return dataclasses.replace(target, compiler_options=_CPU_OPTIONS)
        reserve = memory_bytes * max(0, 1 - _USUAL_SHARE / share) if share and first.platform == "gpu" else 0
        is_large = memory_bytes - reserve >= _LEAST_MEMORY_FOR_LONG_ROWS
        target = dataclasses.replace(
            target,
            reserve_bytes=reserve,
            patch_block=None,
            most_dense_patches=0,
            row_tokens=4096 if is_large else 2048,
            spare_row_tokens=2048 if is_large else 1024,
            row_multiple=512,
            most_row_widths=2,
            score_chunk=1024 if is_large else 512,
            few_rows=0,
            most_slots=256,
            reply_tokens=2048,
            most_kept_bytes=math.inf,
            widens_in_memory=False,
            attention_kernels=("plain",),
            grouped_kernels=("ragged",),
            dequantized_rows=128 if is_large else 1024,  # A small card's memory is slow, and there is little of it.
        )
        if first.platform == "tpu":
            options: Options = _TPU_OPTIONS
            if first.device_kind in _KINDS_WITH_SPARSE_CORES:
                options += _SPARSE_CORE_OPTIONS
            if first.device_kind.startswith(("TPU v5", "TPU v6")):
                options += _OPTIONS_FROM_V5
            return dataclasses.replace(
                target,
                precision="bfloat16",
                attention_kernels=("splash", "plain"),
                mask_bytes=3,
                permutes_by_product=True,
                pins_layout=True,
                gathers_any_axis=True,
                compiler_options=options,
            )
        target = dataclasses.replace(
            target,
            loops_wait_for_host=True,
            compiler_options=_GPU_OPTIONS if len(devices) > 1 else (),
            sampling_options=_GPU_SAMPLING_OPTIONS,
            offloading_options=_GPU_OFFLOADING_OPTIONS,
            deterministic_options=(("xla_gpu_exclude_nondeterministic_ops", True),),
        )
        capability = str(getattr(first, "compute_capability", ""))
        if not capability.replace(".", "").isdecimal() or float(capability) < _AMPERE:
            return target
        return dataclasses.replace(
            target,
            precision="bfloat16",
            attention_kernels=("triton", "cudnn", "plain"),
            block_bytes=2**15 if float(capability) in _WITH_MUCH_SHARED_MEMORY else 2**14,
            grouped_kernels=("triton", "ragged"),
        )

    @property
    def local_device(self) -> Any:
        """One of this process's devices."""
        return next(device for device in self.devices if device.process_index == jax.process_index())

    @property
    def interprets(self) -> bool:
        """Whether a Pallas kernel is interpreted, which checks its arithmetic where it can't be run."""
        return self.devices[0].platform == "cpu"

    @property
    def has_own_memory(self) -> bool:
        """Whether its memory is apart from the host's, so that moving an array there makes room."""
        return self.devices[0].platform != "cpu"

    @property
    def count(self) -> int:
        return len(self.devices)

    @property
    def kind(self) -> str:
        return self.devices[0].device_kind

    def peak_flops(self, precision: str) -> float | None:
        """Returns the peak FLOP/s of one device, if it is known."""
        tflops = next((tflops for name, tflops in _PEAK_TFLOPS.items() if name in self.kind), None)
        return None if tflops is None or precision == "float32" else tflops * 1e12


_planned: list[Target] = []  # The targets of the enclosing `planning_for` blocks, with the innermost last.


def current() -> Target:
    """Returns the devices that are being planned for, if any, and otherwise the devices of this run."""
    return _planned[-1] if _planned else _attached()


@contextlib.contextmanager
def planning_for(target: Target) -> Iterator[None]:
    """Within this block, everything that is built or traced makes the choices that a launch on `target` would."""
    _planned.append(target)
    try:
        yield
    finally:
        _planned.pop()


def is_out_of_memory(error: BaseException) -> bool:
    """Recognizes an out-of-memory error, which each kind of device and each compiler words differently."""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


@functools.cache
def _attached() -> Target:
    device = jax.local_devices()[0]
    if device.platform == "cpu":  # CPU devices share their host's memory.
        memory = psutil.virtual_memory().total // jax.local_device_count()
    else:
        memory = (device.memory_stats() or {}).get("bytes_limit") or _UNKNOWN_MEMORY
    return Target.of(jax.devices(), memory, share=runtime.given_gpu_memory_share())
