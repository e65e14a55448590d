"""Reads this process's place in a cluster from the scheduler's environment variables, without using the network."""

import math
import re
from collections.abc import Mapping


def slurm_gpus(environment: Mapping[str, str]) -> tuple[list[int] | None, int]:
    """Returns the visible GPUs that this Slurm task takes, and the number of GPUs on its node that no task takes.

    The first result is `None` if the choice is left to JAX, which gives GPU N to task N of a node. That is wrong if
    Slurm shows each task only its own GPU, and it leaves GPUs idle if a node has more GPUs than tasks.
    """
    decided_elsewhere = "JAX_LOCAL_DEVICE_IDS" in environment or "OMPI_COMM_WORLD_RANK" in environment
    if decided_elsewhere or not {"SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"} <= environment.keys():
        return None, 0
    listed = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    tasks, visible = _tasks_on_this_node(environment), len(listed.split(",")) if listed else 0
    if not visible:
        return [] if tasks == 1 else None, 0  # An empty list hides no GPU.
    asked = re.search(r"\d+$", environment.get("SLURM_GPUS_PER_TASK", ""))  # "2", or with a type "a100:2".
    each = int(asked[0]) if asked else visible // tasks
    if not each or visible < each * tasks:  # The task sees only its own.
        return list(range(visible)), 0
    first = each * int(environment["SLURM_LOCALID"])
    return list(range(first, first + each)), visible - each * tasks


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
        in_slice = (environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES", "")).count(
            ","
        ) + 1
    return in_slice * int(environment.get("MEGASCALE_NUM_SLICES") or 1)
