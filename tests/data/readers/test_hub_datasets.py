"""Data sets by their name, through the real `datasets` and `huggingface_hub`, from a stand-in for the hub."""

import io
import json
import pathlib
import random

import datasets
import pytest
from PIL import Image

import trainer
from tests.toy import as_flags, logged
from trainer import __main__ as commands
from trainer import main
from trainer.data.readers.hub_datasets import HubName, absolute_unless_hub_name
from trainer.data.record_pipeline import RecordPipeline
from trainer.errors import ConfigError, DataError
from trainer.train.datasets import Datasets

CONFIGS = """---
configs:
- config_name: en
  data_files: [{split: train, path: en/a*}, {split: valid, path: en/b*}, {split: test, path: en/c*}]
- config_name: fr
  data_files: [{split: train, path: fr/a*}, {split: validation, path: fr/b*}, {split: test, path: fr/c*}]
%s---
"""
CLASSES = """---
dataset_info:
  features:
  - {name: text, dtype: string}
  - {name: label, dtype: {class_label: {names: {'0': '%s', '1': '%s'}}}}
---
"""


@pytest.fixture(autouse=True)
def hub(stand_in_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return stand_in_hub


def lines(word, count):
    return "".join(json.dumps({"prompt": f"{word} {n} is", "completion": " blue"}) + "\n" for n in range(count))


def add_splits(hub, name="me/toy", **counts):
    files = {f"data/{split}-00000-of-00001.jsonl": lines(split, count) for split, count in counts.items()}
    return hub.add(f"datasets/{name}", files)


def add_configs(hub, default=""):
    files = {f"{config}/{file}.jsonl": lines(config + file, 6) for config in ("en", "fr") for file in "abc"}
    hub.add("datasets/me/toy", {"README.md": CONFIGS % default, **files})


def parquet(columns, features=None):
    contents = io.BytesIO()
    datasets.Dataset.from_dict(columns, features and datasets.Features(features)).to_parquet(contents)
    return contents.getvalue()


def png(shade):
    contents = io.BytesIO()
    Image.new("RGB", (8, 8), (shade,) * 3).save(contents, "PNG")
    return contents.getvalue()


def records(path, **fields):
    return list(RecordPipeline(path=path, batch_size=1, **fields).records())


def words(rows):
    return {row.text("prompt").split()[0] for row in rows}


@pytest.fixture
def load(tiny_model):
    def load(path="me/toy", eval_ds=trainer.data.HeldOut(), **fields):  # noqa: B008
        data = Datasets.load(trainer.data.SFT(path=path, tokenizer=tiny_model, batch_size=2, **fields), eval_ds)
        return data.train, data.default_eval

    return load


@pytest.mark.parametrize("name", ["validation", "valid", "val", "dev"])
def test_the_validation_split_is_evaluated_on_and_the_test_split_is_not_even_fetched(name, hub, load):
    add_splits(hub, train=20, test=5, **{name: 3})
    train, held = load()
    assert (len(train), len(held)) == (20, 3) and words(held.pipeline.records()) == {name}
    assert not [file for file in hub.fetched if "test" in file]
    assert records("me/toy")[1].origin == "hf://datasets/me/toy/data/train-00000-of-00001.jsonl, line 2"


@pytest.mark.parametrize(
    ("splits", "fields", "held_out", "sizes"),
    [
        ({"train": 20, "test": 5}, {}, {}, (19, 1)),
        ({"train": 20, "test": 5}, {}, {"split": "test"}, (20, 5)),
        ({"train": 20, "dev": 3}, {}, {"split": "train", "share": 0.25}, (15, 5)),
        ({"train": 9, "dev": 20}, {"split": "validation"}, {}, (19, 1)),
        ({"train": 9, "dev": 20}, {"split": "dev"}, {"split": "validation"}, (19, 1)),
        ({"train": 20, "validation_a": 3, "validation_b": 4}, {}, {}, (19, 1)),
        ({"train_sft": 20, "val_sft": 3, "val_dpo": 4}, {"split": "train_sft"}, {}, (20, 3)),
        ({"train": 20, "dev": 3}, {"streaming": True}, {}, (20, 3)),
    ],
)
def test_which_rows_are_evaluated_on(splits, fields, held_out, sizes, hub, load):
    add_splits(hub, **splits)
    assert tuple(map(len, load(eval_ds=trainer.data.HeldOut(**held_out), **fields))) == sizes


def test_evaluation_data_that_the_user_names_comes_first_and_is_never_the_training_split(hub, load, tiny_model):
    add_splits(hub, train=20, dev=3)
    add_splits(hub, "me/exam", test=4)
    add_splits(hub, "me/plain", train=20)
    add_splits(hub, "me/both", train=20, test=5)
    pathlib.Path("mine.jsonl").write_text(lines("mine", 2))
    assert len(load(eval_ds=trainer.data.HeldOut(path="mine.jsonl"), split="train")[1]) == 2
    assert len(load("mine.jsonl", trainer.data.HeldOut(path="me/exam"))[1]) == 4
    assert len(load(eval_ds=trainer.data.SFT(path="me/toy", tokenizer=tiny_model, batch_size=1))[1]) == 3
    for train, held in (("me/plain", "me/plain"), ("me/toy", "me/both")):
        with pytest.raises(DataError, match=rf"no split 'validation'\. It has train.* give {held}::SPLIT"):
            load(train, trainer.data.HeldOut(path=held))
    with pytest.raises(DataError, match=r"no split 'train'\. It has test"):
        load("me/exam")
    with pytest.raises(ConfigError, match="validation split of me/toy is trained on"):
        load("me/toy::dev", trainer.data.HeldOut(path="me/toy"))


def test_configs(hub, load):
    add_configs(hub, default="  default: true\n")
    assert words(records("me/toy")) == {"fra"}
    assert words(records("me/toy", config="en", split="test")) == words(records("me/toy:en:test")) == {"enc"}
    assert words(load(config="en")[1].pipeline.records()) == {"enb"}
    assert words(load("me/toy:en", trainer.data.HeldOut(path="me/toy::test"))[1].pipeline.records()) == {"enc"}
    assert words(load(eval_ds=trainer.data.HeldOut(config="en"))[1].pipeline.records()) == {"enb"}


def test_a_mixture_uses_the_validation_splits_only_if_every_source_has_one(hub, load):
    add_configs(hub)
    train, held = load(["me/toy:en", "me/toy:fr"], weights=[1, 3])
    assert list(map(len, train.parts)) == [6, 6] and words(held.pipeline.records()) == {"enb", "frb"}
    pathlib.Path("mine.jsonl").write_text(lines("mine", 14))
    for fields in ({"weights": [1, 3]}, {}):
        assert tuple(map(len, load(["me/toy", "mine.jsonl"], config="en", **fields))) == (19, 1)


@pytest.mark.parametrize(
    ("path", "message"),
    {
        "me/toy": "several configs and no default. Choose from 'en', 'fr'",
        "me/toy:test": "no config 'test'. Choose from 'en', 'fr'.* me/toy::SPLIT",
        "me/toy:en:trian": "no split 'trian'. It has train, valid, test",
        "me/toy@v9": "no revision 'v9'",
        "me/typo": "no data set me/typo .* no such path",
        "me/private": "no data set me/private .*hf auth login",
        "me/gated": "is a gated dataset.*hf auth login",
        "me/script": "made by a script",
        "me/versions": "folders that may be configs. Choose from 'all', 'easy'",
        "me/empty": "me/empty can't be downloaded or read: .*data files",
    }.items(),
)
def test_mistakes_are_told_before_any_data_is_fetched(path, message, hub):
    add_configs(hub)
    hub.add("datasets/me/private", {"a.jsonl": lines("a", 1)}, private=True)
    hub.add("datasets/me/gated", {"a.jsonl": lines("a", 1)}, gated=True)
    hub.add("datasets/me/script", {"script.py": "raise SystemExit"})
    hub.add("datasets/me/versions", {"all/train.jsonl": lines("a", 2), "easy/train.jsonl": lines("a", 1)})
    hub.add("datasets/me/empty", {"README.md": "# Soon"})
    with pytest.raises(DataError, match=message):
        records(path)
    assert hub.fetched <= {"README.md"}


@pytest.mark.parametrize("setting", ["private", "gated"])
def test_a_login_opens_a_closed_data_set(setting, hub):
    hub.add("datasets/me/toy", {"a.csv": "prompt\nNone\n007\n"}, **{setting: True})
    hub.log_in()
    assert [row.text("prompt") for row in records("me/toy")] == ["None", "007"]


def test_the_hub_is_not_asked_about_a_local_path_or_a_mistyped_one(hub):
    add_splits(hub, "data/train", train=1)
    add_splits(hub, "data/trian", train=1)
    pathlib.Path("data/train").mkdir(parents=True)
    pathlib.Path("data/train/a.jsonl").write_text(lines("mine", 1))
    assert words(records("data/train")) == {"mine"}
    with pytest.raises(DataError, match=r"Did you mean 'train'\? .* give data/trian@main"):
        records("data/trian")
    with pytest.raises(DataError, match="No data file matches"):
        records("elsewhere/a.jsonl")
    with pytest.raises(ConfigError, match="data/train is not one"):
        records("data/train", split="test")
    assert absolute_unless_hub_name("data/trian") == pathlib.Path.cwd() / "data/trian" and not hub.requests
    assert words(records("data/trian@main")) == {"train"}


def test_a_name_is_written_as_it_is_read():
    draw = random.Random(0)
    for _ in range(100):
        parts = (draw.choice([None, *options]) for options in (["v1.0", "refs/pr/3"], ["a b", "en-fr"], ["x.y"]))
        name = HubName(draw.choice(["me/toy", "a.b/C-4"]), *parts)
        assert HubName.parse(str(absolute_unless_hub_name(str(name)))) == name


def test_offline_what_was_read_once_is_read_again(hub, load):
    add_splits(hub, train=20, dev=3, test=2)
    online = [each.fingerprint for each in load()]
    hub.go_offline()
    assert [each.fingerprint for each in load()] == online
    for path, message in (("me/other", "no path me/other .* isn't cached"), ("me/toy::test", "can't be downloaded")):
        with pytest.raises(DataError, match=message):
            records(path)


@pytest.mark.parametrize(
    "files",
    [
        lambda: {
            "a.parquet": parquet(
                {"text": ["good"], "label": [0]},
                {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["1", "0"])},
            )
        },
        lambda: {"a.parquet": parquet({"text": ["good"], "label": [0]}), "README.md": CLASSES % (1, 0)},
        lambda: {"a.jsonl": '{"text": "good", "label": 0}', "README.md": CLASSES % (1, 0)},
        lambda: {"a.csv": "text,label\ngood,1\n", "README.md": CLASSES % (1, 0)},
    ],
    ids=["in parquet", "in the card", "numbers in JSON", "names in CSV"],
)
def test_classes_are_those_that_datasets_gives(files, hub):
    commit = hub.add("datasets/me/toy", files())
    theirs = datasets.load_dataset("me/toy", revision=commit, split="train", cache_dir="theirs")
    (ours,) = records("me/toy")
    assert ours.names_of_classes("label")[ours.get("label")] == theirs.features["label"].int2str(theirs[0]["label"])
    assert list(ours.names_of_classes("label")) == ["1", "0"]


