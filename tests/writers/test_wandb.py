import dataclasses
from unittest import mock

import pytest

import trainer
from tests.toy import make_trainer

wandb = pytest.importorskip("wandb")


@pytest.mark.end_to_end
def test_an_offline_run_keeps_its_id_and_every_step_across_a_restart(tmp_path, monkeypatch):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    summaries = {"grads": trainer.summaries.Histogram(values="grads"), "x": trainer.summaries.Text(ids="batch.x")}
    run = make_trainer(workdir=tmp_path / "run", writers=[trainer.writers.WandB()], train_summaries=summaries)
    dataclasses.replace(run, stop_after_steps=4).train()
    run.train()
    wandb.teardown()
    files = sorted((tmp_path / "run").glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(tmp_path / 'run/wandb.id').read_text()}.wandb"}
    logged = [file.read_bytes() for file in files]
    assert all(b"train/losses/fit" in each for each in logged) and b"train/summaries/grads" in logged[-1]


def test_a_crash_is_shown_as_a_failure_and_the_next_launch_as_a_success(monkeypatch):
    class Crash(trainer.Callback):
        def on_start(self, step, state):
            raise ZeroDivisionError

    monkeypatch.setattr(wandb, "init", init := mock.Mock())
    writers = [trainer.writers.WandB()]
    with pytest.raises(ZeroDivisionError):
        make_trainer(writers=writers, callbacks=[Crash()]).train()
    make_trainer(writers=writers).train()
    assert init.return_value.finish.call_args_list == [mock.call(exit_code=1), mock.call(exit_code=0)]
