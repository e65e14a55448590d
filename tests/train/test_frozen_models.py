"""Models that run in the step and are not trained."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import trainer
from tests.toy import Linear, Mlp, arrays, assert_close, assert_same, column, fit_loss, make_trainer
from trainer.checkpoints import FromRun
from trainer.checkpoints.reading import Checkpoint
from trainer.errors import ConfigError


def imitation(name):
    return trainer.losses.L2(preds="preds.y", targets=f"frozen_preds.{name}.y")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StayClose(trainer.losses.Loss):
    now: trainer.Key = "preds.y"
    before: trainer.Key = "frozen_preds.start.y"

    def get_values(self, now, before):
        return (now - before) ** 2

    def frozen_models(self):
        return {"start": None}


def test_a_student_learns_from_the_teacher_of_an_earlier_run_which_is_saved_once(tmp_path):
    taught, _ = make_trainer(model=Mlp(dropout=0.5), workdir=tmp_path / "teacher").train()
    teacher = trainer.FrozenModel(model=Mlp(dropout=0.5), init_transform=FromRun(workdir=str(tmp_path / "teacher")))
    data = {"x": arrays()["x"]}
    targets = Mlp().apply({"params": taught.params}, data["x"], train=False)["y"]
    pipeline = trainer.data.InMemory(data={**data, "y": targets}, batch_size=4, microbatch_size=2)
    common = {"model": Linear(), "train_ds": pipeline, "eval_ds": pipeline}
    expected, _ = make_trainer(**common).train()

    options = {"frozen_models": {"teacher": teacher}, "train_losses": {"fit": imitation("teacher")}}
    make_trainer(**common, **options, workdir=tmp_path / "student", stop_after_steps=4).train()
    (tmp_path / "teacher").rename(tmp_path / "gone")  # The run has its own copy.
    state, _ = make_trainer(**common, **options, workdir=tmp_path / "student").train()
    assert_close(state.params, expected.params)
    assert_same(state.frozen_models["teacher"]["params"], taught.params)
    saved = Checkpoint(trainer.system.files.absolute(tmp_path / "student/checkpoints"), 10)
    assert not any("teacher" in name for name in saved.arrays_in(saved.folder))
    assert len(column(tmp_path / "student", "losses/fit", "eval")) == 1


def test_a_loss_asks_for_the_initial_model_which_shares_the_frozen_weights(tmp_path):
    losses = {"fit": fit_loss(), "close": StayClose(weight=1.0)}
    data = trainer.data.InMemory(data=arrays(4), batch_size=4)
    run = make_trainer(train_ds=data, train_losses=losses, freeze=["body"], optimizer=optax.sgd(0.1), workdir=tmp_path)
    start = jax.device_get(run.init_state())
    after_one, _ = dataclasses.replace(run, stop_after_steps=1).train()
    outputs = [Mlp().apply(state.variables, arrays(4)["x"], train=False)["y"] for state in (start, after_one)]
    state, _ = run.train()
    assert_close(column(tmp_path, "losses/close")[:2], [0, np.mean((outputs[1] - outputs[0]) ** 2)])
    assert_same(state.frozen_models["start"], {"params": start.params, "collections": {}})


def test_mistakes_name_the_frozen_model():
    with pytest.raises(ConfigError, match="Did you mean 'teacher'"):
        make_trainer(
            frozen_models={"teacher": trainer.FrozenModel()}, train_losses={"fit": imitation("techer")}
        ).check()
    with pytest.raises(ConfigError, match="loads no checkpoint by name"):
        make_trainer(frozen_models={"teacher": trainer.FrozenModel(model="some/name")}).check()


def test_predicting_needs_none_of_the_inputs_of_a_frozen_model(tmp_path):
    frozen_models = {"teacher": trainer.FrozenModel(model=Linear(inputs="batch.y"))}
    run = make_trainer(frozen_models=frozen_models, train_losses={"fit": imitation("teacher")}, workdir=tmp_path)
    state, x = run.train()[0], arrays(2)["x"]
    assert_close(run.predict({"x": x}), Mlp().apply(state.variables, x, train=False))
