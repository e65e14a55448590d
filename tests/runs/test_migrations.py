"""Upgrading the records of format 1. `tests/test_compatibility.py` resumes whole runs."""

import json

import pytest

import trainer
from tests.tiny_bert import tiny_bert
from tests.toy import ROOT, write_rows
from trainer import config
from trainer.data import HeldOut, Questions, TokenPipeline
from trainer.errors import ConfigError
from trainer.runs.claim import claim, take_over
from trainer.runs.directory import RunDirectory
from trainer.runs.migrations import upgraded, with_kept_defaults
from trainer.runs.record import defining_fields
from trainer.train.datasets import Datasets

QUESTIONS = [{"context": f"a b {n}", "question": "q", "answer": "b"} for n in range(3)]
RELEASE = ROOT / "tests/fixtures/release-0.2.0"


def stored(name, **fields):
    record = json.loads((RELEASE / name / "config.json").read_text())
    record["config"] |= fields
    return record


def test_a_record_is_upgraded_once():
    once = upgraded(stored("stream"))
    assert once["format_version"] == 2 and upgraded(json.loads(json.dumps(once))) == once


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("trainer.sharding.ShardingStrategy", trainer.ShardingStrategy),
        ("trainer.data.text.sft.SFT", trainer.data.SFT),
        ("trainer.data.vlm.pipelines.VisionSFT", trainer.data.VisionSFT),
        ("trainer.losses.preference.DPO", trainer.losses.DPO),
        ("trainer.losses.preference.dpo.DPO", trainer.losses.DPO),
        ("trainer.metrics.everyday.Accuracy", trainer.metrics.Accuracy),
        ("trainer.models.reward.RewardModel", trainer.models.RewardModel),
        ("trainer.models.decoder.Decoder", trainer.models.Decoder),
    ],
)
def test_a_class_that_was_named_by_its_old_module_is_found(old, new):
    saved = upgraded(stored("qlora", callbacks=[{"$name": old}]))["config"]
    assert config.names.import_name(saved["callbacks"][0]["$name"]) is new


@pytest.mark.parametrize(("flags", "kept"), [([], {"$ref": "model.top_k"}), (["model.pretrained=any"], 2)])
def test_a_run_of_moe_lm_goes_on_balancing_as_it_did(flags, kept):
    launch = config.override(config.load("moe_lm"), flags)
    old = config.to_json(launch)
    old["model"]["top_k"], old["train_losses"]["load_balancing"]["top_k"] = 2, {"$ref": "model.top_k"}
    record = upgraded(stored("stream", model=old["model"], train_losses=old["train_losses"]))
    for saved in (record["config"], config.to_json(with_kept_defaults(launch, record["kept_defaults"]))):
        assert saved["train_losses"]["load_balancing"]["top_k"] == kept


def test_an_old_default_is_kept_unless_the_launch_gives_another_value():
    record = upgraded(stored("stream"))
    flags = json.loads((RELEASE / "expected.json").read_text())["stream"]["flags"][1:]

    def launched(*more):
        cfg = config.override(config.load("sft"), [*(flag.removeprefix("--cfg.") for flag in flags), *more])
        return with_kept_defaults(cfg, record["kept_defaults"])

    assert launched().train_ds.assistant_turns_only is False
    assert defining_fields(config.to_json(launched())) == defining_fields(record["config"])
    assert launched("train_ds.assistant_turns_only=True").train_ds.assistant_turns_only is True


def test_what_was_ignored_and_what_was_secret_are_dropped():
    model = {"$call": "trainer.models.Decoder", "pretrained": "llama", "depth": 7}
    judge = {"$call": "my.Judge", "api_key": "hush", "url": "https://me:hush@host"}
    optimizer = {"$call": "optax.sgd", "learning_rate": 0.1}
    record = upgraded(stored("qlora", model=model, callbacks=[judge], optimizer=optimizer))
    assert "depth" not in record["config"]["model"] and record["config"]["schedules"] == {}
    assert "hush" not in json.dumps(record)


