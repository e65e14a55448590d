"""`--check --chip` with the real compilers, on a small model. They run in a process of their own, with no network."""

import importlib.util
import json
import re
import types

import pytest

from tests.conftest import unavailable
from tests.toy import as_flags, run, write_pairs, write_rows
from trainer import main
from trainer.planning import chips, program
from trainer.system.devices import Target

WIDTH, INNER, VOCAB, TOKENS, DEPTH = 256, 768, 1280, 512, 3
SIZES = {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": VOCAB, "num_hidden_layers": DEPTH}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 5, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}


def needs_compiler(chip):
    if importlib.util.find_spec(chips.named(chip).package) is None:
        unavailable(f"the extra `{chips.named(chip).extra}` is not installed")


def flags_for(chip, folder):
    data = [f"train_ds.path={write_pairs(folder / 'pairs.jsonl')}", "train_ds.batch_size=4", "eval_ds=None"]
    return ["--cfg=dpo_8b", "--devices=4", f"--chip={chip}", *as_flags([f"model.pretrained={folder}", *data])]


def compiled_for(chip, folder, changes, *fields):
    """The command's output, and the operations of the program with the loops around each."""
    needs_compiler(chip)
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3", **SIZES, **HEADS, **changes}))
    flags = [*flags_for(chip, folder), *as_flags(fields), "--check", f"--save_hlo={folder / 'step.hlo'}"]
    output = run(*flags, isolated=True, HF_HUB_OFFLINE="1", XLA_FLAGS="")
    text = (folder / "step.hlo").read_text()
    return output, text, list(program.walk(program.read(text)))


def in_layers(operations):
    return [operation for operation, loops in operations if loops and loops[-1].trips]


def assert_weights_come_whole_and_gradients_leave_in_float32(operations):
    collectives = [collective for operation in in_layers(operations) for collective in operation.collectives]
    kinds = {(each.kind, each.dtype) for each in collectives if each.whole_bytes > 50 * WIDTH}
    assert kinds == {("all-gather", "bf16"), ("reduce-scatter", "f32")}
    gathers = [op for op in in_layers(operations) for each in op.collectives if each.kind == "all-gather"]
    assert {operation.phase for operation in gathers} == {"start"}  # They run in the background.


@pytest.mark.integration
@pytest.mark.parametrize("count", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_a_long_row_on_a_small_card_is_offloaded_and_the_hosts_memory_is_counted(count, tmp_path):
    needs_compiler("l4")
    depth, width = 48, 8192
    settings = {"model_type": "qwen3", **SIZES, **HEADS, "num_hidden_layers": depth}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    rows = write_rows(tmp_path / "long.jsonl", [{"text": "a" * (width - 1)}] * count)
    fields = [f"model.pretrained={tmp_path}", "model.lora_rank=1", "model.frozen_dtype=bfloat16", "eval_ds=None"]
    fields += [f"train_ds.path={rows}", f"train_ds.max_length={width}", f"train_ds.batch_size={count}"]
    flags = ["--cfg=lm", "--check", "--chip=l4", f"--devices={count}", "--device_gb=0.3", "--no_search"]
    flags += [*as_flags([*fields, f"sharding.fsdp={count}"]), f"--save_hlo={tmp_path / 'step.hlo'}"]
    output = run(*flags, isolated=True, HF_HUB_OFFLINE="1", XLA_FLAGS="")
    assert "tokens of a row at a time; the layers' inputs wait in the host's memory" in output
    offloaded = float(re.search(r"offloaded +([\d.]+)", output)[1])
    assert offloaded == pytest.approx(depth * width * WIDTH * 2 / 1e9, rel=0.01) and output.endswith("in order.\n")
    assert ".remat" not in (tmp_path / "step.hlo").read_text()


@pytest.mark.integration
def test_on_gpus_a_layer_has_kernels_and_no_run_time_loop_and_dp_sums_once(tmp_path):
    output, text, operations = compiled_for("h100", tmp_path, EXPERTS, "sharding.fsdp=2", "deterministic=True")
    assert "in bfloat16 on 4 × NVIDIA H100 80GB HBM3 dp=2 fsdp=2" in output
    assert "triton attention; triton grouped product; no rematerialization" in output
    assert re.search(r"run-time loops in a layer.*: 0\n", output) and "reduce-scatter of f32 among 2 devices" in output
    kernels = {operation.scope.split("/")[-2] for operation in in_layers(operations) if operation.is_kernel}
    assert {"attention_output_kernel", "attention_key_gradient_kernel", "grouped_weight_gradient"} <= kernels
    assert_weights_come_whole_and_gradients_leave_in_float32(operations)
    sums = [
        loops
        for op, loops in operations
        for each in op.collectives
        if each.kind == "all-reduce" and each.whole_bytes > 1e5
    ]
    assert sums and not any(sums)
    # No device has another's rows, and no array has a weight for each tile.
    assert not re.search(rf"bf16\[[24],{TOKENS},{WIDTH}\]", text)
    assert max(map(int, re.findall(rf"\[(\d+),{INNER},{WIDTH}\]", text))) <= 2 * EXPERTS["num_local_experts"]


@pytest.mark.slow
def test_gemma4_keeps_its_second_table_split_and_sums_no_gradient_in_bfloat16(tmp_path):
    layers = {"layer_types": ["full_attention"] * DEPTH, "head_dim": 64, "global_head_dim": 64}
    tables = {"vocab_size": 8192, "vocab_size_per_layer_input": 8192, "hidden_size_per_layer_input": 64}
    _, text, _ = compiled_for("h100", tmp_path, {"model_type": "gemma4_text", **layers, **tables}, "sharding.fsdp=4")
    assert f"[2048,{DEPTH * 64}]" in text and f"[8192,{DEPTH * 64}]" not in text
    # A looked-up vector is a sum too, but only one device's term is not zero.
    narrow_sums = re.findall(r"= \(*bf16.* (?:all-reduce|reduce-scatter)(?:-start)?\(.*", text)
    assert narrow_sums and not [line for line in narrow_sums if "embed_tokens" not in line]


@pytest.mark.slow
def test_on_tpus_attention_is_splash(tmp_path):
    output, text, operations = compiled_for("v5p", tmp_path, {}, "sharding.fsdp=4")
    assert "splash attention; no rematerialization" in output
    kernels = [operation.name.split("_")[2] for operation in in_layers(operations) if operation.is_kernel]
    assert sorted(kernels) == ["dkv", "dq", "fwd"]  # The forward kernel does not run again.
    assert_weights_come_whole_and_gradients_leave_in_float32(operations)
    assert not re.search(rf"\[4,{TOKENS},{WIDTH}\]", text)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["a100", "b200", "l4", "rtx4090", "rtx5090", "v5e", "v6e"])
def test_every_chip_compiles_its_kernels_under_tp_and_sp(chip, tmp_path):
    output, _, operations = compiled_for(chip, tmp_path, EXPERTS, "sharding.tp=2", "sharding.sp=2")
    assert "failed" not in output
    assert sum(operation.is_kernel for operation in in_layers(operations)) >= 3 + 9


@pytest.mark.slow
@pytest.mark.parametrize("family", [{"model_type": "gemma2"}, {"model_type": "gpt_oss", "num_local_experts": 5}])
def test_soft_caps_and_sinks_compile_into_the_gpu_s_kernel(family, tmp_path):
    output, _, _ = compiled_for("l4", tmp_path, family | {"head_dim": 64}, "sharding.tp=2", "sharding.fsdp=2")
    assert "triton attention" in output and "failed" not in output


@pytest.mark.integration
def test_a_t4_computes_in_float32_and_never_holds_all_frozen_weights_in_it(tmp_path):
    fields = ["model.lora_rank=2", "precision=None", "train_ds.microbatch_tokens=None"]
    output, text, _ = compiled_for("t4", tmp_path, {"dtype": "bfloat16"}, *fields)
    assert "in float32 on 4 × Tesla T4" in output and "plain attention" in output
    assert f"bf16[{DEPTH},{INNER},{WIDTH}]" in text and f"f32[{DEPTH},{INNER},{WIDTH}]" not in text


@pytest.mark.parametrize("chip", [name for name, chip in chips.CHIPS.items() if isinstance(chip, chips.Gpu)])
def test_every_card_has_a_peak_rate_which_its_namesake_in_a_laptop_lacks(chip):
    def peak(kind):
        return Target(devices=(types.SimpleNamespace(device_kind=kind),), memory_bytes=0).peak_flops("float16")

    assert peak(chips.named(chip).name) > 1e13 and peak(f"{chips.named(chip).name} Laptop GPU") is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--chip=h100"], "--chip goes with --check"),
        (["--check", "--chip=h10"], "Did you mean 'h100'"),
        (["--check", "--chip=v5p"], 'pip install ".[plan]"'),
        (["--check", "--save_hlo=no/such/folder/step.hlo"], "a folder that exists"),
    ],
)
def test_mistakes_are_named(flags, message, monkeypatch, capsys):
    monkeypatch.setattr(chips.Tpu, "package", "not_installed")
    assert main.main(["--cfg=dpo", *flags]) == 2 and message in capsys.readouterr().err


