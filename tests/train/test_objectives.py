"""Several objectives in one step, and values that a step logs itself."""

import base64
import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import trainer
from tests.toy import (
    ROOT,
    arrays,
    assert_close,
    assert_same,
    column,
    fit_loss,
    logged,
    make_trainer,
    train_config,
    write_pairs,
)
from trainer.errors import ConfigError, TrainingError
from trainer.runs.migrations import upgraded_note

DATA = arrays(8)
LOSSES = {"fit": fit_loss(), "small": trainer.losses.L1(preds="preds.y", targets="preds.zero", weight=0.5)}


class TwoLayers(nn.Module):
    @nn.compact
    def __call__(self, batch):
        y = nn.Dense(1, name="head")(nn.tanh(nn.Dense(4, name="body")(batch["x"])))
        return {"y": y, "zero": jnp.zeros_like(y)}


class TakingTurns(trainer.TrainStep):
    def _step(self, state, batch):
        state, _ = self.apply_gradients(state, self.compute_gradients(state, batch, losses=["fit"], wrt=["head"]))
        return self.apply_gradients(state, self.compute_gradients(state, batch, losses=["small"], wrt=["body"]))


class Together(trainer.TrainStep):
    def _step(self, state, batch):
        head = self.compute_gradients(state, batch, losses=["fit"], wrt=["head"])
        body = self.compute_gradients(state, batch, losses=["small"], wrt=["body"])
        return self.apply_gradients(state, head.replace(grads=optax.tree.add(head.grads, body.grads)))


def adam(rate):
    return optax.adamw(optax.linear_schedule(rate, 0, 4), weight_decay=0.5)


def make(step, microbatch_size=None, **fields):
    ds = trainer.data.InMemory(data=DATA, batch_size=8, microbatch_size=microbatch_size)
    optimizer = optax.partition({"head": adam(0.1), "body": adam(0.05)}, {"head": "head", "body": "body"})
    given = {"model": TwoLayers(), "train_losses": LOSSES, "optimizer": optimizer, "num_train_steps": 3}
    return make_trainer(trainstep=step, train_ds=ds, **given | fields)


def with_two_optimizers(params, take_turns):
    """Three updates as one would write them with optax alone."""
    objectives = {"head": lambda y: ((y - DATA["y"]) ** 2).mean(), "body": lambda y: 0.5 * abs(y).mean()}
    optimizers = {"head": adam(0.1), "body": adam(0.05)}

    @jax.jit
    def update(params, states):
        start = dict(params)
        for name, objective in objectives.items():
            loss = lambda params, objective=objective: objective(TwoLayers().apply({"params": params}, DATA)["y"])  # noqa: E731
            grads = jax.grad(loss)(params if take_turns else start)[name]
            updates, states[name] = optimizers[name].update(grads, states[name], params[name])
            params[name] = optax.apply_updates(params[name], updates)
        return params, states

    states = {name: optimizers[name].init(params[name]) for name in params}
    for _ in range(3):
        params, states = update(params, states)
    return params


@pytest.mark.parametrize(("step", "microbatch_size"), [(TakingTurns(), 3), (Together(), None)])
def test_two_objectives_match_two_optimizers(step, microbatch_size):
    run = make(step, microbatch_size)
    expected = with_two_optimizers(run.init_state().params, take_turns=isinstance(step, TakingTurns))
    state, aux = run.train()
    assert_close(state.params, expected)
    assert state.step == 3 and {"losses/fit", "losses/small"} < aux.compute().keys()


@pytest.mark.parametrize(
    "optimizer", [adam(0.1), optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0, 4))]
)
def test_one_optimizer_for_both_turns_equals_one_for_each(optimizer):
    separate = optax.partition({"head": optimizer, "body": optimizer}, {"head": "head", "body": "body"})
    shared, each = (make(TakingTurns(), optimizer=it).train()[0].params for it in (optimizer, separate))
    assert_close(shared, each)


def test_a_schedule_follows_the_updates_however_many_turns_each_has():
    class Thrice(trainer.TrainStep):
        def _step(self, state, batch):
            for _ in range(3):
                context = self.compute_gradients(state, batch, wrt=["head"])
                ones = {**context.grads, "head": optax.tree.ones_like(context.grads["head"])}
                state, context = self.apply_gradients(state, context.replace(grads=ones))
            return state, context

    state, _ = make(Thrice(), optimizer=optax.sgd(lambda step: 10.0**step)).train()
    assert_close(state.params["head"]["bias"], np.array([-333.0]))


