import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.toy import Mlp, assert_same, make_trainer, saved_steps
from trainer.checkpoints import Chain, Checkpointer, FromRun, InitTransform
from trainer.checkpoints.checksums import checksums
from trainer.errors import ConfigError


class Student(nn.Module):
    @nn.compact
    def __call__(self, batch):
        return {"y": nn.Dense(1, name="out")(nn.Dense(8, name="first")(batch["x"]))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Double(InitTransform):
    def transform(self, variables):
        return jax.tree.map(lambda leaf: 2 * leaf, variables)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("teacher")
    state, _ = make_trainer(workdir=workdir, freeze=["head"], checkpointer=Checkpointer(save_interval_steps=5)).train()
    return str(workdir), jax.device_get(state.all_params)


def test_a_whole_run_is_loaded_frozen_weights_too(teacher):
    workdir, params = teacher
    assert_same(make_trainer(init_transform=FromRun(workdir=workdir), seed=1).init_state().params, params)
    earlier = make_trainer(init_transform=FromRun(workdir=workdir, step=saved_steps(workdir)[0])).init_state()
    assert (earlier.params["body"]["kernel"] != params["body"]["kernel"]).all()


def test_a_renamed_part_is_loaded_and_transforms_run_in_turn(teacher):
    workdir, params = teacher
    part = FromRun(workdir=workdir, paths={"params.first": "params.body"})
    random = make_trainer(model=Student()).init_state().params
    for transforms, factor in [([part, Double()], 2), ([Double(), part], 1)]:
        loaded = make_trainer(model=Student(), init_transform=Chain(transforms)).init_state().params
        assert_same(loaded["first"]["kernel"], factor * params["body"]["kernel"])
        assert_same(loaded["out"]["kernel"], 2 * random["out"]["kernel"])


def test_weights_that_will_be_overwritten_are_never_made():
    made = []

    def noting(key):
        return jax.pure_callback(lambda: made.append(1) or np.zeros(3, np.float32), jax.ShapeDtypeStruct((3,), "f4"))

    class Watched(nn.Module):
        @nn.compact
        def __call__(self, batch):
            return {"y": nn.Dense(1)(batch["x"] * self.param("weight", noting))}

    class Ones(InitTransform):
        def overwrites(self, variables):
            return {"params.weight"}

        def transform(self, variables):
            assert isinstance(variables["params"]["weight"], jax.ShapeDtypeStruct)
            return {"params": {**variables["params"], "weight": np.ones(3, np.float32)}}

    assert_same(make_trainer(model=Watched(), init_transform=Ones()).init_state().params["weight"], np.ones(3))
    assert not made
    jax.block_until_ready(make_trainer(model=Watched()).init_state())
    assert made


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Mlp(), {"paths": {"params.bdy": "params.body"}}, "no params.bdy. Did you mean 'params.body'"),
        (Mlp(), {"paths": {"params.body": "params.bod"}}, "has no params.bod.bias. Did you mean 'params.body.bias'"),
        (Mlp(width=9), {}, r"params.body.bias is \[9\], and the saved params.body.bias \[8\]"),
        (Mlp(), {"step": 7}, r"no checkpoint of step 7, only \[5, 10\]"),
    ],
)
def test_what_does_not_fit_is_named(teacher, model, options, message):
    with pytest.raises(ConfigError, match=message):
        make_trainer(model=model, init_transform=FromRun(workdir=teacher[0], **options)).init_state()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(["float32", "bfloat16", "int32"]), st.integers(0, 10**6))
def test_a_checksum_changes_with_any_bit_and_with_the_order(dtype, bit):
    array = np.arange(24).reshape(4, 6).astype(jnp.dtype(dtype))
    flipped = array.copy()
    flipped.reshape(-1).view(np.uint8)[bit // 8 % array.nbytes] ^= 1 << bit % 8
    assert len(set(checksums({"same": array, "flipped": flipped, "reordered": array[::-1]}).values())) == 3
