import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.loss_cases import (
    PAIRS,
    REFERENCE,
    TABLE,
    assert_close,
    bigram_logits,
    bigram_scores,
    evaluate,
    jit,
    merge,
    packed,
    padded_pairs,
    state_of,
)
from trainer import losses
from trainer.errors import ConfigError
from trainer.losses import DPO, Completions, Pairs

SPLIT = [packed([[0, 1], []]), packed([[2], [3, 4]])]
LOG_PROBS = TABLE - np.log(np.exp(TABLE).sum(-1, keepdims=True))
TOKENS = [[LOG_PROBS[[prompt[-1], *side[:-1]], side] for side in sides] for prompt, *sides in PAIRS]
POLICY = np.array([[side.sum() for side in sides] for sides in TOKENS])


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def two_pairs(chosen, rejected, **settings):
    """Two pairs with these log-ratios, around a slot of padding."""
    sides = (
        Completions(np.array([a, 0, b], np.float32), np.zeros(3), np.array([2, 0, 4])) for a, b in (chosen, rejected)
    )
    return Pairs(*sides, weights=np.array([1.0, 0, 1]), **settings)


def test_completion_log_probs_in_every_layout():
    batch, function = packed([[0, 1, 2], [3, 4]]), jit(losses.completion_log_probs)
    for model in (bigram_scores, bigram_logits):
        assert_close(function(model(TABLE, batch), batch).reshape(6, 2), np.concatenate([POLICY, [[0, 0]]]))
    assert_close(function({"logits": bigram_logits(TABLE, padded_pairs())}, padded_pairs()), POLICY)


@pytest.mark.parametrize("loss_type", ["ipo", "kto_pair", "aot"])
def test_packed_microbatches_equal_one_padded_batch(loss_type):
    loss = DPO(loss_type=loss_type)
    assert_close(evaluate(loss, bigram_scores, TABLE, SPLIT), evaluate(loss, bigram_logits, TABLE, [padded_pairs()]))


def test_a_policy_equal_to_the_reference_starts_at_log_two():
    def value(table):
        preds = bigram_scores(table.astype(jnp.bfloat16), SPLIT[1])
        return state_of(DPO(), preds, SPLIT[1] | {"reference_log_probs": losses.completion_log_probs(preds, SPLIT[1])})

    assert_close(jit(value)(TABLE).compute(), math.log(2))


def test_metrics_and_weighted_pairs():
    rewards, weights = 0.1 * (POLICY - REFERENCE), np.arange(5)
    expected = {
        "rewards/chosen": rewards[:, 0],
        "rewards/rejected": rewards[:, 1],
        "rewards/margin": rewards[:, 0] - rewards[:, 1],
        "rewards/accuracy": rewards[:, 0] > rewards[:, 1],
        "logps/chosen": POLICY[:, 0],
        "logps/rejected": POLICY[:, 1],
        "prefers_chosen/after": POLICY[:, 0] > POLICY[:, 1],
        "prefers_chosen/before": REFERENCE[:, 0] > REFERENCE[:, 1],
    }
    value, _, metrics = evaluate(DPO(mask="batch.extras/index"), bigram_scores, TABLE, SPLIT)
    assert_close(metrics, {name: np.average(values, weights=weights) for name, values in expected.items()})
    assert_close(value, np.average(np.logaddexp(0, -expected["rewards/margin"]), weights=weights))


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (DPO(label_smoothing=0.2), [-0.8 * math.log(sigmoid(z)) - 0.2 * math.log(sigmoid(-z)) for z in (3, 1)]),
        (DPO(loss_type="ipo", ipo_per_token=False, beta=1), [2.5**2, 0.5**2]),
        # The mean log-ratios are 1 and -1, so the chosen side's baseline is 0 and the rejected side's is 1.
        (DPO(loss_type="kto"), [(2 - sigmoid(4) - sigmoid(0)) / 2, (2 - sigmoid(-2) - sigmoid(4)) / 2]),
    ],
)
def test_losses_that_trl_lacks(loss, expected):
    pairs = two_pairs((4, -2), (1, -3), beta=1, label_smoothing=loss.label_smoothing)
    assert_close(np.asarray(jit(loss.apply)(pairs)[0])[::2], np.array(expected))