def test_the_loss_scale_keeps_small_gradients_and_an_overflow_undoes_both_turns():
    losses = {name: dataclasses.replace(loss, weight=1e-9) for name, loss in LOSSES.items()}

    def moved(precision, loss_scale):
        fields = {"train_losses": losses, "optimizer": optax.sgd(1e7)}
        run = make(TakingTurns(), precision=precision, loss_scale=loss_scale, **fields)
        start, (state, _) = run.init_state().params, run.trainstep.step(run.init_state(), DATA)
        return optax.tree.sub(state.params, start), state.guard

    exact, _ = moved("float32", None)
    scaled, _ = moved("float16", trainer.StaticLossScale(scale=2.0**30))
    assert optax.tree.norm(optax.tree.sub(scaled, exact)) < 0.01 * optax.tree.norm(exact)
    losses["fit"] = fit_loss(weight=1e6)  # Only the first turn overflows.
    change, guard = moved("float16", trainer.DynamicLossScale(scale=1024))
    assert optax.tree.norm(change) == 0 and guard.skipped == 1 and guard.loss_scale == 512


def test_a_group_without_momentum_counts_only_its_own_turns():
    groups = {name: optax.sgd(optax.linear_schedule(0.1, 0, 4)) for name in ("head", "body")}
    state, _ = make(TakingTurns(), optimizer=trainer.optim.partition(groups)).train()
    assert [count for _, count in optax.tree.get_all_with_path(state.opt_state, "count")] == [3, 3]


def test_an_overflow_in_the_first_turn_is_noticed_even_if_the_optimizer_clips_it():
    losses = {**LOSSES, "fit": fit_loss(weight=np.inf)}
    optimizer = optax.chain(optax.zero_nans(), optax.clip(1), optax.sgd(0.1))
    with pytest.raises(TrainingError, match="1 of 1 updates were skipped"):
        make(TakingTurns(), train_losses=losses, optimizer=optimizer, num_train_steps=1).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"losses": ["fitt"]}, "train_losses has no 'fitt'. Did you mean 'fit'"),
        ({"losses": "fit"}, "needs a list with at least one name"),
        ({"wrt": ["haed"]}, "'haed' matches no parameter. Did you mean 'head'"),
        ({"wrt": []}, "needs a list with at least one pattern"),
        ({"wrt": ["body"]}, "'body' matches only frozen parameters"),
    ],
)
def test_mistakes_are_reported_before_training(options, message):
    class Step(trainer.TrainStep):
        def _step(self, state, batch):
            return self.apply_gradients(state, self.compute_gradients(state, batch, **options))

    with pytest.raises(ConfigError, match=message):
        make(Step(), freeze=["body"], optimizer=optax.sgd(0.1)).check()


class Logging(trainer.TrainStep):
    def forward(self, state, batch, **options):
        return super().forward(state, batch, **options).log(x=batch["x"])

    def _step(self, state, batch):
        state, context = super()._step(state, batch)
        return state, context.log(square=context.step**2)


def test_logged_values_are_averaged_over_the_interval_across_a_restart(tmp_path):
    for _ in range(2):
        make(Logging(), 4, workdir=tmp_path, num_train_steps=4, log_metrics_every=4, stop_after_steps=2).train()
    assert column(tmp_path, "metrics/square") == [(0 + 1 + 4 + 9) / 4]
    assert_close(column(tmp_path, "metrics/x"), [DATA["x"].mean()])


@pytest.mark.parametrize("key", ["batch.x", "params.head.bias"])
def test_a_logged_value_does_not_hide_a_metric(key):
    with pytest.raises(ConfigError, match="already a metric named 'square'"):
        make(Logging(), train_metrics={"square": trainer.metrics.Mean(values=key)}).check()


def test_only_numbers_are_logged():
    with pytest.raises(ConfigError, match="note must be a number or an array, not str"):
        trainer.Context().log(note="fine")


