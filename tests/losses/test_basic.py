import math

import numpy as np
import pytest

from tests.loss_cases import assert_close, evaluate, jit, state_of
from trainer import losses
from trainer.errors import ConfigError
from trainer.losses import LossMetrics


@pytest.mark.parametrize(
    ("loss", "targets", "expected"),
    [
        (losses.L1(preds="preds", targets="batch.labels", mask="batch.mask"), [[1, -3], [np.nan] * 2], 2),
        (losses.L2(preds="preds", targets="batch.labels", mask="batch.mask"), [[1, -3], [np.nan] * 2], 5),
        (losses.SigmoidCrossEntropy(logits="preds", mask="batch.mask"), [[1, -100], [np.nan] * 2], math.log(2)),
        (losses.SoftmaxCrossEntropy(logits="preds", mask="batch.mask"), [1, 99], math.log(2)),
    ],
)
def test_masked_nans_stay_out_of_value_and_gradient(loss, targets, expected):
    batch = {"labels": np.array(targets), "mask": np.array([True, False])}
    value, grads, _ = evaluate(loss, lambda x, _: x, np.array([[0, 0], [np.nan, np.inf]]), [batch])
    assert_close((value, grads[1]), (expected, 0))
    assert np.isfinite(grads).all()


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ConfigError, match=r"preds \(preds.y\) \(4, 1\) and targets \(batch.y\) \(4,\)"):
        losses.L2(preds="preds.y", targets="batch.y").get_state(np.ones((4, 1)), np.ones(4))


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: (x, None), lambda x: {"loss": x}, lambda x: LossMetrics(loss=x)]
)
def test_a_models_scalar_is_weighted_by_examples(wrap):
    pieces = [{"x": np.array([1.0])}, {"x": np.array([2.0, 3.0, 6.0])}]
    value, grad, _ = evaluate(losses.ModelLoss(), lambda w, batch: wrap(w * batch["x"].mean()), 2.0, pieces)
    assert_close((value, grad), (6, 3))


@pytest.mark.parametrize(
    ("loss", "output", "count"),
    [
        (losses.ModelLoss(), {}, 2),
        (losses.ModelLoss(), {"count": 7}, 7),
        (losses.ModelLoss(), {"weight_sum": 5}, 5),
        (losses.ModelLoss(count="preds.tokens"), {"tokens": 9, "weight_sum": 5}, 9),
    ],
)
def test_where_the_count_comes_from(loss, output, count):
    batch = {"example_mask": np.array([[1, 1, 0]])}
    assert jit(lambda: state_of(loss, {"loss": np.float32(1), **output}, batch))().count == count


def test_a_function_may_return_values_or_metrics():
    pieces = [
        {"labels": np.array([1.0, np.nan]), "example_mask": np.array([1, 0])},
        {"labels": np.array([2.0, 6.0]), "example_mask": np.array([1, 1])},
    ]
    assert evaluate(losses.FunctionLoss(loss_fn=lambda w, y: w + y), lambda w, _: w, 1.0, pieces)[0] == 4

    def with_metrics(w, y):
        return LossMetrics(
            loss=w * y[0], weight_sum=y[0], accuracy=y[0] - 1, chosen_rewards=y, other_metrics={"a": {"b": w}}
        )

    value, _, metrics = evaluate(losses.FunctionLoss(loss_fn=with_metrics), lambda w, _: w, 3.0, pieces)
    assert_close((value, metrics), (5, {"weight_sum": 3, "accuracy": 2 / 3, "chosen_rewards": 3, "a/b": 3}))


@pytest.mark.parametrize(("preds", "message"), [({"logits": np.ones(2)}, "no loss"), (np.ones((2, 5)), r"\(2, 5\)")])
def test_an_output_that_is_no_loss_is_refused(preds, message):
    with pytest.raises(ConfigError, match=message):
        state_of(losses.ModelLoss(), preds, {"x": np.ones(2)})
