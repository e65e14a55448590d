"""A mesh changes speed and memory only."""

import shutil

import pytest

from tests.on_devices import train_on_devices
from tests.tiny import tiny_llama
from tests.tiny_bert import tiny_bert
from tests.tiny_encoders import tiny_encoder
from tests.tiny_gemma3 import tiny_gemma3
from tests.tiny_vision import CONFIGS as VISION_CONFIGS
from tests.tiny_vision import tiny_vision
from tests.tiny_vlm import tiny_vlm
from tests.toy import ROOT, as_flags, assert_close, logged, run, tiny_dpo, train_config
from trainer import __main__ as commands

pytestmark = pytest.mark.end_to_end
ALL_AXES = ["sharding.fsdp=2", "sharding.tp=2", "sharding.sp=2"]


def losses(workdir):
    return [
        [row[name] for name in ("losses/total", "metrics/grad_norm") if name in row] for row in logged(workdir, None)
    ]


def assert_same_as_on_one_device(name, fields, layouts, devices, folder):
    """Returns, for each layout, the share of the state that one device holds."""
    train_config(name, folder / "one", *fields)
    shares = []
    for n, layout in enumerate(layouts):
        shares.append(train_on_devices(devices, name, folder / str(n), *fields, *layout))
        assert_close(losses(folder / str(n)), losses(folder / "one"), rtol=1e-4, atol=0)
    return shares


def assert_dpo_is_the_same(layouts, folder):
    model = tiny_llama(folder / "model", hidden_size=64)
    return assert_same_as_on_one_device("dpo", [*tiny_dpo(model, folder), "num_train_steps=3"], layouts, 4, folder)


def test_dpo_on_each_axis_and_fsdp_holds_a_quarter(tmp_path):
    fsdp, dp, _ = assert_dpo_is_the_same([["sharding.fsdp=4"], [], ["sharding.tp=2", "sharding.sp=2"]], tmp_path)
    assert 0.25 < fsdp < 0.26 and dp == 1


@pytest.mark.slow
def test_dpo_on_more_meshes(tmp_path):
    layouts = [["sharding.tp=4"], ["sharding.sp=4"], ["sharding.dp=2", "sharding.tp=2"]]
    assert_dpo_is_the_same([*layouts, ["sharding.fsdp=2", "checkify_error_categories=[nan]"]], tmp_path)


@pytest.mark.parametrize(
    ("name", "make", "fields"),
    [
        pytest.param("moe_lm", None, ["model.width=32", "model.depth=1"], marks=pytest.mark.slow),
        ("qa", tiny_bert, []),
        pytest.param("vlm_sft", tiny_vlm, ["model.freeze_vision=False", "model.lora_rank=2"], marks=pytest.mark.slow),
        pytest.param("vlm_dpo", tiny_gemma3, ["model.freeze_vision=False"], marks=pytest.mark.slow),
        pytest.param("classify", tiny_bert, [], marks=pytest.mark.slow),
        pytest.param("tag", tiny_bert, [], marks=pytest.mark.slow),
        pytest.param("vision_lm", None, ["model.width=32", "model.depth=1"], marks=pytest.mark.slow),
    ],
)
def test_other_tasks_on_three_axes_with_a_batch_that_does_not_divide(name, make, fields, tmp_path):
    fields = [*fields, f"model.pretrained={make and make(tmp_path / 'model')}", "train_ds.batch_size=3"]
    fields += ["num_train_steps=2", "log_metrics_every=1", "eval_ds.max_examples=2", "train_ds.microbatch_tokens=32"]
    assert_same_as_on_one_device(name, fields, [ALL_AXES], 8, tmp_path)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        pytest.param("qwen3_vl", [], marks=pytest.mark.integration),
        *(pytest.param(family, [], marks=pytest.mark.slow) for family in VISION_CONFIGS if family != "qwen3_vl"),
        pytest.param("qwen3_5", ["model.lora_rank=2", "model.quantize=nf4"], marks=pytest.mark.slow),
    ],
)
def test_a_trained_image_encoder_on_four_axes(family, lora, tmp_path):
    fields = [f"model.pretrained={tiny_vision(family, tmp_path / 'model')}", "model.freeze_vision=False", *lora]
    fields += ["train_ds.batch_size=3", "num_train_steps=2", "eval_ds=None", "train_ds.microbatch_tokens=32"]
    fields += ["train_ds.max_pixels=None", "train_ds.truncation_mode=drop", "train_ds.max_length=120"]
    assert_same_as_on_one_device("vlm_sft", fields, [[*ALL_AXES, "sharding.min_size_to_shard=64"]], 16, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "rank"), [("classify", "modernbert", None), ("tag", "roberta", None), ("qa", "xlm-roberta", 2)]
)
def test_other_encoders_on_three_axes(name, family, rank, tmp_path):
    fields = [f"model.pretrained={tiny_encoder(tmp_path / 'model', family)}", f"model.lora_rank={rank}", "eval_ds=None"]
    fields += ["train_ds.batch_size=3", "num_train_steps=2", "train_ds.max_length=64", "train_ds.microbatch_tokens=64"]
    assert_same_as_on_one_device(name, fields, [[*ALL_AXES, "sharding.min_size_to_shard=64"]], 8, tmp_path)


def test_any_module_is_split_by_size(tmp_path):
    fields = ["model.width=32768", "optimizer.learning_rate=1e-5", "num_train_steps=3"]
    (share,) = assert_same_as_on_one_device(ROOT / "tests/toy_config.py", fields, [["sharding.fsdp=4"]], 4, tmp_path)
    assert share < 0.26


def test_a_plan_from_a_config_json_alone_takes_the_least_fsdp_that_fits(tiny_model, tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(f"{tiny_model}/config.json", tmp_path / "model")
    flags = as_flags(tiny_dpo(tmp_path / "model", tmp_path))
    output = run("--cfg=dpo", "--check", "--no_search", "--devices=8", "--device_gb=0.0003", *flags)
    assert "on 8 × cpu dp=2 fsdp=4" in output and "bytes stand in" in output


@pytest.mark.slow
def test_an_nnx_module_is_split_by_size_and_by_rule(tmp_path):
    fields = ["model.width=256", "optimizer.learning_rate=1e-4", "num_train_steps=2", "eval_ds=None"]
    rules = "sharding.rules=[('adapter.lora_a', ('tp', None)), ('adapter.lora_b', ('tp',))]"
    layouts = [["sharding.fsdp=2", "sharding.min_size_to_shard=256"], ["sharding.tp=2", rules]]
    by_size, by_rule = assert_same_as_on_one_device(ROOT / "tests/nnx_config.py", fields, layouts, 2, tmp_path)
    assert by_size < 0.51 and 0.8 < by_rule < 0.85  # The adapter is more than a third of the state.


@pytest.mark.slow
def test_a_decoder_inside_a_module_keeps_its_rules(tiny_model, tmp_path):
    fields = [f"model.lm.pretrained={tiny_model}", *tiny_dpo(tiny_model, tmp_path)[1:], "num_train_steps=2"]
    layouts = [["sharding.tp=2"], ["sharding.fsdp=2"], []]
    tp, _, _ = assert_same_as_on_one_device(ROOT / "tests/wrapping_config.py", fields, layouts, 2, tmp_path)
    assert tp < 0.55  # Only a rule splits a weight along `tp`.
    assert commands.main(["export", str(tmp_path / "one"), str(tmp_path / "out")]) == 0
    assert (tmp_path / "out/lm/model.safetensors").exists()
