"""The shipped configs train on their own samples, with a tiny model in place of the download."""

import json

import numpy as np
import pytest

from tests.tiny_bert import tiny_bert
from tests.tiny_vlm import tiny_vlm
from tests.toy import ROOT, column, logged, train_config
from trainer import config

pytestmark = pytest.mark.end_to_end
SMALL = ["model.width=32", "model.depth=1"]
LEARN_BY_HEART = [f"eval_ds.path={ROOT}/configs/samples/reviews.csv", "num_train_steps=200"]
# For each config: its model, other overrides, and a value that its evaluation must log.
CASES = {
    "lm": (None, SMALL, "accuracy"),
    "sft": ("llama", ["train_ds.max_length=64"], "accuracy"),
    "reward": ("llama", ["train_ds.max_length=64", "model.lora_rank=2"], "rewards/accuracy"),
    "classify": (tiny_bert, ["model.dropout=0.1", "model.lora_rank=2", *LEARN_BY_HEART], "accuracy"),
    "tag": (tiny_bert, [], "entities/f1"),
    "qa": (tiny_bert, ["train_ds.max_length=64"], "answers/exact_match"),
    "embed": (tiny_bert, ["model.dropout=0.1", "model.lora_rank=2"], "retrieval/at_10/ndcg"),
    "vlm_sft": (tiny_vlm, ["model.lora_rank=2", "train_ds.split_images=False"], "accuracy"),
    "vlm_kto": (tiny_vlm, ["train_ds.split_images=False"], "rewards/chosen"),
    "vlm_reward": (tiny_vlm, ["train_ds.split_images=False"], "rewards/accuracy"),
    "vlm_dpo": (tiny_vlm, ["train_ds.split_images=False"], "rewards/accuracy"),
}


SLOW = ("vlm_kto", "vlm_reward")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CASES])
def test_it_learns_evaluates_and_exports(name, tiny_model, tmp_path):
    make, overrides, metric = CASES[name]
    source = tiny_model if make == "llama" else make and make(tmp_path / "model")
    fields = [f"model.pretrained={source}", "num_train_steps=12", "schedules.learning_rate=3e-3", *overrides]
    workdir, sizes = tmp_path / "run", ["train_ds.batch_size=4", "train_ds.microbatch_tokens=32"]
    run, state = train_config(name, workdir, *fields, *sizes, "evals.eval.at_start=True")
    before, after = column(workdir, "losses/total", "eval")
    assert after < before and np.isfinite(logged(workdir, "eval")[-1][f"metrics/{metric}"])
    assert run.model.check_export(state.all_params, workdir / "export") == 0
    assert (workdir / "export" / "tokenizer_config.json").exists()
    assert run.datasets.train.pipeline.show(run.datasets.train.examples[0]).count("⟦") > 0
    assert json.loads((workdir / "config.json").read_text())["finished"]


@pytest.mark.slow
def test_the_load_balancing_loss_evens_out_the_experts(tmp_path):
    def imbalance(weight):
        fields = [*SMALL, "model.top_k=1", "num_train_steps=60", f"train_losses.load_balancing.weight={weight}"]
        train_config("moe_lm", tmp_path / str(weight), *fields, "train_ds.batch_size=4")
        return column(tmp_path / str(weight), "metrics/experts/busiest_share", "eval")

    assert imbalance(0.5) < imbalance(0.0)


def test_a_model_of_ones_own_needs_no_language_model_code(tmp_path):
    train_config(ROOT / "experiments/spirals/classify_spirals.py", tmp_path, "num_train_steps=200")
    assert column(tmp_path, "metrics/accuracy", "eval")[-1] > 0.95


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.py")), ids=lambda file: file.stem)
def test_every_config_answers_to_the_common_fields(file):
    fields = ["seed=1", "workdir=w", "num_epochs=2", "precision=bfloat16", "sharding.fsdp=2", "eval_ds.path=b"]
    if file.stem == "image_classify":
        fields += ["train_ds.path=a"]
    elif file.stem == "image_finetune":
        fields += ["model.pretrained=m", "model.lora_rank=4", "train_ds.path=a"]
    elif file.stem != "base":
        fields += ["model.pretrained=m", "model.lora_rank=4", "train_ds.path=a", "train_ds.max_length=9"]
    cfg = config.override(config.load(file), [*fields, "schedules.learning_rate=1e-4", "eval_ds=None"])
    assert config.flatten(config.to_json(cfg))["sharding.fsdp"] == 2
