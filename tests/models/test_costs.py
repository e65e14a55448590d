import dataclasses
import types

import jax
import numpy as np
import pytest

from tests.decoding import load, pack, random_pairs
from tests.toy import ROOT, assert_close
from trainer.models import Decoder
from trainer.models.decoder import costs
from trainer.system import devices, placement

EVERYTHING = ("attended", "heads", "mixed", "up", "gate")


def kept_by_8b(spare_gb, setting=None, frozen_share=0.0, share=None):
    gpu = devices.Target.of([types.SimpleNamespace(platform="gpu", compute_capability="9.0")], 60e9, share=share)
    here = placement.Placement(
        spare_bytes=spare_gb and spare_gb * 1e9, reserve_bytes=gpu.reserve_bytes, frozen_share=frozen_share
    )
    with pytest.MonkeyPatch.context() as patch, placement.using(here):
        patch.setattr(devices, "current", lambda: gpu)
        return costs.kept(
            Decoder(pretrained=str(ROOT / "experiments/plans/8b")).architecture, setting, 4096, "bfloat16", 4096
        )


def test_layers_keep_more_as_memory_grows_unless_they_are_told():
    kept = [kept_by_8b(spare_gb) for spare_gb in range(8, 26)]
    assert sorted(set(kept), key=len) == list(dict.fromkeys(kept)) == [EVERYTHING[:count] for count in range(6)]
    assert kept_by_8b(80, setting=True) == () and kept_by_8b(1, setting=False) == EVERYTHING
    assert kept_by_8b(25, share=0.9) == kept_by_8b(15) != kept_by_8b(25)
    assert kept_by_8b(80, frozen_share=0.99) == kept_by_8b(None) == ()


def test_what_is_kept_changes_memory_and_not_the_gradients():
    model, batch = Decoder(vocab_size=16, width=16, depth=4), pack([random_pairs([(40, 30, 20)], 16)], 96)
    params, gradients, sizes = load(model), [], []
    for most_bytes in (0, 130_000, np.inf):
        with devices.planning_for(dataclasses.replace(devices.current(), most_kept_bytes=most_bytes)):
            backward = jax.jit(
                lambda p: jax.vjp(lambda p: model.apply({"params": p}, batch).scores.log_prob.sum(), p)[1]
            )(params)
        sizes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(backward)))
        gradients.append(jax.jit(lambda backward: backward(1.0))(backward))
    assert sizes[0] < sizes[1] < sizes[2]
    assert_close(gradients[:2], [gradients[2]] * 2, atol=1e-4)


def savings_of_8b_qlora(width, spare_gb, platform="gpu", **wishes):
    device = devices.Target.of([types.SimpleNamespace(platform=platform, compute_capability="8.9")], 21e9)
    here = placement.Placement(spare_bytes=spare_gb * 1e9, frozen_share=0.99)
    with devices.planning_for(device), placement.using(here):
        architecture = Decoder(pretrained=str(ROOT / "experiments/plans/8b")).architecture
        chosen = costs.savings(architecture, costs.Wishes(**wishes), width, "bfloat16", width)
    return chosen.stretch, chosen.offloads


def test_stretches_and_then_offloading_come_on_only_as_rows_outgrow_the_memory():
    chosen = [savings_of_8b_qlora(width, 11.5) for width in range(2048, 65536, 2048)]
    assert chosen[0] == (None, False) and chosen[-1] == (2048, True)
    offloads = [offloads for _, offloads in chosen]
    assert offloads == sorted(offloads) and (2048, False) in chosen
    assert savings_of_8b_qlora(16384, 11.5) == savings_of_8b_qlora(65536, 11.5, "cpu") == (None, False)
    assert savings_of_8b_qlora(65536, 11.5, offload=False, stretch=65536) == (None, False)
    assert savings_of_8b_qlora(2048, 11.5, offload=True, stretch=512) == (512, True)


@pytest.mark.parametrize("sizes", [{}, {"num_experts": 3}], ids=["dense", "experts"])
def test_stretches_and_offloading_change_no_number(sizes):
    model = Decoder(vocab_size=16, width=16, depth=2, **sizes)
    params, batch = load(model), pack([random_pairs([(40, 30, 20)], 16), random_pairs([(9, 5, 7)], 16)], 96)

    def gradient(model):
        def objective(params):
            output = model.apply({"params": params}, batch)
            routed = 0 if output.router_logits is None else (output.router_logits**2).mean()
            return output.scores.log_prob.mean() + routed, (output.scores.log_prob, output.router_logits)

        return jax.jit(jax.grad(objective, has_aux=True))

    saving = gradient(model.clone(offload=True, stretch=20))  # The last stretch is not full.
    assert_close(saving(params), gradient(model)(params), atol=1e-5)
    program = str(saving.trace(params).jaxpr)
    assert "<host>[2,2,96,16]" in program and "[2,20,16]" in program


def test_a_weights_gradient_is_summed_over_the_stretches_in_float32():
    model, batch = Decoder(vocab_size=16, width=16, depth=1), pack([random_pairs([(200, 400, 400)], 16)], 1024)
    params = load(model)

    def gradient(dtype, stretch):
        def objective(params):
            narrow = jax.tree.map(lambda leaf: leaf.astype(dtype), params)
            return model.clone(stretch=stretch).apply({"params": narrow}, batch).scores.log_prob.mean()

        return jax.jit(jax.grad(objective))(params)["model"]["layers"]["mlp"]["up_proj"]["weight"]

    exact = gradient("float32", None)
    whole, stretched = (np.linalg.norm(gradient("bfloat16", stretch) - exact) for stretch in (None, 2))
    assert stretched < 1.2 * whole
