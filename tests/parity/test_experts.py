"""The layouts in which checkpoints hold experts, their adapters and the load-balancing loss, against transformers."""

import jax
import numpy as np
import pytest
from etils import epath

from tests.decoding import load, logits_of, pack
from tests.parity.decoders import IDS, make, perturb, reload, their_logits, with_trained_adapters
from trainer.core import trees
from trainer.hf.checkpoint import list_tensors
from trainer.models import Decoder

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
safetensors_torch = pytest.importorskip("safetensors.torch")

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def shapes_in(folder):
    return {name: tensor.shape for name, tensor in list_tensors(folder).items()}


@pytest.mark.parametrize(
    ("family", "part"), [("qwen3_moe", "mlp.experts.3.up_proj"), ("mixtral", "block_sparse_moe.experts.3.w3")]
)
def test_fused_experts_load_and_are_exported_fused(family, part, tmp_path):
    theirs = make(family, tmp_path / "apart")
    theirs.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert f"model.layers.1.{part}.weight" in shapes_in(tmp_path / "apart")
    assert "model.layers.1.mlp.experts.gate_up_proj" in shapes_in(tmp_path / "fused")
    apart, fused = (Decoder(pretrained=str(tmp_path / layout)) for layout in ("apart", "fused"))
    jax.tree.map(np.testing.assert_array_equal, load(apart), load(fused))

    trained = jax.tree.map(lambda leaf: np.asarray(leaf) * 1.1, load(fused))
    fused.keep_for_export(epath.Path(tmp_path / "kept"))
    models = {"apart": apart, "fused": fused, "kept": Decoder(pretrained=str(tmp_path / "kept"))}
    for name, model in models.items():
        model.export(trained, export := tmp_path / f"export-{name}")
        assert model.check_export(trained, export) == 0
        assert shapes_in(export) == shapes_in(tmp_path / ("apart" if name == "apart" else "fused"))
    np.testing.assert_allclose(their_logits(reload(export)), logits_of(fused, trained, IDS), atol=2e-5)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("mixtral", BOTH), ("gpt_oss", BOTH), ("qwen3_moe", BOTH[:1]), ("qwen3_moe_some_dense", BOTH[1:])],
)
def test_an_adapter_on_experts_from_peft_has_its_logits_and_gradients(family, targets, tmp_path):
    make(family, tmp_path / "base")
    settings = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj"], target_parameters=targets)
    theirs = perturb(peft.get_peft_model(reload(tmp_path / "base"), settings), only="lora_")
    theirs.save_pretrained(tmp_path / "adapter")
    model = Decoder(pretrained=str(tmp_path / "adapter"))
    frozen, trained = {}, {}
    for path, leaf in trees.flatten(load(model)).items():
        (frozen if model.is_frozen(path) else trained)[path] = leaf

    def loss(trained):
        logits = model.apply({"params": trees.unflatten(frozen | trained)}, IDS, method="logits")
        return jax.numpy.sin(logits).mean(), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(trained)
    np.testing.assert_allclose(logits, their_logits(theirs), atol=5e-5)

    # An export gives the gradients peft's names and shapes.
    model.export(trees.unflatten(frozen | gradients), tmp_path / "gradients")
    ours = safetensors_torch.load_file(tmp_path / "gradients/adapter/adapter_model.safetensors")
    theirs(torch.tensor(IDS)).logits.sin().mean().backward()
    expected = {name.replace(".default", ""): w.grad for name, w in theirs.named_parameters() if w.requires_grad}
    assert ours.keys() == expected.keys()
    for name, gradient in expected.items():
        np.testing.assert_allclose(ours[name], gradient, atol=1e-4 * gradient.abs().max().item(), err_msg=name)


@pytest.mark.parametrize(("family", "quantize"), [("mixtral", None), ("qwen3_moe", "int8"), ("gpt_oss", "nf4")])
def test_our_adapter_on_experts_loads_in_peft_and_is_merged_in_the_export(family, quantize, tmp_path):
    make(family, tmp_path / "source")
    model = Decoder(pretrained=str(tmp_path / "source"), lora_rank=2, lora_targets="*,experts", quantize=quantize)
    model.export(load(model), tmp_path / "base")  # It has the values of the quantized weights.
    params = with_trained_adapters(load(model))
    model.export(params, tmp_path / "export")
    model.check_export(params, tmp_path / "export")
    ours = logits_of(model, params, IDS)
    for each in (
        reload(tmp_path / "export"),
        peft.PeftModel.from_pretrained(reload(tmp_path / "base"), tmp_path / "export/adapter"),
    ):
        np.testing.assert_allclose(ours, their_logits(each), atol=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_moe_some_dense"])
def test_load_balancing(name, tmp_path):
    theirs, model = make(name, tmp_path, router_aux_loss_coef=0.03), Decoder(pretrained=str(tmp_path))
    batch, loss = pack([[(IDS[0].tolist(),)]], 64), model.own_losses()["load_balancing"]
    router_logits = jax.jit(model.apply)({"params": load(model)}, batch).router_logits
    expected = theirs(torch.tensor(IDS), output_router_logits=True).aux_loss.item()
    assert loss.get_state(router_logits, batch["segment_ids"]).compute() == pytest.approx(expected, rel=1e-5)
    assert loss.weight == 0.03