def test_every_loss_is_finite_at_extreme_margins():
    pairs = two_pairs((0, -5000), (-5000, 0), label_smoothing=0.1)

    def total(log_prob):
        changed = pairs.replace(chosen=pairs.chosen.replace(log_prob=log_prob))
        rules = [DPO(loss_type=name, label_smoothing=0.1 * rule.smoothed) for name, rule in losses.PAIR_LOSSES.items()]
        return sum(loss.apply(changed)[0].sum() for loss in rules)

    value, grads = jit(jax.value_and_grad(total))(pairs.chosen.log_prob)
    assert np.isfinite([value, *grads]).all()


def test_a_users_function_sees_tokens_and_extras():
    def first_token(pairs):
        # The division gives NaN in padding.
        first = pairs.rejected.token_log_probs[:, 0] / pairs.rejected.length
        return -first * pairs.extras["index"], {"tokens": pairs.rejected.token_mask.sum(-1)}

    value, grads, metrics = evaluate(DPO(loss_type=first_token), bigram_scores, TABLE, SPLIT)
    assert_close(value, np.mean([-index * tokens[0] / len(tokens) for index, (_, tokens) in enumerate(TOKENS)]))
    assert_close(metrics["tokens"], 13 / 5)
    assert np.isfinite(grads).all()


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_users_coupled_function_sees_the_whole_update_also_on_the_host(is_marked):
    @losses.pair_loss(coupled=is_marked, reference_free=True)
    def variance(pairs):
        mean = pairs.mean(pairs.chosen.log_prob)
        return (pairs.chosen.log_prob - mean) ** 2, {"mean": mean}

    loss = DPO(loss_type=variance)
    assert_close(evaluate(loss, bigram_scores, TABLE, SPLIT)[2]["mean"], POLICY[:, 0].mean())
    states = jax.device_get(jit(lambda x: [state_of(loss, bigram_scores(x, b), b) for b in SPLIT])(TABLE))
    assert_close(merge(states).compute(), POLICY[:, 0].var())


def test_the_reference_is_a_key_exactly_when_it_is_needed():
    def needs_reference(loss):
        return "batch.reference_log_probs" in loss.keys().values()

    names = set(losses.PAIR_LOSSES) - {"exo_pair"}
    assert {name for name in names if not needs_reference(DPO(loss_type=name))} == {"sft", "simpo", "orpo"}
    assert not needs_reference(DPO(reference_free=True))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss_type": "sigmod"}, "Did you mean 'sigmoid'"),
        ({"beta": 0}, "beta"),
        ({"loss_type": "robust", "label_smoothing": 0.5}, "below 0.5"),
        ({"loss_type": "exo_pair"}, "above 0"),
        ({"loss_type": "hinge", "label_smoothing": 0.1}, "has no label_smoothing"),
        ({"simpo_gamma": 1.0}, "belongs to loss_type 'simpo'"),
    ],
)
def test_bad_settings_are_refused_at_construction(fields, message):
    with pytest.raises(ConfigError, match=message):
        DPO(**fields)


def test_a_function_must_return_a_loss_for_each_pair():
    with pytest.raises(ConfigError, match="one loss for each pair"):
        jax.eval_shape(DPO(loss_type=lambda pairs: pairs.margin.mean()).apply, two_pairs((1, 2), (3, 4)))


def test_bradley_terry():
    rewards, batch = np.array([[[2, 0], [0, 1], [np.nan, 0]]]), {"example_mask": np.array([[1, 1, 0]])}
    value, grads, metrics = evaluate(losses.BradleyTerry(), lambda x, _: {"rewards": x}, rewards, [batch])
    assert_close(value, -(math.log(sigmoid(2)) + math.log(sigmoid(-1))) / 2)
    assert_close(grads[0, :, 1], np.array([sigmoid(-2), sigmoid(1), 0]) / 2)
    assert_close((metrics["rewards/accuracy"], metrics["rewards/margin"]), (0.5, 0.5))