def test_a_cards_options_for_reading_count(hub):
    card = "---\nconfigs:\n- {config_name: default, data_files: a.json, field: rows}\n---\n"
    hub.add("datasets/me/toy", {"README.md": card, "a.json": '{"version": 1, "rows": [{"n": 1}, {"n": 2}]}'})
    assert [row.values for row in records("me/toy")] == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("layout", ["parquet", "folders", "rows"])
def test_labelled_images(layout, hub):
    files, shades = {}, {"dark": 10, "light": 200}
    for split in ("train", "validation"):
        if layout == "parquet":
            columns = {"image": [{"bytes": png(shade), "path": None} for shade in shades.values()], "label": [0, 1]}
            features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=list(shades))}
            files[f"{split}.parquet"] = parquet(columns, features)
        elif layout == "folders":
            files |= {f"{split}/{name}/0.png": png(shade) for name, shade in shades.items()}
        else:
            files |= {f"images/{name}.png": png(shade) for name, shade in shades.items()}
            files[f"{split}.csv"] = "image,label\n" + "".join(f"images/{name}.png,{name}\n" for name in shades)
    hub.add("datasets/me/toy", files)
    pipeline = trainer.data.ImageClassification(path="me/toy", image_size=4, batch_size=2)
    for dataset in trainer.data.HeldOut().take_from(pipeline.dataset):
        examples = [dataset.examples[number] for number in dataset.numbers]
        assert {pipeline.label_names[each["labels"]]: each["image"].max() for each in examples} == shades


