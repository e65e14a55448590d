"""Logging, evaluating, saving and resuming."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import optax
import pytest

import trainer
from tests.toy import Mlp, arrays, assert_close, assert_same, fit_loss, logged, make_trainer, saved_steps
from trainer.checkpoints import Checkpointer
from trainer.errors import ConfigError


def eventful(workdir, **changes):
    schedule = trainer.schedules.WarmupDecay(peak=0.05, total_steps=17)
    fields = {
        "model": Mlp(dropout=0.2),
        "eval_ds": trainer.data.InMemory(data=arrays(7, seed=1), batch_size=7),
        "evals": {"eval": trainer.Evaluator(every=4, at_start=True)},
        "schedules": {"learning_rate": schedule},
        "optimizer": optax.adam(schedule),
        "checkpointer": Checkpointer(save_interval_steps=4),
        "num_train_steps": 17,
        "log_metrics_every": 3,
    }
    return make_trainer(workdir=workdir, **fields | changes)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    return jax.device_get(eventful(workdir).train()[0]), logged(workdir, None)


def test_logs_and_evaluations_follow_their_schedules_and_include_the_last_step(unbroken):
    steps = {split: [row["step"] for row in unbroken[1] if row["split"] == split] for split in ("train", "eval")}
    assert steps == {"train": [3, 6, 9, 12, 15, 17], "eval": [0, 4, 8, 12, 16, 17]}


def test_ten_steps_saving_every_four_makes_ten_updates_and_saves_the_tenth(tmp_path):
    state, _ = make_trainer(workdir=tmp_path, checkpointer=Checkpointer(save_interval_steps=4, keep_last=None)).train()
    assert state.step == state.opt_state[0].count == 10
    assert saved_steps(tmp_path) == [4, 8, 10]


def test_a_log_line_merges_the_steps_since_the_last(tmp_path):
    for every in (1, 5):
        make_trainer(workdir=tmp_path / str(every), log_metrics_every=every).train()
    each, merged = ([row["losses/fit"] for row in logged(tmp_path / name)] for name in "15")
    assert_close(merged, np.reshape(each, (2, 5)).mean(1).tolist())


def test_stopping_in_the_second_epoch_and_mid_interval_leaves_no_trace_even_if_moved(tmp_path, unbroken):
    eventful(tmp_path / "a", stop_after_steps=8).train()
    assert saved_steps(tmp_path / "a")[-1] == 8
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert_same(eventful(tmp_path / "b").train()[0], unbroken[0])
    assert logged(tmp_path / "b", None) == unbroken[1]


def flip_a_bit(folder):
    file = max((p for p in (folder / "state").rglob("*") if p.is_file() and p.parent.name == "d"), key=size_of)
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2] ^= 1
    file.write_bytes(contents)


def size_of(path):
    return path.stat().st_size


def truncate(folder):
    for file in (p for p in (folder / "state").rglob("*") if p.is_file() and p.parent.name == "d"):
        file.write_bytes(file.read_bytes()[: size_of(file) // 2])


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


def edit_position(folder):
    file = folder / "manifest" / "metadata"
    file.write_text(file.read_text().replace('"examples_consumed": 32', '"examples_consumed": 36'))


@pytest.mark.parametrize("damage", [truncate, empty, edit_position])
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(tmp_path, unbroken, damage, capsys):
    eventful(tmp_path, stop_after_steps=8).train()
    damage(tmp_path / "checkpoints" / "8")
    state, _ = eventful(tmp_path).train()
    output = capsys.readouterr().out
    assert "8 is damaged" in output and "Resuming at step 4" in output
    assert (tmp_path / "checkpoints" / "8.damaged-1").exists()
    assert_same(state, unbroken[0])
    assert logged(tmp_path, None) == unbroken[1]


def test_one_flipped_bit_in_the_weights_is_noticed(tmp_path, capsys):
    fields = {"model": Mlp(width=20_000), "workdir": tmp_path, "checkpointer": Checkpointer(save_interval_steps=5)}
    first = jax.device_get(make_trainer(**fields).train()[0])
    flip_a_bit(tmp_path / "checkpoints" / "10")
    assert_same(make_trainer(**fields).train()[0], first)
    assert "does not match its checksum" in capsys.readouterr().out


def test_a_kill_while_saving_or_logging_resumes_from_the_complete_checkpoint(tmp_path, unbroken):
    eventful(tmp_path, stop_after_steps=8).train()
    (tmp_path / "checkpoints" / "8").rename(tmp_path / "checkpoints" / "8.orbax-checkpoint-tmp")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "spl')
    assert_same(eventful(tmp_path).train()[0], unbroken[0])
    assert logged(tmp_path, None) == unbroken[1]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["16", "17"]


def test_a_finished_run_says_so_and_can_be_made_longer(tmp_path, capsys):
    make_trainer(workdir=tmp_path).train()
    make_trainer(workdir=tmp_path).train()
    assert "has finished" in capsys.readouterr().out
    longer, _ = make_trainer(workdir=tmp_path, num_train_steps=14).train()
    assert_same(longer, make_trainer(num_train_steps=14).train()[0])
    assert [row["step"] for row in logged(tmp_path)] == list(range(1, 15))
    with pytest.raises(ConfigError, match="already at step 14"):
        make_trainer(workdir=tmp_path).train()


def test_other_data_or_another_model_is_refused_until_the_run_is_set_aside(tmp_path):
    workdir = tmp_path / "run"
    make_trainer(workdir=workdir).train()
    other_data = make_trainer(workdir=workdir, train_ds=trainer.data.InMemory(data=arrays(seed=5), batch_size=4))
    with pytest.raises(ConfigError, match="training examples or their order differ"):
        other_data.train()
    with pytest.raises(ConfigError, match=r"float32\[8\] there and float32\[9\] here"):
        make_trainer(workdir=workdir, model=Mlp(width=9)).train(allow_changes=True)
    other_data.train(fresh=True)
    assert saved_steps(tmp_path / "run.old-1") == [10] and logged(workdir) != logged(tmp_path / "run.old-1")


def test_a_folder_that_is_not_ours_or_is_from_a_newer_release_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ConfigError, match="not a run's directory"):
        make_trainer(workdir=tmp_path).train(fresh=True)
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ConfigError, match="newer release"):
        make_trainer(workdir=tmp_path).train()


def test_epochs_count_examples_and_batches_run_on_across_them():
    ds = trainer.data.InMemory(data=arrays(10), batch_size=4)
    assert make_trainer(train_ds=ds, num_train_steps=None, num_epochs=3).total_steps == 8
    assert make_trainer(train_ds=ds, num_train_steps=5, num_epochs=3).total_steps == 5
    with pytest.raises(ConfigError, match="num_train_steps or num_epochs"):
        make_trainer(num_train_steps=None).train()


@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_evaluation_counts_each_row_once_at_any_batch_size(tmp_path, batch_size):
    data = arrays(7) | {"weight": np.arange(1, 8, dtype=np.float32)}
    evaluator = trainer.Evaluator(
        ds=trainer.data.InMemory(data=data, batch_size=batch_size), losses={"fit": fit_loss(mask="batch.weight")}
    )
    state, _ = make_trainer(workdir=tmp_path, evals={"held": evaluator}, model=Mlp(dropout=0.5)).train()
    errors = (Mlp().apply({"params": state.params}, data["x"], train=False)["y"] - data["y"])[:, 0] ** 2
    assert_close(logged(tmp_path, "held")[0]["losses/fit"], np.average(errors, weights=data["weight"]))


def test_the_best_checkpoint_is_kept_and_early_stopping_survives_a_restart(tmp_path, capsys):
    opposite = trainer.data.InMemory(data={**arrays(), "y": -arrays()["y"]}, batch_size=20)
    run = make_trainer(
        workdir=tmp_path,
        evals={"eval": trainer.Evaluator(ds=opposite, every=2)},
        checkpointer=Checkpointer(keep_last=1, best_metric="eval/losses/total"),
        early_stopping_patience=3,
        num_train_steps=100,
    )
    dataclasses.replace(run, stop_after_steps=5).train()
    assert run.train()[0].step == run.train()[0].step == 8
    assert saved_steps(tmp_path) == [2, 8]
    assert "best at step 2" in capsys.readouterr().out


def test_an_early_stop_runs_every_evaluator_and_needs_a_schedule(tmp_path):
    ds, best = trainer.data.InMemory(data={**arrays(), "y": -arrays()["y"]}, batch_size=20), "eval/losses/total"
    fields = {"checkpointer": Checkpointer(best_metric=best), "early_stopping_patience": 1, "eval_ds": ds}
    with pytest.raises(ConfigError, match=r"set evals\.eval\.every"):
        make_trainer(**fields).train()
    make_trainer(
        workdir=tmp_path, evals={"test": trainer.Evaluator(), "eval": trainer.Evaluator(every=2)}, **fields
    ).train()
    assert [row["step"] for row in logged(tmp_path, "test")] == [4]


def test_other_evaluation_data_is_evaluated_and_the_old_results_are_kept_apart(tmp_path):
    for seed in (1, 2, 2):
        make_trainer(workdir=tmp_path, eval_ds=trainer.data.InMemory(data=arrays(seed=seed), batch_size=20)).train()
    old, new = logged(tmp_path, None)[10:]
    assert (old["split"], new["split"]) == ("eval.old-1", "eval") and old["losses/fit"] != new["losses/fit"]


def test_a_refused_launch_leaves_the_record_alone(tmp_path):
    make_trainer(workdir=tmp_path).train()
    record = (tmp_path / "config.json").read_text()
    for changes in ({"num_train_steps": 5}, {"model": Mlp(width=9), "num_train_steps": 20}):
        with pytest.raises(ConfigError):
            make_trainer(workdir=tmp_path, **changes).train(allow_changes=True)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ConfigError, match="without its checkpoints"):
        make_trainer(workdir=tmp_path).train()
    assert (tmp_path / "config.json").read_text() == record and len(logged(tmp_path)) == 10


def test_a_users_own_assets_are_not_taken_over(tmp_path):
    (tmp_path / "assets").mkdir()
    with pytest.raises(ConfigError, match="has assets but no config"):
        make_trainer(workdir=tmp_path).train()


def test_a_longer_run_says_how_its_rate_jumps_before_it_trains(tmp_path, capsys):
    def launch(steps, **changes):
        rate = optax.linear_schedule(0.1, 0, steps)
        fields = {"schedules": {"rate": rate}, "optimizer": optax.sgd(rate), "num_train_steps": steps}
        make_trainer(workdir=tmp_path, **fields, **changes).train(allow_changes=True)
        return capsys.readouterr().out

    assert "goes on at" not in launch(10, stop_after_steps=4) + launch(10)
    said = "schedules.rate was 0.01 at step 10. In this run of 20 updates, it goes on at 0.05, 5 times as much."
    output = launch(20)
    assert output.index(said) < output.index("loss ")


def test_the_best_step_is_exported_with_its_average_and_its_frozen_weights_after_an_early_stop(tmp_path, monkeypatch):
    class Exported(Mlp, trainer.ModelHooks):
        def has_export(self):
            return True

    exported = []
    monkeypatch.setattr("trainer.runs.export.prepare_export", lambda *_: None)
    monkeypatch.setattr("trainer.runs.export.export_final", lambda _, *rest: exported.append(rest[:2]))
    opposite = trainer.data.InMemory(data={**arrays(), "y": -arrays()["y"]}, batch_size=20)
    run = make_trainer(
        workdir=tmp_path,
        evals={"eval": trainer.Evaluator(ds=opposite, every=2, at_start=True)},
        checkpointer=Checkpointer(keep_last=1, best_metric="eval/losses/total"),
        early_stopping_patience=3,
        model=Exported(),
        freeze=["body"],
        ema_decay=0.5,
    )
    dataclasses.replace(run, stop_after_steps=3).train()
    assert run.train()[0].step > 3
    [(weights, step)] = exported
    assert step == 2 == run.restore().step
    assert_same(weights, run.restore(2).for_inference.all_params)
