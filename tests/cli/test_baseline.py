"""`sample`, `eval` and `predict` on a model that no run has trained, and `eval` on other columns."""

import json
import math

import pytest

from tests.tiny_bert import tiny_bert
from tests.toy import train_config, write_pairs, write_rows
from trainer.__main__ import main

pytestmark = pytest.mark.end_to_end

CHATS = [
    {"messages": [{"role": "user", "content": f"{n} is"}, {"role": "assistant", "content": "blue" + " and black" * n}]}
    for n in range(5)
]
REVIEWS = [{"text": f"it is {word} {n}", "label": word} for n in range(4) for word in ("good", "bad")]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluated(*arguments):
    assert main(["eval", *map(str, arguments), "--output=values.json"]) == 0
    with open("values.json") as file:
        return json.load(file)


def predicted(*arguments):
    assert main(["predict", *map(str, arguments), "--output=out.jsonl"]) == 0
    with open("out.jsonl") as file:
        return [json.loads(line) for line in file]


def test_a_model_gives_what_a_run_of_it_gives_before_training(tiny_model, tmp_path, capsys):
    chats = write_rows(tmp_path / "chats.jsonl", CHATS)
    data = [f"train_ds.path={chats}", f"eval_ds.path={chats}", "train_ds.batch_size=8"]
    train_config("sft", "run", f"model.pretrained={tiny_model}", *data, "schedules.learning_rate=0.01")
    before, after = evaluated("run", "--step=0"), evaluated("run")
    assert evaluated(tiny_model, chats) == before != after
    assert evaluated("run/export", chats)["eval"] == pytest.approx(after["eval"], rel=1e-4)
    assert "train:" not in capsys.readouterr().out.rpartition("The trained model is in")[2]

    (tmp_path / "prompts.txt").write_text("1 is\n2 is it\n")
    answers = predicted(tiny_model, "prompts.txt", "--max_new_tokens=4")
    assert answers == predicted("run", "prompts.txt", "--max_new_tokens=4", "--step=0")
    capsys.readouterr()
    assert main(["sample", str(tiny_model), "1 is", "--max_new_tokens=4"]) == 0
    of_model = capsys.readouterr().out.partition("answer:\n")[2].partition("\n\n")[0]
    assert main(["sample", "run", "1 is", "--max_new_tokens=4"]) == 0
    assert of_model and f"before training:\n{of_model}\nafter" in capsys.readouterr().out


def test_a_config_names_another_task_and_its_own_held_out_rows(tiny_model, tmp_path):
    pairs = write_pairs(tmp_path / "pairs.jsonl")
    for data in (pairs, f"--cfg.train_ds.path={pairs}"):
        assert evaluated(tiny_model, data, "--cfg=dpo")["eval"]["losses/total"] == pytest.approx(math.log(2), abs=1e-5)


def test_a_classifier_keeps_its_head_and_eval_takes_other_columns(tmp_path):
    reviews = write_rows(tmp_path / "reviews.jsonl", REVIEWS)
    data = [f"train_ds.path={reviews}", f"eval_ds.path={reviews}", "num_epochs=1"]
    train_config("classify", "run", f"model.pretrained={tiny_bert(tmp_path / 'bert')}", *data)
    (tmp_path / "theirs.csv").write_text("".join(f"{row['label']}|x|{row['text']}\n" for row in REVIEWS))
    expected = evaluated("run")["eval"]
    for model, field in (("run", "train_ds"), ("run", "eval_ds"), ("run/export", "train_ds")):
        reading = ["columns={text:review,label:stars}", "format.names=[stars,id,review]", "format.delimiter=|"]
        found = evaluated(model, "theirs.csv", *(f"--cfg.{field}.{each}" for each in reading))["eval"]
        assert found == pytest.approx(expected, rel=1e-5)

    one_label = write_rows(tmp_path / "good.jsonl", REVIEWS[::2])
    of_export, of_run = (evaluated(model, one_label)["eval"] for model in ("run/export", "run"))
    assert of_export.pop("metrics/roc_auc") is of_run.pop("metrics/roc_auc") is None  # It needs two classes.
    assert of_export == pytest.approx(of_run, rel=1e-5)
    for ours, runs in zip(predicted("run/export", one_label), predicted("run", one_label), strict=True):
        assert ours["scores"] == pytest.approx(runs["scores"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "field"), [("reward", "seed=0"), ("sft", "train_ds.use_chat_template=True"), ("classify", "seed=0")]
)
def test_an_export_and_its_adapter_read_rows_as_their_run_does(name, field, tiny_model, tmp_path):
    rows = [
        {"prompt": f"{n} is", "completion": " it", "chosen": " blue", "rejected": " black", "label": n % 2}
        for n in range(4)
    ]
    columns = {"reward": ("prompt", "chosen", "rejected"), "sft": ("prompt", "completion")}.get(name)
    rows = (
        [{key: row[key] for key in columns} for row in rows]
        if columns
        else [r | {"text": "it is " * 9} for r in REVIEWS]
    )
    path = write_rows(tmp_path / "rows.jsonl", rows)
    model = tiny_bert(tmp_path / "bert") if name == "classify" else tiny_model
    fields = [f"model.pretrained={model}", "model.lora_rank=2", f"train_ds.path={path}", "eval_ds=None", field]
    train_config(name, "run", *fields, "num_train_steps=1", *(["train_ds.max_length=8"] if name == "classify" else []))

    def seen(model):
        if name == "sft":
            return evaluated(model, path)["eval"]["losses/total"]
        return [row.get("score", row.get("chosen_reward")) for row in predicted(model, path)]

    expected = seen("run")
    assert seen("run/export") == pytest.approx(expected, abs=1e-5) == seen("run/export/adapter")


def test_a_runs_own_evaluation_file_may_have_other_columns(tiny_model, tmp_path):
    rows = [{"prompt": f"{n} is", "completion": " blue"} for n in range(4)]
    theirs = write_rows(tmp_path / "b.jsonl", [{"q": row["prompt"], "a": row["completion"]} for row in rows])
    data = [f"train_ds.path={write_rows(tmp_path / 'a.jsonl', rows)}", f"eval_ds.path={theirs}"]
    train_config("sft", "run", f"model.pretrained={tiny_model}", *data, "eval_ds.columns={prompt:q,completion:a}")
    assert evaluated("run") == evaluated("run", "a.jsonl")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("eval MODEL", "name the data to evaluate on"),
        ("sample MODEL hi --step=3", "--step goes with a run"),
        ("sample bert hi", "no shipped config can run without training it first"),
        ("sample bert/frist hi", "is not a run's directory"),
        ("eval MODEL rows.txt --output=rows.txt", "which is an input"),
        ("predict MODEL rows.txt --output=MODEL/config.json", "which is part of the model"),
    ],
)
def test_a_mistake_is_named(command, message, tiny_model, tmp_path, capsys):
    tiny_bert(tmp_path / "bert")
    (tmp_path / "rows.txt").write_text("a\n")
    assert main(command.replace("MODEL", str(tiny_model)).split()) == 2
    assert message in capsys.readouterr().err
