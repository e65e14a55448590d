"""Which launches may go on from a run, and what its record then says."""

import dataclasses
import json
import pathlib
import sys

import optax
import pytest

import trainer
from tests.toy import ROOT, fit_loss, make_trainer, saved_steps
from trainer.errors import ConfigError
from trainer.main import main
from trainer.runs.settings import Settings

TOY = [f"--cfg={ROOT / 'tests/toy_config.py'}", "--cfg.workdir=run"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def record():
    return json.loads(pathlib.Path("run/config.json").read_text())


def test_a_trainer_built_in_python_is_refused_as_a_config_is():
    def built(**changes):
        return make_trainer(workdir="run", stop_after_steps=1, **changes)

    built().train()
    built(log_metrics_every=5, sharding=trainer.ShardingStrategy(dp=1)).train()
    for changes, field in [
        ({"optimizer": optax.adam(0.5)}, "optimizer"),
        ({"train_losses": {"fit": fit_loss(weight=2.0)}}, "train_losses.fit.weight: 1.0 -> 2.0"),
        ({"train_losses": {"fit": fit_loss(), "again": fit_loss()}}, "train_losses: "),
    ]:
        with pytest.raises(ConfigError, match=f"different experiment:\n  {field}"):
            built(**changes).train()
    assert saved_steps("run") == [1, 2]
    built(optimizer=optax.adam(0.5)).train(allow_changes=True)
    assert saved_steps("run") == [2, 3] and [each["until_step"] for each in record()["earlier"]] == [2]


def test_another_reward_or_its_code_is_another_setting(monkeypatch):
    def settings(reward, **fields):
        prompts = trainer.rl.Rollouts(source=[{"prompt": "Hi"}], batch_size=1, rewards={"it": reward}, **fields)
        return Settings(make_trainer(train_ds=prompts)).values

    def in_script(name, body):
        (file := pathlib.Path(name).absolute()).write_text(f"def reward(completions, **columns):\n    return {body}\n")
        exec(compile(file.read_text(), str(file), "exec"), namespace := {"__name__": "__main__"})
        monkeypatch.setattr(sys.modules["__main__"], "reward", namespace["reward"], raising=False)
        return settings(namespace["reward"])

    first = settings(trainer.rl.exact_match)
    assert first == settings(trainer.rl.exact_match, microbatch_tokens=64)
    assert first != settings(trainer.rl.word_f1) and first != settings(trainer.rl.exact_match, temperature=0.5)
    assert in_script("a.py", "[1]") == in_script("b.py", "[1]") != in_script("c.py", "[2]")


def test_a_launch_without_the_config_is_compared_too_and_keeps_it():
    assert main([*TOY, "--cfg.stop_after_steps=1"]) == 0
    cfg = trainer.config.override(
        trainer.config.load(ROOT / "tests/toy_config.py"), ["workdir=run", "stop_after_steps=1"]
    )
    with pytest.raises(ConfigError, match="optimizer"):
        dataclasses.replace(trainer.config.build(cfg), optimizer=optax.adam(0.5)).train()
    trainer.config.build(cfg).train()
    assert saved_steps("run") == [1, 2] and record()["config"]["optimizer"]["learning_rate"] == 0.05


def test_the_record_says_which_settings_made_which_steps(capsys):
    def launch(rate, *flags):
        return main([*TOY, f"--cfg.optimizer.learning_rate={rate}", *flags])

    def stretches():
        earlier = [(each["until_step"], each["config"]["optimizer"]["learning_rate"]) for each in record()["earlier"]]
        return earlier, record()["config"]["optimizer"]["learning_rate"]

    assert launch(0.05, "--cfg.stop_after_steps=4") == launch(0.01, "--allow_changes") == 0
    assert stretches() == ([(4, 0.05)], 0.01)
    assert launch(0.5, "--allow_changes") == 2 and "would train nothing" in capsys.readouterr().err
    assert launch(0.01) == 0 and stretches() == ([(4, 0.05)], 0.01)
    assert launch(0.5, "--allow_changes", "--cfg.num_train_steps=11") == 0
    assert stretches() == ([(4, 0.05), (10, 0.01)], 0.5)


@pytest.mark.parametrize("edited", ["own_project/scaling.py", "late_helper.py"])
def test_an_edit_of_a_helper_that_the_step_imports_is_noticed(edited, capsys):
    sources = {
        "own_project/__init__.py": "",
        "own_project/scaling.py": "def factor():\n    import late_helper\n    return late_helper.FACTOR\n",
        "own_project/step.py": "import trainer\nfrom . import scaling\nclass Step(trainer.TrainStep): pass\n",
        "own_project/unused.py": "",
        "late_helper.py": "FACTOR = 1\n",
    }
    pathlib.Path("own_project").mkdir()
    for name, text in sources.items():
        pathlib.Path(name).write_text(text)
    flags = [*TOY, "--cfg.trainstep=own_project.step.Step()", "--cfg.stop_after_steps=1"]
    try:
        assert main(flags) == 0
        pathlib.Path("own_project/unused.py").write_text("# Edited.")
        assert main(flags) == 0
        pathlib.Path(edited).write_text(sources[edited] + "# Edited.")
        assert main(flags) == 2 and f"{edited} was edited" in capsys.readouterr().err
    finally:
        for name in [name for name in sys.modules if name.startswith("own_project")]:
            del sys.modules[name]
