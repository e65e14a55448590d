"""Judging by generation, from a config file as a user would write it."""

import contextlib
import json
import pathlib

import pytest

import trainer
from tests.system.test_hosts import finish, two_processes
from tests.toy import as_flags, logged
from trainer import __main__ as commands
from trainer import config, main

CONFIG = """
from trainer import config

with config.imports():
    import trainer


def exact(completions, references, **others):
    return [completion == reference for completion, reference in zip(completions, references)]


def only_blue(completions, color):
    return [color[i] in completions[i][0]["content"] if color[i] == "blue" else None for i in range(len(color))]


def whole_set(completion_ids, trainer_state):
    return {"answers": len(completion_ids), "step": trainer_state.global_step}


def get_config():
    cfg = config.load("sft")
    metrics = {"exact": exact, "blue": only_blue, "set": whole_set}
    cfg.evals = {
        "held": trainer.GenerationEvaluator(metrics=metrics, every=10, at_start=True, max_new_tokens=8),
        "eval": trainer.GenerationEvaluator(metrics={"blue": only_blue}, path="questions.csv", max_new_tokens=8),
    }
    cfg.checkpointer.best_metric, cfg.checkpointer.best_mode = "held/metrics/exact", "max"
    return cfg
"""


def write_files(folder, tiny_model, config=CONFIG):
    """The answer to each question is its last word."""
    colors = ["blue", "black"] * 40
    rows = [{"instruction": f"{n} is {color}", "output": f" {color}", "color": color} for n, color in enumerate(colors)]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "questions.csv").write_text("prompt,color\n91 is blue,blue\n92 is black,black\n93 is blue,blue\n")
    (folder / "judged.py").write_text(config)
    fields = [f"model.pretrained={tiny_model}", "train_ds.path=chats.jsonl", "train_ds.microbatch_tokens=32"]
    fields += ["workdir=run", "num_train_steps=200", "early_stopping_patience=3", "schedules.learning_rate=0.02"]
    return ["--cfg=judged.py", *as_flags([*fields, "model.lora_rank=8", "ema_decay=0.5"])]


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("judged")):
        assert main.main(write_files(folder, tiny_model)) == 0
    return folder / "run"


def test_the_metrics_follow_training_choose_the_best_step_and_stop_the_run(run):
    rows = logged(run, "held")
    exact = [row["metrics/exact"] for row in rows]
    assert exact[0] == 0 and exact.index(1) == len(rows) - 4 and rows[-1]["step"] < 200
    assert (run / "checkpoints" / str(rows[-4]["step"])).is_dir()
    assert [(row["metrics/set/step"], row["metrics/set/answers"]) for row in rows] == [(row["step"], 4) for row in rows]
    assert (rows[-1]["completions/mean_length"], rows[-1]["completions/clipped_ratio"]) == (2, 0)


def test_a_file_without_answers_goes_through_the_template_and_its_answers_are_logged(run):
    (row,) = logged(run, "eval")
    assert (row["metrics/blue"], row["metrics/blue/unscored"]) == (1, 1)
    texts = {row["split"]: row["texts"] for row in map(json.loads, (run / "texts.jsonl").read_text().splitlines())}
    assert texts["eval"][:2] == ["91 is blue\n→  blue", "92 is black\n→  black"]
    assert len(texts["held"]) == 4 and "\nreference:  bl" in texts["held"][0]


def test_the_eval_command_scores_another_file(run, tmp_path):
    (tmp_path / "other.csv").write_text("prompt,color\n94 is blue,blue\n95 is black,blue\n")
    flags = ["--step=last", f"--output={tmp_path / 'out.json'}"]
    assert commands.main(["eval", str(run), str(tmp_path / "other.csv"), *flags]) == 0
    assert json.loads((tmp_path / "out.json").read_text())["eval"]["metrics/blue"] == 0.5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("zip(completions, references)", "zip(completions[1:], references)", "metrics.exact returned 3 values for 4"),
        ("len(completion_ids)", "1 / 0", "evals.held.metrics.set raised ZeroDivisionError"),
        ("held/metrics/exact", "held/metrics/exakt", "Did you mean 'metrics/exact'"),
        ('path="questions.csv"', 'path="questions.csv", ds=trainer.data.HeldOut()', "ds and path both name"),
        ("every=10", "every=10, top_p=2", "evals.held: top_p"),
        ('path="questions.csv"', 'path="questions.csv", columns={"prompt": "q"}', "there is no column 'q'"),
    ],
)
def test_check_finds_a_mistake(old, new, message, tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trainer.train.plan.Plan.step", lambda *inputs: None)  # Tracing it takes a second each time.
    assert main.main([*write_files(pathlib.Path(), tiny_model, CONFIG.replace(old, new)), "--check"]) == 2
    assert message in capsys.readouterr().err


def test_a_metric_that_fails_later_stops_the_run_and_keeps_the_checkpoint(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    failing = CONFIG.replace("len(completion_ids)", "1 / (10 - trainer_state.global_step)")
    assert main.main(write_files(tmp_path, tiny_model, failing)) == 1
    assert "evals.held.metrics.set raised ZeroDivisionError" in capsys.readouterr().err
    assert (tmp_path / "run/checkpoints/10").is_dir()


@pytest.mark.slow
def test_two_hosts_with_a_mesh_write_what_one_device_does(run, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = CONFIG.replace('"questions.csv"', repr(str(tmp_path / "questions.csv")))
    paths = [f"train_ds.path={tmp_path / 'chats.jsonl'}", f"workdir={tmp_path / 'run'}"]
    mesh = ["sharding.fsdp=2", "sharding.tp=2", "stop_after_steps=10"]
    flags = write_files(tmp_path, tiny_model, config)[1:] + as_flags(paths + mesh)
    with two_processes(f"--cfg={tmp_path / 'judged.py'}", *flags) as processes:
        finish(processes)
    assert logged(tmp_path / "run", "held") == logged(run, "held")[:2]
    texts = [(folder / "texts.jsonl").read_text().splitlines()[:2] for folder in (tmp_path / "run", run)]
    assert texts[0] == texts[1]


def test_without_eval_ds_only_the_evaluator_with_its_own_prompts_is_left(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(pathlib.Path(), tiny_model)
    fields = [f"model.pretrained={tiny_model}", "train_ds.path=chats.jsonl", "eval_ds=None"]
    assert list(config.build(config.override(config.load("judged.py"), fields)).datasets.evals) == ["eval"]


def test_prompts_of_its_own_get_the_transforms_that_predict_applies():
    def polite(row):
        return row | {"prompt": f"Please {row['prompt']}"}

    train_ds = trainer.data.SFT(source=[], batch_size=1, transforms=[polite, lambda row, rng: row | {"prompt": "?"}])
    evaluator = trainer.GenerationEvaluator(source=[{"prompt": "sing"}], train_ds=train_ds)
    assert trainer.data.Prompt.of(evaluator.data().dataset.examples[0]).prompt == "Please sing"