def sft(model, *fields):
    fields = ["train_ds.path=me/toy", "train_ds.batch_size=3", "train_ds.microbatch_tokens=32", *fields]
    return ["--cfg=sft", *as_flags([f"model.pretrained={model}", "num_train_steps=4", *fields])]


@pytest.mark.end_to_end
@pytest.mark.parametrize("streaming", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_keeps_its_revision_when_the_data_set_changes(streaming, hub, tiny_model, capsys):
    commit = add_splits(hub, train=12, dev=3)
    flags = sft(tiny_model, f"train_ds.streaming={streaming}")
    assert main.main([*flags, "--cfg.workdir=whole"]) == 0
    assert main.main([*flags, "--cfg.stop_after_steps=2"]) == 0
    newer = add_splits(hub, train=15, dev=5)
    assert main.main(flags) == 0 and "keeps the revision" in capsys.readouterr().out
    (resumed,) = pathlib.Path("runs").iterdir()
    for split in ("train", "eval"):
        ours, whole = (
            [row["losses/total"] for row in logged(each, split)] for each in (resumed, pathlib.Path("whole"))
        )
        assert ours == whole
    card = (resumed / "export/README.md").read_text()
    assert 'datasets: ["me/toy"]' in card and f"eval: me/toy@{commit}:default:dev" in card
    assert main.main([*flags, "--fresh", "--check"]) == 0 and newer[:8] in capsys.readouterr().out


@pytest.mark.end_to_end
def test_a_trainer_without_a_config_is_told_the_name_to_go_on_with(hub, tiny_model):
    def train(path):
        cfg = trainer.config.override(trainer.config.load("sft"), [flag[6:] for flag in sft(tiny_model)[1:]])
        cfg.workdir, cfg.train_ds.path, cfg.eval_ds, cfg.stop_after_steps = "run", path, None, 1
        trainer.config.build(cfg).train()

    begun = f"me/toy@{add_splits(hub, train=12)}:default:train"
    train("me/toy")
    add_splits(hub, train=15)
    with pytest.raises(ConfigError, match=f"the run began on {begun}"):
        train("me/toy")
    train(begun)
    assert [row["step"] for row in logged(pathlib.Path("run"))] == [1, 2]


@pytest.mark.end_to_end
def test_the_commands_take_a_name_and_an_evaluator_answers_the_validation_split(hub, tiny_model, capsys):
    add_splits(hub, train=12, dev=3, test=2)
    pathlib.Path("judged.py").write_text(
        "from trainer import config\n"
        "with config.imports():\n    import trainer\n"
        "def get_config():\n"
        "    cfg = config.load('sft')\n"
        "    cfg.evals['answers'] = trainer.GenerationEvaluator(metrics={}, max_new_tokens=2)\n"
        "    cfg.evals['exam'] = trainer.GenerationEvaluator(metrics={}, max_new_tokens=2, path='me/toy::test')\n"
        "    return cfg\n"
    )
    assert main.main(["--cfg=judged.py", *sft(tiny_model, "workdir=run", "train_ds.split=train")[1:]]) == 0
    assert "answers: 3 prompts to answer" in (output := capsys.readouterr().out) and "exam: 2 examples" in output
    add_splits(hub, train=12, dev=5, test=2)
    pathlib.Path("test.jsonl").write_text(lines("test", 2))

    def loss(*data):
        assert commands.main(["eval", "run", *data, "--output=values.json"]) == 0
        return json.loads(pathlib.Path("values.json").read_text())["eval"]["losses/total"]

    assert loss() == pytest.approx(logged(pathlib.Path("run"), "eval")[-1]["losses/total"])
    assert loss("me/toy::test") == loss("me/toy", "--cfg.eval_ds.split=test") == loss("test.jsonl") != loss("me/toy")
    assert commands.main(["predict", "run", "me/toy", "--max_new_tokens=2", "--output=answers.jsonl"]) == 0
    assert len(pathlib.Path("answers.jsonl").read_text().splitlines()) == 5
    capsys.readouterr()
    assert commands.main(["eval", str(tiny_model), "me/toy"]) == 0 and "eval: 5 examples" in capsys.readouterr().out
