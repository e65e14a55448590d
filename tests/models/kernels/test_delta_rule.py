"""The chunked delta rule and the parents of tokens, against a recurrence that takes one token at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.decoding import pack, random_pairs
from tests.forests import parents_by_lookback, random_forest, tree_rows
from trainer.models.kernels import delta_rule
from trainer.tokens import ancestry
from trainer.tokens.mask import Tokens

WIDTH, CHUNK, HEADS, KEY, VALUE = 43, 4, 2, 3, 5
NAMES = ("segment_ids", "branch_ids", "positions")
EXAMPLE = st.tuples(st.integers(0, 9), st.lists(st.integers(0, 6), max_size=5)).map(lambda x: (x[0], *x[1]))
ROW = st.lists(EXAMPLE, max_size=4).filter(lambda row: sum(map(sum, row)) <= WIDTH)


def laid_out(rows, seed, width=WIDTH):
    """Rows of examples with these lengths. The first has its padding anywhere, and the others have it on the left."""
    batch = pack([random_pairs(row, 9) for row in rows], width)
    columns = np.stack([batch[name] for name in NAMES])
    for r, row in enumerate(rows):
        count = sum(map(sum, row))
        places = np.arange(width - count, width) if r else np.random.default_rng(seed).permutation(width)[:count]
        real, columns[:, r] = columns[:, r, :count].copy(), 0
        columns[:, r, np.sort(places)] = real
    return dict(zip(NAMES, columns, strict=True))


def parents_by_rule(batch):
    segment, branch, position = map(batch.get, NAMES)
    parents = np.full(segment.shape, -1)
    for r, t in zip(*np.nonzero(segment), strict=True):
        related = (segment[r] == segment[r, t]) & np.isin(branch[r], (0, branch[r, t]))
        for place in np.flatnonzero(related & (position[r] == position[r, t] - 1)):
            parents[r, t] = place
    return parents


def draw(seed, shape):
    random = np.random.default_rng(seed)
    query, key, value = (random.normal(size=(*shape, HEADS, size)) for size in (KEY, KEY, VALUE))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    log_decay = -random.exponential(size=(*shape, HEADS)) * [0.02, 1]
    arrays = query, key, value, log_decay, random.uniform(size=(*shape, HEADS))
    return delta_rule.Inputs(*(x.astype(np.float32) for x in arrays))


@jax.vmap
def token_by_token(inputs, parents):
    """Keeps every token's memory. The spare last one stays empty, for the tokens whose parent is -1."""

    def one(memories, token):
        place, parent, (query, key, value, log_decay, rate) = token
        forget = jnp.eye(KEY) - jnp.einsum("h,hi,hj->hij", rate, key, key)
        memory = jnp.einsum("h,hij,hjv->hiv", jnp.exp(log_decay), forget, memories[parent])
        memory += jnp.einsum("h,hk,hv->hkv", rate, key, value)
        return memories.at[place].set(memory), jnp.einsum("hk,hkv->hv", query, memory)

    empty = jnp.zeros((len(parents) + 1, HEADS, KEY, VALUE))
    memories, outputs = jax.lax.scan(one, empty, (jnp.arange(len(parents)), parents, inputs))
    return outputs, memories[:-1]


@jax.jit
def ours_and_expected(inputs, batch, parents):
    tokens, real = Tokens.of(batch), (batch["segment_ids"] != 0)[..., None, None]
    links = delta_rule.Links.of(tokens, ancestry.most_open(batch), CHUNK)
    cotangent = jnp.sin(jnp.arange(inputs.value.size)).reshape(inputs.value.shape) * real

    def with_gradients(function):
        output, backward = jax.vjp(function, inputs)
        return output * real, backward(cotangent)

    ours = with_gradients(lambda inputs: delta_rule.over_rows(inputs, links, chunks_at_once=4)[0])
    everywhere = tuple(jnp.indices(parents.shape).reshape(2, -1))
    memories = delta_rule.over_rows(inputs, links, everywhere)[1].reshape(*parents.shape, HEADS, KEY, VALUE)
    expected = with_gradients(lambda inputs: token_by_token(inputs, parents)[0])
    expected_memories = token_by_token(inputs, parents)[1] * real[..., None]
    return (ours, memories, ancestry.parents(tokens)), (expected, expected_memories, parents)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.tuples(ROW, ROW), st.integers(0, 99))
@example(([(8, 12, 1, 0, 9), (0, 5, 8)], [(4, 4, 4), (4,), (20, 7)]), 0)
def test_any_layout_gives_the_outputs_gradients_and_memories_of_the_recurrence(rows, seed):
    batch = laid_out(rows, seed)
    ours, expected = ours_and_expected(draw(seed, (2, WIDTH)), batch, parents_by_rule(batch))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=2e-5), ours, expected)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999))
def test_so_does_any_tree(seed):
    batch = {name: column[:1] for name, column in tree_rows(random_forest(seed, 14, step=2), 63).items()}
    ours, expected = ours_and_expected(draw(seed, (1, 63)), batch, parents_by_lookback(batch))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=2e-5), ours, expected)


def whole_chunks(inputs, batch):
    return delta_rule.over_rows(inputs, delta_rule.Links.of(Tokens.of(batch), ancestry.most_open(batch)))[0]


# If all keys are alike, each token undoes what the one before wrote, so the roundings of a whole chunk add up.
@pytest.mark.parametrize(
    ("dtype", "alike", "most"),
    [("float32", True, 1e-5), ("bfloat16", False, 2 * 2**-8), ("bfloat16", True, delta_rule.CHUNK**0.5 * 2**-9)],
)
def test_whole_chunks_agree_to_rounding_under_slow_and_fast_decay(dtype, alike, most):
    batch, inputs = laid_out([[(150, 70, 80)]], 0, width=300), draw(0, (1, 300))
    vectors = inputs.query, 0.05 * inputs.key + 0.55 if alike else inputs.key, inputs.value
    inputs = delta_rule.Inputs(*(jnp.asarray(x, dtype) for x in vectors), inputs.log_decay * [1, 50], inputs.rate)
    output = jax.jit(whole_chunks)(inputs, batch)
    expected = jax.jit(token_by_token)(jax.tree.map(np.float32, inputs), parents_by_rule(batch))[0]
    assert output.dtype == dtype
    assert np.linalg.norm(np.float32(output) - expected) / np.linalg.norm(expected) < most


@pytest.mark.slow
def test_the_backward_pass_keeps_little_more_than_the_inputs_of_a_long_row():
    def bytes_for(width):
        vectors, numbers = jax.ShapeDtypeStruct((1, width, 4, 128), "float32"), jax.ShapeDtypeStruct((1, width, 4), "f")
        batch = dict.fromkeys(NAMES, jax.ShapeDtypeStruct((1, width), "int32"))
        gradient = jax.jit(jax.grad(lambda *inputs: whole_chunks(*inputs).sum()))
        compiled = gradient.lower(delta_rule.Inputs(*[vectors] * 3, *[numbers] * 2), batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    inputs_of_a_token = 3 * 4 * 128 * 4
    assert (bytes_for(65536) - bytes_for(32768)) / 32768 < 3 * inputs_of_a_token
