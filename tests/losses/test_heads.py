import jax
import numpy as np
import pytest

from tests.loss_cases import TABLE, assert_close, bigram_logits, evaluate, integers, jit, normal, packed, padded_side
from trainer import losses
from trainer.errors import ConfigError
from trainer.losses import LossConfig

# Two microbatches of one row with three slots; each number is an example, and -1 an empty slot.
SLOTS = np.array([[[0, -1, -1]], [[1, 2, 3]]])


def in_slots(values, slots, fill):
    return jax.numpy.where((slots >= 0).reshape(slots.shape + (1,) * (values.ndim - 1)), values[slots], fill)


@pytest.mark.parametrize(
    ("logits", "labels", "config"),
    [
        (normal(0, 4, 1), normal(1, 4), LossConfig(loss_normalizing_factor="NUM_TOTAL_TARGET_TOKENS")),
        (normal(0, 4, 3), integers(1, 3, 4), LossConfig(label_smoothing=0.1, z_loss=0.1)),
        (normal(0, 4, 3), integers(1, 2, 4, 3), LossConfig(loss_normalizing_factor="AVERAGE_PER_SEQUENCE")),
    ],
)
def test_packed_sequence_classification_equals_the_function(logits, labels, config):
    pieces = [{"slots": slots, "labels": labels[slots], "example_mask": slots >= 0} for slots in SLOTS]
    loss = losses.SequenceClassification(config=config)
    actual = evaluate(loss, lambda x, batch: {"logits": in_slots(x, batch["slots"], np.nan)}, logits, pieces)
    function = jax.value_and_grad(lambda x: losses.ForSequenceClassificationLoss(x, labels, config=config).loss)
    assert_close(actual[:2], jit(function)(logits))


def test_packed_token_classification_equals_the_function():
    config, whole = LossConfig(loss_normalizing_factor="AVERAGE_PER_SEQUENCE"), padded_side(1)
    pieces = [packed(rows, rejected=False) for rows in ([[0, 1]], [[2, 3, 4]])]
    actual = evaluate(losses.TokenClassification(logits="preds", config=config), bigram_logits, TABLE, pieces)
    function = jax.value_and_grad(
        lambda x: losses.ForTokenClassification(x[whole["input_ids"]], whole["labels"], config).loss
    )
    assert_close(actual[:2], jit(function)(TABLE))


def test_padding_of_span_logits_changes_nothing_even_with_smoothing():
    config, logits = LossConfig(label_smoothing=0.1), normal(0, 4, 2, 5)
    starts, ends = np.array([0, 1, 2, 4]), np.array([1, 6, 2, 9])
    pieces = [
        {"slots": s, "start_positions": starts[s], "end_positions": ends[s], "example_mask": s >= 0} for s in SLOTS
    ]

    def model(logits, batch):
        wide = jax.numpy.pad(logits, [(0, 0), (0, 0), (0, 3)], constant_values=np.finfo(np.float32).min)
        wide = in_slots(wide, batch["slots"], np.nan)
        return {"start_logits": wide[..., 0, :], "end_logits": wide[..., 1, :]}

    function = jax.value_and_grad(
        lambda x: losses.ForQuestionAnsweringLoss(x[:, 0], x[:, 1], starts, ends, config).loss
    )
    assert_close(evaluate(losses.QuestionAnswering(config=config), model, logits, pieces)[:2], jit(function)(logits))


@pytest.mark.parametrize(
    ("config", "labels", "message"),
    [
        (LossConfig(num_labels=5), np.zeros(4, int), "num_labels is 5"),
        (LossConfig(), np.zeros(4), r"needs labels \(4, 3\)"),
        (LossConfig(z_loss=0.1), np.zeros((4, 3)), "z_loss"),
        (LossConfig(problem_type="regression", label_smoothing=0.1), np.zeros((4, 3)), "label_smoothing"),
    ],
)
def test_mismatches_are_refused(config, labels, message):
    with pytest.raises(ConfigError, match=message):
        jax.eval_shape(losses.SequenceClassification(config=config).get_state, np.zeros((4, 3)), labels)
