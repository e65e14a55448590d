import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.loss_cases import assert_close, integers, jit, normal
from trainer import losses
from trainer.losses import LossConfig


def logits_for(nats):
    """Two logits at each position, such that label 0 costs that many nats."""
    probabilities = np.exp(-np.array(nats, float))
    return np.log(np.stack([probabilities, 1 - probabilities], -1)).astype(np.float32)


LOGITS = logits_for([[1, 2, 3], [4, 5, 6]])
LABELS = np.array([[0, 0, 0], [0, -100, -100]])
WEIGHTS = np.array([[1, 1, 2], [4, 1, 1]], np.float32)  # Σw = 8 and Σw·loss = 9 + 16.
fixed = jit(losses.fixed_cross_entropy)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"loss_normalizing_factor": "NO_WEIGHT_NUM_REAL_TARGET_TOKENS"}, 10 / 4),
        ({}, 25 / 8),
        ({"loss_normalizing_factor": "num_total_target_tokens"}, 25 / 6),
        ({"loss_normalizing_factor": "AVERAGE_PER_SEQUENCE"}, (9 / 4 + 4) / 2),
        ({"loss_normalizing_factor": 2}, 25 / 2),
        ({"loss_normalizing_factor": None}, 25),
        ({"divide_weight_sum": True}, 25 / 64),
        ({"reduction": "none"}, np.array([[1, 2, 6], [16, 0, 0]])),
    ],
)
def test_normalizing_factors(settings, expected):
    batch = {"decoder_loss_weights": WEIGHTS}
    assert_close(fixed(LOGITS, LABELS, config=LossConfig(**settings), batch=batch).loss, expected)
    nothing = fixed(LOGITS * np.nan, np.full_like(LABELS, -100), config=LossConfig(**settings), batch=batch)
    assert not np.any(nothing.loss)


def test_num_items_replaces_the_divisor():
    result = fixed(LOGITS, LABELS, np.array([[1, 1, 0], [1, 1, 1]]), num_items_in_batch=10)
    assert_close((result.loss, result.weight_sum, result.accuracy), (0.7, 3, 0))


def test_t5x_smoothing_and_z_loss():
    logits = np.log(np.array([[1, 2, 5], [7, 1.5, 1.5]], np.float32))
    function = jit(
        lambda x: losses.compute_weighted_cross_entropy_and_accuracy(
            x, np.array([0, 0]), np.array([1, 3]), 0.3, 0.01, 2
        )
    )
    # The second row is the smoothed label itself, so only its z term is left.
    divergence = 0.7 * math.log(0.7 * 8) + 0.15 * math.log(0.15 * 4) + 0.15 * math.log(0.15 * 8 / 5)
    z = 0.01 * (math.log(8) ** 2 + 3 * math.log(10) ** 2)
    assert_close(function(logits), ((divergence + z) / 2, z / 2, 4, 0.75))


def test_weights_of_a_packed_t5x_batch():
    batch = {
        "decoder_target_tokens": np.array([[5, 6, 7, 8, 0], [3, 0, 0, 0, 0]]),
        "decoder_segment_ids": np.array([[1, 1, 1, 2, 0], [1, 0, 0, 0, 0]]),
        "decoder_positions": np.array([[0, 1, 2, 0, 0], [0, 0, 0, 0, 0]]),
    }
    function = jit(losses.get_loss_normalizing_factor_and_weights, static_argnums=0)
    assert_close(function("average_per_sequence", batch), (3, np.array([[1 / 3] * 3 + [1, 0], [1, 0, 0, 0, 0]])))
    assert [function(name, batch)[0] for name in ("NUM_REAL_TARGET_TOKENS", "NUM_TOTAL_TARGET_TOKENS", 7)] == [5, 10, 7]


def test_no_causal_target_crosses_a_join():
    batch = {"decoder_segment_ids": np.array([[1, 1, 2, 2, 2, 0]])}
    config = LossConfig(loss_normalizing_factor="AVERAGE_PER_SEQUENCE")
    logits = logits_for([[1, 9, 2, 4, 9, 9]])
    assert_close(jit(losses.ForCausalLMLoss)(logits, np.zeros((1, 6), int), config=config, batch=batch).loss, 2)


def test_mean_of_row_means_counts_an_empty_row():
    function = jit(losses.cross_entropy_loss_and_accuracy)
    assert_close(
        function(logits_for([[0.5, 1.5], [9, 9]]), np.zeros((2, 2), int), np.array([[1, 1], [0, 0]])), (0.5, 0.25)
    )


