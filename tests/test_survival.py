"""The real command meets signals, a second launch, edited code, and the end of disk and memory."""

import os
import signal
import subprocess
import sys

import pytest

from tests.toy import ROOT, logged, read_until, run, saved_steps, start, train_config

pytestmark = pytest.mark.end_to_end
TOY = ROOT / "tests/toy_config.py"


def test_signals_save_a_second_launch_is_refused_and_a_kill_leaves_no_lock(tmp_path):
    flags = [f"--cfg={TOY}", f"--cfg.workdir={tmp_path / 'run'}", "--cfg.num_train_steps=10000000"]
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGTERM):
        with start(*flags) as process:
            try:
                read_until(process, "/10,000,000")
                if number == signal.SIGKILL:
                    process.send_signal(signal.SIGSTOP)
                    assert "another launch is training" in (second := start(*flags)).communicate()[1]
                    assert second.returncode == 2
            finally:
                process.send_signal(number)
                errors = process.communicate()[1]
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number and "Traceback" not in errors
            assert f"Stopped at step {saved_steps(tmp_path / 'run')[-1]} and saved" in errors
    train_config(TOY, tmp_path / "unbroken", f"num_train_steps={saved_steps(tmp_path / 'run')[-1]}")
    assert logged(tmp_path / "run") == logged(tmp_path / "unbroken")


def test_a_run_whose_terminal_hangs_up_is_saved(tmp_path):
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "trainer.main", f"--cfg={TOY}", f"--cfg.workdir={tmp_path}"]
    options = {"cwd": ROOT, "env": os.environ | {"TERM": "xterm"}, "stdout": terminal, "stderr": terminal}
    process = subprocess.Popen([*command, "--cfg.num_train_steps=10000000"], **options)
    os.close(terminal)
    try:
        with open(screen, errors="replace") as shown:
            assert any("/10,000,000" in line for line in shown)
        process.send_signal(signal.SIGHUP)
        assert process.wait(timeout=120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert saved_steps(tmp_path)[-1] == logged(tmp_path)[-1]["step"]


def test_a_closed_pipe_costs_nothing(tmp_path):
    with start(f"--cfg={TOY}", f"--cfg.workdir={tmp_path}", PYTHONUNBUFFERED="") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait(), saved_steps(tmp_path)) == ("", 0, [10])


@pytest.mark.integration
def test_kills_a_hangup_and_failing_storage_end_in_the_weights_and_logs_of_an_unbroken_run():
    output = run("--faults=5", module="experiments.chaos.break_often", PYTHONPATH=f"{ROOT}:{ROOT}/experiments/chaos")
    assert output.startswith("5 faults") and "are those of an unbroken run" in output
    assert all(fault in output for fault in ("while saving", "SIGHUP", "on reads", "on writes"))


def write_config(folder, source, field):
    (folder / "mine.py").write_text(f"import flax.linen as nn\nimport jax.numpy as jnp\nimport trainer\n{source}")
    (folder / "cfg.py").write_text(
        "from trainer import config\nwith config.imports():\n    import mine\n"
        f"def get_config():\n    cfg = config.load({str(TOY)!r})\n    cfg.{field} = mine.Mine()\n    return cfg\n"
    )
    return [f"--cfg={folder / 'cfg.py'}", f"--cfg.workdir={folder / 'run'}"]


def test_edited_step_code_is_refused_until_the_run_starts_afresh(tmp_path):
    run(*write_config(tmp_path, "class Mine(trainer.TrainStep): pass", "trainstep"), "--cfg.stop_after_steps=2")
    flags = write_config(tmp_path, "class Mine(trainer.TrainStep): edited = True", "trainstep")
    assert "mine.py was edited" in (process := start(*flags)).communicate()[1] and process.returncode == 2
    run(*flags, "--fresh")
    assert (saved_steps(tmp_path / "run.old-1"), saved_steps(tmp_path / "run")) == ([2], [10])


def test_running_out_of_memory_names_the_fields_to_lower(tmp_path):
    source = """class Mine(nn.Module):
    @nn.compact
    def __call__(self, batch):
        vast = jnp.sort(jnp.sin(jnp.arange(2.0**23)[:, None] * jnp.arange(2.0**23) + batch["x"][0, 0]))
        return {"y": nn.Dense(1)(batch["x"]) + vast.sum(0)[1]}"""
    errors = (process := start(*write_config(tmp_path, source, "model"))).communicate()[1]
    assert process.returncode == 1 and "Lower train_ds.microbatch_tokens" in errors and "Traceback" not in errors


@pytest.mark.integration
def test_a_full_disk_ends_the_run_with_the_last_checkpoint_intact(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=3m none {disk}"
    if subprocess.run(f"{' '.join(private)} '{mount}'", shell=True, capture_output=True).returncode:
        pytest.skip("this system lets no process mount a small disk of its own")
    fields = ["model.width=20000", "checkpointer.save_interval_steps=2", "checkpointer.keep_last=None"]
    command = f"{sys.executable} -m trainer.main --cfg={TOY} --cfg.workdir={disk}/run --cfg.{' --cfg.'.join(fields)}"
    script = f"{mount} && {command}; status=$?; cp -r {disk}/run {tmp_path}; exit $status"
    result = subprocess.run([*private, script], capture_output=True, text=True, cwd=ROOT, env=os.environ, timeout=200)
    assert result.returncode == 1 and "the disk is full" in result.stderr and "Traceback" not in result.stderr, (
        result.stderr
    )
    assert saved_steps(tmp_path / "run")
    for name in ("run", "unbroken"):
        train_config(TOY, tmp_path / name, *fields)
    assert logged(tmp_path / "run", None) == logged(tmp_path / "unbroken", None)
    assert not list(tmp_path.glob("run/checkpoints/*damaged*"))
