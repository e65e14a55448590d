"""Loss functions and classes against torch and transformers, in value and gradient."""

import types

import jax
import numpy as np
import pytest

from tests.loss_cases import assert_close, integers, jit, normal
from trainer import losses
from trainer.losses import LossConfig

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers.loss.loss_utils")
F, T = torch.nn.functional, torch.tensor

LOGITS = 3 * normal(0, 3, 5, 4)
LABELS = np.where(integers(1, 4, 3, 5) > 0, integers(2, 4, 3, 5), -100)
LONG = T(LABELS).long()
WEIGHTS = np.abs(normal(3, 3, 5))
MASK = np.arange(5) < np.array([[5], [2], [4]])
BINARY = integers(4, 2, 3, 5, 4).astype(np.float32)


def assert_same(ours, theirs, inputs=LOGITS):
    leaf = T(inputs, requires_grad=True)
    expected = theirs(leaf)
    expected.sum().backward()

    def total(x):
        value = ours(x)
        return value.sum(), value

    grads, value = jit(jax.grad(total, has_aux=True))(inputs)
    assert value.shape == expected.shape
    assert_close((value, grads), (expected.detach().numpy(), leaf.grad.numpy()))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_dynamic_cross_entropy(reduction):
    assert_same(
        lambda x: losses.dynamic_cross_entropy_loss(x, LABELS, reduction=reduction, label_smoothing=0.2)[0],
        lambda x: F.cross_entropy(x.transpose(1, 2), LONG, reduction=reduction, label_smoothing=0.2),
    )


def test_weighted_cross_entropy():
    def theirs(x):
        smoothed = F.one_hot(LONG.clamp(min=0), 4) * (0.7 - 0.1) + 0.1
        each = F.kl_div(x.log_softmax(-1), smoothed, reduction="none").sum(-1) + 0.01 * x.logsumexp(-1) ** 2
        return (each * T(WEIGHTS) * (LONG >= 0)).sum() / 7

    assert_same(lambda x: losses.compute_weighted_cross_entropy(x, LABELS, WEIGHTS, 0.3, 0.01, 7)[0], theirs)


def test_sigmoid_cross_entropy():
    weights = WEIGHTS[..., None]
    assert_same(
        lambda x: losses.sigmoid_cross_entropy_with_logits(x, BINARY, weights, 0.2, axis=1),
        lambda x: F.binary_cross_entropy_with_logits(x, T(BINARY * 0.8 + 0.1), T(weights), reduction="none").mean(1),
        LOGITS.round() * 20,  # With zeros, and with logits whose exponential overflows.
    )


def test_row_means():
    def token_losses(x, labels):
        return F.cross_entropy(x.transpose(1, 2), labels, reduction="none")

    counted = T(MASK) & (LONG >= 0)
    assert_same(
        lambda x: losses.cross_entropy_loss_and_accuracy(x, LABELS, MASK)[0],
        lambda x: ((token_losses(x, LONG) * counted).sum(1) / counted.sum(1).clamp(min=1)).mean(),
    )
    assert_same(
        lambda x: losses.get_batch_log_probs(x, LABELS, average_log_prob=True),
        lambda x: -token_losses(x[:, :-1], LONG[:, 1:]).sum(1) / (LONG[:, 1:] >= 0).sum(1),
    )


@pytest.mark.parametrize("num_items", [None, 20])
def test_causal_lm(num_items):
    assert_same(
        lambda x: losses.ForCausalLMLoss(x, LABELS, MASK, num_items_in_batch=num_items).loss,
        lambda x: hf.ForCausalLMLoss(x, LONG.masked_fill(~T(MASK), -100), 4, num_items),
    )


def test_token_classification():
    assert_same(
        lambda x: losses.ForTokenClassification(x, LABELS).loss,
        lambda x: hf.ForTokenClassification(x, LONG, types.SimpleNamespace(num_labels=4)),
    )


@pytest.mark.parametrize(
    ("shape", "labels", "problem_type"),
    [
        ((3,), normal(1, 3), None),
        ((3, 1), normal(1, 3), None),
        ((3, 4), normal(1, 3, 4), "regression"),
        ((3, 4), np.array([0, -100, 3]), None),
        ((3, 4), BINARY[:, 0], None),
    ],
)
def test_sequence_classification(shape, labels, problem_type):
    config = types.SimpleNamespace(num_labels=(*shape, 1)[1], problem_type=problem_type)
    assert_same(
        lambda x: losses.ForSequenceClassificationLoss(x, labels, config=LossConfig(problem_type=problem_type)).loss,
        lambda x: hf.ForSequenceClassificationLoss(T(labels), x, config),
        normal(0, *shape),
    )


def test_question_answering():
    starts, ends = np.array([[-1], [2], [4]]), np.array([[1], [5], [40]])
    assert_same(
        lambda x: losses.ForQuestionAnsweringLoss(x[..., 0], x[..., 1], starts, ends).loss,
        lambda x: hf.ForQuestionAnsweringLoss(x[..., 0], x[..., 1], T(starts), T(ends)),
    )


@pytest.mark.parametrize(("mask", "arrange"), [(None, tuple), (MASK, lambda x: x), (MASK, lambda x: x.reshape(30, 4))])
def test_load_balancing(mask, arrange):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    assert_same(
        lambda x: losses.auxiliary_load_balancing_loss_func(arrange(x), 4, 2, mask),
        lambda x: load_balancing_loss_func(tuple(x), 4, 2, None if mask is None else T(mask)),
        normal(0, 2, 15, 4),
    )


@pytest.mark.parametrize(
    ("loss", "targets", "theirs"),
    [
        (losses.L1(preds="x", targets="y"), np.where(BINARY, LOGITS, 0), F.l1_loss),
        (losses.L2(preds="x", targets="y"), BINARY, F.mse_loss),
        (losses.SigmoidCrossEntropy(), BINARY, F.binary_cross_entropy_with_logits),
        (losses.SoftmaxCrossEntropy(), LABELS, lambda x, y: F.cross_entropy(x.transpose(1, 2), y.long())),
    ],
)
def test_everyday_losses(loss, targets, theirs):
    assert_same(lambda x: loss.get_state(x, targets).compute(), lambda x: theirs(x, T(targets)))
