"""gpt-oss as it is published, with its experts in MXFP4. transformers dequantizes them on a CPU."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.decoding import load, logits_of
from tests.parity.decoders import EAGER, IDS, make, their_logits, with_trained_adapters
from trainer.errors import ModelError
from trainer.hf.checkpoint import dequantized, list_tensors
from trainer.models import Decoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

NAME = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Random bytes take the place of the experts' matrices. Like the published config, this one names no dtype."""
    plain, folder, random = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("mxfp4"), np.random.default_rng(0)
    make("gpt_oss", plain)
    tensors = {}
    for name, tensor in list_tensors(plain).items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = tensor.shape
            tensors[f"{name}_blocks"] = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
            tensors[f"{name}_scales"] = random.integers(120, 124, (experts, outputs, inputs // 32), np.uint8)
        else:
            tensors[name] = tensor.read(()).astype("bfloat16")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((plain / "config.json").read_text())
    del config["dtype"]
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    return folder


def theirs(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **EAGER
    )
    assert not any(report.values()), report
    return model


def export_exactly_and_rounded(model, params, folder):
    """Exports in float32, which loses nothing, and by default. Returns the tensors that the default has rounded."""
    model.export(params, folder / "exact", dtype="float32")
    assert model.check_export(params, folder / "exact") == 0
    np.testing.assert_allclose(logits_of(model, params, IDS), their_logits(theirs(folder / "exact")), atol=2e-5)
    model.export(params, folder)
    exact, errors = list_tensors(folder / "exact"), {}
    for name, tensor in dequantized(list_tensors(folder)).items():
        assert tensor.dtype == "BF16"
        trained = exact[name].read(())
        error = abs(tensor.read(()).astype(np.float32) - trained)
        assert (error < 2.0 ** (np.frexp(trained)[1] - 8)).all()  # The gap between two bfloat16 numbers there.
        if error.any():
            errors[name] = error.max()
    assert model.check_export(params, folder) == max(errors.values())
    return set(errors)


def adapted_in(folder):
    targets = json.loads((folder / "adapter/adapter_config.json").read_text())["target_modules"]
    return {f"{module}.weight" for module in targets}


def test_values_are_those_of_transformers_in_every_window(source):
    expected = theirs(source).get_parameter(NAME).detach().numpy()
    tensor = dequantized(list_tensors(source))[NAME]
    np.testing.assert_array_equal(tensor.read(()).astype(np.float32), expected)
    parts = Decoder(pretrained=str(source)).weight_names().to_read(list_tensors(source))
    window = (slice(16, 48), slice(8, 16))
    up = parts["layers.1.mlp.experts.2.w3"].read(window)
    np.testing.assert_array_equal(up.astype(np.float32), expected[2, :, 1::2].T[window])


def test_lora_leaves_the_experts_in_mxfp4(source, tmp_path):
    model = Decoder(pretrained=str(source), lora_rank=4)
    assert model.is_exact_in("model.layers.mlp.experts.w1", "bfloat16")
    params = with_trained_adapters(load(model))
    assert export_exactly_and_rounded(model, params, tmp_path) == adapted_in(tmp_path)
    before, after = list_tensors(source), list_tensors(tmp_path)
    assert before.keys() == after.keys()
    for name in before.keys() - adapted_in(tmp_path):
        assert before[name].read(()).tobytes() == after[name].read(()).tobytes()
    adapted = peft.PeftModel.from_pretrained(theirs(source), tmp_path / "adapter")
    merged = Decoder(pretrained=str(tmp_path))
    np.testing.assert_allclose(logits_of(model, params, IDS), their_logits(adapted), atol=2e-5)
    np.testing.assert_allclose(logits_of(merged, load(merged), IDS), their_logits(theirs(tmp_path)), atol=2e-5)


def test_one_trained_expert_makes_the_export_plain(source, tmp_path):
    model = Decoder(pretrained=str(source))
    params = jax.tree.map(np.array, load(model))
    experts = params["model"]["layers"]["mlp"]["experts"]
    experts["w3"][1, 3] *= 1.5  # It is no longer in MXFP4, and bfloat16 holds it exactly.
    model.export(params, tmp_path)
    assert model.check_export(params, tmp_path) == 0
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    exported = theirs(tmp_path).get_parameter(NAME).detach().numpy()
    np.testing.assert_array_equal(exported[..., 0::2].swapaxes(1, 2), experts["w1"][1])
    np.testing.assert_array_equal(exported[..., 1::2].swapaxes(1, 2), experts["w3"][1])


def test_scales_that_do_not_fit_their_blocks_are_named(source, tmp_path):
    tensors = {name: tensor.read(()) for name, tensor in list_tensors(source).items()}
    tensors[f"{NAME}_scales"] = tensors[f"{NAME}_scales"][:2]
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(source / "config.json", tmp_path)
    with pytest.raises(ModelError, match=rf"{NAME}_scales is U8 \[2, 128, 1\]"):
        load(Decoder(pretrained=str(tmp_path)))


@pytest.mark.slow
def test_experts_that_were_held_in_nf4_are_exported_with_the_values_that_were_trained_on(source, tmp_path):
    model = Decoder(pretrained=str(source), lora_rank=4, quantize="nf4")
    params = with_trained_adapters(load(model))
    assert params["model"]["layers"]["mlp"]["experts"]["w1"].format == "nf4"
    rounded = export_exactly_and_rounded(model, params, tmp_path)
    experts = {name for name in list_tensors(tmp_path) if name.endswith(("experts.gate_up_proj", "experts.down_proj"))}
    assert rounded == adapted_in(tmp_path) | experts
    assert NAME in list_tensors(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
