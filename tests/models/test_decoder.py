import functools

import jax
import numpy as np
import pytest
from jax.experimental import checkify

from tests.decoding import load, pack, random_pairs, shapes_of
from tests.tiny import tiny_llama
from trainer import config
from trainer.core import trees
from trainer.errors import ConfigError
from trainer.models import Decoder

MODEL = Decoder(vocab_size=40, width=16, depth=2, heads=2, key_heads=1)
PAIRS = random_pairs([(9, 5, 7), (30, 12, 10)], 40)
BATCH = pack([PAIRS, []], 96)


@pytest.fixture(scope="module")
def params():
    return load(MODEL)


def log_probs(params, batch, model=MODEL):
    return model.apply({"params": params}, batch).scores.log_prob


def gradient(params, model=MODEL):
    def mean(params):
        values = log_probs(params, BATCH, model)
        return values.sum() / (BATCH["labels"] >= 0).sum(), values

    return jax.grad(mean, has_aux=True)(params)


forward, jitted_gradient = jax.jit(log_probs), jax.jit(gradient, static_argnums=1)


def test_packed_neighbours_and_the_other_completion_dont_leak(params):
    prompt, chosen, rejected = PAIRS[1]
    changed = [*random_pairs([(9, 5, 7)], 40, seed=1), (prompt, chosen[::-1], rejected)]
    before, after = (np.asarray(forward(params, pack([pairs, []], 96))) for pairs in (PAIRS, changed))
    second_rejected = (BATCH["segment_ids"] == 2) & (BATCH["branch_ids"] == 2)
    np.testing.assert_array_equal(before == after, second_rejected | (BATCH["labels"] < 0))


def test_eager_jit_and_grad_give_one_value(params):
    jitted = forward(params, BATCH)
    np.testing.assert_allclose(log_probs(params, BATCH), jitted, atol=1e-5)
    np.testing.assert_allclose(jitted_gradient(params, MODEL)[1], jitted, atol=1e-5)


def test_remat_and_unrolling_keep_the_gradient(params):
    results = (jax.tree.leaves(jitted_gradient(params, model)) for model in (MODEL, MODEL.clone(remat=True, unroll=2)))
    for ours, expected in zip(*results, strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-6)


def test_remat_comes_on_for_long_rows_only():
    def kept_bytes(width, remat):
        model, batch = Decoder(width=576, depth=30, heads=9, remat=remat), pack([[]], width)
        backward = jax.eval_shape(lambda params: jax.vjp(lambda p: log_probs(p, batch, model), params)[1], shapes)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(backward))

    shapes = shapes_of(Decoder(width=576, depth=30, heads=9))
    assert kept_bytes(8192, None) < kept_bytes(8192, False) / 4
    assert kept_bytes(1024, None) == kept_bytes(1024, False)


@pytest.mark.parametrize(("dtype", "checks"), [("bfloat16", frozenset()), ("float16", checkify.float_checks)])
def test_half_precision_is_close_and_raises_no_false_nan(dtype, checks, params):
    half = jax.tree.map(lambda leaf: leaf.astype(jax.numpy.dtype(dtype)), params)
    error, (grads, values) = jax.jit(checkify.checkify(gradient, checks))(half)
    error.throw()
    expected_grads, expected = jitted_gradient(params, MODEL)
    rounding = float(jax.numpy.finfo(dtype).eps)
    assert values.dtype == np.float32
    np.testing.assert_allclose(values, expected, rtol=2 * rounding)
    for ours, exact in zip(jax.tree.leaves(grads), jax.tree.leaves(expected_grads), strict=True):
        assert np.linalg.norm(np.asarray(ours, np.float32) - exact) < 4 * rounding * np.linalg.norm(exact)


def test_the_program_does_not_grow_with_depth():
    def lines(model):
        return str(jax.make_jaxpr(functools.partial(log_probs, model=model))(shapes_of(model), BATCH)).count(" = ")

    assert lines(MODEL.clone(depth=80)) == lines(MODEL)


def test_experts_bring_router_logits_and_a_loss():
    model = MODEL.clone(num_experts=4, top_k=3)
    assert jax.eval_shape(model.apply, {"params": shapes_of(model)}, BATCH).router_logits.shape == (2, 2, 96, 4)
    assert model.own_losses()["load_balancing"].top_k == 3
    assert MODEL.own_losses() == {}


@pytest.mark.parametrize("model", [MODEL, MODEL.clone(num_experts=4)])
def test_every_large_matrix_has_a_sharding_rule(model):
    patterns = [pattern for pattern, _ in model.sharding_rules()]
    unruled = [path for path in trees.flatten(shapes_of(model)) if not trees.matches(path, patterns)]
    assert all("norm" in path or path.endswith(".gate") for path in unruled)


@pytest.mark.parametrize("field", [{"width": 18}, {"key_heads": 3}, {"num_experts": 1}, {"depth": 0}, {"lora_rank": 0}])
def test_an_impossible_size_is_named(field):
    with pytest.raises(ConfigError, match=f"model.{next(iter(field))}"):
        MODEL.clone(**field).own_losses()


@pytest.mark.parametrize("size", [{"depth": 4}, {"vocab_size": 50}, {"num_experts": 2}])
def test_a_size_beside_a_checkpoint_is_refused(size):
    with pytest.raises(ConfigError, match=f"model.{next(iter(size))} sets the size of a new model"):
        Decoder(pretrained="any", **size)


def test_a_checkpoint_in_a_flag_replaces_the_size_in_a_config_but_not_in_another_flag():
    assert config.build(config.override(config.load("lm"), ["model.pretrained=any"]).model).depth is None
    with pytest.raises(ConfigError, match="depth sets the size of a new model"):
        config.build(config.override(config.load("lm"), ["model.depth=2", "model.pretrained=any"]).model)


def test_moe_lm_balances_as_many_experts_as_a_checkpoint_chooses(tmp_path):
    source = tiny_llama(tmp_path, model_type="mixtral", num_local_experts=4, num_experts_per_tok=3)
    cfg = config.override(config.load("moe_lm"), [f"model.pretrained={source}", f"workdir={tmp_path / 'run'}"])
    assert config.build(cfg).train_losses["load_balancing"].top_k == 3
