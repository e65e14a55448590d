import dataclasses
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import trainer
from tests.toy import Linear, Mlp, arrays, assert_close, assert_same, fit_loss, make_trainer
from trainer.errors import ConfigError, TrainingError

BATCH = arrays(4)


def make_step(cls=trainer.TrainStep, losses=None, metrics=None, summaries=None, **fields):
    aux = trainer.Auxiliaries(losses=losses or {"fit": fit_loss()}, metrics=metrics or {}, summaries=summaries or {})
    return cls(**{"model": Linear(), "optimizer": optax.sgd(0.1), "aux": aux} | fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shift(trainer.checkpoints.InitTransform):
    by: float

    def transform(self, variables):
        return jax.tree.map(lambda leaf: leaf * 0 + self.by, variables)


def test_one_update_matches_the_gradient_worked_by_hand():
    step = make_step(init_transform=Shift(by=0.5))
    state, aux = step.step(step.init(BATCH), BATCH, return_losses=True, return_metrics=True)
    error = BATCH["x"] @ np.full((3, 1), 0.5) + 0.5 - BATCH["y"]
    kernel, bias = 2 * BATCH["x"].T @ error / 4, 2 * error.mean(0)
    assert_close(state.params, {"head": {"kernel": 0.5 - 0.1 * kernel, "bias": 0.5 - 0.1 * bias}})
    norm = np.sqrt((kernel**2).sum() + (bias**2).sum())
    assert_close(
        aux.compute(), {"losses/total": (error**2).mean(), "losses/fit": (error**2).mean(), "metrics/grad_norm": norm}
    )
    assert state.step == 1


def test_each_return_flag_returns_its_own_states_and_the_state_is_donated():
    step = make_step(summaries={"h": trainer.summaries.Histogram(values="grads")})
    state = step.init(BATCH)
    for flag, field in [(None, None), ("losses", "loss"), ("metrics", "metric"), ("summaries", "summary")]:
        old, (state, aux) = state, step.step(state, BATCH, **({f"return_{flag}": True} if flag else {}))
        returned = [name for name in ("loss", "metric", "summary") if getattr(aux, f"{name}_states")]
        assert returned == ([field] if field else [])
        assert old.params["head"]["kernel"].is_deleted()


def test_init_can_skip_the_transforms_and_the_optimizer():
    step = make_step(init_transform=Shift(by=3.0), optimizer=optax.adam(1.0))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), BATCH)
    full, bare = step.init(shapes), step.init(shapes, skip_transforms=True, skip_optimizer=True)
    assert full.params["head"]["bias"] == 3 and bare.params["head"]["bias"] == 0
    assert full.opt_state[0].mu["head"]["kernel"].shape == (3, 1) and bare.opt_state is None


def test_init_goes_through_model_method():
    class TwoParts(nn.Module):
        def setup(self):
            self.encoder, self.decoder = nn.Dense(2), nn.Dense(1)

        def encode(self, batch):
            return self.encoder(batch["x"])

        def __call__(self, batch):
            return self.decoder(self.encode(batch))

    step = make_step(model=TwoParts())
    assert set(step.init(BATCH, model_method="encode").params) == {"encoder"}
    assert set(step.init(BATCH).params) == {"encoder", "decoder"}


def test_fields_default_to_the_trainers_and_an_explicit_value_wins():
    own = optax.sgd(1.0)
    first = make_trainer(trainstep=trainer.TrainStep(optimizer=own), seed=7)
    assert first.trainstep.optimizer is own and first.trainstep.model is first.model
    assert first.trainstep.rng_streams.seed == 7 and list(first.trainstep.aux.losses) == ["fit"]
    second = dataclasses.replace(first, model=Linear(), seed=8)
    assert isinstance(second.trainstep.model, Linear) and second.train_ds.seed == 8
    with pytest.raises(ConfigError, match="TrainStep has no model"):
        trainer.TrainStep(optimizer=own).init(BATCH)


def test_batch_statistics_change_in_training_and_are_used_in_evaluation():
    class Normalized(nn.Module):
        @nn.compact
        def __call__(self, batch, train):
            return {"y": nn.BatchNorm(use_running_average=not train, momentum=0.5, epsilon=0)(batch["y"])}

    step = make_step(model=Normalized(), optimizer=optax.sgd(0.0))
    state, _ = step.step(step.init(BATCH), BATCH)
    mean, variance = BATCH["y"].mean(0) / 2, (1 + BATCH["y"].var(0)) / 2
    assert_close(state.collections["batch_stats"]["BatchNorm_0"], {"mean": mean, "var": variance})
    assert_close(step.forward(state, BATCH, train=False).preds["y"], (BATCH["y"] - mean) / np.sqrt(variance))


def test_keys_reach_intermediates_gradients_and_updates():
    metrics = {
        "sown": trainer.metrics.Mean(values="interms.hidden"),
        "captured": trainer.metrics.Mean(values="interms.head.__call__"),
        "output": trainer.metrics.Mean(values="preds.y"),
        "updates": trainer.metrics.TreeNorm(tree="updates"),
    }
    step = make_step(model=Mlp(), metrics=metrics, init_transform=Shift(by=0.25))
    values = step.step(step.init(BATCH), BATCH, return_metrics=True)[1].compute()
    assert_close(values["metrics/sown"], np.tanh((BATCH["x"].sum(1) + 1) / 4).mean())
    assert values["metrics/captured"] == values["metrics/output"]
    assert_close(values["metrics/updates"], 0.1 * values["metrics/grad_norm"])


