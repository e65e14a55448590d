"""The layouts in which checkpoints hold experts, and the load-balancing loss, against transformers."""

import jax
import numpy as np
import pytest
from etils import epath

from tests.decoding import load, logits_of, pack
from tests.parity.decoders import IDS, make, reload, their_logits
from trainer.hf.checkpoint import list_tensors
from trainer.models import Decoder

torch = pytest.importorskip("torch")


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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_moe_some_dense"])
def test_load_balancing(name, tmp_path):
    theirs, model = make(name, tmp_path, router_aux_loss_coef=0.03), Decoder(pretrained=str(tmp_path))
    batch, loss = pack([[(IDS[0].tolist(),)]], 64), model.own_losses()["load_balancing"]
    router_logits = jax.jit(model.apply)({"params": load(model)}, batch).router_logits
    expected = theirs(torch.tensor(IDS), output_router_logits=True).aux_loss.item()
    assert loss.get_state(router_logits, batch["segment_ids"]).compute() == pytest.approx(expected, rel=1e-5)
    assert loss.weight == 0.03
