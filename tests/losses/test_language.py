import types

import jax
import numpy as np
import pytest

from tests.loss_cases import (
    TABLE,
    assert_close,
    bigram_logits,
    bigram_scores,
    evaluate,
    jit,
    packed,
    padded_side,
    state_of,
)
from trainer import losses
from trainer.core.from_root import inherit
from trainer.errors import ConfigError
from trainer.losses import CausalLM, LossConfig, TokenScores

PADDED = padded_side(1)
SPLIT = [packed([[0, 1], []], rejected=False), packed([[2], [3, 4]], rejected=False)]


@pytest.mark.parametrize(
    "settings",
    [
        {"divide_weight_sum": True},
        {"loss_normalizing_factor": "NUM_TOTAL_TARGET_TOKENS"},
        {"loss_normalizing_factor": "AVERAGE_PER_SEQUENCE"},
        {"loss_normalizing_factor": 8},
        {"reduction": "sum"},
    ],
)
def test_packed_microbatches_equal_the_function_on_a_padded_batch(settings):
    config = LossConfig(label_smoothing=0.1, z_loss=0.01, **settings)
    root = types.SimpleNamespace(train_ds=types.SimpleNamespace(max_length=PADDED["labels"].shape[1] - 1))

    def function(table):
        result = losses.ForCausalLMLoss(bigram_logits(table, PADDED), PADDED["labels"], config=config)
        return result.loss, {name: getattr(result, name) for name in ("accuracy", "z_loss", "weight_sum")}

    (value, metrics), grads = jit(jax.value_and_grad(function, has_aux=True))(TABLE)
    assert_close(evaluate(inherit(CausalLM(config=config), root), bigram_scores, TABLE, SPLIT), (value, grads, metrics))


def test_logits_serve_on_padded_and_packed_batches():
    loss = CausalLM(config=LossConfig(loss_normalizing_factor="NUM_TOTAL_TARGET_TOKENS"), max_length=5)
    expected = evaluate(loss, bigram_scores, TABLE, SPLIT)
    assert_close(evaluate(loss, bigram_logits, TABLE, SPLIT), expected)
    with_filler = {name: np.concatenate([values, values[:1]]) for name, values in PADDED.items()}
    assert_close(evaluate(loss, bigram_logits, TABLE, [with_filler | {"example_mask": np.arange(6) < 5}]), expected)


def test_rows_of_one_and_nine_targets_give_the_token_mean():
    labels = np.array([[0] + [-100] * 8, [0] * 9])
    nats = np.array([[4] + [np.nan] * 8, [1] * 9], np.float32)

    def model(nats, batch):
        own = nats[batch["rows"]]
        return TokenScores(-own, own, own, batch["labels"], vocab_size=2)

    for split in ([[0, 1]], [[0], [1]]):
        pieces = [{"labels": labels[rows], "rows": np.array(rows)} for rows in split]
        assert_close(evaluate(CausalLM(), model, nats, pieces)[:2], (1.3, (labels == 0) / 10))


def test_vision_loss_on_packed_microbatches_equals_the_function():
    def marked(batch):
        return batch | {"label_vision_mask": batch["input_ids"] < 3}

    def function(table):
        result = losses.vision_causal_lm_loss(bigram_logits(table, PADDED), marked(PADDED))
        return result.loss, {name: value for name, value in vars(result).items() if name != "loss"}

    (value, metrics), grads = jit(jax.value_and_grad(function, has_aux=True))(TABLE)
    assert_close(
        evaluate(losses.VisionCausalLM(), bigram_scores, TABLE, [*map(marked, SPLIT)]), (value, grads, metrics)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"reduction": "none"},
        {"loss_normalizing_factor": 3, "reduction": "mean"},
        {"problem_type": "regression"},
        {"num_labels": 3},
        {"shift_tokens": False},
        {"loss_normalizing_factor": "NUM_TOTAL_TARGET_TOKENS"},
    ],
)
def test_settings_that_would_be_ignored_are_refused(settings):
    with pytest.raises(ConfigError, match=f"config.{next(iter(settings))}="):
        loss = CausalLM(config=LossConfig(**settings))
        jax.eval_shape(lambda table: state_of(loss, bigram_scores(table, SPLIT[0]), SPLIT[0]), TABLE)


def test_break_on_nan_follows_the_config():
    assert CausalLM().breaks_on_nan
    assert not CausalLM(config=LossConfig(break_on_nan=False)).breaks_on_nan