def test_a_weight_schedule_scales_its_loss():
    step = make_step(losses={"a": fit_loss(), "b": fit_loss(weight=lambda step: 2.0 * step)})
    state = step.init(BATCH)
    for factor in (0, 2, 4):
        state, aux = step.step(state, BATCH, return_losses=True)
        values = aux.compute()
        assert_close(
            [values["losses/b"], values["losses/total"]], [n * values["losses/a"] for n in (factor, factor + 1)]
        )


def test_frozen_weights_have_no_optimizer_state_and_stay():
    step = make_step(model=Mlp(), freeze=["body"], optimizer=optax.adamw(0.1, weight_decay=0.5))
    before = jax.device_get(step.init(BATCH))
    after, _ = step.step(step.init(BATCH), BATCH)
    assert set(after.params) == set(after.opt_state[0].mu) == {"head"}
    assert_same(after.all_params["body"], before.all_params["body"])
    assert (after.params["head"]["kernel"] != before.params["head"]["kernel"]).all()
    with pytest.raises(ConfigError, match="Did you mean 'body'"):
        make_step(model=Mlp(), freeze=["bdy"]).init(BATCH)


def test_a_custom_step_keeps_its_own_state_in_extra(tmp_path):
    class Averaging(trainer.TrainStep):
        def init(self, elem_spec, **options):
            state = super().init(elem_spec, **options)
            return state.replace(extra={"average": state.params, "key": jax.random.key(1)})

        def _step(self, state, batch):
            state, context = super()._step(state, batch)
            average = optax.incremental_update(state.params, state.extra["average"], 0.5)
            return state.replace(extra={**state.extra, "average": average}), context

    whole, _ = make_trainer(trainstep=Averaging()).train()
    make_trainer(trainstep=Averaging(), workdir=tmp_path, stop_after_steps=4).train()
    resumed, _ = make_trainer(trainstep=Averaging(), workdir=tmp_path).train()
    assert_same(resumed.extra["average"], whole.extra["average"])
    assert whole.extra["average"]["head"]["bias"] != whole.params["head"]["bias"]


def test_a_step_written_from_nothing_still_gets_its_losses_logged():
    class ByHand(trainer.TrainStep):
        def _step(self, state, batch):
            preds = self.model.apply({"params": state.params}, batch["x"])
            halved = jax.tree.map(lambda leaf: leaf / 2, state.params)
            return state.replace(params=halved), trainer.Context(batch=batch, preds=preds)

    step = make_step(ByHand, init_transform=Shift(by=0.0))
    state, aux = step.step(step.init(BATCH), BATCH, return_losses=True)
    assert_close(aux.compute()["losses/fit"], (BATCH["y"] ** 2).mean())
    assert state.step == 1


@pytest.mark.parametrize("categories", [["nan"], checkify.float_checks])
def test_checkify_reports_a_nan_with_its_step(categories):
    class Root(nn.Module):
        @nn.compact
        def __call__(self, batch):
            return {"y": nn.Dense(1)(jnp.sqrt(batch["x"]))}

    data = {"x": np.ones((12, 1), np.float32), "y": np.ones((12, 1), np.float32)}
    data["x"][9] = -1
    ds = trainer.data.InMemory(data=data, batch_size=4, shuffle=False, microbatch_size=2)
    with pytest.raises(TrainingError, match="step 3: nan generated by primitive: sqrt") as raised:
        make_trainer(model=Root(), train_ds=ds, checkify_error_categories=categories).train()
    _, place = str(raised.value).splitlines()
    line = inspect.getsourcelines(Root.__call__)[1] + 2
    assert place.endswith(f'test_step.py:{line}, in __call__: return {{"y": nn.Dense(1)(jnp.sqrt(batch["x"]))}}')


@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_a_nan_is_traced_to_the_users_line_from_a_library_and_from_the_backward_pass(microbatch_size):
    class Faulty(nn.Module):
        in_library: bool

        @nn.compact
        def __call__(self, batch):
            y = nn.Dense(1)(batch["x"])
            if self.in_library:
                return {"y": nn.LayerNorm(epsilon=-1.0)(y)}
            return {"y": jnp.sqrt(y * 0)}

    def places(model, **more):
        data = {"x": np.ones((4, 1), np.float32), "y": np.ones((4, 1), np.float32)}
        ds = trainer.data.InMemory(data=data, batch_size=4, microbatch_size=microbatch_size)
        with pytest.raises(TrainingError) as raised:
            make_trainer(model=model, train_ds=ds, checkify_error_categories=["nan"], **more).train()
        return str(raised.value).splitlines()[1:]

    users, librarys = places(Faulty(in_library=True))
    assert "test_step.py" in users and "nn.LayerNorm(epsilon=-1.0)" in users and "normalization.py" in librarys
    (backward,) = places(Faulty(in_library=False))
    assert backward.endswith('return {"y": jnp.sqrt(y * 0)}')
    # The line that calls `train` is not to blame for the optimizer.
    (optimizer,) = places(Mlp(), optimizer=optax.adam(0.1, eps_root=-1e9))
    assert "optax" in optimizer


def test_without_jit_the_model_sees_numbers():
    seen = []

    class Peeking(nn.Module):
        @nn.compact
        def __call__(self, batch):
            seen.append(isinstance(batch["x"], jax.core.Tracer))
            return {"y": nn.Dense(1)(batch["x"])}

    make_trainer(model=Peeking(), jit=False, num_train_steps=1).train()
    assert seen[-1] is False
