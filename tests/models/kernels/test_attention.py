"""Every attention kernel against JAX's dense attention. The Pallas kernels are interpreted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decoding import pack, random_pairs
from tests.forests import ancestors_by_lookback, random_forest, tree_rows
from trainer.models.kernels import blocks_attention, choice, triton_attention
from trainer.tokens.mask import NO_WINDOW, CausalMask, Tokens

WIDTH, BLOCK = 45, 16
PAIR = st.tuples(st.integers(1, 7), st.integers(0, 4), st.integers(0, 4))
GROUP = st.lists(st.integers(1, 2), min_size=5, max_size=7)  # A prompt with many completions.
ROW = st.lists(PAIR | GROUP, max_size=3)


def mask_of(batch, block_size=BLOCK):
    return CausalMask.create(batch, block_size)


def allowed_by_rule(batch, window):
    segment, branch, position = batch["segment_ids"], batch["branch_ids"], batch["positions"]
    allowed = np.zeros((len(segment), WIDTH, WIDTH), bool)
    for r, q, k in np.ndindex(allowed.shape):
        related = k <= q and segment[r, q] == segment[r, k] != 0 and branch[r, k] in (0, branch[r, q])
        allowed[r, q, k] = related and position[r, q] - position[r, k] < window
    return allowed


def attend(name, query, key, value, mask, window, *options):
    module = choice.attention_module(name)
    stand_in = {"library": "xla"} if name == "cudnn" else {}  # The same call, with XLA's kernel in cuDNN's place.
    return module.attend(query, key, value, module.prepare(mask, window), *options, **stand_in)


@functools.partial(jax.jit, static_argnums=(0, 1))
def ours_and_dense(name, first, inputs, cotangent, batch, window, allowed):
    """For the queries from `first` on, as a device that has the end of each row would compute them."""
    tokens = Tokens.of(batch)
    mask = CausalMask.between(Tokens(*(x[:, first:] for x in tokens)), tokens, BLOCK)

    def ours(query, key, value):
        return attend(name, query[:, first:], key, value, mask, window)

    def dense(query, key, value):
        return jax.nn.dot_product_attention(query, key, value, mask=allowed[:, None], scale=1.0)[:, first:]

    real = (batch["segment_ids"] != 0)[:, first:, None, None]
    results = (jax.vjp(f, *inputs) for f in (ours, dense))
    return [(output * real, *backward(cotangent[:, first:] * real)) for output, backward in results]


@pytest.mark.parametrize(("name", "first"), [*((name, 0) for name in choice.ATTENTION), ("blocks", 19), ("cudnn", 19)])
@settings(derandomize=True, max_examples=20, deadline=None)
@given(rows=st.tuples(ROW, ROW), seed=st.integers(0, 99), window=st.sampled_from([NO_WINDOW, 1, 3, 6]))
def test_values_and_gradients_match_dense_attention(name, first, rows, seed, window):
    """Of whole examples if the seed is even, and otherwise of trees."""
    if seed % 2:
        batch = {name: column[:2] for name, column in tree_rows(random_forest(seed, 20), WIDTH, shards=2).items()}
        back = batch["positions"][:, :, None] - batch["positions"][:, None]
        allowed = ancestors_by_lookback(batch) & (back < window)
    else:
        batch = pack([random_pairs(row, 9) for row in rows], WIDTH) | {"reach": np.zeros((2, WIDTH), np.int32)}
        allowed = allowed_by_rule(batch, window)
    batch = {name: batch[name] for name in ("segment_ids", "branch_ids", "positions", "reach")}
    random = np.random.default_rng(0)
    *inputs, cotangent = (random.standard_normal((2, WIDTH, heads, 4), np.float32) for heads in (6, 2, 2, 6))
    results = ours_and_dense(name, first, inputs, cotangent, batch, window, allowed)
    for ours, expected in zip(*results, strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("name", choice.ATTENTION)
def test_joined_tokens_see_one_another_across_blocks_and_a_window_limits_only_looking_back(name):
    batch, window = pack([random_pairs([(22, 3, 2), (12, 2, 2)], 9)], WIDTH), 5
    allowed, is_joined = allowed_by_rule(batch, window), np.zeros((1, WIDTH), bool)
    for first, end in [(1, 4), (5, 20), (28, 37)]:
        is_joined[0, first:end] = True
        allowed[0, first:end, first:end] |= np.triu(np.ones((end - first,) * 2, bool))
    random, real = np.random.default_rng(0), (batch["segment_ids"] != 0)[..., None, None]
    *inputs, cotangent = (random.standard_normal((1, WIDTH, heads, 4), np.float32) for heads in (2, 1, 1, 2))

    def ours(*inputs):
        tokens = Tokens.of(batch).joined(is_joined)
        return attend(name, *inputs, CausalMask.between(tokens, tokens, BLOCK).replace(looks_ahead=True), window)

    def results(function):
        output, backward = jax.vjp(lambda *inputs: function(*inputs) * real, *inputs)
        return output, *backward(cotangent)

    dense = functools.partial(jax.nn.dot_product_attention, mask=allowed[:, None], scale=1.0)
    for found, expected in zip(*jax.jit(lambda: (results(ours), results(dense)))(), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("name", [name for name in choice.ATTENTION if name != "cudnn"])
def test_sinks_and_a_soft_cap_match_their_definitions(name):
    batch = pack([random_pairs(row, 9) for row in ([(20, 9, 8)], [(3, 2, 1), (7, 9, 9)])], WIDTH)
    random = np.random.default_rng(0)
    *inputs, cotangent = (random.standard_normal((2, WIDTH, heads, 4), np.float32) for heads in (6, 2, 2, 6))
    sinks, real = np.array([-2, 0, 0.5, 1, 3, 100], np.float32), (batch["segment_ids"] != 0)[..., None, None]

    def ours(query, key, value, sinks):
        return attend(name, query, key, value, mask_of(batch), 12, sinks, 1.5) * real

    def by_definition(query, key, value, sinks):
        scores = 1.5 * jnp.tanh(jnp.einsum("rqhd,rshd->rqhs", query, key.repeat(3, axis=2)) / 1.5)
        scores = jnp.where(allowed_by_rule(batch, 12)[:, :, None], scores, -np.inf)
        weights = jax.nn.softmax(jnp.append(scores, jnp.broadcast_to(sinks, scores.shape[:-1])[..., None], axis=-1))
        return jnp.einsum("rqhs,rshd->rqhd", weights[..., :-1], value.repeat(3, axis=2))

    @functools.partial(jax.jit, static_argnums=0)
    def results(function):
        output, backward = jax.vjp(function, *inputs, sinks)
        return output, *backward(cotangent)

    for result, expected in zip(results(ours), results(by_definition), strict=True):
        np.testing.assert_allclose(result, expected, atol=2e-5, equal_nan=False)


def test_splash_skips_blocks_and_agrees_over_several():
    batch = pack([random_pairs([(130, 126, 128), (100, 60, 50)], 9)], 640)
    mask, random = mask_of(batch, None), np.random.default_rng(0)
    *inputs, cotangent = (random.standard_normal((1, 640, heads, 4), np.float32) for heads in (2, 1, 1, 2))
    real = (batch["segment_ids"] != 0)[..., None, None]

    @functools.partial(jax.jit, static_argnums=0)
    def results(name):
        output, backward = jax.vjp(lambda *inputs: attend(name, *inputs, mask, NO_WINDOW) * real, *inputs)
        return output, *backward(cotangent)

    for ours, expected in zip(results("splash"), results("blocks"), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5, equal_nan=False)
    visited = choice.attention_module("splash").prepare(mask, NO_WINDOW).fwd_mask_info.block_mask[0, 0] > 0
    assert visited.sum(1).tolist() == [1, 2, 3, 1, 2]


def test_triton_takes_wide_heads_in_smaller_blocks_and_agrees():
    batch = pack([random_pairs([(40, 30, 28), (20, 12, 9)], 9)], 150)
    mask, random = mask_of(batch, None), np.random.default_rng(0)
    *inputs, cotangent = (random.normal(0, 0.3, (1, 150, heads, 128)).astype(np.float32) for heads in (2, 1, 1, 2))
    real = (batch["segment_ids"] != 0)[..., None, None]

    def results(name):
        output, backward = jax.vjp(lambda *inputs: attend(name, *inputs, mask, 50) * real, *inputs)
        return output, *backward(cotangent)

    ours, expected = (jax.jit(results, static_argnums=0).trace(name) for name in ("triton", "plain"))
    assert "f32[32,128]" in str(ours.jaxpr) and "f32[64,128]" not in str(ours.jaxpr)
    for pair in zip(ours.lower().compile()(), expected.lower().compile()(), strict=True):
        np.testing.assert_allclose(*pair, atol=2e-5, equal_nan=False)


def test_masked_blocks_are_never_visited():
    mask = mask_of(pack([random_pairs([(8, 8, 8), (16, 0, 0)], 9)], 48), 8)

    def visits(window):
        count = functools.partial(blocks_attention.fold_keys, mask, window=window, step=lambda _, __, n: n + 1, carry=0)
        return jax.lax.map(count, jnp.arange(6)).tolist()

    for window, expected in [(NO_WINDOW, [1, 2, 2, 1, 2, 0]), (1, [1, 1, 1, 1, 1, 0])]:
        assert visits(window) == triton_attention.prepare(mask, window)[0].counts[0].tolist() == expected
    assert triton_attention.prepare(mask, NO_WINDOW)[1].counts[0].tolist() == [3, 1, 1, 2, 1, 0]


@pytest.mark.parametrize(("name", "bits_for_a_pair"), [("blocks", 1), ("plain", 16)])
def test_memory_is_linear_in_length(name, bits_for_a_pair):
    x = jax.ShapeDtypeStruct((1, 8192, 1, 8), np.float32)
    gradient = jax.jit(jax.grad(lambda x, batch: attend(name, x, x, x, mask_of(batch, None), NO_WINDOW).sum()))
    assert (
        gradient.lower(x, pack([[]], 8192)).compile().memory_analysis().temp_size_in_bytes
        < 8192**2 * bits_for_a_pair / 8
    )
