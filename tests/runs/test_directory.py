"""Whose files a run's directory holds, and which launches are the same experiment."""

import json
import os
import pathlib
import shutil

import pytest

import trainer
from tests.fixtures.models import copy_release
from tests.toy import ROOT, arrays, as_flags, logged, make_trainer, saved_steps
from trainer import __main__ as commands
from trainer.checkpoints import Checkpointer
from trainer.errors import ConfigError
from trainer.main import main
from trainer.runs.claim import claim
from trainer.runs.directory import RunDirectory
from trainer.runs.record import default_workdir
from trainer.train.saved_run import SavedRun

TOY = [f"--cfg={ROOT / 'tests/toy_config.py'}", "--cfg.workdir=run"]
RELEASE = ROOT / "tests/fixtures/release-0.1.0"
RELEASED = {name: run["flags"][:-1] for name, run in json.loads((RELEASE / "expected.json").read_text()).items()}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*paths):
    for path in map(pathlib.Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    return paths


def test_fresh_and_pruning_leave_the_users_files_where_they_are(capsys):
    mine = write("run/data.csv", "run/notes/plan.txt")
    options = {"workdir": "run", "checkpointer": Checkpointer(save_interval_steps=2, keep_last=1)}
    make_trainer(**options, stop_after_steps=2).train()
    among_checkpoints = write("run/checkpoints/2/why.txt", "run/checkpoints/2024/a", "run/checkpoints/b.deleted-1/c")
    make_trainer(**options, stop_after_steps=4).train()
    assert all(map(os.path.exists, among_checkpoints)) and saved_steps("run") == [2, 6, 2024]
    assert capsys.readouterr().out.count("Step 2 is not pruned, because its folder also holds why.txt") == 1
    make_trainer(**options, stop_after_steps=1).train(fresh=True)
    assert all(map(os.path.exists, mine)) and (len(logged("run")), len(logged("run.old-1"))) == (1, 6)
    assert sorted(os.listdir("run.old-1")) == ["assets", "checkpoints", "config.json", "metrics.jsonl"]


@pytest.mark.parametrize("layout", ["listed", "released", "linked"])
def test_fresh_moves_an_export_from_under_the_users_files(layout):
    options = {"workdir": "run", "stop_after_steps": 1}
    make_trainer(**options).train()
    if layout == "linked":
        os.mkdir("elsewhere")
        os.symlink("../elsewhere", "run/export")
    names = ["config.json", "model.safetensors", "tokenizer.json", "adapter/adapter_model.safetensors"]
    write("run/assets/tokenizer.json", *(f"run/export/{name}" for name in names))
    if layout != "released":
        pathlib.Path("run/export/.trainer-files.json").write_text(json.dumps(dict.fromkeys(names)))
    mine = write("run/export/model.gguf", "run/export/adapter/notes.txt")
    with claim(RunDirectory("run"), {}, fresh=True, allow_changes=False):
        pass  # This launch ends before it has written its record.
    make_trainer(**options).train()
    assert all(map(os.path.exists, mine)) and os.path.islink("run/export") == (layout == "linked")
    assert all(os.path.exists(f"run.old-1/export/{name}") for name in names)
    assert not any(os.path.exists(f"run/export/{name}") for name in names)


@pytest.mark.parametrize("name", ["export/model.gguf", "reference/paper.pdf", "tensorboard/other", "config.json"])
def test_a_folder_that_uses_one_of_our_names_is_refused(name):
    write(f"run/{name}")
    with pytest.raises(ConfigError, match=r"no run of ours|not a run's directory"):
        make_trainer(workdir="run").train(fresh=True)


@pytest.mark.parametrize("size", [0, 200])
def test_a_truncated_record_is_named_with_the_ways_on(size, capsys):
    flags = [*TOY, "--cfg.stop_after_steps=2"]
    assert main(flags) == 0
    os.truncate("run/config.json", size)
    for status in (main(flags), commands.main(["eval", "run"])):
        assert status == 2
    assert capsys.readouterr().err.count("run/config.json is damaged") == 2
    assert main([*flags, "--allow_changes" if size else "--fresh"]) == 0
    assert saved_steps("run")[-1] == (4 if size else 2)
    assert os.path.getsize("run/config.json.damaged-1" if size else "run.old-1/config.json") == size


def test_a_live_run_does_not_prune_the_step_that_a_command_has_chosen():
    flags = [*TOY, "--cfg.stop_after_steps=1", "--cfg.checkpointer.keep_last=1"]
    assert main(flags) == 0
    step = (saved := SavedRun("run")).choose_step(None)
    assert main(flags) == 0 and saved_steps("run") == [1, 2]
    assert saved.params(step)["head"]["kernel"].shape == (8, 1)
    del saved
    assert main(flags) == 0 and saved_steps("run") == [3]


def test_a_step_that_is_pruned_all_the_same_is_not_called_damaged():
    assert main(TOY) == 0
    step = (saved := SavedRun("run")).choose_step(None)
    shutil.rmtree(f"run/checkpoints/{step}")
    with pytest.raises(ConfigError, match="step 10 was pruned"):
        saved.params(step)


def test_evaluating_never_writes_to_the_checkpoints():
    run = make_trainer(workdir="run", freeze=["body"], eval_ds=trainer.data.InMemory(data=arrays(), batch_size=20))
    run.train()
    shutil.rmtree("run/checkpoints/frozen/state")
    assert run.evaluate()["eval"]["losses/fit"] == logged("run", "eval")[0]["losses/fit"]
    assert sorted(os.listdir("run/checkpoints")) == ["10", "frozen"]


@pytest.fixture
def released():
    """The flags of a full DPO run that the release left at step 3, in its default directory."""
    copy_release(RELEASE, pathlib.Path())
    shutil.move("full", "runs/dpo-0123abcd")
    return RELEASED["full"]


def workdir_of(flags, **options):
    cfg = trainer.config.override(trainer.config.load("dpo"), [flag.removeprefix("--cfg.") for flag in flags[1:]])
    return default_workdir("dpo", cfg, **options)


def test_new_fields_and_defaults_leave_a_run_and_a_sweep_in_their_directories(released, monkeypatch):
    def flatten_with_more(saved, flatten=trainer.config.flatten):
        return flatten(saved) | {"train_ds.new_field": 1}

    monkeypatch.setattr(trainer.config, "flatten", flatten_with_more)
    assert (
        workdir_of([*released, "--cfg.model.remat=True", "--cfg.train_ds.microbatch_tokens=64"]) == "runs/dpo-0123abcd"
    )
    assert workdir_of([*released, "--cfg.seed=1"]) != "runs/dpo-0123abcd"
    shutil.move("runs/dpo-0123abcd", "runs/dpo-4567abcd/seed=0")
    point = trainer.config.from_json(
        json.loads(pathlib.Path("runs/dpo-4567abcd/seed=0/config.json").read_text())["config"]
    )
    assert workdir_of([*released, "--cfg.seed=1"], points={"seed=0": point}) == "runs/dpo-4567abcd"


@pytest.mark.end_to_end
def test_the_same_model_and_data_under_other_paths_are_the_same_experiment(released, capsys):
    shutil.move("llama", "moved")
    shutil.move("pairs.jsonl", "moved.jsonl")
    assert commands.main(["export", "runs/dpo-0123abcd", "out"]) == 2
    assert "If llama has moved, add --cfg.model.pretrained" in capsys.readouterr().err
    assert commands.main(["export", "runs/dpo-0123abcd", "out", "--cfg.model.pretrained=moved"]) == 0
    moved = [*released, *as_flags(["model.pretrained=moved", "train_ds.path=moved.jsonl", "stop_after_steps=1"])]
    pathlib.Path("other.jsonl").write_text(pathlib.Path("moved.jsonl").read_text().replace("blue", "red"))
    for other in ("model.pretrained=llama-bfloat16", "train_ds.path=other.jsonl"):
        assert workdir_of([*moved, f"--cfg.{other}"], follow_moves=True) != "runs/dpo-0123abcd"
        assert main([*moved, f"--cfg.{other}", "--cfg.workdir=runs/dpo-0123abcd"]) == 2
        assert f"{other.partition('=')[0]}: " in capsys.readouterr().err
    assert main(moved) == 0 and "Resuming at step 3" in capsys.readouterr().out


def test_eval_of_a_file_works_when_another_evaluator_chose_the_best_step(released):
    record = json.loads((file := pathlib.Path("runs/dpo-0123abcd/config.json")).read_text())
    record["config"]["evals"] = {"test": {"$call": "trainer.Evaluator", "every": 3}}
    record["config"]["checkpointer"]["best_metric"] = "test/losses/total"
    file.write_text(json.dumps(record))
    assert commands.main(["eval", "runs/dpo-0123abcd", "pairs.jsonl"]) == 0
