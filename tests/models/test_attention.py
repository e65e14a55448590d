import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decoding import pack, random_pairs
from trainer.models.attention import NO_WINDOW, CausalMask, attend

WIDTH, BLOCK = 45, 8
ROW = st.lists(st.tuples(st.integers(1, 7), st.integers(0, 4), st.integers(0, 4)), max_size=3)


def mask_of(batch, block_size=BLOCK):
    return CausalMask.create(batch["segment_ids"], batch["branch_ids"], batch["positions"], block_size)


def allowed_by_rule(batch, window):
    segment, branch, position = batch["segment_ids"], batch["branch_ids"], batch["positions"]
    allowed = np.zeros((len(segment), WIDTH, WIDTH), bool)
    for r, q, k in np.ndindex(allowed.shape):
        related = k <= q and segment[r, q] == segment[r, k] != 0 and branch[r, k] in (0, branch[r, q])
        allowed[r, q, k] = related and position[r, q] - position[r, k] < window
    return allowed


@jax.jit
def blocked_and_dense(inputs, cotangent, batch, window, allowed):
    def dense(query, key, value):
        output = jax.nn.dot_product_attention(query, key, value, mask=allowed[:, None], scale=1.0)
        return output * allowed.any(-1)[..., None, None]

    results = (jax.vjp(f, *inputs) for f in (lambda *inputs: attend(*inputs, mask_of(batch), window), dense))
    return [(output, *backward(cotangent)) for output, backward in results]


@settings(derandomize=True, max_examples=20, deadline=None)
@given(rows=st.tuples(ROW, ROW), window=st.sampled_from([NO_WINDOW, 1, 3, 6]))
def test_values_and_gradients_match_dense_attention(rows, window):
    batch = pack([random_pairs(row, 9) for row in rows], WIDTH)
    del batch["example_mask"]
    random = np.random.default_rng(0)
    *inputs, cotangent = (random.standard_normal((2, WIDTH, heads, 4), np.float32) for heads in (6, 2, 2, 6))
    blocked, dense = blocked_and_dense(inputs, cotangent, batch, window, allowed_by_rule(batch, window))
    for ours, expected in zip(blocked, dense, strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5, equal_nan=False)


def test_masked_blocks_are_never_visited():
    @jax.jit
    def visits(batch, window):
        mask = mask_of(batch)
        return jax.lax.map(lambda block: mask.fold_keys(block, window, lambda _, __, n: n + 1, 0), jnp.arange(6))

    batch = pack([random_pairs([(8, 8, 8), (16, 0, 0)], 9)], 48)
    assert visits(batch, NO_WINDOW).tolist() == [1, 2, 2, 1, 2, 0]
    assert visits(batch, 1).tolist() == [1, 1, 1, 1, 1, 0]


def test_memory_is_linear_in_length():
    def temporary_bytes(width):
        x = jax.ShapeDtypeStruct((1, width, 1, 8), np.float32)
        gradient = jax.jit(jax.grad(lambda x, batch: attend(x, x, x, mask_of(batch, None)).sum()))
        return gradient.lower(x, pack([[]], width)).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) < 8192**2 / 8  # Less than one bit for each pair of tokens.
