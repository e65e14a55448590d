"""A feed of the user's own as `train_ds`."""

import dataclasses
import functools

import numpy as np
import pytest

import trainer
from tests.toy import Linear, arrays, assert_same, column, make_trainer, saved_steps
from trainer.data import Batch, Feed, HeldOut
from trainer.errors import ConfigError, DataError, UserError


class Drawn(Feed):
    batch_size, fingerprint = 4, "drawn"

    def __init__(self, count=10**9):
        self.count = count

    def batches(self, launch):
        for number in range(launch.position.get("next", 0), self.count):
            yield Batch(arrays(4, seed=number), resume_at={"next": number + 1})


class SelfTaught(Drawn):
    """Its targets are the model's own predictions plus one, so the loss is 1 only if it sees the current weights."""

    def before_update(self, batch, state, launch):
        targets = Linear().apply({"params": state.params}, batch.arrays["x"])["y"] + 1
        metrics = {"step_seen": int(state.step), "odd": np.nan if state.step % 2 else 3.0}
        return dataclasses.replace(batch, arrays={**batch.arrays, "y": np.asarray(targets)}, metrics=metrics)


def test_a_feed_resumes_from_its_position(tmp_path):
    whole, _ = make_trainer(train_ds=Drawn()).train()
    make_trainer(train_ds=Drawn(), workdir=tmp_path, stop_after_steps=3).train()
    resumed, _ = make_trainer(train_ds=Drawn(), workdir=tmp_path).train()
    assert_same(resumed.params, whole.params)


def test_a_feed_that_saves_no_position_is_refused_before_the_first_update(tmp_path):
    class Forgetful(Drawn):
        def batches(self, launch):
            return (Batch(batch.arrays) for batch in super().batches(launch))

    with pytest.raises(ConfigError, match="without `resume_at`"):
        make_trainer(train_ds=Forgetful(), workdir=tmp_path).train()
    assert not list(tmp_path.glob("checkpoints/*"))


def test_the_hook_sees_the_weights_of_each_update_and_logs_numbers(tmp_path):
    options = {"model": Linear(), "train_ds": SelfTaught(), "num_train_steps": 4, "log_metrics_every": 2}
    make_trainer(**options, workdir=tmp_path, stop_after_steps=1).train()
    make_trainer(**options, workdir=tmp_path).train()
    assert column(tmp_path, "losses/fit") == pytest.approx([1, 1], rel=1e-5)
    assert column(tmp_path, "metrics/step_seen") == [0.5, 2.5] and column(tmp_path, "metrics/odd") == [3, 3]


def test_a_batch_may_be_a_function_of_the_state_that_runs_the_model(tmp_path):
    seen = []

    class Pending(Drawn):
        def batches(self, launch):
            for batch in super().batches(launch):
                yield functools.partial(self.taught, batch, launch) if launch.updates else batch

        def taught(self, batch, launch, state):
            targets = launch.model.at(state).apply(batch.arrays, "preds.y")
            assert_same(launch.model.at(state).apply(batch.arrays, lambda context: context.preds["y"]), targets)
            seen.append(np.allclose(launch.model.apply(batch.arrays)["y"], targets))
            return dataclasses.replace(batch, arrays={**batch.arrays, "y": targets + 1})

    options = {"model": Linear(), "train_ds": Pending(), "num_train_steps": 3, "log_metrics_every": 1}
    make_trainer(**options, workdir=tmp_path, stop_after_steps=2).train()
    make_trainer(**options, workdir=tmp_path).train()
    assert column(tmp_path, "losses/fit") == pytest.approx([1, 1, 1], rel=1e-5)
    assert seen == [True, False, False]  # `launch.model` keeps the initial weights.


def test_a_feed_that_ends_early_stops_the_run_with_its_updates_saved(tmp_path):
    with pytest.raises(DataError, match="ended after 7 batches, and 10 were needed"):
        make_trainer(train_ds=Drawn(7), workdir=tmp_path).train()
    assert saved_steps(tmp_path) == [7]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"num_train_steps": None, "num_epochs": 1}, "set num_train_steps"), ({"eval_ds": HeldOut()}, "needs a pipeline")],
)
def test_what_needs_a_table_of_examples_says_so(changes, message):
    with pytest.raises(ConfigError, match=message):
        make_trainer(train_ds=Drawn(), **changes).train()


def test_a_plain_callback_and_a_plain_writer_can_be_made():
    assert make_trainer(callbacks=[trainer.Callback()], writers=[trainer.writers.Writer()]).train()[0].step == 10


def test_any_error_in_a_feed_saves_the_position_of_the_last_update(tmp_path):
    class Failing(Drawn):
        def batches(self, launch):
            position = {"next": 0, **launch.position}  # The same dictionary goes with every batch.
            while position["next"] < self.count:
                position["next"] += 1
                yield Batch(arrays(4, seed=position["next"] - 1), resume_at=position)
            position["next"] += 1
            raise ConnectionError

    with pytest.raises(ConnectionError):
        make_trainer(train_ds=Failing(3), workdir=tmp_path).train()
    assert saved_steps(tmp_path) == [3]
    resumed, whole = (make_trainer(train_ds=Failing(), workdir=each).train()[0] for each in (tmp_path, None))
    assert_same(resumed.params, whole.params)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (arrays(4), "as a trainer.data.Batch, not a dict"),
        (lambda state: None, "While launch.updates is 0"),
        (Batch(arrays(4), resume_at={"n": np.int64(1)}), "resume_at"),
    ],
)
def test_a_faulty_batch_is_reported_before_the_first_update(batch, message):
    class Faulty(Drawn):
        def batches(self, launch):
            return [batch] * 10

    with pytest.raises(UserError, match=message):
        make_trainer(train_ds=Faulty()).train()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_ds": [arrays(4)]}, "train_ds: a list is neither a pipeline nor"),
        ({"train_ds": type("Unnamed", (Drawn,), {"fingerprint": None})()}, "Unnamed needs an attribute `fingerprint`"),
        ({"eval_ds": Drawn()}, "eval_ds: evaluation needs a pipeline or HeldOut, not a Drawn"),
    ],
)
def test_data_of_the_wrong_kind_is_named(changes, message):
    with pytest.raises(ConfigError, match=message):
        make_trainer(**changes).check()
