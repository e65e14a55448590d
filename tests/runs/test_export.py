"""A run's export: what it needs, and what it says of itself."""

import copy
import json
import re
import shutil

import huggingface_hub
import pytest

from tests.tiny import tiny_llama
from tests.tiny_bert import tiny_bert
from tests.toy import as_flags, logged, tiny_dpo, train_config
from trainer import __main__ as commands
from trainer import main
from trainer.hf import hub
from trainer.runs.directory import RunDirectory
from trainer.runs.export import model_card


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run from a base model of its own, and the flags that it was launched with."""
    folder = tmp_path_factory.mktemp("finished")
    fields = [*tiny_dpo(tiny_llama(folder / "base"), folder), f"workdir={folder / 'run'}", "num_train_steps=2"]
    (folder / "base/README.md").write_text("---\nlicense: mit\nlanguage: en\n---\n")
    flags = ["--cfg=dpo", *as_flags(fields)]
    assert main.main(flags) == 0
    return folder, flags


def test_the_card_has_the_licence_settings_and_metrics_and_no_file_has_a_local_path(finished):
    folder, _ = finished
    lines = [line.strip() for line in (folder / "run/export/README.md").read_text().splitlines()]
    loss = logged(folder / "run", "eval")[-1]["losses/total"]
    wanted = ['license: "mit"', "train_losses.dpo: trainer.losses.DPO(...)", "train_losses.dpo.beta: 0.1"]
    wanted += ["train examples: 12", f"eval losses/total: {loss:.6g}"]
    assert set(wanted) <= set(lines) and not any(line.startswith(("base_model", "model.width")) for line in lines)
    assert not [name for name, each in contents(folder / "run/export").items() if folder.name.encode() in each]


@pytest.fixture
def record(finished):
    return json.loads((finished[0] / "run/config.json").read_text())


def card_of(record, step, folder):
    (folder / "config.json").write_text(json.dumps(record))
    return model_card(RunDirectory(folder), step, folder / "export")


def test_the_card_leaves_out_what_a_users_own_code_was_given(record, tmp_path):
    record["config"]["train_losses"]["judge"] = {"$call": "tests.toy.Mlp", "dropout": 90210}
    record["config"]["train_losses"]["dpo"]["batch"] = "https://user:password@host"
    record["config"]["train_ds"] |= {"chat_template": "/home/me/t.jinja", "path": "hf://datasets/org/pairs/a.jsonl"}
    card = card_of(record, 2, tmp_path)
    assert "train_losses.judge: tests.toy.Mlp(...)" in card and 'datasets: ["org/pairs"]' in card
    assert not [text for text in ("90210", "password", "/home") if text in card]


@pytest.mark.parametrize(("step", "rates"), [(2, ["0.5"]), (3, ["0.5"]), (5, ["0.5", "0.25"])])
def test_the_card_has_the_settings_that_made_its_steps(step, rates, record, tmp_path):
    record["earlier"] = [{"until_step": 3, "config": copy.deepcopy(record["config"])}]
    record["earlier"][0]["config"]["schedules"]["learning_rate"] = 0.5
    record["config"]["schedules"]["learning_rate"] = 0.25
    card = card_of(record, step, tmp_path)
    assert re.findall(r"schedules.learning_rate: (.*)", card) == rates
    assert re.findall(r"Settings of updates (.*)", card) == (["1 to 3", "4 to 5"] if step == 5 else [])


def test_a_users_text_stays_text_in_the_card(record, tmp_path):
    text = "a\n\n# b\r<script>\u2028```\x1b[0m"
    record["config"]["model"] |= {"pretrained": "org/model@v1", "lora_targets": text}
    record["model"]["initial weights"] = "revision 123"
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 1, "split": text, text: 1}) + "\n")
    card = card_of(record, 2, tmp_path)
    assert card.startswith('---\nbase_model: "org/model"\n') and "\x1b" not in card
    shown = [line for line in card.splitlines() if "<script>" in line or "# b" in line or "```" in line]
    assert len(shown) == 3 and all(line.startswith("    ") for line in shown)


def test_the_command_exports_the_best_step_by_default(tmp_path, capsys):
    fields = [*tiny_dpo(tiny_llama(tmp_path / "base"), tmp_path), "num_train_steps=2", "model.lora_rank=2"]
    fields += ["evals.eval.every=1", "checkpointer.best_metric=eval/losses/total", "checkpointer.save_interval_steps=1"]
    train_config("dpo", run := tmp_path / "run", *fields, "evals.eval.summaries={}")
    rows = [{"step": step, "split": "eval", "losses/total": loss} for step, loss in [(1, 0.25), (2, 0.5)]]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert commands.main(["export", str(run), str(tmp_path / "out")]) == 0
    card = (tmp_path / "out/README.md").read_text()
    assert "Step 1 is in" in capsys.readouterr().out and "for 1 of 2 updates" in card and "total: 0.25" in card
    assert hub.model_folder(run / "export/adapter") == tmp_path / "base"


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_as_the_target_stays_and_leads_to_the_model(exists, finished, tmp_path):
    if exists:
        (tmp_path / "elsewhere").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    assert commands.main(["export", str(finished[0] / "run"), str(tmp_path / "link")]) == 0
    assert (tmp_path / "link").is_symlink() and contents(tmp_path / "elsewhere") == contents(finished[0] / "run/export")
    assert {path.name for path in tmp_path.iterdir()} == {"link", "elsewhere"}


def test_an_unfinished_run_exports_without_its_base_model(finished, tmp_path):
    fields = [*tiny_dpo(tiny_llama(tmp_path / "base"), tmp_path), "num_train_steps=2", "stop_after_steps=1"]
    train_config("dpo", tmp_path / "run", *fields)
    shutil.rmtree(tmp_path / "base")
    assert commands.main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert contents(tmp_path / "out").keys() == contents(finished[0] / "run/export").keys()


def test_an_edited_base_config_is_another_model(finished, capsys):
    folder, flags = finished
    original = (file := folder / "base/config.json").read_text()
    try:
        file.write_text(json.dumps(json.loads(original) | {"transformers_version": "9"}, indent=3))
        assert main.main(flags) == 0
        file.write_text(json.dumps(json.loads(original) | {"rope_theta": 500.0}))
        assert main.main(flags) == 2 and "rope_theta: 10000.0 -> 500.0" in capsys.readouterr().err
    finally:
        file.write_text(original)


@pytest.mark.parametrize("name", ["dpo", "classify"])
def test_a_run_exports_the_same_bytes_without_its_base_model(name, tmp_path, capsys):
    base = tmp_path / "base"
    if name == "dpo":
        fields = [*tiny_dpo(tiny_llama(base), tmp_path), "model.lora_rank=2"]
    else:
        fields = [f"model.pretrained={tiny_bert(base)}", "train_ds.batch_size=2"]
    train_config(name, tmp_path / "run", *fields, "num_train_steps=2", "eval_ds=None")
    assert "In float32 the export is exact" in capsys.readouterr().out
    shutil.rmtree(base)
    assert commands.main(["export", str(tmp_path / "run"), str(tmp_path / "again")]) == 0
    assert contents(tmp_path / "again") == contents(tmp_path / "run/export")


@pytest.mark.parametrize(
    ("files", "library", "task"),
    [
        ({"config.json": {"architectures": ["GPT2LMHeadModel"]}}, "transformers", "text-generation"),
        ({"config.json": {"architectures": ["BertForTokenClassification"]}}, "transformers", "token-classification"),
        ({"config.json": {"architectures": ["T5ForConditionalGeneration"]}}, "transformers", None),
        (
            {"config.json": {"architectures": ["Gemma3ForConditionalGeneration"], "vision_config": {}}},
            "transformers",
            "image-text-to-text",
        ),
        ({"config.json": {}, "modules.json": []}, "sentence-transformers", "sentence-similarity"),
        ({}, None, None),
    ],
)
def test_the_hub_can_read_the_cards_header(files, library, task, record, tmp_path):
    (tmp_path / "export").mkdir()
    for name, content in files.items():
        (tmp_path / "export" / name).write_text(json.dumps(content))
    record["config"]["model"]["pretrained"], record["model"]["initial weights"] = "org/model@v1", "revision 123"
    record["config"]["train_ds"]["path"] = ["clients/acme", "hf://datasets/org/files/a.csv", "org/new@1"]
    record["hub_data"] = [{"for": "train", "read": "org/new@1:en:train"}, {"for": "eval", "read": "org/exam@2:en:dev"}]
    record["earlier"] = [{"until_step": 1, "config": None, "hub_data": [{"for": "train", "read": "org/old@3::train"}]}]
    header = huggingface_hub.ModelCard(card := card_of(record, 2, tmp_path)).data
    assert (header.base_model, header.library_name, header.pipeline_tag) == ("org/model", library, task)
    assert header.datasets == ["org/old", "org/new", "org/files"] and "acme" not in card
    assert huggingface_hub.ModelCard(card_of(record, 1, tmp_path)).data.datasets == ["org/old"]
