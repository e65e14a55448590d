"""Schedulers, stood in for by their environment variables. JAX's own detection is never called."""

import jax
import pytest

from trainer.errors import ConfigError
from trainer.system import hosts

EIGHT = "0,1,2,3,4,5,6,7"


def slurm(tasks, task, visible, **more):
    gpus = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    return {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(task), "SLURM_NODEID": "1", **gpus, **more}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (slurm("8(x2)", 5, "5", SLURM_GPUS_PER_TASK="1"), ([0], 0)),
        (slurm("8(x2)", 5, "5"), ([0], 0)),  # --gpu-bind=single:1
        (slurm("8(x2)", 5, EIGHT, SLURM_GPUS_PER_TASK="h100:1"), ([5], 0)),  # --gpu-bind=none
        (slurm("8(x2)", 5, EIGHT), ([5], 0)),
        (slurm("1(x2)", 0, EIGHT), (list(range(8)), 0)),
        (slurm("8,1", 0, "GPU-a,GPU-b"), ([0, 1], 0)),
        (slurm("2(x2)", 1, "4,5,6,7", SLURM_GPUS_PER_TASK="4"), ([0, 1, 2, 3], 0)),
        (slurm("2(x2)", 1, EIGHT), ([4, 5, 6, 7], 0)),
        (slurm("3(x2)", 2, EIGHT), ([4, 5], 2)),
        (slurm("1(x2)", 0, None), ([], 0)),
        (slurm("4(x2)", 1, None), (None, 0)),
        (slurm("1(x2)", 0, EIGHT, JAX_LOCAL_DEVICE_IDS="3"), (None, 0)),
        (slurm("1(x2)", 0, EIGHT, OMPI_COMM_WORLD_RANK="3"), (None, 0)),
        ({"CUDA_VISIBLE_DEVICES": EIGHT}, (None, 0)),
    ],
)
def test_the_tasks_of_a_slurm_node_share_all_its_gpus(environment, expected):
    assert hosts.slurm_gpus(environment) == expected


@pytest.fixture
def join(monkeypatch):
    """Calls `hosts.join` in an environment, and returns what it told JAX."""
    told = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: told.update(options))
    monkeypatch.setattr(jax.config, "update", told.__setitem__)

    def call(environment, **flags):
        told.clear()
        with monkeypatch.context() as patch:
            patch.setattr("os.environ", environment)
            hosts.join(**{"coordinator": None, "count": None, "index": None, "detect": False} | flags)
        return told

    return call


def test_jax_is_told_the_gpus_and_the_user_is_told_of_unused_ones(join, capsys):
    assert join(slurm("3(x2)", 2, EIGHT), detect=True)["local_device_ids"] == [4, 5]
    assert "2 of this node's GPUs are not used" in capsys.readouterr().out


def test_several_machines_use_no_compilation_cache_unless_it_is_named(join):
    assert join({}, detect=True)["jax_enable_compilation_cache"] is False
    assert "jax_enable_compilation_cache" not in join({"JAX_COMPILATION_CACHE_DIR": "/shared"}, detect=True)
    assert join({}, coordinator="127.0.0.1:1", count=2, index=0)["jax_enable_compilation_cache"] is False


@pytest.mark.parametrize(
    "pod",
    [
        {"TPU_WORKER_HOSTNAMES": "a,b,c,d"},
        {"TPU_HOST_BOUNDS": "2,2,1"},
        {"TPU_PROCESS_ADDRESSES": "a:1,b:1", "MEGASCALE_NUM_SLICES": "2"},
    ],
)
def test_a_pod_without_the_flag_is_told_to_add_it(join, pod):
    with pytest.raises(ConfigError, match=r"one of 4 in a TPU pod.*--detect_cluster"):
        join(pod)
    assert join(pod | {"JAX_PLATFORMS": "cpu"}) == {} and join(pod, detect=True)


def test_one_tpu_machine_needs_no_flag(join):
    assert join({"TPU_WORKER_HOSTNAMES": "localhost"}) == {}
    assert join({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_PROCESS_BOUNDS": "1,1,1"}) == {}


def test_a_pod_that_only_the_devices_reveal_gets_the_same_advice(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(ConfigError, match=r"one of 4.*--detect_cluster"):
        hosts.on_first(list)
