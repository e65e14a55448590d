"""`python -m trainer eval RUN --follow`, beside a run that finishes, stops, is killed or never starts."""

import concurrent.futures
import os
import pathlib
import shutil
import threading
import time

import jax
import pytest

import trainer
from tests.toy import ROOT, as_flags, logged, saved_steps, start
from trainer import __main__ as commands
from trainer.checkpoints.reading import Checkpoint
from trainer.errors import ConfigError
from trainer.runs import following
from trainer.runs.directory import RunDirectory
from trainer.runs.history import read_history, read_rows

CONFIG = ROOT / "tests/toy_config.py"
EVERY_TWO = ["workdir=run", "checkpointer.save_interval_steps=2", "evals.eval.every=2"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(following, "SECONDS_BETWEEN_LOOKS", 0.02)


def train(*overrides, fresh=False):
    cfg = trainer.config.override(trainer.config.load(str(CONFIG)), [*EVERY_TWO, *overrides])
    (built := trainer.config.build(cfg)).train(config=cfg, fresh=fresh)
    return built


def follow(*flags):
    return commands.main(["eval", "run", "--follow", *flags])


def followed(name="follow"):
    rows = read_rows(RunDirectory("run").follower(name).metrics_file)
    assert len({row["step"] for row in rows}) == len(rows)
    return {row["step"]: row["losses/total"] for row in rows}


def test_it_starts_before_the_run_and_gives_what_the_run_itself_logs(capsys):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        training = threads.submit(lambda: time.sleep(0.2) or train("checkpointer.keep_last=None"))
        assert follow() == 0
    assert followed() == {row["step"]: row["losses/total"] for row in logged("run", "eval")}
    assert list(followed()) == [2, 4, 6, 8, 10] and "The run has finished." in capsys.readouterr().out
    assert {row["split"] for row in logged("run", None)} == {"train", "eval"}
    assert [row["split"] for row in training.result().history()[-3:]] == ["train", "eval", "eval.follow"]
    assert commands.main(["report", "run"]) == 0 and "eval.follow, by step" in pathlib.Path("report.html").read_text()


def test_it_names_pruned_steps_compiles_once_and_goes_on_where_it_was(capsys, monkeypatch):
    train("stop_after_steps=6")
    compiled, evaluate = [], trainer.Trainer.evaluate

    def counting(self, step):
        compiled.append(0)
        return evaluate(self, step)

    def count(event, seconds, **_):
        compiled[-1] += event.endswith("backend_compile_duration")

    monkeypatch.setattr(trainer.Trainer, "evaluate", counting)
    compiled.append(0)
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        assert follow("--wait=0") == 0
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    output = capsys.readouterr().out
    assert "could be evaluated: step 2." in output and "has not finished" in output
    assert list(followed()) == [4, 6] and compiled[1] > 0 == compiled[2]

    train("checkpointer.keep_last=3")
    assert follow() == 0 and list(followed()) == [4, 6, 8, 10] and len(compiled) == 5
    assert "Pruned" not in capsys.readouterr().out
    assert follow("--cfg.eval_ds.batch_size=2") == 2 and "another --name" in capsys.readouterr().err

    shutil.rmtree("run/checkpoints/8/state")
    assert follow("--name=again") == 1 and list(followed("again")) == [6, 10]
    assert "steps [8] are damaged" in capsys.readouterr().err


def test_a_step_is_kept_while_it_is_read_and_one_that_goes_before_its_turn_is_named(capsys, monkeypatch):
    built = train("stop_after_steps=4")
    load = Checkpoint.load

    def train_on_meanwhile(checkpoint, shapes):
        monkeypatch.setattr(Checkpoint, "load", load)
        train()
        assert saved_steps("run") == [2, 8, 10]
        return load(checkpoint, shapes)

    monkeypatch.setattr(Checkpoint, "load", train_on_meanwhile)
    assert follow() == 0 and list(followed()) == [2, 8, 10]
    assert followed()[2] == logged("run", "eval")[0]["losses/total"] and len(built.history()) == 18
    output = capsys.readouterr().out
    assert "could be evaluated: step 4." in output and "could be evaluated: step 6." in output


def test_it_stops_when_the_run_is_started_afresh():
    train("stop_after_steps=4")
    options = {"name": "follow", "evaluation_data": {"eval": ""}, "overrides": [], "save_interval": 2}
    results = following.follow(following.Watch(RunDirectory("run"), 0), lambda step: {"eval": {"a/b": 1.0}}, **options)
    assert next(results)[0] == 2
    with pytest.raises(ConfigError, match="another process is following"):
        next(following.follow(following.Watch(RunDirectory("run"), 0), dict, **options))
    train("stop_after_steps=4", fresh=True)
    with pytest.raises(ConfigError, match="now holds another run"):
        next(results)
    splits = [{row["split"] for row in read_history(RunDirectory(name))} for name in ("run", "run.old-1")]
    assert splits == [{"train", "eval"}, {"train", "eval", "eval.follow"}]


@pytest.mark.end_to_end
def test_it_ends_when_the_run_is_killed(tmp_path, capsys):
    fields = ["workdir=run", "checkpointer.keep_last=None", "checkpointer.save_interval_steps=1000"]
    with start(f"--cfg={CONFIG}", *as_flags(fields), "--cfg.num_train_steps=1000000", cwd=tmp_path) as process:
        following_ended = threading.Event()

        def kill_after_a_result():
            while not following_ended.wait(0.05) and not followed():
                pass
            process.kill()

        with concurrent.futures.ThreadPoolExecutor() as threads:
            threads.submit(kill_after_a_result)
            try:
                assert follow("--wait=200") == 0
            finally:
                following_ended.set()
    assert list(followed()) == saved_steps("run") and "has not finished" in capsys.readouterr().out


def test_mistakes_exit_with_2(capsys):
    for flags, message in [
        (["--wait=0.05"], "not a run's directory"),
        (["--step=2"], "takes no --step"),
        (["--name=../a"], "only letters"),
        (["--wait=-1"], "0 or more"),
    ]:
        assert follow(*flags) == 2 and message in capsys.readouterr().err
    assert not os.listdir()


def test_it_needs_only_the_devices_that_are_here(capsys):
    train("num_train_steps=2")
    record = (run := RunDirectory("run")).read_record()
    record["config"]["sharding"] = {"$call": "trainer.ShardingStrategy", "fsdp": 8}
    run.write_record(record)
    assert follow() == 0 and "does not fit the devices here" in capsys.readouterr().out
    assert followed() == {2: logged("run", "eval")[0]["losses/total"]}