def test_a_summed_loss_is_logged_as_its_mean_over_the_interval(tmp_path):
    class Logits(nn.Module):
        @nn.compact
        def __call__(self, batch):
            return {"logits": nn.Dense(5, kernel_init=nn.initializers.zeros)(batch["x"])}

    data = {"x": np.ones((8, 3, 2), np.float32), "labels": np.ones((8, 3), np.int32)}
    config = trainer.losses.LossConfig(reduction="sum")
    make_trainer(
        workdir=tmp_path,
        model=Logits(),
        train_ds=trainer.data.InMemory(data=data, batch_size=4),
        eval_ds=trainer.data.InMemory(data=data, batch_size=4),
        train_losses={"sum": trainer.losses.TokenClassification(config=config)},
        optimizer=optax.sgd(0.0),
        num_train_steps=5,
        log_metrics_every=3,
    ).train()
    assert_close(column(tmp_path, "losses/sum"), [12 * np.log(5)] * 2)
    assert_close(logged(tmp_path, "eval")[0]["losses/sum"], 24 * np.log(5))


def test_an_interval_that_release_0_1_0_saved_is_read():
    saved = {"total": np.float32(6), "divisors": {"0": np.float32(4)}}
    saved = {"loss_states": {}, "metric_states": {"a": saved}, "summary_states": {}, "error": None, "guard": None}
    like = trainer.AuxiliariesState(metric_states={"a": trainer.metrics.Average(0.0, (0.0,))})
    note = upgraded_note({"interval": base64.b64encode(serialization.msgpack_serialize(saved)).decode()})
    assert_same(serialization.from_bytes(like, base64.b64decode(note["interval"])).compute(), {"metrics/a": 1.5})


def test_an_overflow_in_float16_suggests_bfloat16():
    ds = trainer.data.InMemory(data={**DATA, "x": DATA["x"] * 1e6}, batch_size=8)
    with pytest.raises(TrainingError, match="try precision=bfloat16"):
        make_trainer(train_ds=ds, precision="float16", max_nonfinite_updates=2).train()


@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_a_run_says_when_microbatches_change_its_batch_statistics(microbatch_size, capsys):
    class Normalized(nn.Module):
        @nn.compact
        def __call__(self, batch, train):
            return {"y": nn.BatchNorm(use_running_average=not train)(batch["y"])}

    ds = trainer.data.InMemory(data=DATA, batch_size=4, microbatch_size=microbatch_size)
    make_trainer(model=Normalized(), train_ds=ds).check()
    assert ("the results depend on its size" in "".join(capsys.readouterr())) == bool(microbatch_size)


@pytest.mark.end_to_end
def test_a_forward_that_reads_extra_also_scores_the_reference(tmp_path):
    class Tempered(trainer.TrainStep):
        def init(self, elem_spec, **options):
            return super().init(elem_spec, **options).replace(extra=jnp.float32(0.5))

        def forward(self, state, batch, **options):
            context = super().forward(state, batch, **options)
            return context.replace(preds=context.preds * state.extra)

    class Bigram(nn.Module):
        @nn.compact
        def __call__(self, batch):
            return nn.Embed(384, 384)(batch["concatenated_input_ids"])

    ds = trainer.data.PaddedPreference(path=write_pairs(tmp_path / "pairs.jsonl", 2), batch_size=2)
    fields = {"train_ds": ds, "train_losses": {"dpo": trainer.losses.DPO()}, "num_train_steps": 1}
    _, aux = make_trainer(model=Bigram(), trainstep=Tempered(), **fields).train()
    assert_close(aux.compute()["losses/dpo"], np.log(2))


@pytest.mark.end_to_end
def test_the_gan_learns_the_ring(tmp_path):
    train_config(ROOT / "experiments/gan/gan_ring.py", tmp_path, "num_train_steps=1500", "evals.eval.every=None")
    before, after = column(tmp_path, "metrics/ring/near_a_mode", "eval")
    assert before < 0.1 and after > 0.6


@pytest.mark.slow
def test_the_gan_covers_every_mode(tmp_path):
    """Halfway through, the shares of the modes still swing with the machine's rounding. So this is the whole run."""
    train_config(ROOT / "experiments/gan/gan_ring.py", tmp_path, "evals.eval.every=None")
    assert column(tmp_path, "metrics/ring/rarest_mode", "eval")[-1] > 0.03
