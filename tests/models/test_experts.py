import jax
import numpy as np
import pytest

from trainer.models import Decoder
from trainer.models.experts import Experts

EXPERTS, TOKENS, WIDTH, INNER = 8, 160, 32, 48
LAYER = Experts(Decoder(width=WIDTH, mlp_width=INNER, num_experts=EXPERTS).architecture)
apply = jax.jit(LAYER.apply)


def inputs(experts_used=EXPERTS):
    random = np.random.default_rng(0)
    shapes = {"w1": (INNER, WIDTH), "w3": (INNER, WIDTH), "w2": (WIDTH, INNER)}
    params = {name: random.standard_normal((EXPERTS, *shape), np.float32) / 6 for name, shape in shapes.items()}
    choices = random.random((2, TOKENS, experts_used)).argsort()[..., :2]
    return {"params": params}, random.standard_normal((2, TOKENS, WIDTH), np.float32), choices


@pytest.mark.parametrize("experts_used", [EXPERTS, 3, 2])
def test_every_token_reaches_its_experts_however_uneven_the_routing(experts_used):
    variables, x, choices = inputs(experts_used)
    w1, w3, w2 = (variables["params"][name][choices] for name in ("w1", "w3", "w2"))
    gate, up = (np.einsum("rwd,rwkid->rwki", x, weight) for weight in (w1, w3))
    expected = np.einsum("rwki,rwkdi->rwkd", gate / (1 + np.exp(-gate)) * up, w2)
    np.testing.assert_allclose(apply(variables, x, choices), expected, atol=1e-5)


def test_two_of_eight_experts_take_under_half_the_work_of_all():
    dense = 2 * TOKENS * EXPERTS * 3 * 2 * WIDTH * INNER
    assert 0.25 * dense < apply.lower(*inputs()).compile().cost_analysis()["flops"] < 0.5 * dense
