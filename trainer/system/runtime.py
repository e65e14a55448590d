"""Process settings that must be in place before JAX computes anything."""

import glob
import importlib.metadata
import importlib.util
import os
import pathlib
import shutil
import subprocess
import sys

from trainer.errors import ConfigError

# With its YNNPACK fusions, the CPU compiler of these versions can return wrong values from a jitted forward pass.
# 0.10.2 is known to, 0.12.1 is known not to, and the releases between are treated as affected.
_MISCOMPILING_JAX = ((0, 10), (0, 12))
_FUSION_FLAG = "--xla_cpu_experimental_ynn_fusion_type"
_MOST_BYTES_OF_PROGRAMS = 5 * 10**9
_ACCELERATOR_FILES = ("/dev/nvidia[0-9]*", "/dev/dxg", "/dev/kfd", "/dev/accel[0-9]*", "/dev/vfio/[0-9]*")
_SHARE_OF_OWN_GPU = 0.9  # The driver, the compiled programs and NCCL's buffers lie outside XLA's pool.
_MOST_USED_OF_AN_IDLE_GPU = 0.03
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_ALLOCATOR_VARIABLES = (*_SHARE_VARIABLES, "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR")

_cpu_miscompiles = False  # JAX reads its flags only as it starts, so this holds for the rest of the process.


def safe_xla_flags(jax_version: str, flags: str) -> str:
    """Returns the user's `XLA_FLAGS`, with the faulty fusions switched off if this version of JAX has them."""
    version = tuple(int(part) for part in jax_version.split(".")[:2])
    if _MISCOMPILING_JAX[0] <= version < _MISCOMPILING_JAX[1] and _FUSION_FLAG not in flags:
        return f"{flags} {_FUSION_FLAG}=".strip()
    return flags


def avoid_cpu_miscompilation() -> None:
    global _cpu_miscompiles
    flags = os.environ.get("XLA_FLAGS", "")
    safe = safe_xla_flags(importlib.metadata.version("jaxlib"), flags)
    if safe == flags:
        return
    os.environ["XLA_FLAGS"] = safe
    _cpu_miscompiles = "jax" in sys.modules and _jax_has_started()


def check_compiler(platform: str) -> None:
    """Raises if the programs of this process could give wrong values on such a device."""
    if _cpu_miscompiles and platform == "cpu":
        raise ConfigError(
            "this version of JAX can compute wrong values on a CPU, and it started too early for the fault to be "
            f"switched off. Restart Python and import trainer before using JAX, or set XLA_FLAGS={_FUSION_FLAG}="
        )


def leave_compilers_unloaded() -> None:
    """Selects the CPU if there is no accelerator and the compilers are installed for planning, or JAX would warn."""
    find = importlib.util.find_spec
    # The extra `plan` has the compilers of both kinds of chip, and `plan-gpu` has CUDA's without its libraries.
    for_planning = find("jax_plugins") and (find("libtpu") or (find("nvidia") and not find("nvidia.cudnn")))
    if for_planning and "JAX_PLATFORMS" not in os.environ and not any(map(glob.glob, _ACCELERATOR_FILES)):
        os.environ["JAX_PLATFORMS"] = "cpu"
        if (jax := sys.modules.get("jax")) and not jax.config.jax_platforms:
            jax.config.update("jax_platforms", "cpu")


def gpu_memory_share() -> float:
    """Returns the share of a GPU's memory that a run takes if it has the card to itself."""
    return given_gpu_memory_share() or _SHARE_OF_OWN_GPU


def given_gpu_memory_share() -> float | None:
    """Returns the share that the user or `claim_gpus` has set, if any."""
    return next(map(float, filter(None, map(os.environ.get, _SHARE_VARIABLES))), None)


def claim_gpus(*, in_cluster: bool = False) -> None:
    """Has XLA take more than its usual 75% of cards that nothing else uses, unless the user has set up its allocator.

    The processes of a cluster's job don't look. They would see one another, and all must plan for the same memory.
    """
    is_set_up = any(name in os.environ for name in _ALLOCATOR_VARIABLES)
    if is_set_up or not shutil.which("nvidia-smi") or _jax_has_started():
        return
    if in_cluster or _gpus_are_idle():
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(_SHARE_OF_OWN_GPU)


def _gpus_are_idle() -> bool:
    command = ["nvidia-smi", "--query-gpu=memory.used,memory.total", "--format=csv,noheader,nounits"]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        command.append(f"--id={visible}")
    try:
        lines = subprocess.run(
            command, capture_output=True, encoding="ascii", check=True, timeout=20
        ).stdout.splitlines()
        cards = [tuple(map(float, line.split(","))) for line in lines]
        return bool(cards) and all(used <= _MOST_USED_OF_AN_IDLE_GPU * total for used, total in cards)
    except (OSError, subprocess.SubprocessError, ValueError):  # It may not know, as for a slice of a card.
        return False


def read_buckets_without_tensorflow() -> None:
    """Where TensorFlow is installed, as on Colab, epath would load it for `gs://` and use it in place of fsspec."""
    os.environ.setdefault("EPATH_USE_TF", "0")


def _jax_has_started() -> bool:
    import jax

    # JAX has no public query for this, but it refuses another device count once a backend exists.
    devices = jax.config.jax_num_cpu_devices
    try:
        jax.config.update("jax_num_cpu_devices", abs(devices) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", devices)
    return False


def restart_with_huge_pages(module: str) -> None:
    """Restarts `python -m module` with glibc set to ask for huge pages, if Linux gives them only on request.

    On a CPU, JAX allocates a step's memory anew each time, and faulting it in 4 kB at a time takes up to a quarter of
    the step. glibc reads this setting only as a process starts. Set `GLIBC_TUNABLES` to anything to opt out.
    """
    setting = pathlib.Path("/sys/kernel/mm/transparent_hugepage/enabled")
    is_plain_launch = sys.orig_argv[1:3] == ["-m", module] and "GLIBC_TUNABLES" not in os.environ
    if is_plain_launch and os.access(setting, os.R_OK) and b"[madvise]" in setting.read_bytes():
        os.execve(
            sys.executable,
            [sys.executable, *sys.orig_argv[1:]],
            os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
        )


def cache_folder() -> pathlib.Path:
    """Returns the folder in which runs share tokens and compiled programs. Everything in it can be rebuilt."""
    default = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "trainer"
    return pathlib.Path(os.environ.get("TRAINER_CACHE") or default).expanduser()


def enable_compilation_cache() -> None:
    """Caches the most recently used programs between launches, unless the user has set up JAX's cache already."""
    import jax

    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES_OF_PROGRAMS)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
