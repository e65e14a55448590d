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


def kept_by_8b(spare_gb, setting=None, frozen_share=0.0):
    gpu = devices.Target.of([types.SimpleNamespace(platform="gpu", compute_capability="9.0")], 60e9)
    here = placement.Placement(spare_bytes=spare_gb and spare_gb * 1e9, frozen_share=frozen_share)
    with pytest.MonkeyPatch.context() as patch, placement.using(here):
        patch.setattr(devices, "current", lambda: gpu)
        return costs.kept(
            Decoder(pretrained=str(ROOT / "experiments/plans/8b")).architecture, setting, 4096, "bfloat16", 4096
        )


def test_layers_keep_more_as_memory_grows_unless_they_are_told():
    kept = [kept_by_8b(spare_gb) for spare_gb in range(8, 26)]
    assert sorted(set(kept), key=len) == list(dict.fromkeys(kept)) == [EVERYTHING[:count] for count in range(6)]
    assert kept_by_8b(80, setting=True) == () and kept_by_8b(1, setting=False) == EVERYTHING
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
