"""`python -m trainer predict`, for a classifier whose training file is gone."""

import contextlib
import json
import pathlib

import pytest

from tests.tiny_bert import tiny_bert
from tests.toy import as_flags
from trainer import __main__ as commands
from trainer import main

pytestmark = pytest.mark.end_to_end
LABELS = {"aaa": "früh", "zzz": "spät\x9b"}
TEXTS = ["zzz", "aaa", "aaa " * 20, *["aaa", "zzz", "zzz"] * 15]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("launch")):
        rows = [f"{text},{label}\n" for text, label in LABELS.items()] * 2
        (data := pathlib.Path("train.csv")).write_text("review,mood\n" + "".join(rows), encoding="utf-8")
        fields = [f"model.pretrained={tiny_bert('bert')}", "workdir=run", "eval_ds=None", "num_train_steps=30"]
        fields += [f"train_ds.{x}" for x in ("path=train.csv", "batch_size=4", "max_length=16", "microbatch_tokens=32")]
        fields += ["train_ds.columns={'text': 'review', 'label': 'mood'}", "schedules.learning_rate=0.01"]
        assert main.main(["--cfg=classify", *as_flags(fields)]) == 0
        data.unlink()
    return folder / "run"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predict(*arguments):
    return commands.main(["predict", *map(str, arguments)])


def test_each_row_of_each_file_gets_its_label_in_order(run, capsys):
    pathlib.Path("a.csv").write_text("id,review\n" + "".join(f"{n},{text}\n" for n, text in enumerate(TEXTS)))
    pathlib.Path("b.txt").write_text("zzz\n\naaa\n")
    pathlib.Path("c.csv").write_text('review\naaa\n""\n')
    assert predict(run, "a.csv", "b.txt", "c.csv") == 0
    output, messages = capsys.readouterr()
    *lines, first, blank, last, _, empty = map(json.loads, output.splitlines())
    assert [line["label"] for line in (*lines, first, last)] == [LABELS[text[:3]] for text in (*TEXTS, "zzz", "aaa")]
    assert lines[0]["score"] == lines[0]["scores"][LABELS["zzz"]] == pytest.approx(1 - lines[0]["scores"]["früh"])
    assert [line.get("notes") for line in lines[1:4]] == [None, ["truncated to max_length=16"], None]
    assert (
        blank["notes"] == empty["notes"]
        and "1 truncated to max_length=16 (first: " in messages
        and "b.txt, line 2" in messages
    )
    assert "früh" in output and "\x9b" not in output


def test_an_empty_cell_of_a_single_column_has_its_prediction_and_number(run, capsys):
    pathlib.Path("a.csv").write_text("review\nzzz\n\naaa\n\n")
    assert predict(run, "a.csv") == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [line["row"] for line in lines] == [1, 2, 3] and lines[2]["label"] == LABELS["aaa"]


def test_the_output_never_replaces_an_input_or_anything_of_the_run(run, capsys):
    pathlib.Path("in").mkdir()
    pathlib.Path("in/a.txt").write_text("aaa")
    pathlib.Path("link").symlink_to("in")
    (data := run.parent / "train.csv").write_text("mine")
    pathlib.Path("data.jsonl").symlink_to(data)
    for inputs, output in [
        ("in/*.txt", "in/a.txt"),
        ("link/*.txt", "in/a.txt"),
        ("in", "link/a.txt"),
        ("in", data),
        ("in", "data.jsonl"),
        ("in", run / "metrics.jsonl"),
    ]:
        before = pathlib.Path(output).read_bytes()
        assert predict(run, inputs, f"--output={output}") == 2 and "would overwrite" in capsys.readouterr().err
        assert pathlib.Path(output).read_bytes() == before
    data.unlink()
    (run / "out.jsonl").write_text('{"row": 1}')
    assert predict(run, "in", f"--output={run / 'out.jsonl'}") == 0


def test_export_needs_no_training_data_either(run):
    assert commands.main(["export", str(run), "model"]) == 0
    assert list(json.loads(pathlib.Path("model/config.json").read_bytes())["label2id"]) == list(LABELS.values())


def test_a_bad_row_stops_it_or_keeps_its_place(run, capsys):
    pathlib.Path("a.jsonl").write_text('{"review": "aaa"}\n{"review": \n{"other": "a"}\n{"text": "zzz"}\n')
    assert predict(run, "a.jsonl", "--output=out.jsonl") == 2 and "a.jsonl, line 2" in capsys.readouterr().err
    assert [path.name for path in pathlib.Path().iterdir()] == ["a.jsonl"]
    assert predict(run, "a.jsonl", "--output=out.jsonl", "--cfg.train_ds.skip_bad_rows=True") == 0
    lines = list(map(json.loads, pathlib.Path("out.jsonl").read_text(encoding="utf-8").splitlines()))
    assert [line.get("label") for line in lines] == [LABELS["aaa"], None, None, LABELS["zzz"]]
    assert "line 3: there is no column 'text'" in lines[2]["error"] and "'review'" in lines[2]["error"]


def test_mistakes_exit_with_2(run, capsys):
    pathlib.Path("a.txt").write_text("aaa")
    pathlib.Path("header.csv").write_text("review\n")
    for arguments, message in [
        (["missing.csv"], "missing.csv"),
        (["header.csv"], "has no rows"),
        (["a.txt", "--output=a.txt"], "is an input"),
        (["a.txt", "--output=no/out.jsonl"], "can't write"),
        (["a.txt", "--step=7"], "only [30]"),
        (["a.txt", "--step=first"], "a number, best or last"),
        (["a.txt", "--temperature=1"], "generating text"),
    ]:
        assert predict(run, *arguments) == 2 and message in capsys.readouterr().err
