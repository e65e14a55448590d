"""Checkpoints in FP8, with one scale for each matrix as Ministral 3 has, or for each block as Qwen3 has."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from tests.decoding import load, logits_of
from tests.parity.decoders import EAGER, IDS, make, reload, their_logits
from trainer.errors import ModelError
from trainer.hf.checkpoint import list_tensors
from trainer.models import Decoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def in_fp8(family, folder, block):
    """Saves a random model in bfloat16 whose decoder's projections are in FP8, with scales that all differ."""
    make(family, folder / "plain").to(torch.bfloat16).save_pretrained(folder)
    tensors, random = {name: each.read(()) for name, each in list_tensors(folder).items()}, np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj.weight") and "vision" not in name]:
        grid = -(-np.array(tensors[name].shape) // block) if block else ()
        tensors[name] = (tensors[name] * 100).astype(jnp.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = np.asarray(random.uniform(0.005, 0.02, grid), np.float32)
        if not block:
            tensors[name.replace(".weight", ".activation_scale")] = np.ones((), np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    scheme = "dynamic" if block else "static"
    settings = {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return tensors


@pytest.mark.parametrize(("family", "block"), [("ministral3", None), ("qwen3", [8, 4]), ("qwen3_moe", [8, 8])])
def test_it_loads_as_in_transformers_and_is_exported_plain(family, block, tmp_path):
    in_fp8(family, source := tmp_path / "fp8", block)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, **EAGER)
    model = Decoder(pretrained=str(source))
    assert model.is_exact_in("model.layers.self_attn.q_proj.weight", "bfloat16")
    params = load(model)
    model.export(params, export := tmp_path / "export")
    assert model.check_export(params, export) == 0
    assert "quantization_config" not in json.loads((export / "config.json").read_text())
    assert {tensor.dtype for tensor in list_tensors(export).values()} == {"BF16"}
    exported = reload(export)
    jax.tree.map(torch.testing.assert_close, dict(exported.state_dict()), dict(theirs.state_dict()))
    np.testing.assert_allclose(logits_of(model, params, IDS), their_logits(theirs.float()), atol=1e-4)


def test_the_last_block_may_be_smaller_and_any_window_can_be_read(tmp_path):
    stored, name = in_fp8("qwen3", tmp_path, [24, 20]), "model.layers.1.mlp.up_proj.weight"
    scales = np.kron(stored[f"{name}_scale_inv"], np.ones((24, 20), np.float32))
    window = (slice(20, 50), slice(16, 32))
    expected = (stored[name][window].astype(np.float32) * scales[window]).astype(jnp.bfloat16)
    np.testing.assert_array_equal(list_tensors(tmp_path)[name].read(window), expected)

    stored[f"{name}_scale_inv"] = stored[f"{name}_scale_inv"][:1]
    safetensors.numpy.save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=rf"{name}_scale_inv has shape \(1, 2\)"):
        list_tensors(tmp_path)