@pytest.mark.parametrize(
    ("train_ds", "loss", "is_mended"),
    [
        ({"$call": "trainer.rl.OnPolicy", "sampled_share": 0.5}, "CausalLM", True),
        ({"$call": "trainer.rl.OnPolicy"}, "CausalLM", True),
        ({"$call": "trainer.rl.OnPolicy", "sampled_share": 0.0}, "CausalLM", False),
        ({"$call": "trainer.rl.OnPolicy", "sampled_share": 0.5}, "Distillation", False),
        ({"$call": "trainer.data.SFT"}, "CausalLM", False),
    ],
)
def test_a_run_whose_causal_loss_trained_on_samples_is_mended(train_ds, loss, is_mended):
    record = upgraded(stored("stream", train_ds=train_ds, train_losses={"lm": {"$call": f"trainer.losses.{loss}"}}))
    assert record["mended"] == (["CausalLM no longer trains on the model's own samples"] if is_mended else [])


def test_a_run_with_a_mended_reward_says_so_once_and_goes_on_when_allowed(tmp_path, capsys):
    old = stored("grpo")
    old["config"]["train_ds"]["rewards"] = {"exact": {"$name": "trainer.rl.exact_match"}}
    (tmp_path / "config.json").write_text(json.dumps(old))
    (tmp_path / "checkpoints").symlink_to(RELEASE / "grpo/checkpoints")
    directory = RunDirectory(tmp_path)
    launch = {key: value for key, value in directory.read_record().items() if key != "mended"}
    with pytest.raises(ConfigError, match="exact_match no longer"):
        claim(directory, launch, fresh=False, allow_changes=False).__enter__()
    with claim(directory, launch, fresh=False, allow_changes=True):
        take_over(directory, launch, step=3, finished=False)
    assert "exact_match no longer" in capsys.readouterr().out
    with claim(directory, launch, fresh=False, allow_changes=False):
        assert [each["until_step"] for each in directory.read_record()["earlier"]] == [3]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"model_type": "idefics3", "scale_factor": 4, "vision_config": {"patch_size": 16, "image_size": 512}}, 256),
        ({"model_type": "idefics3", "scale_factor": 3, "vision_config": {"patch_size": 14, "image_size": 384}}, 252),
        ({"model_type": "gemma3", "vision_config": {"patch_size": 14, "image_size": 896}}, None),
    ],
)
def test_a_run_on_smolvlm_keeps_its_smaller_images(settings, kept):
    model = {"$call": "trainer.models.VisionLanguageModel", "pretrained": "vlm"}
    record = stored("qlora", model=model, train_ds={"$call": "trainer.data.VisionSFT", "batch_size": 1})
    record["model"]["settings in config.json"] = json.dumps(settings)
    data = upgraded(record)["config"]["train_ds"]
    assert (data.get("tile_size"), data["split_images"], data["max_length"]) == (kept, False, 1024)
    resumed = with_kept_defaults(config.load("vlm_sft"), upgraded(record)["kept_defaults"]).train_ds
    assert (resumed.max_pixels, resumed.split_images, resumed.max_length) == (None, False, 1024)


def test_questions_are_known_after_a_move_and_by_the_hash_that_named_their_file(tmp_path, monkeypatch):
    bert = tiny_bert(tmp_path)

    def load(name, rows=QUESTIONS):
        pipeline, held_out = Questions(path=write_rows(tmp_path / name, rows), tokenizer=bert, batch_size=2), HeldOut()
        return Datasets.load(pipeline, held_out).with_evaluators({"eval": held_out})

    def hashes(record):
        return record["data"], record["evaluation_data"]

    with monkeypatch.context() as patch:
        patch.setattr(Questions, "load", TokenPipeline.load)
        released = load("a.jsonl").record | {"why_data_may_differ": ""}
    today = load("a.jsonl")
    assert hashes(released) != hashes(today.with_todays_hashes(released)) == hashes(today.record)
    edited = load("a.jsonl", [row | {"answer": "a"} for row in QUESTIONS])
    assert hashes(load("moved.jsonl").record) == hashes(today.record) != hashes(edited.record)
    assert edited.with_todays_hashes(released)["data"] != edited.fingerprint
