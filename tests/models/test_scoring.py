import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.models.layers.vocabulary import score_labels
from trainer.tokens.scores import TokenScores

SHAPE, VOCAB = (2, 13), 11


@jax.jit
def chunked_and_whole(hidden, table, labels, lookback, weights):
    def whole(hidden, table):
        logits = (hidden @ table.T)[np.arange(SHAPE[0])[:, None], np.arange(SHAPE[1]) - lookback]
        return TokenScores.from_logits(logits, labels, labels != -100)

    def with_gradients(score):
        def total(hidden, table):
            scores = score(hidden, table)
            values = (scores.log_prob, scores.logsumexp, scores.mean_logit)
            return sum((weight * value).sum() for weight, value in zip(weights, values, strict=True)), scores

        return jax.tree.leaves(jax.grad(total, (0, 1), has_aux=True)(hidden, table))

    return with_gradients(lambda *inputs: score_labels(*inputs, labels, lookback, chunk_size=4)), with_gradients(whole)


def draw(seed, share):
    random = np.random.default_rng(seed)
    labels = np.where(random.random(SHAPE) < share, random.integers(0, VOCAB, SHAPE), -100)
    labels[:, :3] = -100
    hidden, table, weights = (random.standard_normal(s, np.float32) for s in [(*SHAPE, 5), (VOCAB, 5), (3, *SHAPE)])
    return hidden, table, labels, random.integers(1, 4, SHAPE), weights


@settings(derandomize=True, max_examples=20, deadline=None)
@given(seed=st.integers(0, 1000), share=st.sampled_from([0, 0.2, 0.6, 1]))
def test_scores_and_gradients_match_whole_logits(seed, share):
    for ours, expected in zip(*chunked_and_whole(*draw(seed, share)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5, equal_nan=False)


def test_nan_at_an_unscored_position_stays_there():
    hidden, *rest = draw(0, 0.5)
    hidden[:, -1] = np.nan
    assert all(np.isfinite(leaf).all() for leaf in chunked_and_whole(hidden, *rest)[0])


def test_a_label_outside_the_vocabulary_gives_nan():
    hidden, table, labels, *rest = draw(0, 1)
    labels[1, 5] = VOCAB
    log_prob = chunked_and_whole(hidden, table, labels, *rest)[0][2]
    assert np.argwhere(np.isnan(log_prob)).tolist() == [[1, 5]]


def test_a_temperature_divides_the_logits_and_adds_the_entropy():
    hidden, table, labels, *_ = draw(0, 0.6)
    logits, counted = np.roll(hidden @ table.T, 1, axis=1) / 0.7, labels != -100
    scores = jax.jit(lambda: score_labels(hidden, table, labels, 1, temperature=np.full(SHAPE, 0.7, np.float32)))()
    np.testing.assert_allclose(scores.log_prob, TokenScores.from_logits(logits, labels, counted).log_prob, atol=1e-5)
    np.testing.assert_allclose(
        scores.entropy, jax.scipy.special.entr(jax.nn.softmax(logits)).sum(-1) * counted, atol=1e-5
    )
    assert jax.eval_shape(lambda: score_labels(hidden, table, labels, 1)).entropy is None


def test_the_soft_cap_comes_before_each_token_s_temperature():
    hidden, table, labels, _, weights = draw(0, 0.6)
    temperature = 0.5 + abs(weights[0])

    def chunked(hidden, table):
        return score_labels(hidden, table, labels, 1, 4, temperature=temperature, cap=1.5).log_prob.sum()

    def whole(hidden, table):
        logits = 1.5 * jnp.tanh(hidden @ table.T / 1.5) / temperature[..., None]
        return TokenScores.from_logits(jnp.roll(logits, 1, axis=1), labels, labels != -100).log_prob.sum()

    ours, expected = (jax.jit(jax.value_and_grad(each, (0, 1)))(hidden, table) for each in (chunked, whole))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-6), ours, expected)
