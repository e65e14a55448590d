"""KTO: its data, its arithmetic, and whole runs of its config."""

import math

import jax
import numpy as np
import pytest

import trainer
from tests.toy import assert_same, column, logged, train_config, write_rows
from trainer.errors import ConfigError, DataError
from trainer.tokens.scores import TokenScores

ROWS = [
    {"prompt": f"{n} is" + " it" * (n % 4), "completion": " blue" + " and black" * (n % 3), "label": n % 3 != 1}
    for n in range(12)
]


class Wanting:
    """Stands in for the initial model, of which a pipeline first asks only what the losses read."""

    def __init__(self, loss):
        self.wanted_keys, self.step_columns = frozenset(loss.keys().values()), ()


def prepared(pipeline, loss=None):
    return pipeline.prepare(pipeline.dataset, [], Wanting(loss or trainer.losses.KTO()))


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def one_example(own, mismatched, desirable):
    """The inputs of the loss for a microbatch with these log-ratios and an empty slot."""
    log_probs = np.array([[0, own - 5, mismatched - 7, 0]], np.float32)
    batch = {
        "labels": np.array([[-100, 1, 1, -100]]),
        "segment_ids": np.array([[1, 1, 1, 0]]),
        "branch_ids": np.array([[0, 1, 2, 0]]),
        "example_mask": np.array([[True, False]]),
    }
    return {
        "preds": TokenScores(log_probs, log_probs, log_probs, log_probs, 4),
        "batch": batch,
        "desirable": np.array([[desirable, False]]),
        "reference": np.array([[[-5, -7], [np.nan, np.nan]]], np.float32),
        "partners": np.array([[3, 0]]),
    }


@pytest.mark.parametrize(("loss_type", "other", "z"), [("kto", -1, 1), ("kto", -5, 0), ("apo_zero_unpaired", -1, 0)])
def test_the_loss_by_hand(loss_type, other, z):
    loss = trainer.losses.KTO(beta=0.5, loss_type=loss_type, desirable_weight=2, undesirable_weight=3)
    pieces = [one_example(2, 3, True), one_example(-4, other, False)]

    def value(pieces):
        return loss.get_state(**pieces[0]).merge(loss.get_state(**pieces[1])).compute()

    assert value(pieces) == pytest.approx((2 * sigmoid(0.5 * (z - 2)) + 3 * sigmoid(0.5 * (-4 - z))) / 2)
    first, second = (loss.get_metrics(**piece) for piece in pieces)
    metrics = {name: float(first[name].merge(second[name]).compute()) for name in first}
    expected = {"rewards/chosen": 1, "rewards/rejected": -2, "rewards/margin": 3, "logps/chosen": -3}
    assert metrics == expected | {"logps/rejected": -9} | ({"kl": z} if loss_type == "kto" else {})


def test_a_partner_is_the_nearest_earlier_example_of_the_block_with_another_prompt():
    rows = [{"prompt": p, "completion": str(n) * (n + 1), "label": "True"} for n, p in enumerate("abbcdeff")]
    pipeline = trainer.data.Unpaired(source=rows, batch_size=3, shuffle=False, max_length=12)
    dataset = prepared(pipeline)
    assert [int(each.values["partner_ids"]) for each in dataset.examples] == [2, 0, 0, 5, 3, 4, 5, 5]
    assert [each.size for each in dataset.examples] == dataset.sizes.tolist()
    tokens = dataset.examples[0].tokens
    own, mismatched = (pipeline.decode(tokens["labels"][tokens["branch_ids"] == branch]) for branch in (1, 2))
    assert (own.count("0"), mismatched.count("2")) == (1, 3)

    alone = prepared(pipeline, trainer.losses.KTO(loss_type="apo_zero_unpaired"))
    assert alone.sizes.tolist() == pipeline.dataset.sizes.tolist() and alone.fingerprint != dataset.fingerprint


def test_a_pair_gives_the_examples_of_two_rows():
    pair = [{"prompt": "it is", "chosen": " blue", "rejected": " black"}]
    rows = [{"prompt": "it is", "completion": text, "label": n} for text, n in ((" blue", 1), (" black", 0))]
    first, second = (trainer.data.Unpaired(source=source, batch_size=2).dataset for source in (pair, rows))
    assert_same(*([(each.tokens, each.values) for each in dataset.examples] for dataset in (first, second)))
    assert second.notes[1:] == ("examples: 1 desirable and 1 undesirable",)


def test_mistakes_are_named(tmp_path):
    for label, message in (({"label": "good"}, "line 2: column 'label' should be true or false"), ({}, "no column")):
        path = write_rows(tmp_path / "rows.jsonl", [ROWS[0], {"prompt": "a", "completion": "b", **label}])
        with pytest.raises(DataError, match=message):
            _ = trainer.data.Unpaired(path=path, batch_size=2).dataset
    for field in ({"beta": 0}, {"loss_type": "apo"}, {"desirable_weight": -1}):
        with pytest.raises(ConfigError, match=next(iter(field))):
            trainer.losses.KTO(**field)


def train(model, folder, name, *overrides):
    path = write_rows(folder / "rows.jsonl", ROWS)
    data = [f"train_ds.path={path}", f"eval_ds.path={path}", "train_ds.batch_size=4", "train_ds.microbatch_tokens=32"]
    fields = [f"model.pretrained={model}", "num_train_steps=5", "schedules.learning_rate=3e-3", "precision=float32"]
    return train_config("kto", folder / name, *data, *fields, *overrides)[1]


@pytest.mark.end_to_end
def test_the_config_learns(tiny_model, tmp_path):
    whole = train(tiny_model, tmp_path, "whole")
    assert column(tmp_path / "whole", "losses/total")[0] == pytest.approx(0.5, abs=1e-6)
    assert max(column(tmp_path / "whole", "metrics/kl")) > 0
    (evaluated,) = logged(tmp_path / "whole", "eval")
    assert evaluated["losses/total"] < 0.5 and evaluated["metrics/rewards/margin"] > 0
    assert not jax.tree.leaves(whole.frozen_models)


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit(tiny_model, tmp_path):
    whole = train(tiny_model, tmp_path, "whole")
    train(tiny_model, tmp_path, "stopped", "stop_after_steps=2")
    assert_same(train(tiny_model, tmp_path, "stopped").params, whole.params)
    assert logged(tmp_path / "stopped", None) == logged(tmp_path / "whole", None)


@pytest.mark.slow
def test_the_microbatches_and_the_evaluation_batches_change_nothing(tiny_model, tmp_path):
    train(tiny_model, tmp_path, "small")
    train(tiny_model, tmp_path, "large", "train_ds.microbatch_tokens=256", "eval_ds.batch_size=5")
    for small, large in zip(logged(tmp_path / "small", None), logged(tmp_path / "large", None), strict=True):
        assert small.pop("split") == large.pop("split")
        assert small == pytest.approx(large, rel=1e-4, abs=1e-5)
