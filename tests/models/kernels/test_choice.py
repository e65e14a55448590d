import dataclasses

import jax.numpy as jnp
import pytest

from trainer.errors import ConfigError
from trainer.models import Decoder
from trainer.models.kernels import choice, grouped_products, triton_attention, triton_products
from trainer.system import devices
from trainer.tokens.mask import NO_WINDOW


def target_with(**kernels):
    choice._first_that_works.cache_clear()
    return devices.planning_for(dataclasses.replace(devices.current(), **kernels))


def test_a_kernel_that_is_not_there_gives_way_to_the_next_that_agrees(capsys):
    with target_with(attention_kernels=("cudnn", "triton", "plain")):
        assert choice.attention(None, jnp.bfloat16, 8, 2) == "triton"
    output = capsys.readouterr().out
    assert "The cudnn attention kernel failed its trial" in output and "triton" not in output


def test_a_kernel_with_wrong_results_is_not_used(monkeypatch, capsys):
    prepare, product = triton_attention.prepare, grouped_products.loops
    monkeypatch.setattr(triton_attention, "prepare", lambda mask, window: prepare(mask, NO_WINDOW))
    monkeypatch.setattr(triton_products, "triton", lambda x, weights, *rest: product(x, weights[::-1], *rest))
    with target_with(grouped_kernels=("triton", "ragged")):
        assert choice.attention("triton", jnp.float32, 8, 1) == "plain"
        assert choice.grouped_product(jnp.float32, 16, 16) == "ragged"
    assert capsys.readouterr().out.count("its results are off by") == 2
    choice._first_that_works.cache_clear()


@pytest.mark.parametrize("option", ["sinks", "cap"])
def test_cudnn_is_skipped_with_a_reason_if_the_model_needs_more(option, capsys):
    with target_with():
        assert choice.attention("cudnn", jnp.bfloat16, 8, 2, **{option: True}) == "plain"
    assert "has no attention sinks and no soft cap" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("option", ["sinks", "cap"])
def test_the_trial_finds_a_kernel_that_ignores_an_option(option, monkeypatch):
    case, attend = (devices.current(), "triton", jnp.bfloat16, 8, 2), triton_attention.attend
    assert choice.attention_trial(*case, **{option: True}) < choice.MOST_RELATIVE_ERROR / 2
    monkeypatch.setattr(triton_attention, "attend", lambda *inputs: attend(*inputs[:4]))
    assert choice.attention_trial(*case, **{option: True}) > 2 * choice.MOST_RELATIVE_ERROR


def test_an_unknown_kernel_is_refused():
    with pytest.raises(ConfigError, match="Did you mean 'splash'"):
        Decoder(attention="flash")
