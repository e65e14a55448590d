"""Two real processes on loopback, each with two devices."""

import signal

import pytest

from tests.toy import ROOT, as_flags, assert_close, logged, read_until, saved_steps, tiny_dpo, train_config
from tests.two_hosts import finish, two_processes
from trainer.system.hosts import SECONDS_TO_NOTICE_A_DEATH

pytestmark = [pytest.mark.end_to_end, pytest.mark.integration]
ENDLESS = [f"--cfg={ROOT / 'tests/toy_config.py'}", "--cfg.num_train_steps=10000000"]


def test_a_run_moves_between_two_processes_and_one_device_and_past_a_damaged_checkpoint(tiny_model, tmp_path):
    fields, workdir = [*tiny_dpo(tiny_model, tmp_path), "num_train_steps=6"], tmp_path / "run"
    train_config("dpo", tmp_path / "unbroken", *fields)
    flags = ["--cfg=dpo", *as_flags([*fields, f"workdir={workdir}", "sharding.fsdp=4"])]
    with two_processes(*flags, "--cfg.stop_after_steps=2") as processes:
        (first, _), (second, _) = finish(processes)
    assert "Stopped at step 2" in first and "step" not in second
    train_config("dpo", workdir, *fields, "stop_after_steps=2", "checkpointer.save_interval_steps=1")
    (workdir / "checkpoints/4/state/_METADATA").write_text("{")
    with two_processes(*flags) as processes:
        assert "Resuming at step 3" in finish(processes)[0][0]
    names = ("step", "losses/total", "metrics/logps/chosen")
    ours, expected = (
        [[row[n] for n in names] for row in logged(each, None)] for each in (workdir, tmp_path / "unbroken")
    )
    assert_close(ours, expected, rtol=1e-4)
    assert (workdir / "export/model.safetensors").exists()


SLOW_WRITER = """
import atexit, pathlib, time
import trainer
from trainer import config

closed = pathlib.Path(__file__).with_name("closed")

class SlowToClose(trainer.writers.Writer):
    def close(self):
        time.sleep(2)
        closed.touch()

class SayAtExit(trainer.Callback):
    def on_start(self, step, state):
        atexit.register(lambda: print("closed before exit:", closed.exists()))  # It runs before JAX's shutdown.

def get_config():
    cfg = config.load("tests/toy_config.py")
    cfg.writers, cfg.callbacks = [SlowToClose()], [SayAtExit()]
    return cfg
"""


def test_sigterm_to_one_process_stops_both_at_the_same_step_and_both_wait_for_a_slow_writer(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_WRITER)
    with two_processes(*ENDLESS, f"--cfg={tmp_path / 'slow.py'}", f"--cfg.workdir={tmp_path}") as processes:
        read_until(processes[0], "step 1/")
        processes[1].send_signal(signal.SIGTERM)
        outputs = finish(processes, 143)
    assert all(f"Stopped at step {saved_steps(tmp_path)[-1]} and saved" in errors for _, errors in outputs)
    assert "closed before exit: True" in outputs[1][0]


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_if_one_dies_the_other_exits(victim, tmp_path):
    with two_processes(*ENDLESS, f"--cfg.workdir={tmp_path}") as processes:
        read_until(processes[0], "step 1/")
        processes[victim].kill()
        processes[1 - victim].communicate(timeout=3 * SECONDS_TO_NOTICE_A_DEATH)
        assert processes[1 - victim].returncode != 0