def test_onehot():
    result = losses.onehot(np.array([1, -100]), 2, on_value=3, off_value=-1)
    assert result.dtype == jnp.float32
    assert result.tolist() == [[-1, 3], [-1, -1]]


@pytest.mark.parametrize("vision_mask", [[[0, 1, 1, 0], [0, 0, 0, 1]], [[1, 1, 0], [0, 0, 1]]])
def test_vision_loss(vision_mask):
    batch = {
        "input_ids": np.zeros((2, 4), int),
        "attention_mask": np.array([[1, 1, 1, 1], [1, 1, 1, 0]]),
        "label_vision_mask": np.array(vision_mask),
    }
    result = jit(losses.vision_causal_lm_loss)(logits_for([[0.5, 1.5, 3, 9], [4, 6, 9, 9]]), batch, 2.0)
    assert_close(
        result, losses.VisionLossMetrics(3.25, vision_loss=0.5, text_loss=4, vision_accuracy=0.25, text_accuracy=0)
    )


@jit
@jax.value_and_grad
def sum_of_masked_losses(logits, labels, mask):
    config = LossConfig(label_smoothing=0.1, z_loss=0.1)
    ignored = jnp.where(mask, labels, -100)
    return (
        losses.fixed_cross_entropy(logits, labels, mask, config).loss
        + losses.dynamic_cross_entropy_loss(logits, ignored, label_smoothing=0.1)[0]
        + losses.compute_weighted_cross_entropy(logits, labels, mask, 0.1, 0.1)[0]
        + losses.cross_entropy_loss_and_accuracy(logits, labels, mask)[0]
        + losses.sigmoid_cross_entropy_with_logits(logits, losses.onehot(labels, 4), mask[..., None])
        + losses.get_batch_log_probs(logits, ignored, True, is_encoder_decoder=True).sum()
        + losses.auxiliary_load_balancing_loss_func((logits.reshape(6, 4),), 4, 2, mask)
    )


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.booleans(), min_size=6, max_size=6), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_masked_logits_change_nothing(mask, poison):
    mask, logits, labels = np.reshape(mask, (2, 3)), normal(0, 2, 3, 4), integers(0, 4, 2, 3)
    poisoned = np.where(mask[..., None], logits, np.float32(poison))
    assert_close(sum_of_masked_losses(poisoned, labels, mask), sum_of_masked_losses(logits, labels, mask))


def test_bfloat16_logits_are_reduced_in_float32():
    result = fixed(jnp.zeros((1, 999, 3), jnp.bfloat16), np.zeros((1, 999), int))
    assert_close((result.loss, result.weight_sum), (math.log(3), 999))


def test_an_impossible_class_is_harmless_and_an_unknown_label_is_not():
    logits = np.array([[0, 0, -np.inf]], np.float32)
    assert_close(fixed(logits, np.array([1])).loss, math.log(2))
    assert np.isnan(fixed(logits, np.array([3])).loss)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_paxis_constrains_to_the_mesh(axis_type):
    paxis = types.SimpleNamespace(batch_axis="dp", sequence_axis=None, hidden_state_axis=None)
    function = jax.jit(lambda x: losses.ForCausalLMLoss(x, LABELS, paxis=paxis).loss)
    assert_close(function(LOGITS), 1.5)
    with jax.set_mesh(jax.make_mesh((1,), ("dp",), axis_types=(axis_type,), devices=jax.devices()[:1])):
        assert "'dp'" in str(jax.make_jaxpr(function)(LOGITS))
        assert_close(function(LOGITS), 1.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.dynamic_cross_entropy_loss(LOGITS, LABELS, reduction="avg"), "'mean', 'sum', 'none'"),
        (lambda: losses.dynamic_cross_entropy_loss(LOGITS, LABELS, np.ones(2)), "weights of shape"),
        (lambda: losses.fixed_cross_entropy(LOGITS, WEIGHTS), "integer"),
        (lambda: losses.get_batch_log_probs(LOGITS, LABELS[:, 1:]), r"labels of shape \(2, 3\)"),
        (lambda: losses.ForCausalLMLoss(LOGITS, LABELS, np.ones((2, 5))), "attention_mask"),
        (lambda: losses.auxiliary_load_balancing_loss_func((LOGITS[0],), 8, 2), "num_experts"),
    ],
)
def test_bad_arguments_are_value_errors(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)
