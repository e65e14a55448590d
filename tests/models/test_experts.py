import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.decoding import load, pack, shapes_of
from tests.tiny import tiny_llama
from trainer.core import trees
from trainer.errors import ConfigError
from trainer.models import Decoder
from trainer.models.decoder.architecture import Mixture
from trainer.models.decoder.cache import empty_cache
from trainer.models.decoder.feed_forward import Experts
from trainer.models.kernels import choice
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


@pytest.mark.parametrize("kernel", ["ragged", "triton"])
def test_adapters_compute_what_merged_experts_would(kernel):
    variables, x, choices = inputs()
    random = np.random.default_rng(1)
    for name, (outputs, columns) in {"gate_up_proj": (2 * INNER, WIDTH), "down_proj": (WIDTH, INNER)}.items():
        down, up = (random.standard_normal((EXPERTS, *shape), np.float32) / 6 for shape in [(3, columns), (outputs, 3)])
        variables["params"][name] = {"lora_A": down, "lora_B": up, "lora_scale": np.full(EXPERTS, 2, np.float32)}

    def merged(variables, *others):
        params = variables["params"]
        first, second = (
            each["lora_scale"][:, None, None] * each["lora_B"] @ each["lora_A"]
            for each in (params["gate_up_proj"], params["down_proj"])
        )
        updates = {"w1": first[:, :INNER], "w3": first[:, INNER:], "w2": second}
        return by_definition({"params": {name: params[name] + update for name, update in updates.items()}}, *others)

    with devices.planning_for(dataclasses.replace(devices.current(), grouped_kernels=(kernel,))):
        ours, expected = (with_gradients(function)(variables, x, choices) for function in (LAYER.apply, merged))
    for result, right in zip(ours, expected, strict=True):
        np.testing.assert_allclose(result, right, atol=1e-5 * max(1, abs(right).max()))


def test_experts_are_adapted_only_by_name(tmp_path):
    source = tiny_llama(tmp_path, model_type="mixtral", num_local_experts=4, num_experts_per_tok=2)

    def adapted(targets, **fields):
        model = Decoder(pretrained=source, lora_rank=2, lora_targets=targets, **fields)
        shapes = jax.eval_shape(model.extend_params, shapes_of(model), jax.random.key(0))
        return {path.split(".")[-2] for path in trees.flatten(shapes) if path.endswith("lora_A")}

    assert adapted(None) == adapted("*_proj") == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert adapted("q_proj,experts") == {"q_proj", "gate_up_proj", "down_proj"}
    assert adapted("experts.down_proj") == {"down_proj"}
    with pytest.raises(ConfigError, match=r"no linear layer is named 'down_proj'"):
        adapted("down_proj")
    with pytest.raises(ConfigError, match="lora_dropout must be 0 to adapt experts"):
        adapted("experts", lora_dropout=0.1)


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


@pytest.mark.parametrize(("kernel", "format"), [("loops", "nf4"), ("triton", "nf4"), ("triton", "int8")])
def test_a_kernel_dequantizes_the_blocks_that_it_reads(kernel, format):
    for inputs in (48, 192):  # Groups of 16 and of 64 weights share a scale.
        assert choice.grouped_trial(devices.current(), kernel, jnp.float32, inputs, 32, format) < 1e-6
