"""The mask and the fallback, with XLA's kernel in the place of cuDNN's."""

import jax
import jax.numpy as jnp
import pytest

from trainer.models.fused_attention import works


def test_the_dense_mask_gives_what_the_blocks_give():
    assert works("xla", jnp.bfloat16, 8)


def test_a_kernel_that_ignores_the_mask_is_not_used(monkeypatch, capsys):
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *inputs, **_: real(*inputs, scale=1.0, is_causal=True))
    assert not works("causal", jnp.bfloat16, 8) and "results differ" in capsys.readouterr().out


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="cuDNN may be there")
def test_a_kernel_that_is_not_there_is_not_used(capsys):
    assert not works("cudnn", jnp.bfloat16, 8) and "runs in blocks" in capsys.readouterr().out
