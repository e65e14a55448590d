import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.decoding import load, pack
from trainer.models import Decoder
from trainer.models.decoder.architecture import Mixture
from trainer.models.decoder.cache import empty_cache
from trainer.models.decoder.feed_forward import Experts
from trainer.system import devices

EXPERTS, TOKENS, WIDTH, INNER = 8, 160, 32, 48
LAYER = Experts(Mixture(count=EXPERTS, top_k=2, width=INNER), "silu")
SHARES = np.array([0.7, 0.3], np.float32)


def inputs(experts_used=EXPERTS):
    random = np.random.default_rng(0)
    shapes = {"w1": (INNER, WIDTH), "w3": (INNER, WIDTH), "w2": (WIDTH, INNER)}
    params = {name: random.standard_normal((EXPERTS, *shape), np.float32) / 6 for name, shape in shapes.items()}
    choices = random.random((2, TOKENS, experts_used)).argsort()[..., :2]
    return {"params": params}, random.standard_normal((2, TOKENS, WIDTH), np.float32), choices


def by_definition(variables, x, choices, shares):
    w1, w3, w2 = (variables["params"][name][choices] for name in ("w1", "w3", "w2"))
    gate, up = (jnp.einsum("rwd,rwkid->rwki", x, weight) for weight in (w1, w3))
    return jnp.einsum("rwki,rwkdi,k->rwd", gate / (1 + jnp.exp(-gate)) * up, w2, shares)


def with_gradients(function):
    def results(variables, x, choices):
        output, backward = jax.vjp(lambda *floats: function(*floats, choices, SHARES), variables, x)
        return jax.tree.leaves((output, backward(jnp.cos(output))))

    return jax.jit(results)


@pytest.mark.parametrize("kernel", ["loops", "ragged", "triton"])
def test_every_token_reaches_its_experts_however_uneven_the_routing(kernel):
    ours, expected = with_gradients(LAYER.apply), with_gradients(by_definition)
    with devices.planning_for(dataclasses.replace(devices.current(), grouped_kernels=(kernel,))):
        for experts_used in (EXPERTS, 3, 2):
            for result, right in zip(ours(*inputs(experts_used)), expected(*inputs(experts_used)), strict=True):
                np.testing.assert_allclose(result, right, atol=1e-5 * max(1, abs(right).max()))


def test_no_weight_is_copied_for_each_tile():
    wide = Experts(Mixture(count=EXPERTS, top_k=2, width=512), "silu")
    x, choices = jax.ShapeDtypeStruct((1, 256, 512), "float32"), jax.ShapeDtypeStruct((1, 256, 2), "int32")
    variables = jax.eval_shape(wide.init, jax.random.key(0), x, choices, SHARES)
    temporary = jax.jit(wide.apply).lower(variables, x, choices, SHARES).compile().memory_analysis().temp_size_in_bytes
    assert temporary < variables["params"]["w1"].size * 4  # A third of the weights.


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("loops", "float32"), pytest.param("triton", "bfloat16", marks=pytest.mark.slow)]
)
def test_sampling_reads_the_experts_where_they_lie(kernel, dtype):
    model = Decoder(width=64, depth=2, mlp_width=128, num_experts=64)
    params, batch = load(model), pack([[([3],)], [([7],)]], 1)
    cache = empty_cache(model.architecture, 2, 4, dtype)

    def compiled(kernel):
        with devices.planning_for(dataclasses.replace(devices.current(), grouped_kernels=(kernel,))):
            step = jax.jit(lambda params: model.apply({"params": params}, batch, cache, 0, method="cached_logits")[0])
            return step.lower(params).compile()

    step = compiled(kernel)
    np.testing.assert_allclose(step(params), compiled("ragged")(params), atol=1e-5 if dtype == "float32" else 0.03)
    if kernel == "loops":  # The interpreter of the other kernel makes copies of its own.
        one_projection = params["model"]["layers"]["block_sparse_moe"]["experts"]["w1"][0]
        assert step.memory_analysis().temp_size_in_bytes < one_projection.nbytes / 2