def test_slices_have_the_shapes_that_are_sold():
    assert [chips.named("v5p").sides(count) for count in (4, 8, 16, 64, 128)] == [
        [2, 2, 1],
        [2, 2, 2],
        [2, 2, 4],
        [4, 4, 4],
        [4, 4, 8],
    ]
    assert [chips.named("v5e").sides(count) for count in (1, 4, 8, 32)] == [[1, 1], [2, 2], [2, 4], [4, 8]]


@pytest.mark.parametrize(("share", "usable"), [(None, 72), (".5", 40)])
def test_a_plan_has_the_share_of_a_gpu_that_a_run_has(share, usable, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", share or "")
    assert chips.named("h100").usable(80) == pytest.approx(usable)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("changes", "count"), [({}, 1), pytest.param(EXPERTS, 4, marks=pytest.mark.slow)], ids=["dense", "experts"]
)
def test_on_gpus_the_token_loop_never_waits_in_a_layer_and_reads_narrow_weights_in_place(tmp_path, changes, count):
    needs_compiler("h100")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", **SIZES, **HEADS, **changes}))
    fields = [f"model.pretrained={tmp_path}", "train_ds.max_new_tokens=2048", "deterministic=True", "eval_ds=None"]
    fields += [f"sharding.fsdp={count}"]
    flags = ["--cfg=grpo", "--chip=h100", f"--devices={count}", "--check", f"--save_hlo={tmp_path / 'hlo'}"]
    output = run(*flags, *as_flags(fields), isolated=True, HF_HUB_OFFLINE="1", XLA_FLAGS="")
    assert "while sampling" in output and "has 64 completions in progress at once. Its layers have 0 loops" in output
    operations = [each for each, loops in program.walk(program.read((tmp_path / "hlo.sampler").read_text())) if loops]
    if changes:
        assert any(operation.is_kernel and "grouped" in operation.scope for operation in operations)
        return
    read = {shape.partition("{")[0] for operation in operations for shape in operation.shapes}
    assert f"bf16[{DEPTH},{INNER},{WIDTH}]" in read
    assert not read & {f"f32[{DEPTH},{INNER},{WIDTH}]", f"bf16[1,{INNER},{WIDTH}]", f"bf16[{INNER},{WIDTH}]"}
