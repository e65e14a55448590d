"""Connects the processes that train one model, and runs the work that only the first of them should do.

A process reads its place in a cluster from the scheduler's environment variables, without using the network.
"""

import contextlib
import functools
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsInt, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer import errors
from trainer.errors import ConfigError
from trainer.system import console

T = TypeVar("T")

SECONDS_TO_NOTICE_A_DEATH = 30

_START_ALL = "Run the same command on all of them, with --detect_cluster."
_LEAST_MESSAGE_BYTES = 8192
_SHARED_ERRORS = (errors.ConfigError, errors.DataError, errors.ModelError, errors.TrainingError)


@console.doing("Waiting for the other processes")
def join(*, coordinator: str | None, count: int | None, index: int | None, detect: bool) -> None:
    """Connects to the other processes. It looks for a cluster only if `detect` is set."""
    given = [value is not None for value in (coordinator, count, index)]
    if not detect and not any(given):
        if (workers := tpu_workers(os.environ)) > 1:
            raise ConfigError(f"this machine is one of {workers} in a TPU pod. {_START_ALL}")
        return
    if not detect and not all(given):
        raise ConfigError("give all of --coordinator=HOST:PORT, --num_processes and --process_id, or --detect_cluster.")
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and port.isdecimal()):
        raise ConfigError(f"--coordinator must be HOST:PORT, not {coordinator!r}.")
    if count is not None and index is not None and not 0 <= index < count:
        raise ConfigError(f"--process_id must lie between 0 and {count - 1}, not {index}.")
    one_machine = host in ("localhost", "127.0.0.1")
    if one_machine or not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        # Only process 0 writes this cache. On a hit it would skip autotuning, and the others would wait for it there.
        # Processes that share one machine's CPU can also hang in the collectives of a program from the cache.
        jax.config.update("jax_enable_compilation_cache", False)
    gpus, unused_gpus = slurm_gpus(os.environ) if detect else (None, 0)
    jax.config.update("jax_enable_preemption_service", False)  # That service would intercept SIGTERM.
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            local_device_ids=gpus,
            cluster_detection_method=None if detect else "deactivate",
            coordinator_bind_address=coordinator if one_machine else None,
            heartbeat_timeout_seconds=SECONDS_TO_NOTICE_A_DEATH,
            shutdown_timeout_seconds=SECONDS_TO_NOTICE_A_DEATH,
        )
    except ValueError as error:
        raise ConfigError(f"--detect_cluster found no Slurm, Open MPI, TPU or Kubernetes job: {error}") from None
    if not is_first():
        console.silence()
    if unused_gpus:
        console.say(
            f"{unused_gpus} of this node's GPUs are not used. Start one task for each GPU, or one for each node."
        )


def is_first() -> bool:
    return jax.process_index() == 0


def on_first(action: Callable[[], T]) -> T:
    """Runs `action` on the first process while the others wait. All get its JSON result, or its error."""
    if jax.process_count() == 1:
        return action()
    if not jax.distributed.is_initialized():  # A TPU finds the other hosts of its pod by itself.
        raise ConfigError(f"this process is one of {jax.process_count()}, and they have not joined. {_START_ALL}")
    outcome: dict[str, Any] = {}
    if is_first():
        try:
            outcome = {"result": action()}
        except Exception as error:
            kind = next((n for n, cls in enumerate(_SHARED_ERRORS) if isinstance(error, cls)), -1)
            _broadcast({"kind": kind, "message": str(error)[:1000]})
            raise
    outcome = _broadcast(outcome)
    if "kind" in outcome:
        raise _SHARED_ERRORS[outcome["kind"]](outcome["message"])
    return outcome["result"]


@contextlib.contextmanager
def entered_on_first(context: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    """Enters `context` on the first process only. The others wait until it has been entered."""
    with contextlib.ExitStack() as stack:
        on_first(lambda: bool(stack.enter_context(context)))
        yield


def wait_for_all() -> None:
    int(highest(0))


def highest(value: int) -> SupportsInt:
    """Returns the maximum of `value` over all processes. Reading it waits for the devices' earlier work."""
    if jax.process_count() == 1:
        return value
    spread, maximum = _maximum_over_devices()
    return maximum(jax.make_array_from_callback((jax.device_count(),), spread, lambda _: np.array([value], np.int32)))


@functools.cache
def _maximum_over_devices() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    mesh = Mesh(jax.devices(), "all")
    maximum = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("all")), maximum


def _broadcast(outcome: dict[str, Any]) -> dict[str, Any]:
    """Each size of message costs a compilation, so they are powers of two."""
    text = json.dumps(outcome).encode()
    size = int(highest(max(_LEAST_MESSAGE_BYTES, 1 << len(text).bit_length())))
    message = np.frombuffer(text.ljust(size), np.uint8)
    return json.loads(multihost_utils.broadcast_one_to_all(message).astype(np.uint8).tobytes())


def slurm_gpus(environment: Mapping[str, str]) -> tuple[list[int] | None, int]:
    """Returns the visible GPUs that this Slurm task takes, and the number of GPUs on its node that no task takes.

    The first result is `None` if the choice is left to JAX, which gives GPU N to task N of a node. That is wrong if
    Slurm shows each task only its own GPU, and it leaves GPUs idle if a node has more GPUs than tasks.
    """
    decided_elsewhere = "JAX_LOCAL_DEVICE_IDS" in environment or "OMPI_COMM_WORLD_RANK" in environment
    if decided_elsewhere or not {"SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"} <= environment.keys():
        return None, 0
    listed = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    visible = len(listed.split(",")) if listed else 0
    tasks = _tasks_on_this_node(environment)
    if not visible:
        return ([] if tasks == 1 else None), 0  # An empty list hides no GPU.
    asked = re.search(r"\d+$", environment.get("SLURM_GPUS_PER_TASK", ""))  # "2", or with a type "a100:2".
    per_task = int(asked[0]) if asked else visible // tasks
    if not per_task or visible < per_task * tasks:  # The task sees only its own.
        return list(range(visible)), 0
    first = per_task * int(environment["SLURM_LOCALID"])
    return list(range(first, first + per_task)), visible - per_task * tasks


def _tasks_on_this_node(environment: Mapping[str, str]) -> int:
    """Slurm writes "4(x2),1" for three nodes with 4, 4 and 1 tasks."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    return counts[int(environment.get("SLURM_NODEID", 0))]


def tpu_workers(environment: Mapping[str, str]) -> int:
    """Returns the number of TPU machines in this job, as far as the environment variables show it."""
    if "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu"):
        return 1
    if bounds := environment.get("TPU_PROCESS_BOUNDS") or environment.get("TPU_HOST_BOUNDS"):
        in_slice = math.prod(map(int, re.findall(r"\d+", bounds)))  # "1,1,1" takes one machine out of its pod.
    else:
        addresses = environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES", "")
        in_slice = len(addresses.split(","))
    return in_slice * int(environment.get("MEGASCALE_NUM_SLICES") or 1)
