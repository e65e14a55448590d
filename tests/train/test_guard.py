"""Precision, loss scaling, and updates that are not finite."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trainer
from tests.toy import arrays, assert_close, assert_same, logged, make_trainer, saved_steps
from trainer.errors import TrainingError


class Kinked(nn.Module):
    """Finite everywhere, with an infinite gradient where x is 0."""

    @nn.compact
    def __call__(self, batch):
        calls = self.variable("counts", "calls", jnp.zeros, ())
        calls.value += 1
        return {"y": jnp.sqrt(batch["x"] + self.param("shift", nn.initializers.zeros, ()))}


def batch_of(x):
    return {"x": np.full((4, 1), x, np.float32), "y": np.ones((4, 1), np.float32)}


def poisoned(first_bad_row):
    data = arrays(200)
    data["x"][first_bad_row:] = np.nan
    return trainer.data.InMemory(data=data, batch_size=4, shuffle=False)


@pytest.mark.parametrize(("precision", "scale"), [("float32", 1), ("float16", 2**14)])
def test_an_infinite_gradient_changes_nothing_and_is_counted(precision, scale):
    step = make_trainer(model=Kinked(), precision=precision).trainstep
    before = jax.device_get(step.init(batch_of(0)))
    after, aux = step.step(step.init(batch_of(0)), batch_of(0), return_losses=True)
    assert aux.compute()["losses/total"] == 1
    assert_same(*((s.params, s.opt_state, s.collections) for s in (before, after)))
    assert (after.step, after.guard.skipped, after.guard.loss_scale) == (1, 1, scale)
    after, _ = step.step(after, batch_of(2), return_losses=True)
    assert after.params["shift"] != 0 and after.guard.skipped == 1 and after.collections["counts"]["calls"] == 2


@pytest.mark.parametrize("skip_nonfinite", [True, False])
def test_a_scaled_loss_is_unscaled_before_clipping_and_logging(skip_nonfinite):
    fields = {
        "optimizer": optax.chain(optax.clip_by_global_norm(3.0), optax.sgd(0.1)),
        "skip_nonfinite": skip_nonfinite,
    }
    plain, plain_aux = make_trainer(**fields).train()
    scaled, scaled_aux = make_trainer(**fields, loss_scale=trainer.StaticLossScale(scale=1024)).train()
    assert_close((scaled.params, scaled_aux.compute()), (plain.params, plain_aux.compute()))


def test_the_dynamic_scale_grows_and_is_checkpointed(tmp_path):
    scaler = trainer.DynamicLossScale(scale=4, growth_interval=3)
    for _ in range(2):
        make_trainer(loss_scale=scaler, workdir=tmp_path, num_train_steps=8, stop_after_steps=4).train()
    assert [row["metrics/loss_scale"] for row in logged(tmp_path)] == [4, 4, 8, 8, 8, 16, 16, 16]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_any_module_computes_in_the_chosen_precision_over_float32_weights(precision):
    run = make_trainer(precision=precision, num_train_steps=60)
    state, aux = run.train()
    assert run.trainstep.forward(state, arrays(4), train=False).preds["y"].dtype == precision
    assert {leaf.dtype for leaf in jax.tree.leaves(state.params)} == {np.dtype("float32")}
    assert aux.compute()["losses/total"] < 0.3


def test_nan_on_every_step_stops_soon_and_keeps_good_checkpoints(tmp_path):
    checkpointer = trainer.checkpoints.Checkpointer(save_interval_steps=2)
    run = make_trainer(
        train_ds=poisoned(16), workdir=tmp_path, checkpointer=checkpointer, num_train_steps=50, max_nonfinite_updates=3
    )
    with pytest.raises(TrainingError, match=r"step 7: .* 3 updates \(losses/fit is nan\)"):
        run.train()
    assert [row["losses/fit"] for row in logged(tmp_path)][4:] == [None, None]
    assert saved_steps(tmp_path)[-1] == 6
    loaded = make_trainer(init_transform=trainer.checkpoints.FromRun(workdir=str(tmp_path))).init_state()
    assert_same(loaded.params, make_trainer(train_ds=poisoned(16), num_train_steps=4).train()[0].params)


def test_break_on_nan_names_the_first_step_even_between_logs():
    with pytest.raises(TrainingError, match="step 5: losses/fit is NaN"):
        make_trainer(train_ds=poisoned(16), break_on_nan=True, log_metrics_every=100, num_train_steps=50).train()


def test_weights_that_went_bad_with_the_guard_off_are_not_saved(tmp_path):
    with pytest.raises(TrainingError, match="step 10 is not saved"):
        make_trainer(train_ds=poisoned(16), skip_nonfinite=False, workdir=tmp_path).train()


@pytest.mark.parametrize("good", [3, 7])
def test_the_skipped_updates_are_totalled_and_a_run_that_skipped_most_fails(tmp_path, capsys, good):
    run = make_trainer(train_ds=poisoned(4 * good), workdir=tmp_path)
    if good == 7:
        run.train()
        assert "3 of 10 updates were skipped" in capsys.readouterr().out
        return
    for _ in range(2):  # Launching it again does not turn it into a success.
        with pytest.raises(TrainingError, match="7 of 10 updates were skipped"):
            run.train()
    assert saved_steps(tmp_path) == [10] and "Results are in" not in capsys.readouterr().out
