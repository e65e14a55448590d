"""Advantages and policy losses, in cases worked by hand. `tests/parity/test_rl.py` compares whole runs with TRL."""

import jax
import numpy as np
import pytest

from tests.decoding import pack
from trainer.errors import ConfigError
from trainer.losses import GRPO, RLOO, TokenScores
from trainer.tokens.layout import group_layout

NAN = np.nan


def advantages(loss, rewards, weights=(1,), kl=0):
    rewards = np.array(rewards, float).reshape(len(rewards), -1, len(weights))
    return loss.advantages(rewards, np.array(weights), np.zeros(rewards.shape[:2]) + kl)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (GRPO(), [[1.1545, -0.57725, -0.57725, 0], [0, 0, 0, 0]]),
        (GRPO(scale_rewards="none"), [[2 / 3, -1 / 3, -1 / 3, 0], [0, 0, 0, 0]]),
        (GRPO(scale_rewards="batch"), [[0.70081, -0.35040, -0.35040, 0], [0, 0, 0, 0]]),  # The deviation is 0.95119.
        (RLOO(), [[1, -0.5, -0.5, 0], [0, 0, 0, 0]]),
        (RLOO(reward_clip_range=(0, 0.5)), [[0.5, -0.25, -0.25, 0], [0, 0, 0, 0]]),
    ],
)
def test_advantages(loss, expected):
    values, _ = advantages(loss, [[1, 0, 0, NAN], [2, 2, 2, 2]])
    np.testing.assert_allclose(values, expected, atol=1e-5)


@pytest.mark.parametrize("loss", [GRPO(), RLOO()])
def test_equal_or_lone_rewards_give_exactly_no_advantage(loss):
    values, metrics = advantages(loss, [[0.1] * 7, [NAN] * 7, [3] + [NAN] * 6], weights=[0.3])
    assert not values.any()
    assert metrics == {"frac_reward_zero_std": 1 / 3}


def test_a_missing_reward_leaves_the_others_and_rloo_subtracts_the_kl():
    values, _ = advantages(RLOO(beta=0.5), [[[1, NAN], [1, 1]]], weights=[1, 2], kl=[[4, 0]])
    assert values.tolist() == [[-4, 4]]


def test_the_group_layout_gives_each_completion_the_prompt_as_its_past():
    group = ([5, 6], [7], [], [8, 9, 3], [4, 4])
    for name, column in group_layout(group[0], group[1:]).items():
        assert column.tolist() == pack([[group]], 8)[name][0].tolist(), name


def value_and_gradient(loss, ratios=(1, 1, 1)):
    """Completions of two tokens and one, with advantages 1 and -2. One more, of five tokens, was skipped."""
    batch = pack([[([5], [6, 7], [8])]], 5) | {
        "advantages": np.array([[0, 1, 1, -2, 0]], np.float32),
        "old_log_probs": -1 - np.log([[1, *ratios, 1]], dtype=np.float32),
        "reference_token_log_probs": np.full((1, 5), -1.5, np.float32),
        "skipped_tokens": np.array([[5]]),
        "skipped_completions": np.array([[1]]),
        "max_new_tokens": np.array([[10]]),
    }

    def compute(log_probs):
        return loss.get_state(TokenScores(log_probs, *[log_probs] * 3, vocab_size=9), batch).compute()

    value, gradient = jax.jit(jax.value_and_grad(compute))(np.array([[NAN, -1, -1, -1, NAN]], np.float32))
    assert not gradient[0, ::4].any()
    return value, gradient[0, 1:4]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (GRPO(), np.array([-1, -1, 2]) / 8),
        (GRPO(loss_type="grpo"), np.array([-0.5, -0.5, 2]) / 3),
        (GRPO(loss_type="dr_grpo"), np.array([-1, -1, 2]) / 30),
        (RLOO(), np.array([-1, -1, 2]) / 3),
        # The KL term's gradient is 0.5, the log-ratio to the reference, or without the correction 1 - exp(-0.5).
        (GRPO(beta=2), np.array([0, 0, 3]) / 8),
        (GRPO(beta=2, use_bias_correction_kl=False), (np.array([-1, -1, 2]) + 0.78694) / 8),
    ],
)
def test_skipped_completions_still_count_in_the_divisor(loss, expected):
    np.testing.assert_allclose(value_and_gradient(loss)[1], expected, atol=1e-6)


def test_a_clipped_token_has_no_gradient():
    value, gradient = value_and_gradient(GRPO(epsilon_high=0.3), ratios=(2, 0.5, 0.5))
    np.testing.assert_allclose(value, (-1.3 - 0.5 + 1.6) / 8, atol=1e-6)
    np.testing.assert_allclose(gradient, [0, -0.5 / 8, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "dr-grpo"}, "Did you mean 'dr_grpo'"),
        ({"beta": -1}, "beta must be 0 or more"),
        ({"loss_type": "sapo", "epsilon": 0.1}, "epsilon would do nothing"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ConfigError, match=message):
        GRPO(**options)


@pytest.mark.parametrize(("scaled", "advantage"), [(False, 2.0), (True, 0.5**0.5)])
def test_scale_rewards_may_be_a_truth_value(scaled, advantage):
    values, _ = GRPO(scale_rewards=scaled).advantages(np.array([[[4.0], [0.0]]]), np.ones(1), np.zeros((1, 2)))
    np.testing.assert_allclose(values, [[advantage, -advantage]], rtol=1e-4)
