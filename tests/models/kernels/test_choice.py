import dataclasses

import jax.numpy as jnp
import pytest

from trainer.errors import ConfigError
from trainer.models import Decoder
from trainer.models.kernels import choice, grouped_products, triton_attention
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
    monkeypatch.setattr(grouped_products, "triton", lambda x, weights, *rest: product(x, weights[::-1], *rest))
    with target_with(grouped_kernels=("triton", "ragged")):
        assert choice.attention("triton", jnp.float32, 8, 1) == "plain"
        assert choice.grouped_product(jnp.float32, 16, 16) == "ragged"
    assert capsys.readouterr().out.count("its results are off by") == 2
    choice._first_that_works.cache_clear()


def test_an_unknown_kernel_is_refused():
    with pytest.raises(ConfigError, match="Did you mean 'splash'"):
        Decoder(attention="flash")
